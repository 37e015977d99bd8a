"""The special ids that a vocabulary puts around every text."""

from __future__ import annotations

import os

from returnn_bridge.transforms.vocabularies.base import Vocabulary


def added_ids(vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
    """Those before a text and those after it, told apart by what the vocabulary does."""
    # One of its own labels is a text that it can encode, even if it knows no unknown words.
    text = vocabulary.decode([vocabulary.size - 1]) or "a"
    added, around_text = (ids.tolist() for ids in vocabulary.encode(["", text]).arrays())
    before = len(os.path.commonprefix([added, around_text]))
    return added[:before], added[before:]
