"""Adapters for Lightning and torchdata."""
