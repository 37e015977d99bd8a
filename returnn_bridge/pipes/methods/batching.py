"""Methods that make batches."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from returnn_bridge.core.checks import one_of, whole_number
from returnn_bridge.core.errors import ConfigError
from returnn_bridge.core.stage import Stage
from returnn_bridge.core.types import DATA
from returnn_bridge.pipes.methods.base import Chainable
from returnn_bridge.planning.batching import OVERSIZE_POLICIES, Batch, Oversize
from returnn_bridge.planning.bucketing import Bucket
from returnn_bridge.planning.limits import Limit, checked_limit

if TYPE_CHECKING:
    from returnn_bridge.pipes.datapipe import Pipe


class BatchingMethods(Chainable):
    def batch(
        self,
        max_seqs: int | None = None,
        *,
        max_padded: Limit = None,
        max_total: Limit = None,
        oversize: str = "error",
        drop_last: bool = False,
        across_ranks: bool = False,
    ) -> Pipe:
        """Fill batches in the current order, each up to the first limit that it reaches.

        ``max_padded`` bounds the longest length times the number of rows, ``max_total`` the sum
        of the lengths. A row that alone breaks a budget is an ``"error"``, or is counted and
        either dropped (``"drop"``) or given a batch of its own (``"alone"``). With
        ``across_ranks``, ``max_seqs`` is the global batch, which the ranks share.
        """
        padded, total = (
            checked_limit("max_padded", max_padded),
            checked_limit("max_total", max_total),
        )
        count = None if max_seqs is None else whole_number("max_seqs", max_seqs)
        one_of("oversize", oversize, OVERSIZE_POLICIES)
        stages: list[Stage] = []
        if padded is not None or total is not None:
            if drop_last or across_ranks:
                raise ConfigError("drop_last and across_ranks need a fixed count, not a budget")
            stages.append(Oversize(oversize, padded, total))
        elif count is None:
            raise ConfigError("batch() needs max_seqs, max_padded or max_total")
        elif oversize != "error":
            raise ConfigError(f"oversize={oversize!r} has no effect without a budget")
        return self.then(*stages, Batch(count, padded, total, bool(drop_last), bool(across_ranks)))

    def bucket(
        self, buckets: Iterable[tuple[int, int]], *, key: str = DATA, oversize: str = "error"
    ) -> Pipe:
        """Batch rows of like length. Each bucket is ``(max_length, max_seqs)``.

        A row joins the smallest bucket that fits its length under ``key``; a full bucket is a
        batch. ``oversize`` is the policy for rows that fit none, as in :meth:`batch`.
        """
        try:
            pairs = [(length, count) for length, count in buckets]
        except (TypeError, ValueError):
            pairs = []
        if not pairs or len({length for length, _ in pairs}) < len(pairs):
            raise ConfigError(
                f"buckets must be (max_length, max_seqs) pairs of distinct lengths, not {buckets!r}"
            )
        ascending = sorted(
            (whole_number("a bucket's max_length", length), whole_number("its max_seqs", count))
            for length, count in pairs
        )
        policy = one_of("oversize", oversize, OVERSIZE_POLICIES)
        too_long = Oversize(policy, max_length={key: ascending[-1][0]})
        return self.then(too_long, Bucket(tuple(ascending), key))
