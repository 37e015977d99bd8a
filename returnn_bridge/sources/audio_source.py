"""Recordings as a source: decoded, checked, and turned into features."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from returnn_bridge.core import seeds as hashing
from returnn_bridge.core.arrays import group_by, offsets_of
from returnn_bridge.core.columns import Column
from returnn_bridge.core.derived import WrapperSource
from returnn_bridge.core.errors import DataError, sequence
from returnn_bridge.core.fields import Field
from returnn_bridge.core.fingerprints import digest
from returnn_bridge.core.frames import ArrayFrames, ChainedFrames, Frames
from returnn_bridge.core.ragged import Ragged
from returnn_bridge.core.rows import Rows
from returnn_bridge.core.source import Source
from returnn_bridge.core.types import DATA, Array, IntArray
from returnn_bridge.sources.audio_clips import Clips, sorting_lengths
from returnn_bridge.sources.audio_options import AudioOptions
from returnn_bridge.transforms.audio.containers import Header
from returnn_bridge.transforms.audio.decoding import decode, resample, resampled_length

log = logging.getLogger("returnn_bridge")

RATE = "sample_rate"
_SEED_SALT = hashing.derive("audio")
_LONGEST_BAD_CLIP_SECONDS = 3600


class AudioSource(WrapperSource):
    """The rows of ``inner``, each with its clip as ``data``.

    Without features, ``data`` is ``[time, channels]`` and ``sample_rate`` goes with it.
    """

    def __init__(self, inner: Source, clips: Clips, options: AudioOptions, name: str):
        super().__init__(inner)
        self.clips = clips
        self.options = options
        self.name = name
        self._own_keys = (DATA,) if options.features else (DATA, RATE)
        self._headers: IntArray | None = None
        self._first_rate: int | None = None
        self._warned_of_rates = False

    def read(
        self, index: IntArray, keys: Sequence[str] | None = None, seeds: IntArray | None = None
    ) -> Rows:
        keys = [*self._own_keys, *self._other_keys] if keys is None else keys
        others = [key for key in keys if key not in self._own_keys]
        rows = self.inner.read(index, others, seeds if self.inner.is_random else None)
        if len(others) == len(keys):
            return rows
        draws = hashing.combine(index if seeds is None else seeds, _SEED_SALT)
        clips = list(zip(index.tolist(), rows.tags.tolist(), draws.tolist(), strict=True))
        # A clip without a header must raise before a batch is sized by its listed duration.
        is_measured = self._headers is not None and self._headers[index, 0].all()
        lengths = self.lengths(DATA) if is_measured else None
        data: Column
        if lengths is None or DATA not in keys:
            decoded = [self._clip(*clip) for clip in clips]
            data, rates = self._column([a for a, _ in decoded]), np.array([r for _, r in decoded])
        else:
            frames = _PendingClips(self, clips, lengths[index])
            data = Ragged(frames, frames.offsets[:-1], lengths[index])
            rates = self._samples_and_rates[1][index]
        columns = {DATA: data, RATE: rates.astype(np.int32), **rows.columns}
        return Rows(rows.tags, columns).select(keys)

    def _column(self, arrays: Sequence[Array]) -> Column:
        lengths = np.array([len(array) for array in arrays], np.int64)
        if not arrays:
            return Ragged.from_lengths(np.zeros((0, *self._frame_shape), np.float32), lengths)
        # Chained, not joined: each clip is copied once, into the batch.
        frames = ChainedFrames([ArrayFrames(array) for array in arrays])
        return Ragged(frames, frames.offsets[:-1], lengths)

    def _clip(self, row: int, tag: str, seed: int, space: Array | None = None) -> tuple[Array, int]:
        try:
            audio, rate = decode(self.clips.encoded(row), self.clips.span(row), space)
            self._check_length(row, len(audio), rate)
            audio, new_rate = self._channels_of(audio), self.options.sample_rate or rate
            audio = resample(audio, rate, new_rate)
            features = self.options.features
            if features:
                random = (
                    np.random.RandomState(np.random.PCG64(seed)) if features.is_random else None
                )
                audio = features.extract(audio, new_rate, tag, random)
        except DataError as error:
            raise DataError(
                error.cause, file=self.clips.file_of(row), place=sequence(tag)
            ) from error
        self._note_rate(new_rate)
        return audio, new_rate

    def _check_length(self, row: int, frames: int, rate: int) -> None:
        listed = self.clips.durations[row]
        if abs(frames / rate - listed) > self.options.duration_tolerance:
            raise DataError(
                f"the audio lasts {frames / rate:g} s, but its duration is listed as {listed:g} s; "
                "correct the list, or raise duration_tolerance"
            )
        if self._headers is not None and self._headers[row, :2].tolist() != [frames, rate]:
            raise DataError(
                f"the audio has {frames} samples at {rate} Hz, but its header gave "
                f"{self._headers[row, 0]} at {self._headers[row, 1]} Hz when the epoch was planned"
            )

    def _channels_of(self, audio: Array) -> Array:
        channel, found = self.options.channel, audio.shape[1]
        if isinstance(channel, int):
            if channel >= found:
                raise DataError(f"there is no channel={channel} in audio with {found} (from 0)")
            return np.ascontiguousarray(audio[:, channel : channel + 1])
        if channel == "mean":
            return audio.mean(axis=1, keepdims=True) if found > 1 else audio
        if not self.options.features and found != self._frame_shape[0]:
            raise DataError(
                f"the audio has {found} channels, but the first clip has {self._frame_shape[0]}; "
                "pass channel=0 or channel='mean'"
            )
        return audio

    def _note_rate(self, rate: int) -> None:
        self._first_rate = self._first_rate or rate
        if rate != self._first_rate and not self._warned_of_rates:
            self._warned_of_rates = True
            message = "%s mixes %d Hz and %d Hz; sample_rate= brings all clips to one rate"
            log.warning(message, self.name, self._first_rate, rate)

    @cached_property
    def _other_keys(self) -> list[str]:
        return [key for key in self.inner.fields if key not in self._own_keys]

    @cached_property
    def _frame_shape(self) -> tuple[int, ...]:
        if self.options.features:
            return self.options.features.frame_shape
        return (1 if self.options.channel is not None else self._first_header.channels,)

    @cached_property
    def _first_header(self) -> Header:
        headers = map(self.clips.header_or_zeros, range(len(self)))
        return next((header for header in headers if header.frames), Header(0, 16000, 1))

    @cached_property
    def fields(self) -> Mapping[str, Field]:
        own = {DATA: Field("float32", (None, *self._frame_shape)), RATE: Field("int32", ())}
        fields = {key: own[key] for key in self._own_keys}
        return {**fields, **{key: self.inner.fields[key] for key in self._other_keys}}

    def lengths(self, key: str) -> IntArray | None:
        if key != DATA:
            return None if key in self._own_keys else self.inner.lengths(key)
        features = self.options.features
        return self._frame_counts if not features or features.predicts_frames else None

    def sort_lengths(self) -> IntArray | None:
        lengths = sorting_lengths(self.clips.durations)
        lengths = self.lengths(DATA) if lengths is None else lengths
        return self._samples_and_rates[0] if lengths is None else lengths

    @cached_property
    def _frame_counts(self) -> IntArray:
        samples, rates = self._samples_and_rates
        if not self.options.features:
            return samples
        frames = np.empty(len(self), np.int64)
        for rate, rows in group_by(rates):
            frames[rows] = self.options.features.num_frames(samples[rows], rate)
        # A clip that is too short must stay in the plan, so that reading it says so.
        return np.maximum(frames, 1)

    @cached_property
    def _samples_and_rates(self) -> tuple[IntArray, IntArray]:
        """Each clip's length after resampling. For a bad clip, the length that was listed."""
        self._headers = self.clips.headers()
        listed, unreadable = self.clips.durations, self._headers[:, 0] == 0
        samples, rates = self._headers[:, 0].copy(), self._headers[:, 1].copy()
        if unreadable.any():
            rates[unreadable] = self._first_header.rate
            seconds = np.minimum(listed, _LONGEST_BAD_CLIP_SECONDS)
            samples[unreadable] = np.fmax(seconds * rates, 1)[unreadable]
        self._warn_of(
            unreadable | (abs(samples / rates - listed) > self.options.duration_tolerance)
        )
        new_rate = self.options.sample_rate
        if new_rate is None:
            return samples, rates
        return np.asarray(resampled_length(samples, rates, new_rate)), np.full(len(self), new_rate)

    def _warn_of(self, bad: Array) -> None:
        # Not an error yet: a later stage may leave these clips out, or skip them.
        if bad.any():
            log.warning(
                "%s: %d clips cannot be opened or differ from their listed duration, and reading "
                "them will raise a DataError; the first are %s",
                self.name,
                np.count_nonzero(bad),
                self.tags(np.flatnonzero(bad)[:5]).tolist(),
            )

    @property
    def is_random(self) -> bool:
        features = self.options.features
        return self.inner.is_random or bool(features and features.is_random)

    @property
    def rows_per_read(self) -> int:
        return 16

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        options = self.options
        settings = (
            options.channel,
            options.sample_rate,
            options.features and options.features.fingerprint(),
        )
        return digest(
            self.inner.fingerprint(), self.clips.fingerprint(), self.clips.durations, settings
        )

    def describe(self) -> str:
        return self.name


class _PendingClips(Frames):
    """Clips of known lengths, each decoded as it is copied, so that only the batch takes memory."""

    def __init__(self, source: AudioSource, clips: list[tuple[int, str, int]], lengths: IntArray):
        self.source = source
        self.clips = clips
        self.offsets = offsets_of(lengths)
        self.dtype = np.dtype(np.float32)
        self.frame_shape = source._frame_shape

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def copy_runs(self, starts: IntArray, lengths: IntArray, out: Array, places: IntArray) -> None:
        for clip, runs in group_by(np.searchsorted(self.offsets[1:-1], starts, side="right")):
            space = None
            whole = lengths[runs].tolist() == [self.offsets[clip + 1] - self.offsets[clip]]
            if whole and out.dtype == self.dtype and out.flags.c_contiguous:
                space = out[places[runs[0]] :][: lengths[runs[0]]]
            frames, _ = self.source._clip(*self.clips[clip], space)
            # Samples that were only changed in place are where they belong already.
            if space is None or not np.may_share_memory(frames, space):
                own = starts[runs] - self.offsets[clip]
                ArrayFrames(frames).copy_runs(own, lengths[runs], out, places[runs])
