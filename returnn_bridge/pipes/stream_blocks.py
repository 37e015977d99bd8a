"""Cutting a stream into blocks of rows in memory."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from returnn_bridge.core.errors import DataError, Error
from returnn_bridge.core.plan import Plan
from returnn_bridge.core.rows import Rows, as_sample
from returnn_bridge.core.stream import Stream
from returnn_bridge.core.types import Sample
from returnn_bridge.pipes.values import in_memory

_BLOCK_ROWS = 64


def stream_blocks(
    stream: Stream, epoch: int, seed: int, rank: int, world_size: int, restart: Any
) -> Iterator[tuple[Any, Plan]]:
    """Every ``world_size``-th item from ``rank`` on; each block comes with its restart."""
    position, saved = restart or (0, None)
    if position:
        items = stream.resume(epoch, seed, position, saved and copy.deepcopy(saved["own"]))
    else:
        items = stream.items(epoch, seed)
    size = _BLOCK_ROWS * world_size
    while True:
        samples, read = _take(stream, items, position, size, rank, world_size)
        if samples:
            ids = position + rank + world_size * np.arange(len(samples))
            yield [position, saved], in_memory(Rows.from_samples(samples), ids)
        if read < size:
            return
        position, state = position + size, stream.state()
        saved = None if state is None else {"own": copy.deepcopy(state)}


def _take(
    stream: Stream, items: Iterator[Any], position: int, size: int, rank: int, world_size: int
) -> tuple[list[Sample], int]:
    samples, read = [], 0
    try:
        for item in itertools.islice(items, size):
            if read % world_size == rank:
                samples.append(_detached(as_sample(item, position + read)))
            read += 1
    except Error:
        raise
    except Exception as error:
        cause = f"{stream.describe()} raised {type(error).__name__}: {error}"
        raise DataError(cause, place=f"item {position + read}") from error
    return samples, read


def _detached(sample: Sample) -> Sample:
    """Generators often fill one buffer again and again; a block must not see that."""
    for key, value in sample.items():
        if isinstance(value, np.ndarray | list):
            sample[key] = value.copy()
        elif hasattr(value, "data_ptr"):
            sample[key] = value.clone()
    return sample
