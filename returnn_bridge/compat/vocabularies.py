"""RETURNN's vocabulary classes: its names and methods on our vocabularies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from returnn_bridge.core.ragged import Ragged
from returnn_bridge.core.seeds import derive
from returnn_bridge.core.types import IntArray
from returnn_bridge.transforms.vocabularies import base, byte_pairs, lookup
from returnn_bridge.transforms.vocabularies.hugging_face import HuggingFaceVocabulary
from returnn_bridge.transforms.vocabularies.sentence_pieces import SentencePieceModel
from returnn_bridge.transforms.vocabularies.specs import RETURNN_CLASSES, from_returnn_dict


class _ReturnnMethods(base.Vocabulary):
    _seed = 0
    _calls = 0

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:  # a fingerprint cannot see a user's code
            cls.is_cacheable = False

    @classmethod
    def create_vocab(cls, **options: Any) -> Any:
        return from_returnn_dict(options, {name: globals()[name] for name in RETURNN_CLASSES})

    @classmethod
    def create_vocab_dict_from_labels(cls, labels: Sequence[str]) -> dict[str, int]:
        return {label: number for number, label in enumerate(labels)}

    @classmethod
    def create_vocab_from_labels(cls, labels: Sequence[str], **options: Any) -> Vocabulary:
        options.setdefault("unknown_label", None)
        return Vocabulary(labels=labels, **options)

    @property
    def num_labels(self) -> int:
        return self.size

    @cached_property
    def vocab(self) -> dict[str, int]:
        if isinstance(self, lookup.Words):
            return self.table.ids
        return self.create_vocab_dict_from_labels(self.labels)

    @property
    def unknown_label(self) -> str | None:
        return None if self.unknown_id is None else self.labels[self.unknown_id]

    unknown_label_id = property(lambda self: self.unknown_id)
    bos_label_id = property(lambda self: self.bos_id)
    eos_label_id = property(lambda self: self.eos_id)
    pad_label_id = property(lambda self: self.pad_id)

    def set_random_seed(self, seed: int) -> None:
        """Restart the draws of :meth:`get_seq`. Pipes draw from each row's own seed instead."""
        self._seed, self._calls = seed, 0

    def get_seq(self, sentence: str) -> list[int]:
        self._calls += 1
        seeds = np.array([derive(self._seed, self._calls)], np.uint64) if self.is_random else None
        return list(super().encode([sentence], seeds).joined().tolist())  # type: ignore[safe-super]

    def encode(self, texts: Sequence[str], seeds: IntArray | None = None) -> Ragged:
        if type(self).get_seq is _ReturnnMethods.get_seq:
            return super().encode(texts, seeds)  # type: ignore[safe-super]
        rows = []
        for row, text in enumerate(base.as_texts(texts)):
            self.set_random_seed(0 if seeds is None else int(seeds[row]))
            try:
                rows.append(self.get_seq(text))
            except base.EncodingError as error:
                raise base.EncodingError(error.cause, row) from None
        return base.ragged_ids(rows)

    def get_seq_indices(self, seq: Iterable[str]) -> list[int]:
        if self.unknown_id is None:
            return [self.vocab[label] for label in seq]
        return [self.vocab.get(label, self.unknown_id) for label in seq]

    def get_seq_labels(self, seq: Iterable[int]) -> str:
        if isinstance(self, lookup.Characters | lookup.Bytes | HuggingFaceVocabulary):
            return self.decode(seq)
        return " ".join(self.labels[number] for number in self.checked_ids(seq))

    def is_id_valid(self, idx: int) -> bool:
        return 0 <= idx < self.size

    def id_to_label(self, idx: int, default: Any = KeyError) -> Any:
        if self.is_id_valid(idx):
            return self.labels[idx]
        if default is KeyError:
            raise KeyError(f"the id {idx} is outside the {self.size} labels")
        return default

    def label_to_id(self, label: str, default: Any = KeyError) -> Any:
        return self.vocab[label] if default is KeyError else self.vocab.get(label, default)

    def to_id(self, label: Any, default: Any = KeyError, allow_none: bool = False) -> Any:
        if label is None and allow_none:
            return None
        if isinstance(label, str):
            return self.label_to_id(label, default)
        return label if self.is_id_valid(label) else self.id_to_label(label, default)


class Vocabulary(_ReturnnMethods, lookup.Words):
    """Words between whitespace."""


class CharacterTargets(_ReturnnMethods, lookup.Characters):
    """Characters."""


class Utf8ByteTargets(_ReturnnMethods, lookup.Bytes):
    """The bytes of UTF-8."""


class BytePairEncoding(_ReturnnMethods, byte_pairs.BytePairs):
    """The subwords of subword-nmt."""


class SamplingBytePairEncoding(_ReturnnMethods, byte_pairs.SampledBytePairs):
    """Subwords drawn from the vocabulary alone."""


class SentencePieces(_ReturnnMethods, SentencePieceModel):
    """A SentencePiece model."""

    @property
    def sp(self) -> Any:
        return self.processor


class HuggingFaceTokenizer(_ReturnnMethods, HuggingFaceVocabulary):
    """A Hugging Face tokenizer."""
