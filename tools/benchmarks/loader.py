"""Workers and threads, resuming, padding, and planning at scale."""

from __future__ import annotations

import contextlib
import io
import itertools
import multiprocessing
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import hdf
from benchmarks.harness import Run, drain, peak_megabytes, workload


def python_work(sample: dict[str, Any]) -> dict[str, Any]:
    return {**sample, "sum": sum(number * number for number in range(30_000))}


def native_work(sample: dict[str, Any]) -> dict[str, Any]:
    return {**sample, "size": len(zlib.compress(sample["data"][:200].tobytes()))}


def _work_through(work: Any, count: int) -> None:
    drain(work({"data": values}) for values in hdf.feature_sequences(count))


def _in_two(work: Any, count: int) -> None:
    """The work alone, with nothing read, collated or sent."""
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.starmap(_work_through, [(work, max(count // 2, 1))] * 2)


@workload("map", "A CPU-bound map on two cores", cores=2)
def parallel_map(run: Run) -> None:
    import returnn_bridge as rb

    count = run.scaled(2000)
    path = run.made("few-features.hdf", partial(hdf.write_features, count=count))
    for work, setting in [(python_work, "num_workers"), (native_work, "num_threads")]:
        pipe = rb.pipe(path).shuffle().map(work).batch(16).collate()

        def one_pass(number: int, pipe: Any = pipe, setting: str = setting) -> None:
            drain(rb.Loader(pipe, **{setting: number}))

        sides = {f"{work.__name__}, {setting}={n}": partial(one_pass, n) for n in (0, 2)}
        sides[f"{work.__name__}, limit: two bare processes"] = partial(_in_two, work, count)
        alone, two, limit = run.time_in_turns(sides).values()
        run.report(f"gain from {setting}=2", alone / two, at_least=1.6)
        run.report(f"{work.__name__}, gain at the limit", alone / limit)


def _against_two_returnn_workers(
    run: Run, path: Path, count: int, budget: int, max_seqs: int, setting: str
) -> None:
    import returnn_bridge as rb

    names = hdf.returnn_names()

    def check(batches: Any) -> None:
        delivered = sum(len(batch["seq_tag"]) for batch in batches)
        if delivered != count:
            raise RuntimeError(f"{delivered} of {count} sequences were delivered")

    def ours() -> None:
        pipe = rb.pipe(path).order(hdf.ORDERING).batch(max_padded=budget, max_seqs=max_seqs)
        check(rb.Loader(pipe.collate(), **{setting: 2}))

    def theirs() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            config = {"class": "HDFDataset", "files": [str(path)], "seq_ordering": hdf.ORDERING}
            samples = names.ReturnnDatasetIterDataPipe(
                names.init_dataset(config), shard_workers=True
            )
        batches = names.BatchingIterDataPipe(samples, batch_size=budget, max_seqs=max_seqs)
        # Forked like ours, so that it does not pay for importing torch again.
        options = {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": False}
        check(names.create_data_loader_from_batches(batches, options))

    own = run.time(f"chain, {setting}=2", ours)
    peer = run.time("RETURNN, two workers", theirs, peer=True)
    run.report("chain against RETURNN", peer / own, at_least=5)


@workload("A2", "Workload A with two workers", cores=2)
def short_sequences_with_workers(run: Run) -> None:
    count = run.scaled(300_000)
    path = run.made("pairs.hdf", partial(hdf.write_token_pairs, count=count))
    run.peer_passes = 1  # it takes over a minute
    _against_two_returnn_workers(run, path, count, 8000, 500, "num_workers")


@workload("B2", "Workload B with two threads", cores=2)
def features_with_threads(run: Run) -> None:
    count = run.scaled(8000)
    path = run.made("features.hdf", partial(hdf.write_features, count=count))
    _against_two_returnn_workers(run, path, count, 20_000, 200, "num_threads")


@workload("resume", "Up to the first batch, at the start of an epoch and at 90% of it")
def resuming(run: Run) -> None:
    import returnn_bridge as rb

    path = run.made("many-pairs.hdf", partial(hdf.write_token_pairs, count=run.scaled(3_000_000)))
    loader: Any = hdf.chain(path, 8000, 500)
    states = [loader.state_dict()]
    drain(itertools.islice(loader, len(loader) * 9 // 10))
    states.append(loader.state_dict())

    def first_batch(state: Any) -> None:
        resumed = rb.Loader(loader.pipe)
        resumed.load_state_dict(state)
        next(iter(resumed))

    run.passes *= 6  # the two are so close that noise would decide
    sides = zip(("at the start", "at 90%"), states, strict=True)
    start, late = run.time_in_turns({name: partial(first_batch, s) for name, s in sides}).values()
    run.report("90% against the start (1.1 allows for noise)", late / start, at_most=1.1)


def lengths_only(count: int, keys: tuple[str, ...]) -> Any:
    """A source of zeros with the lengths of parallel text: log-normal, and correlated."""
    import returnn_bridge as rb

    rng = np.random.default_rng(0)
    first = np.clip(rng.lognormal(3.1, 0.6, count), 2, 200)
    lengths = {keys[0]: first.astype(np.int32)}
    for key in keys[1:]:
        lengths[key] = np.clip(first * rng.lognormal(0.05, 0.18, count), 2, 220).astype(np.int32)

    class Zeros(rb.Source):
        fields = {key: rb.Field("int8") for key in keys}

        def __len__(self) -> int:
            return count

        def lengths(self, key: str) -> Any:
            return lengths.get(key)

        def read(self, index: Any, keys: Any = None, seeds: Any = None) -> Any:
            columns = {
                key: rb.Ragged.from_lengths(np.zeros(own[index].sum(), np.int8), own[index])
                for key, own in lengths.items()
            }
            return rb.Rows(index.astype(str), columns)

    return Zeros()


@workload("padding", "Padding and idle time on 8 ranks: 300k pairs of text, 8,000 padded")
def padding(run: Run) -> None:
    import returnn_bridge as rb

    keys = ("source", "target")
    pipe = rb.pipe(lengths_only(run.scaled(300_000), keys))
    ways = {
        "laplace:.1000": (pipe.order("laplace:.1000").batch(max_padded=8000).shuffle(), None, None),
        "tight_batches": (pipe.tight_batches(max_padded=8000), 3, 1),
    }
    for name, (batches, most_padding, most_idle) in ways.items():
        loaders = [rb.Loader(batches.collate(), rank=rank, world_size=8) for rank in range(8)]
        work = np.array([[sum(b[key].numel() for key in keys) for b in own] for own in loaders])
        frames = sum(loader.stats()["frames"] for loader in loaders)
        idle = 1 - work.mean() / work.max(axis=0).mean()
        run.report(f"{name}, steps", work.shape[1], "")
        run.report(f"{name}, padding", 100 - 100 * frames / work.sum(), "%", at_most=most_padding)
        run.report(f"{name}, idle", 100 * idle, "%", at_most=most_idle)


@workload("plan", "Planning an epoch of 5M and of 50M sequences for 512 ranks")
def planning_at_scale(run: Run) -> None:
    import returnn_bridge as rb

    ways = {
        "laplace": lambda p: p.order("laplace:.1000").batch(max_padded=8000).shuffle(),
        "tight_batches": lambda p: p.tight_batches(max_padded=8000),
    }
    for count in (run.scaled(5_000_000), run.scaled(50_000_000)):
        source = lengths_only(count, ("source", "target"))
        for name, stages in ways.items():
            pipe = stages(rb.pipe(source).filter_length(max=180))

            def first_batch(pipe: Any = pipe) -> None:
                next(iter(rb.Loader(pipe, rank=7, world_size=512)))

            run.time(f"{name}, {count:,}", first_batch, peer=True)
            peak = peak_megabytes(first_batch) * 1e6
            run.report(f"{name}, {count:,}, peak", peak / count, "bytes a sequence", at_most=32)
