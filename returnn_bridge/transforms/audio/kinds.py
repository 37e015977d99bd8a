"""The built-in kinds of features. The fields of each class are its ``feature_options``."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from returnn_bridge.core.checks import whole_number
from returnn_bridge.core.errors import ConfigError
from returnn_bridge.core.types import Array
from returnn_bridge.transforms.audio import spectra
from returnn_bridge.transforms.audio.spectra import Framing


@dataclass(frozen=True)
class Kind(ABC):
    """``size`` features from each window of a waveform."""

    size: int

    #: Single precision is enough where a floor hides the rounding errors of the FFT.
    precision: ClassVar[type[Any]] = np.float32

    def framing(self, window: int, hop: int) -> Framing:
        return Framing(window, window, hop)

    @abstractmethod
    def compute(self, audio: Array, rate: int, framing: Framing) -> Array: ...


class LogMel(Kind):
    def compute(self, audio: Array, rate: int, framing: Framing) -> Array:
        power = spectra.mel_power(audio, rate, framing, self.size, 0.0, None)
        return np.log(power.clip(1e-3, np.inf, out=power), out=power)


class LogLogMel(LogMel):
    # The second logarithm magnifies errors wherever the first is near zero.
    precision = np.float64

    def compute(self, audio: Array, rate: int, framing: Framing) -> Array:
        return spectra.decibels(np.square(super().compute(audio, rate, framing)))


class LinearSpectrogram(Kind):
    def framing(self, window: int, hop: int) -> Framing:
        if 2 * self.size < window:
            raise ConfigError(
                f"linear_spectrogram needs num_feature_filters of at least {-(-window // 2)} "
                f"for a window of {window} samples, not {self.size}; raise it or lower window_len"
            )
        return Framing(2 * self.size, window, hop)

    def compute(self, audio: Array, rate: int, framing: Framing) -> Array:
        return spectra.magnitudes(audio, framing)[:, 1:]


@dataclass(frozen=True)
class _MelRange(Kind):
    fmin: float = 0.0
    fmax: float | None = None
    center: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.fmin < (self.fmax or np.inf):
            raise ConfigError(f"fmin={self.fmin!r} must lie from 0 to below fmax={self.fmax!r}")

    def framing(self, window: int, hop: int) -> Framing:
        return Framing(window, window, hop, bool(self.center))


@dataclass(frozen=True)
class DecibelMel(_MelRange):
    min_amp: float = 1e-10

    precision = np.float64

    def compute(self, audio: Array, rate: int, framing: Framing) -> Array:
        power = spectra.mel_power(audio, rate, framing, self.size, self.fmin, self.fmax)
        return 20 * np.log10(np.maximum(power, self.min_amp))


@dataclass(frozen=True)
class Mfcc(_MelRange):
    n_mels: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("n_mels (no fewer bands than num_feature_filters)", self.n_mels, self.size)

    def compute(self, audio: Array, rate: int, framing: Framing) -> Array:
        power = spectra.mel_power(audio, rate, framing, int(self.n_mels), self.fmin, self.fmax)
        coefficients = spectra.cepstra(spectra.decibels(power), self.size)
        coefficients[:, 0] = spectra.frame_rms(audio, framing)
        return coefficients


KINDS: dict[str, type[Kind]] = {
    "mfcc": Mfcc,
    "log_mel_filterbank": LogMel,
    "log_log_mel_filterbank": LogLogMel,
    "db_mel_filterbank": DecibelMel,
    "linear_spectrogram": LinearSpectrogram,
}
