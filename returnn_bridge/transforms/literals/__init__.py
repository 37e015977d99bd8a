"""Index and vocabulary files (text, Python literals, pickles), read without running code."""

from returnn_bridge.transforms.literals.pickles import is_pickle, read_pickle
from returnn_bridge.transforms.literals.python import parse_literal, read_literal
from returnn_bridge.transforms.literals.text import decode_text, read_lines, read_text

__all__ = [
    "decode_text",
    "is_pickle",
    "parse_literal",
    "read_lines",
    "read_literal",
    "read_pickle",
    "read_text",
]
