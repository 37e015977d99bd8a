"""Workload E: token lists in Parquet."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from benchmarks.harness import Run, drain, workload

KEYS = ("data", "classes")


def write_pairs(path: Path, count: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    columns = {}
    for key in KEYS:
        offsets = np.append(0, np.cumsum(rng.integers(5, 61, count))).astype(np.int32)
        tokens = rng.integers(0, 10_000, offsets[-1], dtype=np.int32)
        columns[key] = pa.ListArray.from_arrays(offsets, tokens)
    pq.write_table(pa.table(columns), path, row_group_size=10_000)


@workload("E", "Parquet, pairs of 5-60 tokens, shuffled")
def token_lists(run: Run) -> None:
    import datasets
    import pyarrow.parquet as pq
    import torch
    from torch.nn.utils.rnn import pad_sequence

    import returnn_bridge as rb

    count, batch_size = run.scaled(300_000), 128
    path = run.made("pairs.parquet", lambda path: write_pairs(path, count))
    datasets.disable_progress_bars()
    # The peer's conversion to Arrow files is not timed; our opening and decoding are.
    mapped = run.made(
        "pairs-datasets", lambda folder: datasets.Dataset(pq.read_table(path)).save_to_disk(folder)
    )

    def ours() -> None:
        drain(rb.Loader(rb.pipe(path).shuffle().batch(batch_size).collate()))

    def ours_by_budget() -> None:
        pipe = rb.pipe(path).order("laplace:.1000").batch(max_padded=8000, max_seqs=500)
        drain(rb.Loader(pipe.collate()))

    def ours_from_datasets() -> None:
        dataset = datasets.load_from_disk(mapped)
        drain(rb.Loader(rb.pipe(dataset).shuffle().batch(batch_size).collate()))

    def peer() -> None:
        dataset = datasets.load_from_disk(mapped).with_format("numpy")
        order = np.random.default_rng(0).permutation(count)
        for begin in range(0, count, batch_size):
            batch = dataset[order[begin : begin + batch_size]]
            for key in KEYS:
                pad_sequence([torch.from_numpy(row) for row in batch[key]], batch_first=True)

    theirs = run.time("datasets, Arrow-mapped, whole batches", peer, peer=True)
    limit = run.time("limit: read_table", lambda: pq.read_table(path))
    run.report("limit over datasets", theirs / limit)
    for name, one_pass, target in (
        (f"batches of {batch_size}", ours, 10),
        ("laplace:.1000, 8,000 padded", ours_by_budget, 10),
        ("the datasets object itself", ours_from_datasets, None),
    ):
        run.report(f"{name}, over datasets", theirs / run.time(name, one_pass), at_least=target)
