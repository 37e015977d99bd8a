"""Workload E: token lists in Parquet."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from benchmarks.harness import Run, workload
from benchmarks.hdf import VOCABULARY, token_pairs
from benchmarks.returnn_scripts import ORDERING, Batches, compat_sides, time_epoch

KEYS = ("data", "classes")
BATCH_SIZE = 128


def write_pairs(path: Path, count: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {
        key: pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), tokens)
        for key, (tokens, lengths) in token_pairs(count).items()
    }
    pq.write_table(pa.table(columns), path, row_group_size=10_000)


@workload("E", "Parquet, pairs of 5-60 tokens, shuffled")
def token_lists(run: Run) -> None:
    import datasets
    import pyarrow.parquet as pq
    import torch
    from torch.nn.utils.rnn import pad_sequence

    import returnn_bridge as rb

    count = run.scaled(300_000)
    path = run.made("token-pairs.parquet", lambda path: write_pairs(path, count))
    datasets.disable_progress_bars()
    # The peer's conversion to Arrow files is not timed; the chain's opening and decoding are.
    mapped = run.made(
        "token-pairs", lambda folder: datasets.Dataset(pq.read_table(path)).save_to_disk(folder)
    )

    def peer() -> None:
        dataset = datasets.load_from_disk(mapped).with_format("numpy")
        order = np.random.default_rng(0).permutation(count)
        for begin in range(0, count, BATCH_SIZE):
            batch = dataset[order[begin : begin + BATCH_SIZE]]
            for key in KEYS:
                pad_sequence([torch.from_numpy(row) for row in batch[key]], batch_first=True)

    def chain() -> Batches:
        return rb.Loader(rb.pipe(path).shuffle().batch(BATCH_SIZE).collate())

    def chain_by_budget() -> Batches:
        pipe = rb.pipe(path).order(ORDERING).batch(max_padded=8000, max_seqs=500)
        return rb.Loader(pipe.collate())

    # RETURNN reads tables only through datasets, so compat starts from the peer's files.
    tokens = {"dtype": "int32", "shape": [None], "sparse": True, "dim": VOCABULARY}
    config = {
        "class": "HuggingFaceDataset",
        "dataset_opts": str(mapped),
        "data_format": dict.fromkeys(KEYS, tokens),
        "seq_tag_column": None,
        "seq_ordering": "random",
    }
    sides = {"chain": chain, f"chain, {ORDERING}": chain_by_budget}
    theirs = run.time("datasets, Arrow-mapped, whole batches", peer, peer=True)
    limit = run.time("limit: read_table", lambda: pq.read_table(path))
    run.report("limit against datasets", theirs / limit)
    for name, side in {**sides, **compat_sides(config, None, BATCH_SIZE)}.items():
        seconds = time_epoch(run, name, side, count)
        run.report(f"{name} against datasets", theirs / seconds, at_least=10)
