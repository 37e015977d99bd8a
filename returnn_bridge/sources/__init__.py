"""One format or combinator a file."""
