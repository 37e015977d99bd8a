"""Finding sequences by tag, many at a time."""

from __future__ import annotations

import numpy as np

from returnn_bridge.core.errors import DataError
from returnn_bridge.core.types import Array, IntArray


class TagIndex:
    """Sorts 64-bit hashes, which is many times faster than sorting strings.

    Every match is confirmed on the tags themselves, so a collision costs only time.
    """

    def __init__(self, tags: Array, owner: str):
        self.tags = tags
        self._owner = owner
        hashes = _hashes(tags)
        self._order = np.argsort(hashes)
        self._hashes = hashes[self._order]

    def duplicates(self) -> list[str]:
        """The tags that occur more than once."""
        equal = np.flatnonzero(self._hashes[1:] == self._hashes[:-1])
        suspects = self.tags[self._order[np.union1d(equal, equal + 1)]]
        tags, counts = np.unique(suspects, return_counts=True)
        return list(tags[counts > 1].tolist())

    def find(self, tags: Array) -> IntArray:
        """Each tag's position, or -1."""
        found = np.full(len(tags), -1, np.int64)
        hashes = _hashes(tags)
        # Searching in ascending order walks through memory instead of jumping.
        asked = np.argsort(hashes)
        places = np.searchsorted(self._hashes, hashes[asked])
        while len(asked):
            inside = places < len(self._hashes)
            asked, places = asked[inside], places[inside]
            same_hash = self._hashes[places] == hashes[asked]
            found[asked[same_hash]] = self._order[places[same_hash]]
            wrong = _mismatches(self.tags, found, tags)[asked] & same_hash
            found[asked[wrong]] = -1
            asked, places = asked[wrong], places[wrong] + 1
        return found

    def position(self, tag: str) -> int:
        wanted = _hashes(np.array([tag]))[0]
        first, last = (np.searchsorted(self._hashes, wanted, side) for side in ("left", "right"))
        positions = [int(at) for at in self._order[first:last] if self.tags[at] == tag]
        if not positions:
            raise KeyError(f"{self._owner} has no sequence with the tag {tag!r}")
        if len(positions) > 1:
            raise DataError(f"{self._owner} has {len(positions)} sequences with the tag {tag!r}")
        return positions[0]


def _mismatches(stored: Array, found: IntArray, asked: Array) -> Array:
    wrong = np.zeros(len(asked), bool)
    for at in range(0, len(asked) if len(stored) else 0, 1 << 14):
        part = slice(at, at + (1 << 14))
        wrong[part] = stored.take(found[part]) != asked[part]
    return wrong


def _hashes(tags: Array) -> IntArray:
    """A random linear form of the code points; trailing padding adds nothing to it."""
    width = tags.dtype.itemsize // 4
    codes = np.ascontiguousarray(tags).view(np.uint32).reshape(len(tags), width)
    weights = np.random.PCG64(0).random_raw(width) | np.uint64(1)
    hashes = np.empty(len(tags), np.uint64)
    step = max((1 << 17) // max(width, 1), 1)
    for at in range(0, len(tags), step):
        np.dot(codes[at : at + step].astype(np.uint64), weights, out=hashes[at : at + step])
    return hashes
