"""Each row's place in its epoch, as the further keys that RETURNN's samples have."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from returnn_bridge.core.plan import Plan
from returnn_bridge.core.stage import Context, Stage, Unfinished

POSITION_KEYS = ("seq_idx", "epoch", "num_seqs", "complete_frac")


@dataclass(frozen=True)
class Positions(Stage):
    """After reading, the epoch's size is not known: ``num_seqs`` and ``complete_frac`` are -1."""

    #: In place of the pass's epoch.
    epoch: int | None = None

    def length_keys(self) -> Sequence[str]:
        return ()

    @property
    def window_size(self) -> None:
        return None

    def apply(self, plan: Plan, context: Context) -> Plan | Unfinished:
        size, known = len(plan), context.window is None
        fraction = np.arange(1, size + 1) / max(size, 1) if known else np.full(size, -1)
        done = plan.with_extras(
            seq_idx=np.arange(context.note, context.note + size),
            epoch=np.broadcast_to(np.int64(self.epoch or context.pass_epoch), size),
            num_seqs=np.broadcast_to(np.int64(size if known else -1), size),
            complete_frac=fraction.astype(np.float32),
        )
        if context.final:
            return done
        return Unfinished(done, np.zeros(0, np.int64), context.note + size)
