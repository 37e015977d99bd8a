"""Randomness as a pure function: every draw is a hash of what it belongs to."""

from __future__ import annotations

import hashlib

import numpy as np

from returnn_bridge.core.types import IntArray


def derive(*parts: int | str) -> int:
    """A 64-bit seed. Parts are separate inputs, so (1, 0) and (0, 1) are unrelated."""
    text = repr([part if isinstance(part, str) else int(part) for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def generator(*parts: int | str) -> np.random.Generator:
    return seeded(derive(*parts))


def seeded(seed: int) -> np.random.Generator:
    """The generator of a seed that is already a hash, such as a row's."""
    return np.random.Generator(np.random.PCG64(int(seed)))


def combine(values: IntArray, other: IntArray | int) -> IntArray:
    """Hash each value with ``other`` (one number, or one a value) into a uint64."""
    salt = np.atleast_1d(np.uint64(other) if isinstance(other, int) else other)
    return _scramble(_scramble(values.astype(np.uint64)) ^ salt.astype(np.uint64))


def uniform(seeds: IntArray) -> IntArray:
    """One float in [0, 1) for each hashed seed, without building generators."""
    return (seeds >> np.uint64(11)) * 2.0**-53


def _scramble(x: IntArray) -> IntArray:
    # The SplitMix64 finaliser: a bijection, so distinct rows never share a seed.
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
