"""Reading a Lightning trainer's counters, and correcting them after it restored a checkpoint."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any


def batches_trained(trainer: Any) -> int:
    """Over all epochs. It leaves out a batch that was fetched ahead, or whose step failed."""
    return 0 if trainer is None else int(_batches(trainer).total.processed)


def epoch_to_train(trainer: Any) -> int:
    # On a resume, current_epoch is still that of the checkpoint while Lightning fetches.
    epochs = trainer.fit_loop.epoch_progress.current
    moves_on = _resumes_after_last_batch(trainer) and epochs.processed < epochs.started
    return int(epochs.processed) + 1 + moves_on


def correct_restored(trainer: Any, state: Mapping[str, Any]) -> None:
    """Make the trainer go on where the loader's ``state`` does."""
    loop, batches = trainer.fit_loop, _batches(trainer)
    epochs = loop.epoch_progress
    if _resumes_after_last_batch(trainer):
        # It resets its batch count only if that reaches the *next* epoch's length.
        batches.current.completed = math.inf
    elif epochs.current.processed == epochs.current.started:
        if batches.is_last_batch or state["finished"] or not state["steps"]:
            # With max_steps it would carry the finished epoch's counts into the next.
            if loop.restarting:
                batches.reset_on_run()
                for tracker in (epochs.current, epochs.total):
                    tracker.completed = tracker.processed
        elif epochs.current.processed == state["epoch"]:
            # It counts an epoch as done in which max_steps, max_time or should_stop ended the fit.
            for tracker in (epochs.current, epochs.total):
                tracker.processed = tracker.completed = tracker.started - 1
            loop.restarting = True
    # After a step that failed, these would stay one ahead and confuse every later resume.
    batches.total.ready = batches.total.started = batches.total.processed


def _batches(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.batch_progress


def _resumes_after_last_batch(trainer: Any) -> bool:
    """Whether the checkpoint being restored was saved as an epoch's last batch ended."""
    batches = _batches(trainer)
    at_batch_end = batches.total.completed < batches.total.processed
    return bool(trainer.fit_loop.restarting and batches.is_last_batch and at_batch_end)
