"""A user's functions over the sequences of another dataset."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from returnn_bridge.compat.children import (
    Combinator,
    epoch_samples,
    epoch_source,
    is_planned,
    make_child,
    planned_source,
    samples_in_turns,
    warn_ignored,
)
from returnn_bridge.compat.config import corpus_of
from returnn_bridge.compat.options import future_keywords
from returnn_bridge.compat.tensor_dict import Tensor, TensorDict
from returnn_bridge.core import seeds
from returnn_bridge.core.checks import function, known_keys, whole_number
from returnn_bridge.core.derived import PlanSource
from returnn_bridge.core.errors import ConfigError
from returnn_bridge.core.fields import Field
from returnn_bridge.core.plan import Plan
from returnn_bridge.core.source import Source
from returnn_bridge.core.stage import Context, ValueStage
from returnn_bridge.core.types import DATA, TAG, Sample
from returnn_bridge.pipes.chain import Chain
from returnn_bridge.planning.positions import Positions
from returnn_bridge.planning.turns import up_and_down
from returnn_bridge.sources.by_epoch import FRACTION
from returnn_bridge.sources.returnn_live import plain_value

_POSITION = "seq_idx"
_ABOUT = (TAG, _POSITION, FRACTION)


class PostprocessingDataset(Combinator):
    """``map_seq`` maps each ``TensorDict``; ``map_seq_stream`` maps an iterator of them.

    ``map_outputs`` declares the keys that come out, where they differ from the dataset's.
    """

    def __init__(
        self,
        *,
        dataset: Any,
        map_seq: Callable[..., Any] | None = None,
        map_seq_stream: Callable[..., Any] | None = None,
        map_outputs: Any = None,
        map_seq_stream_preserves_num_seqs: bool | None = None,
        buf_size: int = 1,
        num_workers: int = 0,
        **kwargs: Any,
    ):
        options = self._read_options(kwargs)
        if (map_seq is None) == (map_seq_stream is None):
            raise ConfigError("PostprocessingDataset needs one of map_seq and map_seq_stream")
        if options.seq_ordering != "default":
            raise ConfigError("set seq_ordering in the PostprocessingDataset's own dataset")
        if map_seq is not None and map_seq_stream_preserves_num_seqs is not None:
            raise ConfigError("map_seq_stream_preserves_num_seqs has no effect with map_seq")
        ignored = [name for name in options.in_use() if name != "fixed_random_seed"]
        warn_ignored("PostprocessingDataset", ignored, "set that in its dataset")
        self._function: Any = map_seq or map_seq_stream
        function("map_seq or map_seq_stream", self._function)
        self._per_sequence = map_seq is not None
        self._counted = (0, 0)
        self._keeps_count = self._per_sequence or (
            getattr(map_seq_stream, "preserves_num_seqs", False)
            if map_seq_stream_preserves_num_seqs is None
            else map_seq_stream_preserves_num_seqs
        )
        self._outputs = None if map_outputs is None else TensorDict(map_outputs).data
        workers, child = whole_number("num_workers", num_workers, 0), make_child(dataset, options)
        self._keys = [key for key in self._outputs or child.get_data_keys() if key not in _ABOUT]
        sorts = type(map_seq_stream) is LaplaceOrdering and workers <= 1 and map_outputs is None
        planned = is_planned(child) and (
            self._per_sequence
            or (sorts and epoch_source(child, 1, 0).lengths(self._function.length_key) is not None)
        )
        about = (self._function, self._keys, getattr(self._function, "num_seqs_per_bin", None))
        super().__init__([child], kwargs, *about, planned=planned, workers=workers)

    @property
    def num_seqs(self) -> int:
        if self._planned or self.epoch is None or not self._keeps_count:
            return super().num_seqs
        if not is_planned(self._children[0]):
            raise NotImplementedError(f"{self.name} knows its size only after reading")
        if self._counted[0] != self.epoch:
            self._counted = self.epoch, len(epoch_source(self._children[0], self.epoch, 0))
        return self._counted[1]

    @cached_property
    def _fields(self) -> Mapping[str, Field]:
        fields = dict(super()._fields)
        for key in fields.keys() & (self._outputs or {}).keys():
            fields[key] = replace(fields[key], classes=_classes((self._outputs or {})[key]))
        return fields

    def _owner(self, key: str) -> tuple[Any, str] | None:
        return super()._owner(key) if self._outputs is None else None

    def _epoch_source(self, epoch: int, seed: int) -> Source:
        source = epoch_source(self._children[0], epoch, seed)
        if self._per_sequence:
            return self._mapped(source, epoch, seed)
        plan = Plan.of(source)
        order = up_and_down(
            plan.lengths(self._function.length_key), self._function.num_seqs_per_bin
        )
        return PlanSource(plan.take(order))

    def _corpus_source(self, epoch: int, seed: int) -> Source:
        corpus = corpus_of(self._children[0]).for_epoch(epoch, seed)
        return self._mapped(corpus, epoch, seed) if self._per_sequence else corpus

    def _mapped(self, source: Source, epoch: int, seed: int) -> Source:
        return planned_source(Chain(source, (Positions(), self._stage(epoch))), epoch, seed)

    def _stage(self, epoch: int) -> _MapSeq:
        return _MapSeq(self._function, self._keys, self._options.seed_of(epoch))

    def _epoch_samples(self, epoch: int, seed: int) -> Iterator[Sample]:
        samples = epoch_samples(self._children[0], epoch, seed)
        numbered = ({**sample, _POSITION: number} for number, sample in enumerate(samples))
        own_seed, count = self._options.seed_of(epoch), self._workers
        own_seed = seeds.derive(seed, own_seed) % 2**32 if seed else own_seed
        if self._per_sequence:
            return self._each_mapped(numbered, epoch, own_seed)
        if not count:
            return self._through_function(numbered, epoch, own_seed)
        # RETURNN's workers each get every n-th sequence, which decides what a function sees.
        return samples_in_turns(
            [
                self._through_function(
                    itertools.islice(copy, worker, None, count),
                    epoch,
                    (own_seed * 683859 * count + 30411 * worker) % (2**32 - 1),
                )
                for worker, copy in enumerate(itertools.tee(numbered, count))
            ]
        )

    def _each_mapped(self, samples: Iterator[Sample], epoch: int, seed: int) -> Iterator[Sample]:
        stage, context = self._stage(epoch), Context(pass_epoch=epoch)
        for sample in samples:
            result = stage.process(sample, seeds.generator(seed, sample[_POSITION]), context)
            yield {**result, FRACTION: sample[FRACTION]}

    def _through_function(
        self, samples: Iterator[Sample], epoch: int, seed: int
    ) -> Iterator[Sample]:
        rng = np.random.RandomState(seed)
        results = self._function(map(_tensors, samples), epoch=epoch, rng=rng, **future_keywords())
        for number, result in enumerate(results):
            sample = _sample(result, self._keys, f"seq-{number}")
            fraction = result.data[FRACTION].raw_tensor if FRACTION in result.data else None
            yield {**sample, FRACTION: -1.0 if fraction is None else float(fraction)}


@dataclass
class _MapSeq(ValueStage):
    function: Callable[..., Any]
    keys: Sequence[str]
    seed: int

    is_random = True

    def process(self, item: Sample, rng: Any, context: Context) -> Sample:
        given = {key: value for key, value in item.items() if key not in ("epoch", "num_seqs")}
        random = np.random.RandomState(seeds.derive(self.seed, rng.integers(2**32)) % 2**32)
        place = {"epoch": context.pass_epoch, "seq_idx": int(item[_POSITION])}
        result = self.function(_tensors(given), rng=random, **place, **future_keywords())
        return _sample(result, self.keys, item[TAG])


def _tensors(sample: Sample) -> TensorDict:
    arrays = {key: np.asarray(value) for key, value in sample.items()}
    arrays[_POSITION] = arrays[_POSITION].astype(np.int32)
    arrays[FRACTION] = arrays[FRACTION].astype(np.float32)
    tensors = TensorDict()
    for key, array in arrays.items():
        dtype = "string" if array.dtype.kind == "U" else array.dtype.name
        tensors.data[key] = Tensor(key, dtype=dtype, raw_tensor=array)
    return tensors


def _sample(result: Any, keys: Sequence[str], tag: str) -> Sample:
    tensors = getattr(result, "data", None)
    if not isinstance(tensors, Mapping):
        raise ConfigError(f"a postprocessing function must give a TensorDict, not {result!r:.80}")
    arrays = {key: t.raw_tensor for key, t in tensors.items() if t.raw_tensor is not None}
    known_keys("the result of postprocessing (map_outputs declares its keys)", keys, arrays)
    for key in arrays.keys() - {*keys, *_ABOUT}:
        warnings.warn(f"postprocessing leaves out {key!r}, as map_outputs lacks it", stacklevel=2)
    sample = {key: plain_value(arrays[key]) for key in keys}
    return {**sample, TAG: str(plain_value(arrays.get(TAG, tag)))}


def _classes(declared: Any) -> int | None:
    if getattr(declared, "sparse_dim", None) is not None:
        return getattr(declared.sparse_dim, "dimension", declared.sparse_dim)
    return getattr(declared, "dim", None) if getattr(declared, "sparse", False) else None


class LaplaceOrdering:
    """A ``map_seq_stream`` that sorts successive blocks by length, up and then down."""

    preserves_num_seqs = True

    def __init__(self, num_seqs_per_bin: int, length_key: str = DATA):
        self.num_seqs_per_bin = whole_number("num_seqs_per_bin", num_seqs_per_bin)
        self.length_key = length_key

    def __call__(self, iterator: Iterator[Any], **kwargs: Any) -> Iterator[Any]:
        iterator = iter(iterator)
        while pair := list(itertools.islice(iterator, 2 * self.num_seqs_per_bin)):
            known_keys("LaplaceOrdering's length_key", [self.length_key], pair[0].data)
            lengths = np.array([len(item.data[self.length_key].raw_tensor) for item in pair])
            fractions = [item.data.get(FRACTION) for item in pair]
            order = up_and_down(lengths, self.num_seqs_per_bin)
            for position, fraction in zip(order, fractions, strict=True):
                if fraction is not None:
                    pair[position].data[FRACTION] = fraction
                yield pair[position]


class Sequential:
    """Several ``map_seq`` functions, or several ``map_seq_stream`` ones, one after another."""

    def __init__(self, *postprocessing_funcs: Callable[..., Any]):
        self.funcs = [function("each step of Sequential", step) for step in postprocessing_funcs]

    def __call__(self, arg: Any, **kwargs: Any) -> Any:
        for step in self.funcs:
            arg = step(arg, **kwargs)
        return arg

    @property
    def preserves_num_seqs(self) -> bool:
        return all(getattr(step, "preserves_num_seqs", False) for step in self.funcs)
