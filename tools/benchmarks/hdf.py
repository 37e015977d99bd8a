"""HDF files: short sequences, features, chunked features, and the time to the first batch."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Run, drain, workload

ORDERING = "laplace:.1000"
VOCABULARY = 10_000


def token_pairs(count: int, seed: int = 0) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Values and lengths of ``data`` and ``classes``: 5 to 60 int32 tokens each, correlated."""
    rng = np.random.default_rng(seed)
    source = rng.integers(5, 61, count)
    target = np.clip(np.rint(source * rng.normal(1, 0.15, count)), 5, 60).astype(np.int64)
    return {
        key: (rng.integers(1, VOCABULARY, lengths.sum(), dtype=np.int32), lengths)
        for key, lengths in (("data", source), ("classes", target))
    }


def write_token_pairs(path: Path, count: int, *, variable_tags: bool = True) -> None:
    """:func:`token_pairs` as a contiguous file in RETURNN's layout."""
    import h5py

    pairs = token_pairs(count)
    with h5py.File(path, "w") as file:
        _write_index(file, [lengths for _, lengths in pairs.values()], VOCABULARY, variable_tags)
        file["inputs"], file["targets/data/classes"] = (values for values, _ in pairs.values())
        file["targets/labels/classes"] = np.array([b"dummy-label"])
        file.create_group("targets/size").attrs["classes"] = [VOCABULARY, 1]


def feature_sequences(count: int) -> Iterator[np.ndarray]:
    """100 to 900 frames of 80 float32. The first has 500, which sets RETURNN's chunk shape."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((10_000, 80), np.float32)
    for length in [500, *rng.integers(100, 901, count - 1)]:
        yield noise[rng.integers(9000) :][:length]


def write_features(path: Path, count: int) -> None:
    """:func:`feature_sequences` as a contiguous file in RETURNN's layout."""
    import h5py

    lengths = np.array([len(values) for values in feature_sequences(count)])
    with h5py.File(path, "w") as file:
        _write_index(file, [lengths, 0 * lengths], 80, variable_tags=False)
        inputs = file.create_dataset("inputs", (lengths.sum(), 80), np.float32)
        for end, values in zip(lengths.cumsum(), feature_sequences(count), strict=True):
            inputs[end - len(values) : end] = values


def write_chunked_features(path: Path, count: int) -> None:
    """:func:`feature_sequences` through RETURNN's own ``SimpleHDFWriter``."""
    from returnn.datasets.hdf import SimpleHDFWriter

    path.unlink(missing_ok=True)
    writer = SimpleHDFWriter(str(path), dim=80)
    for number, values in enumerate(feature_sequences(count)):
        writer.insert_batch(values[None], [len(values)], [f"corpus/seq-{number}"])
    writer.close()


def _write_index(file: Any, lengths: list[np.ndarray], dim: int, variable_tags: bool) -> None:
    import h5py

    tags = [b"corpus/seq-%d" % number for number in range(len(lengths[0]))]
    file["seqTags"] = np.array(tags, h5py.string_dtype() if variable_tags else np.bytes_)
    file["seqLengths"] = np.stack(lengths, axis=1).astype(np.int32)
    file.attrs["inputPattSize"] = dim


def chain(path: Path, budget: int, max_seqs: int) -> Iterable[Any]:
    import returnn_bridge as rb

    pipe = rb.pipe(path).order(ORDERING).batch(max_padded=budget, max_seqs=max_seqs)
    return rb.Loader(pipe.collate())


def returnn_script(names: Any, path: Path, budget: int, max_seqs: int) -> Iterable[Any]:
    """What a RETURNN user writes. ``names`` is RETURNN's classes, or ``compat``."""
    with contextlib.redirect_stdout(io.StringIO()):
        config = {"class": "HDFDataset", "files": [str(path)], "seq_ordering": ORDERING}
        samples = names.ReturnnDatasetIterDataPipe(names.init_dataset(config))
    batches = names.BatchingIterDataPipe(samples, batch_size=budget, max_seqs=max_seqs)
    return names.create_data_loader_from_batches(batches, {"num_workers": 0})


def returnn_names() -> Any:
    from types import SimpleNamespace

    from returnn.datasets import hdf, init_dataset  # noqa: F401  (imported before the clock starts)
    from returnn.torch.data import pipeline, returnn_dataset_wrapper

    names = {**vars(pipeline), **vars(returnn_dataset_wrapper), "init_dataset": init_dataset}
    return SimpleNamespace(**names)


def _side(name: str) -> Callable[[Path, int, int], Iterable[Any]]:
    """How each contender opens a file, with its modules loaded."""
    if name == "RETURNN":
        return partial(returnn_script, returnn_names())
    import returnn_bridge as rb
    import returnn_bridge.sources.hdf
    from returnn_bridge import compat

    _ = rb.Loader, rb.pipe, compat.HDFDataset, compat.create_data_loader_from_batches
    return chain if name == "chain" else partial(returnn_script, compat)


