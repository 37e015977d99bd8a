"""Running a job's tasks in the threads of ``torchdata.nodes``."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
from torchdata.nodes import BaseNode, ParallelMapper

from returnn_bridge.core.plan import Plan
from returnn_bridge.loading.failures import Failure
from returnn_bridge.pipes.jobs import Job, Made


def run_in_threads(
    count: int, prefetch: int, job: Job, tasks: Iterable[range | Plan]
) -> Generator[Made, None, None]:
    """The threads run at most ``prefetch`` tasks each ahead; torchdata allows up to two."""
    source = _Tasks(iter(tasks), count * prefetch)

    def work(task: range | Plan | Failure) -> list[Made] | Failure:
        if isinstance(task, Failure) or source.stopped:
            return task if isinstance(task, Failure) else []
        try:
            return list(job.run(task))
        except BaseException as error:  # even sys.exit() must not end a thread unnoticed
            return Failure(error)

    torch_threads = torch.get_num_threads()
    mapper = ParallelMapper(source, work, count, method="thread", snapshot_frequency=0)
    try:
        for result in mapper:
            source.room.release()
            # torchdata's threads set this to one, which would slow the training down.
            if torch.get_num_threads() != torch_threads:
                torch.set_num_threads(torch_threads)
            if isinstance(result, Failure):
                raise result.error
            yield from result
    finally:
        source.stop()
        del mapper  # joins the threads
        torch.set_num_threads(torch_threads)


class _Tasks(BaseNode[Any]):
    def __init__(self, tasks: Iterator[range | Plan], ahead: int):
        super().__init__()
        self._tasks = tasks
        self.room = threading.Semaphore(ahead)
        self.stopped = False

    def stop(self) -> None:
        self.stopped = True
        self.room.release()

    def next(self) -> range | Plan | Failure:
        self.room.acquire()
        if self.stopped:
            raise StopIteration
        try:
            return next(self._tasks)
        except StopIteration:
            raise
        except BaseException as error:
            return Failure(error)

    def get_state(self) -> dict[str, Any]:
        return {}
