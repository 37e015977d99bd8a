"""The progress bar."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from returnn_bridge.writing.token_jobs.settings import Settings

Counts = Mapping[str, int]


@contextmanager
def progress_bar(
    shown: bool | None, rows: int | None, settings: Settings
) -> Iterator[Callable[[Counts], None]]:
    """A function to call with the counts. ``shown=None`` shows the bar on a terminal only."""
    if not (sys.stderr.isatty() if shown is None else shown):
        yield lambda counts: None
        return
    from rich import progress
    from rich.console import Console

    ends = {"rows_read": rows, "samples": settings.max_samples, "tokens": settings.max_tokens}
    known = {name: end for name, end in ends.items() if end}
    columns = (*progress.Progress.get_default_columns(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=1 if known else None)

        def update(counts: Counts) -> None:
            done = max((counts[name] / end for name, end in known.items()), default=0)
            text = f"{counts['samples']:,} samples, {counts['tokens']:,} tokens"
            bar.update(task, completed=min(done, 1), description=text)

        yield update
