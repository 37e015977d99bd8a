"""Byte-pair merges within one word, with or without dropout."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from typing import Any

#: For two neighbours, the rank of their merge (lowest first) and its result, or None.
MergeRule = Callable[[Any, Any], tuple[float, Any] | None]


def merge_symbols(
    symbols: Sequence[Any],
    rule: MergeRule,
    skip: Callable[[], bool] | None = None,
    *,
    retry_skipped: bool = False,
    in_rounds: bool = False,
) -> list[Any]:
    """Merge neighbours, the lowest rank and then the leftmost first, until none can be merged.

    The tools differ in detail. A merge that ``skip`` refuses is gone for good (SentencePiece) or,
    with ``retry_skipped``, returns after the next merge (Hugging Face). ``in_rounds`` finishes
    all merges of one rank before those that they make possible (subword-nmt).
    """
    parts: list[Any] = [*symbols, None]  # index -1 and the last index both mean "no neighbour"
    following = list(range(1, len(parts) + 1))
    preceding = list(range(-1, len(parts) - 1))
    agenda: list[tuple[float, int, Any, Any, Any]] = []
    later: list[tuple[float, int, Any, Any, Any]] = []

    def offer(left: int, held_back: bool = False) -> None:
        if parts[left] is not None and parts[following[left]] is not None:
            pair = parts[left], parts[following[left]]
            merge = rule(*pair)
            if merge is not None:
                heapq.heappush(later if held_back else agenda, (merge[0], left, *pair, merge[1]))

    for left in range(len(symbols) - 1):
        offer(left)
    while agenda:
        entry = rank, left, first, second, merged = heapq.heappop(agenda)
        right = following[left]
        changed = False
        if parts[left] != first or parts[right] != second:
            pass  # a neighbouring merge came first
        elif skip is None or not skip():
            parts[left], parts[right], changed = merged, None, True
            following[left] = following[right]
            preceding[following[left]] = left
            offer(preceding[left], in_rounds)
            offer(left, in_rounds)
        elif retry_skipped:
            later.append(entry)
        if (not agenda or agenda[0][0] != rank) if in_rounds else changed:
            while later:
                heapq.heappush(agenda, later.pop())
    return [part for part in parts if part is not None]


class WordCache(dict[Any, Any]):
    """Results of ``compute`` by word. It starts afresh when it is full, and when pickled."""

    MOST_WORDS = 100_000

    def __init__(self, compute: Callable[[Any], Any]):
        self.compute = compute

    def __missing__(self, word: Any) -> Any:
        result = self.compute(word)
        if len(self) >= self.MOST_WORDS:
            self.clear()
        if len(word) <= 40:  # longer ones seldom return
            self[word] = result
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return dict.__new__, (WordCache,), {"compute": self.compute}
