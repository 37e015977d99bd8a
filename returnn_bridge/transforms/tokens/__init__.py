"""Tokenizer presets, and functions on collated batches of tokens."""
