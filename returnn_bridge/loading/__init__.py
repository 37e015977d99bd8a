"""The loader, its state, and agreement between ranks."""
