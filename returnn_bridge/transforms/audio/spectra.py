"""Short-time spectra and what derives from them, by librosa's conventions. Time comes first."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from returnn_bridge.core.types import Array, IntArray

#: Frames that a delta looks at.
DELTA_WIDTH = 9
# Frames are transformed in blocks of this many samples, which stay in the processor's cache.
_BLOCK_SAMPLES = 120_000
_BANDS_PER_PRODUCT = 16
# Slaney's mel scale is linear up to 1 kHz and logarithmic above.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27


@dataclass(frozen=True)
class Framing:
    """Frames of ``size`` samples every ``hop``, with a Hann window of ``window`` in the middle."""

    size: int
    window: int
    hop: int
    center: bool = True

    def count(self, samples: IntArray) -> IntArray:
        margins = self.size // 2 * 2 if self.center else 0
        return np.maximum(1 + (samples + margins - self.size) // self.hop, 0)

    def frames(self, audio: Array) -> Array:
        """A read-only ``[frames, size]`` view of the audio, padded with zeros if centred."""
        shape = (int(self.count(np.asarray(len(audio)))), self.size)
        margin = np.zeros(self.size // 2 if self.center else 0, audio.dtype)
        audio = np.concatenate([margin, audio, margin])
        strides = (self.hop * audio.itemsize, audio.itemsize)
        return np.ndarray(shape, audio.dtype, audio.data.toreadonly(), strides=strides)

    def weights(self, dtype: np.dtype[np.floating]) -> Array:
        return _hann(self.size, self.window, dtype)

    def spectra(self, frames: Array) -> Iterator[tuple[slice, Array]]:
        """The magnitude spectra of :meth:`frames`, block by block, with the rows of each block."""
        weights = _block_of_weights(self, frames.dtype)
        for begin in range(0, len(frames), len(weights)):
            rows = slice(begin, begin + len(weights))
            windowed = frames[rows].copy()
            windowed *= weights[: len(windowed)]  # one flat loop, where broadcasting has one a row
            yield rows, np.abs(np.fft.rfft(windowed, norm="forward"))


def magnitudes(audio: Array, framing: Framing) -> Array:
    return np.concatenate([spectrum for _, spectrum in framing.spectra(framing.frames(audio))])


def mel_power(
    audio: Array, rate: int, framing: Framing, bands: int, fmin: float, fmax: float | None
) -> Array:
    """The power in each of ``bands`` triangular mel filters of equal area."""
    frames = framing.frames(audio)
    result = np.empty((len(frames), bands), audio.dtype)
    filters = _mel_filters(rate, framing.size, bands, fmin, fmax or rate / 2, audio.dtype)
    for rows, spectrum in framing.spectra(frames):
        power = np.square(spectrum, out=spectrum)
        for bins, group, weights in filters:
            np.matmul(power[:, bins], weights, out=result[rows, group])
    return result


def decibels(power: Array) -> Array:
    """``10 log10(power)``, at most 80 dB below its peak."""
    levels = 10 * np.log10(np.maximum(power, 1e-10))
    return np.maximum(levels, levels.max() - 80)


def cepstra(levels: Array, count: int) -> Array:
    """The first ``count`` coefficients of the orthonormal DCT-II of each frame."""
    return levels @ _cosines(levels.shape[1], count, levels.dtype)


def frame_rms(audio: Array, framing: Framing) -> Array:
    frames = framing.frames(audio)
    return np.sqrt(np.einsum("ij,ij->i", frames, frames) / framing.size)


def delta(features: Array, order: int) -> Array:
    """The Savitzky-Golay derivative along time, from at least ``DELTA_WIDTH`` frames."""
    reach, inner = DELTA_WIDTH // 2, len(features) - DELTA_WIDTH + 1
    powers = np.arange(-reach, reach + 1.0)[:, None] ** np.arange(order + 1)
    taps = (np.linalg.pinv(powers)[order] * math.factorial(order)).tolist()
    middle = sum(tap * features[at : at + inner] for at, tap in enumerate(taps))
    # The highest derivative of a polynomial is constant, so the fit at each end repeats.
    return np.pad(middle, [(reach, reach)] + [(0, 0)] * (features.ndim - 1), mode="edge")


@lru_cache(maxsize=32)
def _hann(size: int, window: int, dtype: np.dtype[np.floating]) -> Array:
    before = (size - window) // 2
    return np.pad(np.hanning(window + 1)[:-1], (before, size - window - before)).astype(dtype)


@lru_cache(maxsize=32)
def _block_of_weights(framing: Framing, dtype: np.dtype[np.floating]) -> Array:
    # NumPy computes in single precision only when it also scales; the window undoes that.
    weights = framing.weights(dtype) * framing.size
    return np.tile(weights, (max(_BLOCK_SAMPLES // framing.size, 1), 1))


@lru_cache(maxsize=32)
def _cosines(bands: int, count: int, dtype: np.dtype[np.floating]) -> Array:
    basis = np.cos(np.outer(np.arange(bands) + 0.5, np.arange(count)) * np.pi / bands)
    basis[:, 0] /= math.sqrt(2)
    return (basis * math.sqrt(2 / bands)).astype(dtype)


@lru_cache(maxsize=32)
def _mel_filters(
    rate: int, size: int, bands: int, fmin: float, fmax: float, dtype: np.dtype[np.floating]
) -> list[tuple[slice, slice, Array]]:
    """The filter matrix as blocks (bins, bands, weights), since nearly all of it is zero."""
    mels = np.linspace(_to_mel(fmin), _to_mel(fmax), bands + 2)
    above = _KNEE_HZ * np.exp(_LOG_STEP * (mels - _KNEE_MEL))
    edges = np.where(mels < _KNEE_MEL, mels * _KNEE_HZ / _KNEE_MEL, above)
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(size, 1 / rate)[:, None]
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    matrix = (np.maximum(triangles, 0) * 2 / (high - low)).astype(dtype)
    blocks = []
    for first in range(0, bands, _BANDS_PER_PRODUCT):
        group = slice(first, first + _BANDS_PER_PRODUCT)
        used = np.flatnonzero(matrix[:, group].any(axis=1))
        bins = slice(used[0], used[-1] + 1) if len(used) else slice(0, 1)
        blocks.append((bins, group, matrix[bins, group].copy()))
    return blocks


def _to_mel(hertz: float) -> float:
    if hertz < _KNEE_HZ:
        return hertz * _KNEE_MEL / _KNEE_HZ
    return _KNEE_MEL + math.log(hertz / _KNEE_HZ) / _LOG_STEP
