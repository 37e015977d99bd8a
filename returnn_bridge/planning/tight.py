"""Ordering and batching at once, for the least padding and equal work on all ranks.

Rows are points whose coordinates are their lengths. They are cut into strips along the longest
key; each strip is sorted by the other keys and batched greedily, so a batch is a small tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from returnn_bridge.core.arrays import offsets_of
from returnn_bridge.core.errors import ConfigError
from returnn_bridge.core.plan import Plan
from returnn_bridge.core.stage import Context
from returnn_bridge.core.types import IntArray
from returnn_bridge.planning.batching import Batch
from returnn_bridge.planning.limits import per_key
from returnn_bridge.planning.orderings import stable_order
from returnn_bridge.planning.shuffling import Shuffle

# Lengths count as up to this much longer, so that batches differ between epochs without ties.
_JITTER = 0.01
_WIDEST_STRIP = 1 << 18


@dataclass(frozen=True)
class TightBatches(Batch):
    window: int = 16384

    def length_keys(self) -> None:
        return None

    def named_keys(self) -> Sequence[str]:
        return super().length_keys() or ()

    @property
    def window_size(self) -> int:
        return self.window

    def split_at_reading(self) -> tuple[Shuffle, TightBatches]:
        return Shuffle(), self

    def apply(self, plan: Plan, context: Context) -> Plan:
        if not len(plan):
            return plan.batch(np.zeros(1, np.int64))
        keys = plan.sequence_keys()
        if not keys:
            raise ConfigError(
                f"tight_batches() needs a key with a time axis, not only {list(plan.source.fields)}"
            )
        rng = context.rng()
        plan = plan.take_groups(rng.permutation(len(plan) // plan.unit))
        plan = plan.take_groups(self._tiled_order(plan, keys, rng))
        bounds = self.bounds(plan, context)
        width = context.world_size if context.window is None else 1
        lengths = [plan.lengths(key) for key in keys]
        bounds = _fill_last_step(bounds, lengths, width, plan.unit)
        order = _steps_of_like_cost(_padded_sizes(bounds, lengths), width, rng)
        return replace(plan.batch(bounds).take_groups(order), step_batches=width, local=False)

    def _tiled_order(self, plan: Plan, keys: Sequence[str], rng: np.random.Generator) -> IntArray:
        lengths = {key: plan.lengths(key)[:: plan.unit] for key in keys}
        main = max(keys, key=lambda key: float(np.std(lengths[key][:100_000])))
        first = _jittered(lengths[main], rng)
        order = stable_order(first)
        if len(keys) == 1:
            return order
        first = first[order]
        second = _jittered(sum(lengths[k].astype(np.int64) for k in keys if k != main), rng)[order]
        budgets = per_key("max_padded", self.max_padded, plan).items()
        begin, descending = 0, False
        while begin < len(order):
            near = order[begin : begin + 64]
            fitting = [limit / plan.unit / max(lengths[k][near].mean(), 1) for k, limit in budgets]
            per_batch = max(min([*fitting, (self.max_seqs or len(plan)) / plan.unit]), 1)
            ahead = slice(begin, begin + _WIDEST_STRIP)
            end = begin + _strip_size(first[ahead], second[ahead], per_batch)
            within = stable_order(second[begin:end])
            # Strips run up and down in turn, so the batch that spans two of them stays small.
            order[begin:end] = order[begin:end][within[::-1] if descending else within]
            begin, descending = end, not descending
        return order


def _jittered(lengths: IntArray, rng: np.random.Generator) -> IntArray:
    noise = rng.random(len(lengths), np.float32)
    noise *= _JITTER
    noise *= lengths
    return lengths + noise.astype(lengths.dtype)


def _strip_size(first: IntArray, second: IntArray, per_batch: float) -> int:
    """How many of the next rows, sorted by ``first``, make the strip with the least padding.

    A wide strip pads the first key up to its longest; a narrow one has few batches to share the
    range of the second.
    """
    reach = int(per_batch * 16)
    while True:
        head, other = first[:reach].astype(np.int64), second[:reach]
        count = np.arange(1, len(head) + 1)
        spread = np.maximum.accumulate(other) - np.minimum.accumulate(other) + 1
        padding = head - np.cumsum(head) / count + spread * per_batch / (2 * count)
        least = min(int(per_batch), len(head)) - 1
        best = least + int(padding[least:].argmin()) + 1
        if best * 2 <= reach or reach >= len(first):
            return best
        reach *= 4


def _padded_sizes(bounds: IntArray, lengths: Sequence[IntArray]) -> IntArray:
    longest = sum(np.maximum.reduceat(own, bounds[:-1]).astype(np.int64) for own in lengths)
    return longest * np.diff(bounds)


def _fill_last_step(
    bounds: IntArray, lengths: Sequence[IntArray], width: int, unit: int
) -> IntArray:
    """Halve the most padded batches until there are whole steps, before they are grouped."""
    while missing := -(len(bounds) - 1) % width:
        sizes = np.diff(bounds) // unit
        frames = sum(np.diff(offsets_of(own)[bounds]) for own in lengths)
        worst = np.argsort(frames - _padded_sizes(bounds, lengths), kind="stable")
        chosen = worst[sizes[worst] > 1][:missing]
        if not len(chosen):
            break
        bounds = np.sort(np.append(bounds, bounds[chosen] + sizes[chosen] // 2 * unit))
    return bounds


def _steps_of_like_cost(costs: IntArray, width: int, rng: np.random.Generator) -> IntArray:
    by_cost = np.argsort(-costs, kind="stable")
    whole = len(costs) - len(costs) % width
    steps = rng.permuted(by_cost[:whole].reshape(-1, width), axis=1)
    return np.concatenate([steps[rng.permutation(len(steps))].ravel(), by_cost[whole:]])
