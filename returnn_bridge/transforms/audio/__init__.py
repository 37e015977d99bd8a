"""Decoding audio, and turning waveforms into features."""
