"""Results on standard output, as tables or JSON, and progress on standard error."""

from __future__ import annotations

import base64
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from returnn_bridge.cli.escaping import visible

# A file or a pipe has no edge at which to wrap.
_UNLIMITED_WIDTH = 10_000


class Output:
    """Whatever is printed stays text: no markup is read, and control characters are escaped."""

    def __init__(self, as_json: bool, shows_progress: bool | None):
        self.as_json = as_json
        self._file = sys.stdout
        self._on_terminal = self._file.isatty()
        width = None if self._on_terminal else _UNLIMITED_WIDTH
        self._console = Console(file=self._file, width=width)
        self._shows_progress = sys.stderr.isatty() if shows_progress is None else shows_progress
        self._bar: progress.Progress | None = None

    @property
    def block(self) -> str:
        """The character that bars are drawn with."""
        return "#" if self._console.options.ascii_only else "█"

    def lines(self, *lines: str) -> None:
        self._write("\n".join(map(visible, lines)))

    def json(self, value: Any) -> None:
        self._write(json.dumps(_jsonable(value), allow_nan=False))

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """A header that starts with ``>`` aligns its column to the right."""
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
        for header in headers:
            title = Text(header.removeprefix(">"))
            table.add_column(
                title, justify="right" if header[:1] == ">" else "left", overflow="fold"
            )
        for row in rows:
            table.add_row(*(Text(visible(cell)) for cell in row))
        with self._console.capture() as captured:
            self._console.print(table)
        self._write("\n".join(line.rstrip() for line in captured.get().splitlines()))

    @contextmanager
    def working(self, what: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        """Show a progress bar, and yield the function that advances it."""
        if not self._shows_progress or self._bar is not None:
            yield lambda count: None
            return
        columns: list[progress.ProgressColumn] = [progress.TextColumn(what), progress.BarColumn()]
        if total is None:
            columns += [progress.TimeElapsedColumn()]
        else:
            columns += [progress.MofNCompleteColumn(), progress.TimeRemainingColumn()]
        console = Console(file=sys.stderr, soft_wrap=True)
        bar = self._bar = progress.Progress(
            *columns, console=console, transient=console.is_terminal, redirect_stdout=False
        )
        try:
            with bar:
                task = bar.add_task(what, total=total)
                yield lambda count: bar.advance(task, count)
        finally:
            self._bar = None

    def _write(self, text: str) -> None:
        encoding = self._console.encoding
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        if self._bar is not None and self._on_terminal and self._bar.console.is_terminal:
            self._bar.console.print(Text(text))
        else:
            self._file.write(text + "\n")
            self._file.flush()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def byte_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:,.{int(unit != 'B')}f} {unit}"


def _jsonable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.name in ("bfloat16", np.dtype(np.longdouble).name):
            value = value.astype(np.float64)
        kind = value.dtype.kind
        is_plain = kind in "biu" or (kind == "f" and np.isfinite(value).all())
        return value.tolist() if is_plain else _jsonable(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # "NaN" or "Infinity" as a string, which float() reads back
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _jsonable(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(member) for member in value]
    if isinstance(value, complex):
        return _jsonable({"real": value.real, "imag": value.imag})
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    return str(value)
