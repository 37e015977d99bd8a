"""From a file in any format of libsndfile to samples, noticing what libsndfile passes over."""

from __future__ import annotations

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
_LONGEST_OGG_PAGE = 1 << 16
_MOST_FRAMES_PER_PAGE = 1 << 20
_SETTLING_SECONDS = 2
# Beyond this, a header's word is not enough to reserve memory.
_FRAMES_PER_READ = 1 << 24

#: How many bytes of each end :func:`vorbis_header` needs: mostly the smaller tail is enough.
VORBIS_HEAD_BYTES = 64
VORBIS_TAIL_BYTES = (8192, _LONGEST_OGG_PAGE)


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
    if len(head) < 44 or head[:4] != b"OggS" or head[28:35] != b"\x01vorbis":
        return None
    frames = _closing_granule(head, tail) or 0
    channels, rate = struct.unpack_from("<BI", head, 39)
    return Header(frames, rate, channels) if frames > 0 and rate and channels else None


def _closing_granule(head: bytes, tail: bytes) -> int | None:
    """The time on the last Ogg page, if that page is whole and ends the file's first stream."""
    last = tail.rfind(b"OggS\0", 0, len(tail) - _OGG_PAGE.size + 5)
    if last < 0:
        return None
    _, _, flags, granule, serial, _, _, segments = _OGG_PAGE.unpack_from(tail, last)
    table = last + _OGG_PAGE.size
    whole = table + segments + sum(tail[table : table + segments]) <= len(tail)
    closes = flags & _OGG_END_OF_STREAM and serial == _OGG_PAGE.unpack_from(head)[4]
    return granule if whole and closes else None


def decode(
    encoded: Encoded, span: tuple[float, float] | None = None, space: Array | None = None
) -> tuple[Array, int]:
    """Float32 samples as ``[time, channels]``, and their rate.

    ``span`` is in seconds. The samples go into ``space`` if that has just their shape.
    """
    with _opened(encoded) as reader:
        exact = _states_its_length(reader, encoded)
        start, stop = 0, reader.frames
        if span is not None:
            start, stop = frames_of_span(span, reader.frames, reader.samplerate)
        entry = _entry_before(start, reader)
        if entry:
            reader.seek(entry)
        if space is not None and entry == start and space.shape == (stop - start, reader.channels):
            samples = reader.read(out=space)
        else:
            samples = _read(reader, stop - entry)[start - entry :]
        if exact and len(samples) < stop - start:
            raise DataError(
                f"the audio is cut short or damaged: {len(samples)} of {stop - start} samples read"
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
        file = _in_memory(encoded) if isinstance(encoded, bytes) else os.fsencode(encoded)
        with _Reader(file) as reader:
            if _is_cut_short(reader, encoded):
                chained = ", or is an Ogg of several streams" * (reader.format == "OGG")
                raise DataError(f"the audio is cut short{chained}")
            if not reader.frames:
                raise DataError("the audio is empty")
            yield reader
    except soundfile.LibsndfileError as error:
        reason = error.error_string.rstrip(".") or "it is cut short or damaged"
        raise DataError(f"the audio cannot be decoded: {reason}") from error
    except OSError as error:
        raise DataError(f"the audio cannot be read: {error.strerror}") from error


def _in_memory(content: bytes) -> int | io.BytesIO:
    """If possible a descriptor, which libsndfile reads without taking the GIL, and closes."""
    with suppress(AttributeError, OSError):
        descriptor = os.memfd_create("audio")
        with suppress(OSError):
            if os.pwrite(descriptor, content, 0) == len(content):
                return descriptor
        os.close(descriptor)
    return io.BytesIO(content)


def _is_cut_short(reader: _Reader, encoded: Encoded) -> bool:
    container = reader.format
    if container == "NIST":
        stated = _NIST_COUNT.search(_bytes_at(encoded, 0, 1024))
        return stated is not None and int(stated[1]) > reader.frames
    if container == "OGG":
        head, tail = _bytes_at(encoded, 0, _OGG_PAGE.size), _bytes_at(encoded, -_LONGEST_OGG_PAGE)
        return _closing_granule(head, tail) is None
    # One byte may be the padding of an odd size, which some writers leave out.
    return any(
        int(stated) > int(found) + 1 and not any(int(stated) in sizes for sizes in _UNKNOWN_SIZES)
        for stated, found in _SIZE_MISMATCH.findall(reader.extra_info)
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


def _bytes_at(encoded: Encoded, start: int, size: int = -1) -> bytes:
    """A negative ``start`` counts from the end."""
    with io.BytesIO(encoded) if isinstance(encoded, bytes) else open(encoded, "rb") as file:
        file.seek(start if start >= 0 else max(file.seek(0, os.SEEK_END) + start, 0))
        return file.read(size)


def _entry_before(start: int, reader: _Reader) -> int:
    """Where to seek, so that the samples from ``start`` match those of the whole file."""
    if start and reader.subtype == "VORBIS":  # a seek into the last page lands in the wrong place
        return max(min(start, reader.frames - _MOST_FRAMES_PER_PAGE), 0)
    if start and reader.format in ("OGG", "MP3"):  # Opus and MP3 depend on earlier frames
        return max(start - _SETTLING_SECONDS * reader.samplerate, 0)
    return start


def _read(reader: _Reader, frames: int) -> Array:
    parts = []
    for begin in range(0, max(frames, 1), _FRAMES_PER_READ):
        wanted = min(frames - begin, _FRAMES_PER_READ)
        parts.append(reader.read(wanted, "float32", always_2d=True))
        if len(parts[-1]) < wanted:
            break
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
