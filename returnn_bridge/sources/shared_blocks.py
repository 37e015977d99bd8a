"""Decoded blocks that the worker processes of one parent share, as mapped files.

Every process that uses a folder holds a shared lock on it. A folder that nobody has locked is
rubbish, even after a kill, and whoever comes next removes it.
"""

from __future__ import annotations

import fcntl
import functools
import logging
import multiprocessing
import multiprocessing.util
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

log = logging.getLogger("returnn_bridge")

_PREFIX = "returnn_bridge-blocks-"
_IN_MEMORY = Path("/dev/shm")
_LOCKS = 1024


class SharedBlocks:
    """A folder of at most ``limit`` bytes, or one block if that is more."""

    def __init__(self, name: str, limit: int):
        _remove_unused()
        self.limit = limit
        self.folder = _home(limit) / f"{_PREFIX}{name}"
        self._usable = True
        while True:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            with suppress(FileNotFoundError):  # a sibling took it for unused
                descriptor = os.open(self.folder, os.O_RDONLY)
                fcntl.flock(descriptor, fcntl.LOCK_SH)
                if self.folder.exists() and os.path.samefile(descriptor, self.folder):
                    break
                os.close(descriptor)
        # Worker processes end without running atexit handlers.
        multiprocessing.util.Finalize(self, _leave, (descriptor,), exitpriority=0)

    @classmethod
    def of_siblings(cls, token: str, limit: int) -> SharedBlocks | None:
        """The folder for this token, or None in a process that is nobody's worker."""
        parent = multiprocessing.parent_process()
        if parent is None or not multiprocessing.current_process().daemon:
            return None
        try:
            return cls(f"{token}-{parent.pid}", limit)
        except OSError as error:
            log.warning("workers cannot share decoded blocks (%s); set TMPDIR", error)
            return None

    @contextmanager
    def claim(self, block: int, wait: bool) -> Iterator[bool]:
        """Whether this process alone may now decode the block."""
        try:
            descriptor = os.open(self.folder / f"{block % _LOCKS}.lock", os.O_CREAT | os.O_RDWR)
        except OSError as error:
            self._give_up(error)
            yield True
            return
        try:
            yield _lock(descriptor, wait)
        finally:
            os.close(descriptor)

    def load(self, name: str) -> pa.Table | None:
        try:
            with pa.memory_map(os.fspath(self._path(name))) as file:
                return pa.ipc.open_stream(file).read_all()
        except OSError:
            return None

    def touch(self, name: str) -> bool:
        """Mark a block as just used, and say whether it is still there."""
        try:
            os.utime(self._path(name))
        except OSError:
            return False
        return True

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def store(self, name: str, table: pa.Table) -> None:
        if not self._usable:
            return
        draft = self._path(name).with_suffix(".draft")
        try:
            self._make_room(table.nbytes)
            # Written, not mapped: a full disk is then an error and not a signal.
            with (
                pa.OSFile(os.fspath(draft), "wb") as file,
                pa.ipc.new_stream(file, table.schema) as writer,
            ):
                writer.write_table(table)
            draft.rename(self._path(name))
        except OSError as error:
            self._give_up(error)
            for entry in [draft, *self.folder.glob("*.arrows")]:
                entry.unlink(missing_ok=True)

    def _make_room(self, needed: int) -> None:
        entries = []
        for entry in os.scandir(self.folder):
            if not entry.name.endswith(".lock"):
                with suppress(FileNotFoundError):
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        excess = needed + sum(size for _, size, _ in entries) - self.limit
        for _, size, path in sorted(entries):
            if excess > 0 and path.endswith(".arrows"):
                Path(path).unlink(missing_ok=True)
                excess -= size

    def _give_up(self, error: OSError) -> None:
        if self._usable:
            log.warning("cannot share decoded blocks in %s (%s)", self.folder, error)
        self._usable = False

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.arrows"


@functools.cache
def clean_up_after_workers(process: int) -> None:
    """Have this process remove, when it ends, what its killed workers have left."""
    # A negative priority runs after the workers are joined.
    multiprocessing.util.Finalize(None, _remove_unused, exitpriority=-1)


def _home(limit: int) -> Path:
    # Batches travel through shared memory too, and containers often have little of it.
    if os.access(_IN_MEMORY, os.W_OK) and shutil.disk_usage(_IN_MEMORY).total >= 4 * limit:
        return _IN_MEMORY
    return Path(tempfile.gettempdir())


def _lock(descriptor: int, wait: bool) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def _leave(descriptor: int) -> None:
    os.close(descriptor)
    _remove_unused()


def _remove_unused() -> None:
    for home in (_IN_MEMORY, Path(tempfile.gettempdir())):
        for folder in home.glob(f"{_PREFIX}*"):
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    if os.fstat(descriptor).st_uid == os.getuid() and _lock(descriptor, False):
                        shutil.rmtree(folder)
                finally:
                    os.close(descriptor)
