"""Quick looks at a file or folder, for the formats that suffix and magic do not tell apart."""

from __future__ import annotations

import contextlib
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from returnn_bridge.core.errors import DataError

RECORDS = tuple(
    suffix + packed
    for suffix in (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
    for packed in ("", ".gz")
)
AUDIO = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".sph", ".aiff", ".aif", ".au", ".caf", ".w64")
IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
VIDEO = (".mp4", ".mkv", ".webm", ".mov", ".avi")
NPY_MAGIC = b"\x93NUMPY"
_HEADERS = (NPY_MAGIC, b"PK\x03\x04", b"\x89HDF", b"PAR1", b"ARROW1", b"SP_ARC1")
#: The file with which a tokenisation job describes its output folder.
TOKEN_FOLDER_MARK = "tokens.json"

_AUDIO_CELL = re.compile(
    rb'(?i)\.(?:wav|flac|ogg|opus|mp3|sph|aiff?|caf|w64)"? *(?:[,;|\t\r\n}]|$)'
)
_OGGZIP_INDEX = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*\{")


@dataclass(frozen=True)
class Probe:
    """One file that stands for all, with what the caller asked for."""

    path: Path
    options: Mapping[str, Any]

    @cached_property
    def head(self) -> bytes:
        if not self.path.is_file():
            raise DataError("is not a regular file", file=self.path)
        try:
            with self.path.open("rb") as file:
                return file.read(4096)
        except OSError as error:
            raise DataError(f"cannot be read: {error.strerror}", file=self.path) from error

    def asks(self, *options: str) -> bool:
        return any(self.options.get(option) is not None for option in options)


def holds_tokens(probe: Probe) -> bool:
    """``dtype=`` says what a file without a header holds."""
    has_format = probe.path.name.lower().endswith(
        (".txt", ".gz", *RECORDS, *AUDIO, *IMAGES, *VIDEO)
    )
    return probe.asks("dtype") and not has_format and not probe.head.startswith(_HEADERS)


def lists_audio(probe: Probe) -> bool:
    """Whether records come with ``audio_column=``, or most of the first name an audio file."""
    name, head = probe.path.name.lower(), probe.head
    if not name.endswith(RECORDS):
        return False
    if head.startswith(b"\x1f\x8b"):
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(wbits=31).decompress(head, 4096)
    head = head.replace(b"\0", b"")  # UTF-16
    lines = [line for line in head.splitlines() if line.strip(b' ,;\t"')]
    records = head.count(b"{") if ".json" in name else len(lines) - 1
    return probe.asks("audio_column") or 2 * len(_AUDIO_CELL.findall(head)) >= max(records, 1)


def names_a_caption_list(probe: Probe) -> bool:
    head = probe.head.replace(b"\0", b"") if probe.path.suffix.lower() == ".txt" else b""
    lines = head.strip().splitlines()
    return len(lines) == 1 and b"," in lines[0] and lines[0].rstrip(b'" ').endswith(b".json")


def is_token_folder(folder: Path) -> bool:
    """What a tokenisation job writes, be it ours or theseus's."""
    has_rows = any((folder / name).is_file() for name in ("train.bin", "train.pos.bin"))
    return (folder / TOKEN_FOLDER_MARK).is_file() or (
        has_rows and (folder / "shape.json").is_file()
    )


def is_saved_dataset(folder: Path) -> bool:
    """What Hugging Face's ``save_to_disk`` writes."""
    one_split = all((folder / name).is_file() for name in ("state.json", "dataset_info.json"))
    return one_split or (folder / "dataset_dict.json").is_file()


def is_unpacked_oggzip(folder: Path) -> bool:
    index = Path(f"{folder}.txt")
    return index.is_file() and _OGGZIP_INDEX.match(Probe(index, {}).head) is not None
