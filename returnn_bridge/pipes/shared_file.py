"""A temporary file that the processes of one machine map, under any start method."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from dataclasses import dataclass
from typing import IO


@dataclass(frozen=True)
class FileAddress:
    """How another process finds a :class:`SharedFile` while its maker keeps it."""

    path: str
    #: The file begins with these random bytes, since a path may come to mean another file.
    token: bytes

    def map(self, access: int) -> mmap.mmap:
        """Raises OSError if the file is gone."""
        mode = os.O_RDWR if access == mmap.ACCESS_WRITE else os.O_RDONLY
        if not os.path.isfile(self.path):
            raise FileNotFoundError(self.path)
        descriptor = os.open(self.path, mode)
        try:
            if os.read(descriptor, len(self.token)) != self.token:
                raise FileNotFoundError(self.path)
            return mmap.mmap(descriptor, 0, access=access)
        finally:
            os.close(descriptor)


class SharedFile:
    """Content starts at offset ``HEADER``. The file goes when this object does."""

    HEADER = 64

    def __init__(self) -> None:
        descriptor, name = tempfile.mkstemp(prefix="returnn-bridge-")
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        nameless = os.path.exists(path)
        if nameless:  # then not even a kill leaves anything behind
            os.unlink(name)
        self.file = os.fdopen(descriptor, "r+b")
        self.address = FileAddress(path if nameless else name, os.urandom(16))
        self.file.write(self.address.token.ljust(self.HEADER, b"\0"))
        weakref.finalize(self, _remove, self.file, None if nameless else name, os.getpid())


def _remove(file: IO[bytes], name: str | None, maker: int) -> None:
    file.close()
    if name is not None and os.getpid() == maker:
        os.unlink(name)
