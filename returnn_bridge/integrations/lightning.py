"""A Lightning DataModule whose checkpoints resume at the very batch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from returnn_bridge import opening
from returnn_bridge.core.checks import alternatives, call_with_options, import_extra
from returnn_bridge.core.errors import ConfigError
from returnn_bridge.loading.loader import Loader
from returnn_bridge.pipes.datapipe import Pipe
from returnn_bridge.pipes.surroundings import is_distributed

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule
else:
    LightningDataModule = import_extra("lightning.pytorch", "lightning").LightningDataModule

__all__ = ["DataModule"]

_VERSION = 1


class DataModule(LightningDataModule):
    """Each split is a pipe, a function that returns one, or a mapping that describes one.

    A mapping has ``"dataset"`` (what ``rb.pipe`` takes), and optionally ``"options"`` for
    ``rb.pipe``, ``"stages"`` (a list of method names or ``{method: arguments}``) and options of
    ``rb.Loader``. ``loader_options`` apply to all splits. Evaluation repeats and drops nothing.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        **loader_options: Any,
    ):
        super().__init__()
        given = {"train": train, "val": val, "test": test, "predict": predict}
        self._splits = {name: split for name, split in given.items() if split is not None}
        if not self._splits:
            raise ConfigError("DataModule needs at least one of train, val, test and predict")
        self._options = loader_options
        self._loaders: dict[str, Loader] = {}
        self._training: _Training | None = None
        self._loaded: dict[str, Any] | None = None

    def train_dataloader(self) -> Any:
        if self._training is None:
            self._training = _Training(self._loader("train"), self)
        trainer = self.trainer
        # Lightning cuts every epoch at the length that it saw last, and ours vary.
        if trainer is not None and self._training.is_sized():
            trainer.reload_dataloaders_every_n_epochs = 1
        if trainer is not None and _resumes_after_last_batch(trainer):
            # It resets its batch count only if that reaches the *next* epoch's length.
            progress: Any = trainer.fit_loop.epoch_loop.batch_progress
            progress.current.completed = math.inf
        return self._training

    def val_dataloader(self) -> Any:
        return self._evaluation("val") if "val" in self._splits else []

    def test_dataloader(self) -> Any:
        return self._evaluation("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation("predict")

    def teardown(self, stage: str) -> None:
        for loader in self._loaders.values():
            loader.close()

    def state_dict(self) -> dict[str, Any]:
        own = self._loaded if self._training is None else self._training.consumed_state()
        if own is None:
            return {}
        states = [own]
        # Lightning keeps only the first rank's checkpoint.
        if own["rank"] is not None and is_distributed():
            states *= dist.get_world_size()
            dist.all_gather_object(states, own)
        return {"version": _VERSION, "train": states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("version") != _VERSION:
            raise ConfigError(f"this is not a version {_VERSION} state of the DataModule")
        states = state_dict["train"]
        self._loaded = states[(dist.get_rank() if is_distributed() else 0) % len(states)]
        self._training = None

    def _evaluation(self, name: str) -> _Evaluation:
        return _Evaluation(self._loader(name))

    def _loader(self, name: str) -> Loader:
        if name not in self._splits:
            raise ConfigError(f"this DataModule has no {name} split; pass {name}=")
        if name not in self._loaders:
            pipe, own = _pipe_and_options(name, self._splits[name])
            options = {**self._options, **({} if name == "train" else {"uneven": "keep"}), **own}
            self._loaders[name] = call_with_options(f"the {name} split", Loader, pipe, **options)
        return self._loaders[name]


class _Evaluation:
    """The same epoch each time, so that scores compare. Hides the state from Lightning."""

    def __init__(self, loader: Loader):
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        self._loader.set_epoch(1)
        return iter(self._loader)

    def __len__(self) -> int:
        self._loader.set_epoch(1)
        return len(self._loader)


class _Training:
    """Follows the trainer's epoch, and knows the state after the batch that it trains on."""

    def __init__(self, loader: Loader, module: DataModule):
        self._loader, self._module = loader, module
        self._is_sized: bool | None = None
        #: Without a length Lightning fetches one batch ahead; this is the state before that one.
        self._before_fetched: dict[str, Any] | None = None
        self._has_started = False

    def is_sized(self) -> bool:
        if self._is_sized is None:
            try:
                self._is_sized = len(self) >= 0
            except TypeError:
                self._is_sized = False
        return self._is_sized

    def __len__(self) -> int:
        if self._is_sized is False:
            raise TypeError("the length of this pipe is not known before reading")
        if not self._has_started or self._loader.epoch != self._epoch():
            self._go_to_epoch()
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._has_started = False
        return self._batches()

    def consumed_state(self) -> dict[str, Any]:
        return self._before_fetched or self._loader.state_dict()

    def _batches(self) -> Iterator[Any]:
        looks_ahead = not self.is_sized()
        self._go_to_epoch()
        self._has_started = True
        before = self._loader.state_dict() if looks_ahead else None
        for batch in self._loader:
            self._before_fetched = before
            before = self._loader.state_dict() if looks_ahead else None
            yield batch
        self._before_fetched = None

    def _epoch(self) -> int:
        trainer = self._module.trainer
        if trainer is None:
            return self._loader.epoch
        # On a resume, current_epoch is still that of the checkpoint while Lightning fetches.
        epochs = trainer.fit_loop.epoch_progress.current
        moves_on = _resumes_after_last_batch(trainer) and epochs.processed < epochs.started
        return int(epochs.processed) + 1 + moves_on

    def _go_to_epoch(self) -> None:
        epoch, loaded = self._epoch(), self._module._loaded
        if loaded is not None:
            self._loader.load_state_dict(loaded)
            if loaded["epoch"] < epoch or self._module.trainer is None:
                self._module._loaded = None
            if self._module.trainer is None:
                return
        self._loader.set_epoch(epoch)


def _resumes_after_last_batch(trainer: Any) -> bool:
    """Whether the checkpoint being restored was saved as an epoch's last batch ended."""
    batches = trainer.fit_loop.epoch_loop.batch_progress
    at_batch_end = batches.total.completed < batches.total.processed
    return bool(trainer.fit_loop.restarting and batches.is_last_batch and at_batch_end)


def _pipe_and_options(name: str, split: Any) -> tuple[Pipe, dict[str, Any]]:
    if callable(split) and not isinstance(split, Pipe):
        split = split()
    if isinstance(split, Pipe):
        return split, {}
    if not isinstance(split, Mapping) or "dataset" not in split:
        raise ConfigError(f"{name}= must be a pipe or a mapping with 'dataset', not {split!r:.100}")
    options = _plain(split)
    pipe = opening.pipe(options.pop("dataset"), **options.pop("options", {}))
    for stage in options.pop("stages", ()):
        for method, arguments in ({stage: {}} if isinstance(stage, str) else stage).items():
            pipe = _with_stage(pipe, method, arguments)
    return pipe, options


def _with_stage(pipe: Pipe, method: str, arguments: Any) -> Pipe:
    families = [base for base in Pipe.__mro__ if base.__module__.startswith("returnn_bridge.")]
    known = sorted({name for base in families for name in vars(base) if name[0] != "_"})
    if method not in known:
        raise ConfigError(f"there is no stage {method!r}; {alternatives(method, known)}")
    if arguments is None or isinstance(arguments, dict):
        return call_with_options(f"{method}()", getattr(pipe, method), **(arguments or {}))
    result: Pipe = getattr(pipe, method)(arguments)
    return result


def _plain(value: Any) -> Any:
    """Dicts and lists in place of a configuration library's containers."""
    if isinstance(value, Mapping):
        return {key: _plain(entry) for key, entry in value.items()}
    if type(value).__name__ == "ListConfig":
        return [_plain(entry) for entry in value]
    return value
