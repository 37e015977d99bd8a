"""The arithmetic of drawing from sources: shares, cycles and even interleaving."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from returnn_bridge.core import seeds as hashing
from returnn_bridge.core.errors import ConfigError
from returnn_bridge.core.types import IntArray

#: What sizes and shares count.
MEASURES = ("sequences", "tokens")
MAX_DRAWS = 1 << 31


def exact(number: float | Fraction) -> Fraction:
    """The number as it was meant, so that 0.29 of 100 is 29 and a third of 3 is 1."""
    simple = Fraction(number if isinstance(number, Fraction) else float(number))
    near = simple.limit_denominator(10**9)
    return near if abs(near - simple) <= abs(simple) / 10**14 else simple


def shares_of(weights: Sequence[float | Fraction]) -> list[Fraction]:
    values = [exact(weight) for weight in weights]
    total = sum(values)
    return [value / total for value in values]


def apportion(total: int, weights: Sequence[float | Fraction]) -> list[int]:
    """Whole numbers that sum to ``total``, by largest remainder; ties go to the earlier."""
    quotas = [total * share for share in shares_of(weights)]
    counts = [int(quota) for quota in quotas]
    by_remainder = sorted(range(len(quotas)), key=lambda at: counts[at] - quotas[at])
    for at in by_remainder[: total - sum(counts)]:
        counts[at] += 1
    return counts


def check_draws(count: int) -> None:
    if count > MAX_DRAWS:
        raise ConfigError(
            f"an epoch cannot draw {count} sequences from one source, only {MAX_DRAWS}; "
            "if the size counts tokens, pass by='tokens', or else use more epochs"
        )


def draw_cycling(
    size: int, costs: IntArray | None, begin: int, end: int, seed: int | None
) -> tuple[IntArray, IntArray]:
    """A stretch of the endless cycle over ``size`` items: each draw's item and cycle number.

    Draws are those that finish after ``begin`` and by ``end``, counted in ``costs`` (None: one
    each), so consecutive stretches neither share nor miss one. With a ``seed``, each cycle has
    an order of its own.
    """
    total = size if costs is None else int(costs.sum())
    if end <= begin or not total:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    check_draws((end - begin) * size // total)
    first = begin // total
    orders = _cycle_orders(size, np.arange(first, -(-end // total)), seed)

    def draws_within(budget: int) -> int:
        cycle, rest = divmod(budget - first * total, total)
        if costs is not None and rest:
            rest = int(np.searchsorted(np.cumsum(costs[orders[cycle]]), rest, side="right"))
        return cycle * size + rest

    start, stop = draws_within(begin), draws_within(end)
    return orders.reshape(-1)[start:stop], first + np.arange(start, stop) // size


def interleaving(costs: Sequence[IntArray]) -> IntArray:
    """An order of the lists' joined items in which every list advances at an even pace."""
    middles = [(np.cumsum(own) - own / 2) / max(int(own.sum()), 1) for own in costs]
    return np.argsort(np.concatenate(middles), kind="stable")


def _cycle_orders(size: int, cycles: IntArray, seed: int | None) -> IntArray:
    items = np.arange(size)
    if seed is None:
        return np.broadcast_to(items, (len(cycles), size))
    # Sorting hashes orders a million short cycles as quickly as one long one.
    return np.argsort(hashing.combine(items, hashing.combine(cycles, seed)[:, None]), axis=1)
