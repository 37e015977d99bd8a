"""Stored text embeddings: a fixed length with an attention mask, and guidance dropout."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from returnn_bridge.core.checks import known_keys, probability, whole_number
from returnn_bridge.core.errors import ConfigError, DataError
from returnn_bridge.core.types import Array, Sample

__all__ = ["DropEmbedding", "PadEmbedding"]


@dataclass(frozen=True)
class PadEmbedding:
    """For ``.map``: append zero rows to ``[tokens, D]``, or keep the first ``length``.

    Adds a float32 mask that is 1 on real tokens. With ``dim``, a sample without an embedding gets
    float32 zeros of that width and an empty mask.
    """

    length: int
    key: str = "text_embedding"
    mask_key: str = "text_attention_mask"
    dim: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", whole_number("length", self.length))
        if self.dim is not None:
            object.__setattr__(self, "dim", whole_number("dim", self.dim))

    def __call__(self, sample: Sample) -> Sample:
        if self.dim is not None and _checked(sample).get(self.key) is None:
            tokens: Array = np.zeros((0, self.dim), np.float32)
        else:
            tokens = _embedding(sample, self.key)
        if tokens.ndim == 3 and len(tokens) == 1:  # stored with its batch axis
            tokens = tokens[0]
        if tokens.ndim != 2 or self.dim not in (None, tokens.shape[1]):
            wanted = f"[tokens, {self.dim or 'D'}]"
            raise DataError(f"{self.key!r} has the shape {tokens.shape}, not {wanted}")
        count = min(len(tokens), self.length)
        padded = np.zeros((self.length, tokens.shape[1]), tokens.dtype)
        padded[:count] = tokens[:count]
        mask = (np.arange(self.length) < count).astype(np.float32)
        return {**sample, self.key: padded, self.mask_key: mask}

    def describe(self) -> str:
        return repr(self)


@dataclass(frozen=True)
class DropEmbedding:
    """For ``.random_map``: with probability ``rate``, zeros of the same shape and dtype.

    The mask and all other keys stay as they are.
    """

    rate: float
    key: str = "text_embedding"

    def __post_init__(self) -> None:
        probability("rate", self.rate)

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        tokens = _embedding(sample, self.key)
        return {**sample, self.key: np.zeros_like(tokens)} if rng.random() < self.rate else sample

    def describe(self) -> str:
        return repr(self)


def _checked(sample: Sample) -> Sample:
    if not isinstance(sample, dict):
        raise ConfigError("embeddings are padded and dropped by sample; do so before batching")
    return sample


def _embedding(sample: Sample, key: str) -> Array:
    known_keys("the embedding", [key], _checked(sample))
    if not isinstance(sample[key], np.ndarray):
        raise DataError(f"{key!r} must be an array, not {sample[key]!r:.60}")
    return sample[key]
