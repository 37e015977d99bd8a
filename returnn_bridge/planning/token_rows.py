"""What the stages that count or cut tokens share."""

from __future__ import annotations

import numpy as np

from returnn_bridge.core.errors import ConfigError, DataError, sequence
from returnn_bridge.core.plan import Plan
from returnn_bridge.core.spans import Spans
from returnn_bridge.core.types import IntArray


def token_lengths(plan: Plan, stage: str) -> IntArray:
    """Each row's number of tokens. All keys with a time axis are cut alike, so they must agree."""
    keys = plan.sequence_keys()
    if not keys:
        raise ConfigError(
            f"{stage}() needs token ids, but none of the keys {list(plan.source.fields)} has a "
            "time axis; open text with vocab="
        )
    lengths = plan.lengths(keys[0]).astype(np.int64, copy=False)
    for key in keys[1:]:
        other = plan.lengths(key)
        for row in np.flatnonzero(other != lengths)[:1]:
            cause = (
                f"{stage}() cuts all keys with a time axis alike, but {keys[0]!r} has length "
                f"{lengths[row]} and {key!r} has {other[row]}; open only one of them"
            )
            raise DataError(cause, place=sequence(plan.take(slice(row, row + 1)).tags()[0]))
    return lengths


def token_spans(
    plan: Plan, rows: IntArray, start: IntArray, stop: IntArray, offsets: IntArray | None = None
) -> Spans:
    """Spans that cut every key with a time axis at the same places."""
    return Spans(rows, dict.fromkeys(plan.sequence_keys(), (start, stop)), offsets)
