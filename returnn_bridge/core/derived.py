"""Sources made from other sources."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from returnn_bridge.core import seeds as hashing
from returnn_bridge.core.fields import Field
from returnn_bridge.core.fingerprints import digest
from returnn_bridge.core.plan import Plan
from returnn_bridge.core.rows import Rows
from returnn_bridge.core.source import Source
from returnn_bridge.core.types import Array, IntArray


class WrapperSource(Source):
    """The sequences of ``inner``, one for one. Subclasses override what they change."""

    def __init__(self, inner: Source):
        self.inner = inner

    @property
    def children(self) -> Sequence[Source]:
        return (self.inner,)

    def __len__(self) -> int:
        return len(self.inner)

    def read(
        self, index: IntArray, keys: Sequence[str] | None = None, seeds: IntArray | None = None
    ) -> Rows:
        return self.inner.read(index, keys, seeds)

    @property
    def fields(self) -> Mapping[str, Field]:
        return self.inner.fields

    def lengths(self, key: str) -> IntArray | None:
        return self.inner.lengths(key)

    def shapes(self, key: str) -> IntArray | None:
        return self.inner.shapes(key)

    def sort_lengths(self) -> IntArray | None:
        return self.inner.sort_lengths()

    def tags(self, index: IntArray | None = None) -> Array:
        return self.inner.tags(index)

    def blocks(self) -> IntArray | None:
        return self.inner.blocks()

    def row_ids(self, index: IntArray) -> IntArray:
        return self.inner.row_ids(index)

    def for_epoch(self, epoch: int, seed: int) -> Source:
        inner = self.inner.for_epoch(epoch, seed)
        if inner is self.inner:
            return self
        clone = copy.copy(self)
        clone.inner = inner
        return clone


class PlanSource(Source):
    """The rows of a plan as the sequences of a source."""

    def __init__(self, plan: Plan):
        self.plan = plan

    @property
    def children(self) -> Sequence[Source]:
        return (self.plan.source,)

    @property
    def counts(self) -> Mapping[str, int]:
        return self.plan.counts

    def __len__(self) -> int:
        return len(self.plan)

    def read(
        self, index: IntArray, keys: Sequence[str] | None = None, seeds: IntArray | None = None
    ) -> Rows:
        return self.rows_at(index, seeds).read(keys)

    def rows_at(self, index: IntArray, seeds: IntArray | None) -> Plan:
        """The plan of these rows. ``seeds`` set apart the copies that a later stage made."""
        plan = self.plan.take(index)
        if seeds is None:
            return plan
        return plan._with(repeat=hashing.combine(plan.row_ids(), seeds))

    @cached_property
    def fields(self) -> Mapping[str, Field]:
        extras = {key: Field.of(values.dtype.type()) for key, values in self.plan.extras.items()}
        return {**self.plan.source.fields, **extras}

    def lengths(self, key: str) -> IntArray | None:
        return self._of_rows(self.plan.source.lengths(key))

    def shapes(self, key: str) -> IntArray | None:
        return self._of_rows(self.plan.source.shapes(key))

    def sort_lengths(self) -> IntArray | None:
        return self._of_rows(self.plan.source.sort_lengths())

    def tags(self, index: IntArray | None = None) -> Array:
        return self.plan.tags() if index is None else self.plan.source.tags(self.plan.index[index])

    def row_ids(self, index: IntArray) -> IntArray:
        return self.plan.take(index).row_ids()

    def blocks(self) -> IntArray | None:
        stored = self.plan.source.blocks()
        if stored is None or np.any(np.diff(self.plan.index) < 0):
            return None
        return np.unique(np.searchsorted(self.plan.index, stored))

    def fingerprint(self) -> str:
        return digest(self.plan.source.fingerprint(), self.plan.index)

    def describe(self) -> str:
        return f"{len(self)} rows of {self.plan.source.describe()}"

    def _of_rows(self, values: IntArray | None) -> IntArray | None:
        return None if values is None else np.asarray(values)[self.plan.index]
