"""The parts of a tokenisation job. ``writing.tokenizing`` is the way in."""
