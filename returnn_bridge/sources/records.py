"""Records in text files: CSV, TSV, JSON Lines and JSON, plain or gzip."""

from __future__ import annotations

import gzip
import json
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from returnn_bridge.core.checks import alternatives, one_of
from returnn_bridge.core.errors import ConfigError, DataError
from returnn_bridge.core.types import IntArray, PathLike
from returnn_bridge.sources.delimited import plain_name, read_sheet
from returnn_bridge.sources.json_values import as_record, as_text, json_array, keys_of, parse_json


class Records(NamedTuple):
    """A file's records, and where each one stands."""

    table: pa.Table
    #: Each row's line, from 1. In a JSON list, which may be all one line, its number instead.
    lines: IntArray
    unit: str = "line"

    def place(self, row: int) -> str:
        """The ``place`` of a DataError about this row."""
        return f"{self.unit} {self.lines[row]}"


def read_records(
    path: PathLike,
    *,
    required: Collection[str] = (),
    optional: Collection[str] = (),
    text: Collection[str] = (),
    delimiter: str | None = None,
    decimal: str | None = None,
    quoted: bool | None = None,
    encoding: str | None = None,
) -> Records:
    """All columns of a file, in memory.

    Columns named in ``required``, ``optional`` or ``text`` are found in any letter case and get
    the caller's spelling. ``required`` ones must exist, and mark the header row. ``text`` ones are
    never read as numbers. A missing key is null, and so is an empty cell among numbers.
    """
    path = Path(path)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ConfigError(f"delimiter must be one character such as ';', not {delimiter!r}")
    one_of("decimal", decimal, (None, ".", ","))
    content = _read_text(path, encoding)
    known = [*required, *optional, *text]
    if not _is_json(path, content):
        sheet = read_sheet(content, path, required, delimiter, quoted)
        names = respelled(sheet.names, known, required, path)
        columns = [
            pa.array(sheet.columns[at], pa.large_string())
            if name in text
            else sheet.typed(at, decimal)
            for at, name in enumerate(names)
        ]
        return Records(pa.table(columns, names), np.array(sheet.lines, np.int64))
    refuse_csv_options(path, delimiter=delimiter, decimal=decimal, quoted=quoted)
    values, lines, unit = _json_values(content, path)
    records = [as_record(v, path, f"{unit} {n}") for v, n in zip(values, lines, strict=True)]
    key = None
    try:
        keys = keys_of(records) if records else list(required)
        table = {}
        for key, name in zip(keys, respelled(keys, known, required, path), strict=True):
            cells = [record.get(key) for record in records]
            table[name] = json_array([*map(as_text, cells)] if name in text else cells)
    except (ValueError, OverflowError, pa.ArrowException) as error:
        place = None if key is None else f"key {key!r}"
        raise DataError(f"cannot be read as a table: {error}", file=path, place=place) from error
    if records and not keys:
        raise DataError("its records have no keys", file=path)
    return Records(pa.table(table), np.array(lines, np.int64), unit)


def respelled(
    names: Sequence[str], known: Sequence[str], required: Collection[str], path: Path
) -> list[str]:
    """``names``, with those that differ from a ``known`` one only in style replaced by it."""
    result = list(names)
    for name in dict.fromkeys(known):
        if name in result:
            continue
        alike = [n for n in result if plain_name(n) == plain_name(name) and n not in known]
        if len(alike) > 1:
            raise DataError(f"the columns {alike} could each be {name!r}", file=path)
        if alike:
            result[result.index(alike[0])] = name
        elif name in required:
            raise DataError(f"has no column {name!r}; {alternatives(name, names)}", file=path)
    return result


def refuse_csv_options(path: Path, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ConfigError(f"{name}={value!r} has no effect on {path}; leave it out")


def _read_text(path: Path, encoding: str | None) -> str:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"cannot be read: {cause}", file=path) from error
    try:
        content = data.decode(encoding or json.detect_encoding(data))
    except LookupError as error:
        raise ConfigError(f"encoding={encoding!r} is unknown; try 'cp1252'") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        cause = (
            f"is not valid {error.encoding}; save it as UTF-8, or pass encoding='cp1252' or such"
        )
        raise DataError(cause, file=path, place=f"line {line}") from error
    if "\0" in content:
        line = content.count("\n", 0, content.index("\0")) + 1
        raise DataError("holds a zero byte, so it is not text", file=path, place=f"line {line}")
    return content.removeprefix("\ufeff")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_json(path: Path, content: str) -> bool:
    if suffix_of(path) in (".csv", ".tsv"):
        return False
    return suffix_of(path) in (".json", ".jsonl", ".ndjson") or content.lstrip()[:1] in ("{", "[")


def _json_values(content: str, path: Path) -> tuple[list[Any], Sequence[int], str]:
    lines = [(n, line) for n, line in enumerate(content.split("\n"), 1) if line.strip()]
    first = lines[0][1].strip() if lines else ""
    # Speech manifests are often JSON Lines under the suffix .json.
    one_a_line = len(lines) > 1 and first.startswith("{") and first.endswith("}")
    if one_a_line or suffix_of(path) in (".jsonl", ".ndjson"):
        return [parse_json(line, path, n) for n, line in lines], [n for n, _ in lines], "line"
    value = parse_json(content, path)
    if isinstance(value, dict) and isinstance(value.get("data"), list):
        value = value["data"]
    elif isinstance(value, dict) and len(lines) == 1:
        if not all(isinstance(item, list | dict) for item in value.values()):
            return [value], [lines[0][0]], "line"
    if not isinstance(value, list):
        cause = "must hold a list of records, alone or under the key 'data', or one record a line"
        raise DataError(cause, file=path)
    return value, range(1, len(value) + 1), "record"
