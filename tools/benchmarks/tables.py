"""Workloads E and L: token lists and video latents in Parquet."""

from __future__ import annotations

import logging
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Run, drain, workload

KEYS = ("data", "classes")
LATENT = (16, 4, 64, 64)  # 1 MiB in float32
GROUP_ROWS = 64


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


def write_latents(folder: Path, groups: int) -> None:
    """With pyarrow's defaults, as the files that users have."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    for group in range(groups):
        rows = [
            {
                "id": f"clip {group}-{number}",
                "vae_latent_bytes": rng.standard_normal(LATENT, np.float32).tobytes(),
                "vae_latent_shape": LATENT,
                "vae_latent_dtype": "float32",
            }
            for number in range(GROUP_ROWS)
        ]
        path = folder / f"data_chunk_{group}.parquet"
        pq.write_table(pa.Table.from_pylist(rows), path, compression="zstd")


@workload("L", "Parquet latents, 1 MiB rows in zstd groups of 64, two workers", cores=2)
def latents(run: Run) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    import returnn_bridge as rb

    groups = max(run.scaled(32), 4)
    folder = run.made("latents", lambda folder: write_latents(folder, groups))
    files = sorted(folder.glob("*.parquet"))
    pa.set_cpu_count(2)

    def opened(**workers: int) -> rb.Loader:
        # Windows of four groups, in a cache that holds ten: the full data is three times that.
        pipe = rb.pipe(folder, cache_bytes=640 << 20).shuffle(window=4 * GROUP_ROWS)
        return rb.Loader(pipe.batch(8).collate(), **workers)

    def group_for_each_row() -> None:
        for file in files[:4]:
            row = pq.ParquetFile(file).read_row_group(0).slice(7, 1).to_pylist()[0]
            np.frombuffer(row["vae_latent_bytes"], np.float32).reshape(LATENT)

    per_row = run.time("peer: four rows, decoding the group of each", group_for_each_row, peer=True)
    limit = run.time("limit: read_table on both cores", lambda: pq.read_table(folder))
    seconds = run.time("shuffled batches of 8", lambda: drain(opened(num_workers=2)))
    run.report("over the peer, by rows a second", per_row / 4 * groups * GROUP_ROWS / seconds)
    run.report("share of the limit", 100 * limit / seconds, "%", at_least=70)
    seconds = run.time("the same with two threads", lambda: drain(opened(num_threads=2)))
    run.report("share of the limit, with threads", 100 * limit / seconds, "%", at_least=70)

    # Forked workers inherit the handler, and each logs what it decodes.
    loader, log = opened(num_workers=2), logging.getLogger("returnn_bridge")
    with tempfile.NamedTemporaryFile("r") as file:
        log.addHandler(logging.FileHandler(file.name))
        log.setLevel(logging.DEBUG)
        drain(loader)
        decoded = file.read().count("decoded block")
    run.report("decodings a group", decoded / groups, "", at_least=1, at_most=1.5)
