"""Rows in memory as a source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from returnn_bridge.core.columns import ABSENT, lengths_of
from returnn_bridge.core.fields import Field
from returnn_bridge.core.fingerprints import digest
from returnn_bridge.core.ragged import Ragged
from returnn_bridge.core.rows import Rows
from returnn_bridge.core.source import Source
from returnn_bridge.core.types import Array, IntArray


class RowsSource(Source):
    """Data held in memory, and each block that stages work on after reading.

    ``ids`` are the rows' identities in the source that they were read from.
    """

    def __init__(self, rows: Rows, ids: IntArray | None = None):
        self.rows = rows
        self._ids = ids

    def __len__(self) -> int:
        return len(self.rows)

    def read(
        self, index: IntArray, keys: Sequence[str] | None = None, seeds: IntArray | None = None
    ) -> Rows:
        return self.rows.select(keys)[index]

    @cached_property
    def fields(self) -> Mapping[str, Field]:
        fields = {}
        for key, column in self.rows.columns.items():
            if isinstance(column, Ragged):
                fields[key] = Field(column.dtype.name, (None, *column.frame_shape))
            elif column.dtype.kind != "O":
                fields[key] = Field.of(column.dtype.type())
            elif lengths_of(column) is not None:
                fields[key] = Field(str(column[0].dtype), (None,) * column[0].ndim)
            else:
                texts = all(isinstance(value, str) or value is ABSENT for value in column)
                fields[key] = Field("str" if texts else "object", ())
        return fields

    def lengths(self, key: str) -> IntArray | None:
        return lengths_of(self.rows.columns[key]) if key in self.rows.columns else None

    def tags(self, index: IntArray | None = None) -> Array:
        return self.rows.tags if index is None else self.rows.tags[index]

    def row_ids(self, index: IntArray) -> IntArray:
        return index if self._ids is None else self._ids[index]

    def fingerprint(self) -> str:
        probe = self.rows[:: max(len(self) // 256, 1)].samples()
        return digest(self.rows.tags, [self.lengths(key) for key in self.rows.columns], probe)

    def describe(self) -> str:
        return "data in memory"
