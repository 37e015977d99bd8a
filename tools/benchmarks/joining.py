"""Joining two files by tag, up to the first batch."""

from __future__ import annotations

import contextlib
import io
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Run, workload
from benchmarks.hdf import ORDERING, returnn_names, write_token_pairs


def write_in_another_order(path: Path, count: int) -> None:
    import h5py

    write_token_pairs(path, count)
    with h5py.File(path, "r+") as file:
        file["seqTags"][:] = file["seqTags"][:][np.random.default_rng(1).permutation(count)]


def _script(names: Any, first: Path, second: Path) -> Any:
    config = {
        "class": "MetaDataset",
        "datasets": {
            "a": {"class": "HDFDataset", "files": [str(first)], "seq_ordering": ORDERING},
            "b": {"class": "HDFDataset", "files": [str(second)]},
        },
        "data_map": {"data": ("a", "data"), "classes": ("b", "classes")},
        "seq_order_control_dataset": "a",
    }
    samples = names.ReturnnDatasetIterDataPipe(names.init_dataset(config))
    batches = names.BatchingIterDataPipe(samples, batch_size=8000, max_seqs=500)
    return names.create_data_loader_from_batches(batches, {"num_workers": 0})


@workload("join", "Two HDFs of 1M sequences in different orders, up to the first batch")
def join(run: Run) -> None:
    import returnn.datasets.meta  # noqa: F401  (imported before the clock starts)

    import returnn_bridge as rb
    from returnn_bridge import compat

    count = run.scaled(1_000_000)
    first = run.made("join-first.hdf", partial(write_token_pairs, count=count))
    second = run.made("join-second.hdf", partial(write_in_another_order, count=count))
    _ = rb.Loader, compat.HDFDataset, compat.MetaDataset, compat.create_data_loader_from_batches

    def chain() -> Any:
        keys = {"data": ("a", "data"), "classes": ("b", "classes")}
        pipe = rb.pipe(rb.join({"a": first, "b": second}, keys)).order(ORDERING)
        return rb.Loader(pipe.batch(max_padded=8000, max_seqs=500).collate())

    sides = {
        "chain": chain,
        "compat": partial(_script, compat, first, second),
        "RETURNN": partial(_script, returnn_names(), first, second),
    }
    batches = {}

    def first_batch(name: str) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            batch = next(iter(sides[name]()))
        batches[name] = batch["seq_tag"].tolist(), batch["classes"].tolist()

    seconds = {n: run.time(n, partial(first_batch, n), peer=n == "RETURNN") for n in sides}
    peer = seconds.pop("RETURNN")
    for name, own in seconds.items():
        if batches[name] != batches["RETURNN"]:
            raise RuntimeError(f"the first batch of {name} differs from RETURNN's")
        run.report(f"{name} sooner than RETURNN", peer / own, at_least=3)
