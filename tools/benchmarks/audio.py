"""Workloads G and H: Vorbis clips from an OggZip, as raw audio and as log-mel features."""

from __future__ import annotations

import ast
import dataclasses
import importlib.util
import io
import statistics
import warnings
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.harness import Run, drain, workload

RATE = 16_000
CLIPS = 600
BATCH_SECONDS = 160
ORDER = "laplace:.1000"
RAW = {"features": "raw", "peak_normalization": False}
NORMALISED = {"features": "raw"}
LOG_MEL = {"features": "log_mel_filterbank", "num_feature_filters": 80}


@workload("G", "OggZip of 2-14 s Vorbis clips, raw audio")
def raw_audio(run: Run) -> None:
    ours, returnn, limit = _time_all(run, RAW)
    run.report("against RETURNN", returnn / ours)
    run.report("share of the limit", 100 * limit / ours, "%", at_least=90)
    path = _corpus(run)
    run.time(
        "returnn_bridge, with peak normalisation", lambda: drain(_our_batches(path, NORMALISED, 0))
    )
    _compare_with_lhotse(run, ours, RAW)


@workload("G2", "As G, with two threads", cores=2)
def raw_audio_in_threads(run: Run) -> None:
    ours, returnn, limit = _time_all(run, RAW, threads=2)
    run.report("against RETURNN", returnn / ours, at_least=1.7)
    run.report("the limit, in two threads, against RETURNN", returnn / limit)


@workload("H", "As G, 80 log-mel bands")
def log_mel(run: Run) -> None:
    ours, returnn, limit = _time_all(run, LOG_MEL)
    run.report("against RETURNN", returnn / ours, at_least=1.7)
    run.report("the limit against RETURNN", returnn / limit)
    _compare_with_lhotse(run, ours, LOG_MEL)


def _time_all(run: Run, audio: dict[str, Any], threads: int = 0) -> tuple[float, float, float]:
    path = _corpus(run)
    # Imports and compilation are no part of a pass.
    next(_our_batches(path, audio, threads))
    next(_returnn_batches(path, audio))
    sides = {
        "returnn_bridge": lambda: drain(_our_batches(path, audio, threads)),
        "RETURNN": lambda: drain(_returnn_batches(path, audio)),
        "limit: bare soundfile decode": lambda: _decode_all(path, threads),
    }
    # The sides are close, so they take turns: a slow spell of the machine then hits them alike.
    once = dataclasses.replace(run, passes=1, figures=[])
    rounds = [[once.time(*side) for side in sides.items()] for _ in range(run.passes)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    ours, returnn, limit = (run.report(*pair, "s") for pair in zip(sides, medians, strict=True))
    return ours, returnn, limit


def _frames_per_batch(audio: dict[str, Any]) -> int:
    return BATCH_SECONDS * (100 if audio is LOG_MEL else RATE)


def _our_batches(path: Path, audio: dict[str, Any], threads: int) -> Iterator[Any]:
    import returnn_bridge as rb

    pipe = rb.pipe(path, vocab="bytes", **audio).order(ORDER)
    pipe = pipe.batch(max_padded={"data": _frames_per_batch(audio)}).collate()
    return iter(rb.Loader(pipe, num_threads=threads))


def _returnn_batches(path: Path, audio: dict[str, Any]) -> Iterator[Any]:
    from returnn.datasets import init_dataset
    from returnn.torch.data.pipeline import BatchingIterDataPipe, collate_batch
    from returnn.torch.data.returnn_dataset_wrapper import ReturnnDatasetIterDataPipe

    config = {"class": "OggZipDataset", "path": str(path), "seq_ordering": ORDER}
    dataset = init_dataset({**config, "audio": audio, "targets": {"class": "Utf8ByteTargets"}})
    samples = ReturnnDatasetIterDataPipe(dataset)
    return map(collate_batch, BatchingIterDataPipe(samples, {"data": _frames_per_batch(audio)}))


def _decode_all(path: Path, threads: int = 0) -> None:
    import soundfile

    def decode(name: str) -> None:
        soundfile.read(io.BytesIO(archive.read(name)), dtype="float32")

    with zipfile.ZipFile(path) as archive, ThreadPoolExecutor(threads or 1) as pool:
        names = [name for name in archive.namelist() if name.endswith(".ogg")]
        drain(pool.map(decode, names) if threads else map(decode, names))


def _compare_with_lhotse(run: Run, ours: float, audio: dict[str, Any]) -> None:
    if importlib.util.find_spec("lhotse") is None:
        run.report("Lhotse: absent (pip install lhotse)", float("nan"), "")
        return
    warnings.filterwarnings("ignore", module="lhotse")
    cuts = run.made("lhotse-clips", lambda folder: _unpack_for_lhotse(_corpus(run), folder))
    next(_lhotse_batches(cuts, audio))
    seconds = run.time("Lhotse", lambda: drain(_lhotse_batches(cuts, audio)), peer=True)
    run.report("against Lhotse", seconds / ours)


def _unpack_for_lhotse(path: Path, folder: Path) -> None:
    """Lhotse reads no OggZip, so it gets the same clips as files, with a ready manifest."""
    from lhotse import CutSet, Recording, SupervisionSegment

    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder)
    cuts = []
    for entry in ast.literal_eval((folder / f"{path.stem}.txt").read_text()):
        cut = Recording.from_file(folder.resolve() / path.stem / entry["file"]).to_cut()
        spoken = SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text=entry["text"])
        cut.supervisions = [spoken]
        cuts.append(cut)
    CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl.gz")


def _lhotse_batches(folder: Path, audio: dict[str, Any]) -> Iterator[Any]:
    from lhotse import CutSet, Fbank, FbankConfig, dataset

    if audio is RAW:
        inputs = dataset.AudioSamples()
    else:
        inputs = dataset.OnTheFlyFeatures(Fbank(FbankConfig(num_mel_bins=80)))
    batches = dataset.K2SpeechRecognitionDataset(input_strategy=inputs)
    cuts = CutSet.from_file(folder / "cuts.jsonl.gz")
    sampler = dataset.DynamicBucketingSampler(cuts, max_duration=BATCH_SECONDS, shuffle=True)
    return (batches[chosen] for chosen in sampler)


def _corpus(run: Run) -> Path:
    from returnn_bridge.writing import write_oggzip

    def write(path: Path) -> None:
        write_oggzip(_utterances(run.scaled(CLIPS)), path, sample_rate=RATE, overwrite=True)

    return run.made("clips.zip", write)


def _utterances(count: int) -> Iterator[dict[str, Any]]:
    """Gliding harmonics in noise, in syllables, which Vorbis packs about as it packs speech."""
    import numpy as np

    rng = np.random.default_rng(0)
    for number in range(count):
        time = np.arange(int(rng.uniform(2, 14) * RATE)) / RATE
        pitch = rng.uniform(90, 250) * (1 + 0.2 * np.sin(time * rng.uniform(2, 6)))
        phase = 2 * np.pi * np.cumsum(pitch) / RATE
        voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 9))
        audio = 0.2 * voice * np.sin(time * 4 * np.pi) ** 2 + 0.01 * rng.standard_normal(len(time))
        text = "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz    "), int(time[-1] * 14)))
        yield {"seq_tag": f"corpus/{number}/1", "data": audio, "text": text}
