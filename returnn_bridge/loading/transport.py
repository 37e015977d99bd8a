"""Sending results from a worker process in the cheapest way for their size.

Small arrays travel inside the pickle. Large ones are written to one of a few shared files that
are used again and again, so no batch pays for new shared memory or holds a descriptor.
"""

from __future__ import annotations

import copyreg
import io
import os
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

from returnn_bridge.pipes.shared_file import FileAddress, SharedFile

_INLINE_BYTES = 1 << 15


class Packet(NamedTuple):
    pickled: bytes
    #: The sizes of the arrays that lie end to end in the slot.
    sizes: list[int]

    @property
    def total_bytes(self) -> int:
        return len(self.pickled) + sum(self.sizes)


def send(value: Any, slot: FileAddress) -> Packet:
    large: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes <= _INLINE_BYTES:
            return True
        large.append(buffer.raw())
        return False

    output = io.BytesIO()
    pickler = pickle.Pickler(output, protocol=5, buffer_callback=stays_inside)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
    pickler.dump(value)
    if large:
        with slot.open() as descriptor:
            offset = SharedFile.HEADER
            for rest in large:
                while len(rest):
                    written = os.pwrite(descriptor, rest, offset)
                    rest, offset = rest[written:], offset + written
    return Packet(output.getvalue(), [view.nbytes for view in large])


def receive(packet: Packet, slot: SharedFile) -> Any:
    buffers = [np.empty(size, np.uint8).data for size in packet.sizes]
    offset = SharedFile.HEADER
    for rest in buffers:
        while len(rest):
            read = os.preadv(slot.file.fileno(), [rest], offset)
            if not read:
                raise EOFError("a worker's result is cut short")
            rest, offset = rest[read:], offset + read
    return pickle.loads(packet.pickled, buffers=buffers)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    try:
        if tensor.dtype == torch.bfloat16:
            return _as_bfloat16, (tensor.view(torch.int16).numpy(),)
        return torch.from_numpy, (tensor.numpy(),)
    except (TypeError, RuntimeError):  # sparse, quantised, on a device or part of a graph
        return tensor.__reduce_ex__(5)


def _as_bfloat16(bits: Any) -> torch.Tensor:
    return torch.from_numpy(bits).view(torch.bfloat16)
