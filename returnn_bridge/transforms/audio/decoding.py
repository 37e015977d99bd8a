"""From a file in any format of libsndfile to samples, noticing what libsndfile passes over."""

from __future__ import annotations

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np
import soundfile

from returnn_bridge.core.checks import import_extra
from returnn_bridge.core.errors import DataError
from returnn_bridge.core.types import Array

#: A path, or the content of a file.
Encoded: TypeAlias = str | bytes

# libsndfile reads a file that was cut short as a shorter one, and tells only its log.
_SIZE_MISMATCH = re.compile(
    r"^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)", re.M
)
# What writers that cannot seek put in place of the size.
_UNKNOWN_SIZES = (range(0x7F000000, 0x80000030), range(0xFFFFF000, 0x100000000))
_NIST_COUNT = re.compile(rb"sample_count -i (\d+)")
_OGG_PAGE = struct.Struct("<4sBBqIIIB")
_OGG_END_OF_STREAM = 4
# Beyond this, a header's word is not enough to reserve memory.
_FRAMES_PER_READ = 1 << 24

#: How many bytes of each end :func:`vorbis_header` needs. Encoders keep pages far shorter.
VORBIS_HEAD_BYTES = 64
VORBIS_TAIL_BYTES = 8192


class Header(NamedTuple):
    frames: int
    rate: int
    channels: int


class _Reader(soundfile.SoundFile):
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after each read, which makes the decoder start over.
        return False


def read_header(encoded: Encoded) -> Header:
    """What :func:`decode` will find, mostly without decoding."""
    with _opened(encoded) as reader:
        exact = _states_its_length(reader, encoded)
        frames = reader.frames if exact else len(_read(reader, reader.frames))
        return Header(frames, reader.samplerate, reader.channels)


def vorbis_header(head: bytes, tail: bytes) -> Header | None:
    """The header that the first and last page of Ogg Vorbis suggest; None for anything else.

    This skips the decoder's costly setup. It counts too many frames in a stream that does not
    start at time zero, so the caller needs a second witness.
    """
    last = tail.rfind(b"OggS\0", 0, len(tail) - _OGG_PAGE.size + 5)
    if last < 0 or len(head) < 44 or head[:4] != b"OggS" or head[28:35] != b"\x01vorbis":
        return None
    _, _, flags, frames, serial, _, _, segments = _OGG_PAGE.unpack_from(tail, last)
    table = last + _OGG_PAGE.size
    whole = table + segments + sum(tail[table : table + segments]) == len(tail)
    if not (whole and flags & _OGG_END_OF_STREAM and serial == _OGG_PAGE.unpack_from(head)[4]):
        return None
    channels, rate = struct.unpack_from("<BI", head, 39)
    return Header(frames, rate, channels) if frames > 0 and rate and channels else None


def decode(encoded: Encoded, span: tuple[float, float] | None = None) -> tuple[Array, int]:
    """Float32 samples as ``[time, channels]``, and their rate. ``span`` is in seconds."""
    with _opened(encoded) as reader:
        exact = _states_its_length(reader, encoded)
        start, stop = 0, reader.frames
        if span is not None:
            start, stop = frames_of_span(span, reader.frames, reader.samplerate)
        if start and reader.format == "MP3":  # its seeks are not exact to the sample
            samples = _read(reader, stop)[start:]
        else:
            if start:
                reader.seek(start)
            samples = _read(reader, stop - start)
        if exact and len(samples) < stop - start:
            raise DataError(
                f"the audio is cut short or damaged: {len(samples)} of {stop - start} samples decode"
            )
        if not len(samples):
            raise DataError("the audio is empty")
        if reader.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(samples).all():
            raise DataError("the audio holds NaN or infinite samples")
        return samples, reader.samplerate


def frames_of_span(span: tuple[float, float], frames: int, rate: int) -> tuple[int, int]:
    """Start and stop of a span in seconds. It may end up to half a second late, as in Kaldi."""
    begin, end = span
    seconds = frames / rate
    if begin >= seconds or seconds + 0.5 < end < np.inf:
        raise DataError(
            f"the segment from {begin:g} to {end:g} s leaves the {seconds:g} s of audio"
        )
    return round(begin * rate), round(min(end * rate, frames))


def resampled_length(frames: Array | int, rate: Array | int, new_rate: int) -> Array | int:
    return -(-frames * new_rate // rate)


def resample(samples: Array, rate: int, new_rate: int) -> Array:
    """``[time, channels]`` at another rate, with exactly :func:`resampled_length` frames."""
    if rate == new_rate:
        return samples
    result = import_extra("soxr", "audio").resample(samples, rate, new_rate)
    length = int(resampled_length(len(samples), rate, new_rate))
    return np.pad(result[:length], ((0, max(length - len(result), 0)), (0, 0)))


@contextmanager
def _opened(encoded: Encoded) -> Iterator[_Reader]:
    try:
        if not (len(encoded) if isinstance(encoded, bytes) else os.path.getsize(encoded)):
            raise DataError("the audio file is empty")
        file = io.BytesIO(encoded) if isinstance(encoded, bytes) else os.fsencode(encoded)
        with _Reader(file) as reader:
            if _is_cut_short(reader, encoded):
                raise DataError("the audio is cut short: the file ends before the recording does")
            if not reader.frames:
                raise DataError("the audio is empty")
            yield reader
    except soundfile.LibsndfileError as error:
        reason = error.error_string.rstrip(".") or "it is cut short or damaged"
        raise DataError(f"the audio cannot be decoded: {reason}") from error
    except OSError as error:
        raise DataError(f"the audio cannot be read: {error.strerror}") from error


def _is_cut_short(reader: _Reader, encoded: Encoded) -> bool:
    if reader.format == "NIST":
        stated = _NIST_COUNT.search(_bytes_at(encoded, 0, 1024))
        return stated is not None and int(stated[1]) > reader.frames
    log = reader.extra_info
    if reader.format == "OGG":
        return "lacks an end-of-stream" in log or reader.frames >= 1 << 62
    # One byte may be the padding of an odd size, which some writers leave out.
    return any(
        int(stated) > int(found) + 1 and not any(int(stated) in sizes for sizes in _UNKNOWN_SIZES)
        for stated, found in _SIZE_MISMATCH.findall(log)
    )


def _states_its_length(reader: _Reader, encoded: Encoded) -> bool:
    """False for an MP3 file without a frame count, whose length libsndfile only estimates."""
    if reader.format != "MP3":
        return True
    head, tag_bytes = _bytes_at(encoded, 0, 10), 0
    if head.startswith(b"ID3"):
        tag_bytes = 10 + sum(byte << 7 * at for at, byte in enumerate(reversed(head[6:])))
    first_frame = _bytes_at(encoded, tag_bytes, 48)
    # Decoders look for the count right behind the side information, which has these sizes.
    channel_bytes = (9, 17) if reader.samplerate < 32000 else (17, 32)
    at = 4 + channel_bytes[reader.channels - 1]
    return first_frame[at : at + 4] in (b"Xing", b"Info")


def _bytes_at(encoded: Encoded, start: int, size: int) -> bytes:
    if isinstance(encoded, bytes):
        return encoded[start : start + size]
    with open(encoded, "rb") as file:
        file.seek(start)
        return file.read(size)


def _read(reader: _Reader, frames: int) -> Array:
    parts = []
    for begin in range(0, max(frames, 1), _FRAMES_PER_READ):
        wanted = min(frames - begin, _FRAMES_PER_READ)
        parts.append(reader.read(wanted, "float32", always_2d=True))
        if len(parts[-1]) < wanted:
            break
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