def _epoch(run: Run, name: str, path: Path, count: int, budget: int, max_seqs: int) -> float:
    side = _side(name)

    def one_pass() -> None:
        delivered = sum(len(batch["seq_tag"]) for batch in side(path, budget, max_seqs))
        if delivered != count:
            raise RuntimeError(f"{name} delivered {delivered} of {count} sequences")

    return run.time(name, one_pass, peer=name == "RETURNN")


def _against_returnn(run: Run, target: float, *epoch: Any) -> dict[str, float]:
    seconds = {name: _epoch(run, name, *epoch) for name in ("chain", "compat", "RETURNN")}
    peer = seconds.pop("RETURNN")
    for name, own in seconds.items():
        run.report(f"{name} against RETURNN", peer / own, at_least=target)
    return seconds


def _hand_written_loader(sequences: list[dict[str, Any]], batches: list[list[int]]) -> Any:
    """The usual way by hand: tensors in memory, given batches, and ``pad_sequence``."""
    import torch

    def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
        batch = {}
        for key in samples[0]:
            rows = [sample[key] for sample in samples]
            batch[key] = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            batch[f"{key}:seq_len"] = torch.tensor([row.shape[0] for row in rows])
        return batch

    return torch.utils.data.DataLoader(sequences, batch_sampler=batches, collate_fn=collate)


@workload("A", "HDF, pairs of 5-60 tokens")
def short_sequences(run: Run) -> None:
    import torch

    count = run.scaled(300_000)
    path = run.made("pairs.hdf", partial(write_token_pairs, count=count))
    seconds = _against_returnn(run, 150, path, count, 8000, 500)
    fixed = run.made(
        "pairs-fixed.hdf", partial(write_token_pairs, count=count, variable_tags=False)
    )
    run.time("chain, tags of fixed length", lambda: drain(chain(fixed, 8000, 500)))

    # Loading and batching are left off its clock.
    columns = [torch.from_numpy(v).split(n.tolist()) for v, n in token_pairs(count).values()]
    sequences = [{"data": a, "classes": b} for a, b in zip(*columns, strict=True)]
    batches = [[int(tag.split("-")[1]) for tag in b["seq_tag"]] for b in chain(path, 8000, 500)]
    loader = _hand_written_loader(sequences, batches)
    by_hand = run.time("DataLoader by hand, in memory", lambda: drain(loader), peer=True)
    for name, own in seconds.items():
        run.report(f"{name} against the DataLoader by hand", by_hand / own, at_least=1.5)


def _features(run: Run, name: str, write: Callable[[Path, int], None], target: float) -> None:
    count = run.scaled(8000)
    path = run.made(name, lambda path: write(path, count))
    buffer = np.ones(20_000 * 80 * 4, np.uint8)

    def read_through() -> None:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer.data):
                pass

    run.time("limit: sequential read()", read_through)
    content = np.fromfile(path, np.uint8)
    pieces = np.split(content, range(len(buffer), len(content), len(buffer)))
    run.time("limit: memcpy", lambda: [np.copyto(buffer[: len(p)], p) for p in pieces])
    pieces.clear()
    del content
    _against_returnn(run, target, path, count, 20_000, 200)


@workload("B", "HDF, contiguous, 100-900 x 80 float32")
def contiguous_features(run: Run) -> None:
    _features(run, "features.hdf", write_features, 10)


@workload("C", "HDF from SimpleHDFWriter, 100-900 x 80 float32")
def chunked_features(run: Run) -> None:
    _features(run, "features-chunked.hdf", write_chunked_features, 5)


def _peak_megabytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def _first_batch(name: str, path: Path) -> tuple[float, float]:
    """Seconds, and by how much the peak of resident memory rose, mapped pages included."""
    side = _side(name)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["RETURNN_BRIDGE_CACHE"] = cache
        before, start = _peak_megabytes(), time.perf_counter()
        next(iter(side(path, 8000, 500)))
        return time.perf_counter() - start, _peak_megabytes() - before


@workload("F", "HDF of 3M sequences, up to the first batch")
def first_batch(run: Run) -> None:
    path = run.made("many-pairs.hdf", partial(write_token_pairs, count=run.scaled(3_000_000)))
    figures = {}
    # A process for each pass, since a peak of memory never falls.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "h5py"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        for name in ("chain", "compat", "RETURNN"):
            passes = run.peer_passes if name == "RETURNN" else run.passes
            found = [pool.apply(_first_batch, (name, path)) for _ in range(passes)]
            seconds, megabytes = map(statistics.median, zip(*found, strict=True))
            figures[name] = run.report(name, seconds, "s"), run.report(name, megabytes, "MB")
    peer_seconds, peer_megabytes = figures.pop("RETURNN")
    for name, (seconds, megabytes) in figures.items():
        run.report(f"{name} sooner than RETURNN", peer_seconds / seconds, at_least=4)
        run.report(f"{name}, memory against RETURNN", megabytes / peer_megabytes, at_most=1)
