"""How a workload is declared, timed and reported."""

from __future__ import annotations

import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Run:
    """What a workload gets: a folder for its data, and a place for its figures."""

    folder: Path
    scale: float
    passes: int
    peer_passes: int
    figures: list[dict[str, Any]] = field(default_factory=list)

    def scaled(self, size: int) -> int:
        return max(int(size * self.scale), 1)

    def time(self, name: str, one_pass: Callable[[], object], *, peer: bool = False) -> float:
        """The median seconds of ``one_pass``, each time with an empty index cache."""
        seconds = []
        for _ in range(self.peer_passes if peer else self.passes):
            with tempfile.TemporaryDirectory() as cache:
                os.environ["RETURNN_BRIDGE_CACHE"] = cache
                gc.collect()
                start = time.perf_counter()
                one_pass()
                seconds.append(time.perf_counter() - start)
        return self.report(name, statistics.median(seconds), "s")

    def report(
        self,
        name: str,
        value: float,
        unit: str = "x",
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> float:
        """Record a figure, with its target if it has one."""
        self.figures.append(
            {"name": name, "value": value, "unit": unit, "at_least": at_least, "at_most": at_most}
        )
        return value

    def made(self, name: str, write: Callable[[Path], object]) -> Path:
        """The path ``name`` in the data folder, written by ``write`` unless it was before."""
        path, mark = self.folder / name, self.folder / f".{name}.complete"
        if not mark.exists():
            write(path)
            mark.touch()
        return path


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    cores: int
    measure: Callable[[Run], None]


WORKLOADS: dict[str, Workload] = {}


def workload(name: str, title: str, *, cores: int = 1) -> Callable[[Callable[[Run], None]], Any]:
    """Register a workload. It runs in a process of its own, pinned to ``cores`` cores."""

    def register(measure: Callable[[Run], None]) -> Callable[[Run], None]:
        WORKLOADS[name] = Workload(name, title, cores, measure)
        return measure

    return register


def drain(items: Iterable[object]) -> int:
    """Iterate to the end, and say how many items there were."""
    return sum(1 for _ in items)
