"""What RETURNN's iterable pipes have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from returnn_bridge.core.stage import BaseStage
from returnn_bridge.core.types import Sample
from returnn_bridge.pipes.chain import Chain
from returnn_bridge.pipes.datapipe import Pipe
from returnn_bridge.pipes.epochs import Passes
from returnn_bridge.pipes.objects import open_object
from returnn_bridge.sources.in_memory import open_in_memory


class EpochListener:
    """Tells the user's objects in this process which epoch has begun. No copy inherits it."""

    def __init__(self, tell: Callable[[int], object] | None = None):
        self.tell = tell

    def __reduce__(self) -> tuple[Any, ...]:
        return EpochListener, ()


class ReturnnPipe(Pipe):
    """A pipe whose samples are as RETURNN gives them: scalars and strings are 0-d arrays."""

    def __init__(
        self, chain: Chain, passes: Passes | None = None, listener: EpochListener | None = None
    ):
        super().__init__(chain, passes)
        self._listener = listener or EpochListener()

    def _continue(self, dataset: Any, *stages: BaseStage) -> None:
        """Become ``dataset``, a pipe or any other iterable of samples, with further stages."""
        if not isinstance(dataset, Pipe):
            source = open_in_memory(dataset)
            dataset = Pipe(Chain(open_object(dataset) if source is None else source))
        listener = dataset._listener if isinstance(dataset, ReturnnPipe) else None
        ReturnnPipe.__init__(self, dataset._chain.then(*stages), dataset._passes.fresh(), listener)

    def _begin_pass(self) -> int:
        epoch = super()._begin_pass()
        if self._listener.tell is not None:
            self._listener.tell(epoch)
        return epoch

    def _items(self) -> Iterator[Any]:
        for item in super()._items():
            if isinstance(item, list):
                yield [_with_arrays(sample) for sample in item]
            else:
                yield _with_arrays(item)


def _with_arrays(sample: Sample) -> Sample:
    if not isinstance(sample, dict):
        return sample
    return {k: np.array(v) if isinstance(v, str | np.generic) else v for k, v in sample.items()}
