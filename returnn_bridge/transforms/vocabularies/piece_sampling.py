"""SentencePiece's subword sampling, drawn from our own seeds.

The library's generator gives other numbers in each process, whatever its seed. So the library
only makes the best segmentation, which settles normalisation, unknowns, bytes and user-defined
symbols; the ordinary pieces of each word are then cut anew here.
"""

from __future__ import annotations

import bisect
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from returnn_bridge.core.errors import ConfigError
from returnn_bridge.transforms.vocabularies.merging import WordCache, merge_symbols

Draw = Callable[[], float]

_SPACE = "\u2581"
# Numbers in sentencepiece_model.proto.
_PIECES, _TRAINER_SPEC, _PIECE_TYPE, _MODEL_TYPE = 1, 2, 3, 3
_NORMAL, _UNIGRAM, _BPE = 1, 1, 2


class PieceSampler(ABC):
    def __init__(self, processor: Any, ordinary: Sequence[int], alpha: float):
        self.alpha = alpha
        self.pieces = {number: processor.id_to_piece(number) for number in ordinary}
        self.entries = {piece: (processor.get_score(n), n) for n, piece in self.pieces.items()}
        # Words are independent unless a piece can span two of them.
        self._by_word = not any(_SPACE in piece[1:] for piece in self.entries)

    def resample(self, best: Sequence[int], draw: Draw) -> list[int]:
        ids: list[int] = []
        word = ""
        for number in best:
            piece = self.pieces.get(number)
            if word and (piece is None or (self._by_word and piece[0] == _SPACE)):
                ids += self.sample(word, draw)
                word = ""
            if piece is None:
                ids.append(number)
            else:
                word += piece
        return ids + self.sample(word, draw) if word else ids

    @abstractmethod
    def sample(self, word: str, draw: Draw) -> list[int]: ...


class UnigramSampler(PieceSampler):
    """Draws each segmentation in proportion to its probability to the power ``alpha``."""

    def __init__(self, processor: Any, ordinary: Sequence[int], alpha: float):
        super().__init__(processor, ordinary, alpha)
        self._longest = max(map(len, self.entries), default=1)
        self._lattices = WordCache(self._lattice)

    def sample(self, word: str, draw: Draw) -> list[int]:
        lattice, ids, at = self._lattices[word], [], 0
        while at < len(word):
            bounds, steps = lattice[at]
            number, at = steps[bisect.bisect(bounds, draw())] if bounds else steps[0]
            ids.append(number)
        return ids

    def _lattice(self, word: str) -> list[Any]:
        """For each place, the cumulative chances of the pieces there, and their ids and ends."""
        lattice: list[Any] = [None] * len(word)
        log_mass = {len(word): 0.0}  # of all ways from a place to the end
        for start in reversed(range(len(word))):
            steps, scores = [], []
            for end in range(start + 1, min(start + self._longest, len(word)) + 1):
                entry = self.entries.get(word[start:end])
                if entry is not None and end in log_mass:
                    steps.append((entry[1], end))
                    scores.append(self.alpha * entry[0] + log_mass[end])
            if steps:
                bounds, log_mass[start] = cumulative_chances(scores)
                lattice[start] = bounds, tuple(steps)
        return lattice


class DropoutSampler(PieceSampler):
    """Leaves out each merge of a BPE model with probability ``alpha``."""

    def sample(self, word: str, draw: Draw) -> list[int]:
        pieces = merge_symbols(word, self._merge_of, lambda: draw() < self.alpha)
        if not all(piece in self.entries for piece in pieces):  # a character without a piece
            pieces = merge_symbols(word, self._merge_of)
        return [self.entries[piece][1] for piece in pieces]

    def _merge_of(self, left: str, right: str) -> tuple[float, str] | None:
        entry = self.entries.get(left + right)
        return None if entry is None else (-entry[0], left + right)


class BestListSampler:
    """Draws from the ``count`` best segmentations of a unigram model."""

    def __init__(self, processor: Any, count: int, alpha: float):
        self.count = count
        self.alpha = alpha
        self.scores = [processor.get_score(number) for number in range(len(processor))]

    def choose(self, processor: Any, text: str, draw: Draw) -> list[int]:
        best: list[list[int]] = processor.nbest_encode_as_ids(text, self.count) or [[]]
        scores = [self.alpha * sum(self.scores[number] for number in ids) for ids in best]
        return best[bisect.bisect(cumulative_chances(scores)[0], draw())]


def cumulative_chances(log_weights: Sequence[float]) -> tuple[tuple[float, ...], float]:
    """The bounds between the choices on [0, 1), and the logarithm of the total weight."""
    top = max(log_weights)
    *sums, total = itertools.accumulate(math.exp(weight - top) for weight in log_weights)
    return tuple(part / total for part in sums), top + math.log(total)


def sampler_for(
    processor: Any, model: bytes, nbest_size: int, alpha: float
) -> PieceSampler | BestListSampler:
    # The Python API tells neither the model's type nor which pieces are user-defined.
    piece_types, model_type = [], _UNIGRAM
    for number, value in _fields(model):
        if number == _PIECES:
            piece_types.append(dict(_fields(value)).get(_PIECE_TYPE, _NORMAL))
        elif number == _TRAINER_SPEC:
            model_type = dict(_fields(value)).get(_MODEL_TYPE, _UNIGRAM)
    ordinary = [number for number, kind in enumerate(piece_types) if kind == _NORMAL]
    if model_type == _BPE:
        if alpha > 1:
            raise ConfigError(f"alpha={alpha} is the dropout of a BPE model; choose from 0 to 1")
        return DropoutSampler(processor, ordinary, alpha)
    if model_type != _UNIGRAM:
        raise ConfigError("enable_sampling needs a unigram or BPE model; leave it out")
    if nbest_size in (0, 1) or nbest_size > 512:
        raise ConfigError(
            f"enable_sampling needs nbest_size=-1 (all) or from 2 to 512, not {nbest_size}"
        )
    if nbest_size > 1:
        return BestListSampler(processor, nbest_size, alpha)
    return UnigramSampler(processor, ordinary, alpha)


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Number and value of each field of a protocol buffer that SentencePiece has accepted."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        size = {1: 8, 5: 4}.get(key & 7)
        if size is None:
            size, at = _varint(message, at)
        if key & 7 == 0:
            yield key >> 3, size
        else:
            yield key >> 3, message[at : at + size]
            at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1
