"""The ``returnn-bridge`` command."""
