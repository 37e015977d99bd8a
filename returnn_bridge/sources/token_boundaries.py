"""Where the documents of a token file begin and end: by a scan, or from a sidecar."""

from __future__ import annotations

import gzip
import io
import os
import zlib

import numpy as np

from returnn_bridge.core.errors import DataError
from returnn_bridge.core.frames import Frames
from returnn_bridge.core.types import IntArray
from returnn_bridge.sources.remote_file import RemoteFile
from returnn_bridge.sources.stored_file import StoredFile
from returnn_bridge.transforms.literals.text import MAX_FILE_BYTES, decode_text, read_bytes

SIDECAR_SUFFIX = ".csv.gz"

# Small enough to stay in the processor's cache; a remote request should bring more.
_SCAN_TOKENS = 1 << 18
_REMOTE_SCAN_TOKENS = 1 << 23
_NUMBER = r'\s*"?(?P<{}>[0-9]{{1,18}})"?\s*'
_SIDECAR_LINE = f"^{_NUMBER.format('start')}[,;\t]{_NUMBER.format('end')}(?:[,;\t].*)?$"


def sidecar_path(path: str) -> str:
    """``x.csv.gz`` for ``x.npy``."""
    return os.path.splitext(path)[0] + SIDECAR_SUFFIX


def scan_ends(tokens: Frames, eos: int, bos: int | None, remote: bool = False) -> IntArray:
    """The position after each ``eos``; with ``bos``, only where that or the file's end follows."""
    step = _REMOTE_SCAN_TOKENS if remote else _SCAN_TOKENS
    buffer = np.empty(min(step + 1, len(tokens)), tokens.dtype)
    found = [np.zeros(0, np.int64)]
    for begin in range(0, len(tokens), step):
        ids = buffer[: len(tokens) - begin]
        tokens.copy_runs(np.array([begin]), np.array([len(ids)]), ids, np.zeros(1, np.int64))
        ends = np.flatnonzero(ids[:step] == eos) + 1
        if bos is not None:
            ends = ends[(ids.take(ends, mode="clip") == bos) | (begin + ends == len(tokens))]
        found.append(begin + ends)
    return np.concatenate(found)


def read_sidecar(file: StoredFile, tokens: int) -> tuple[IntArray, IntArray]:
    """The starts and ends in the lines ``start,end[,anything]``, checked against the file."""
    import pyarrow as pa
    import pyarrow.compute as pc

    text = decode_text(_unpacked(file), file.path)
    lines = pc.split_pattern_regex(pa.array([text], pa.large_string()), "\r\n?|\n").flatten()
    filled = pc.match_substring_regex(lines, r'[^\s,;"]')
    numbers = np.flatnonzero(filled.to_numpy(zero_copy_only=False))
    parsed = pc.extract_regex(lines.filter(filled), _SIDECAR_LINE)

    def refuse_first(wrong: IntArray, cause: str) -> None:
        for line in numbers[wrong][:1].tolist():
            cause = f"{lines[line].as_py()[:60]!r} {cause}"
            raise DataError(cause, file=file.path, place=f"line {line + 1}")

    refuse_first(
        parsed.is_null().to_numpy(zero_copy_only=False),
        "does not begin with the token offsets start,end; a sidecar has no header or comments",
    )
    starts, ends = (parsed.field(name).cast(pa.int64()).to_numpy() for name in ("start", "end"))
    advice = "; if the sidecar is stale, write it again or pass documents='scan'"
    refuse_first(ends > tokens, f"reaches past the {tokens} tokens of its file{advice}")
    refuse_first(ends < starts, "ends before it starts")
    refuse_first(starts < np.append(0, ends)[:-1], "starts before the document above it ends")
    if tokens and not len(starts):
        raise DataError(f"lists no documents{advice}", file=file.path)
    return starts, ends


def _unpacked(file: StoredFile) -> bytes:
    if not isinstance(file, RemoteFile):
        return read_bytes(file.path)
    content = file.read_whole()
    try:
        if content.startswith(b"\x1f\x8b"):  # some servers unpack it on the way
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_FILE_BYTES + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"is truncated or damaged ({error})", file=file.path) from error
    if len(content) > MAX_FILE_BYTES:
        raise DataError(f"holds more than the limit of {MAX_FILE_BYTES >> 20} MiB", file=file.path)
    return content
