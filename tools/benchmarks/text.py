"""Workload D: lines of text through SentencePiece."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Run, drain, workload

ORDER = "laplace:.1000"
MAX_PADDED = 8000
MAX_SEQS = 500


def write_corpus(path: Path, count: int) -> None:
    """Lines of 5 to 30 made-up words, whose frequencies follow Zipf's law."""
    rng = np.random.default_rng(0)
    syllables = [start + vowel for start in [*"bdfghklmnprstvw", "st", "ch"] for vowel in "aeiou"]
    words = np.array(["".join(rng.choice(syllables, rng.integers(1, 5))) for _ in range(30_000)])
    weights = 1 / np.arange(1, len(words) + 1)
    ends = np.cumsum(rng.integers(5, 31, count))
    drawn = rng.choice(len(words), ends[-1], p=weights / weights.sum())
    with path.open("w") as file:
        file.writelines(" ".join(words[line]) + "\n" for line in np.split(drawn, ends[:-1]))


def write_model(path: Path, corpus: Path) -> None:
    import sentencepiece

    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(corpus.read_text().splitlines()[:20_000]),
            model_writer=file,
            vocab_size=4000,
            hard_vocab_limit=False,
            minloglevel=2,
        )


@workload("D", "text lines through SentencePiece")
def text_lines(run: Run) -> None:
    import sentencepiece
    from returnn.datasets import init_dataset
    from returnn.torch.data import pipeline, returnn_dataset_wrapper

    import returnn_bridge as rb
    from returnn_bridge import compat

    _ = rb.Loader, rb.pipe, compat.LmDataset, compat.BatchingIterDataPipe  # imports are not timed
    corpus = run.made("lines.txt", lambda path: write_corpus(path, run.scaled(200_000)))
    model = str(run.made("lines.model", lambda path: write_model(path, corpus)))
    config = {
        "class": "LmDataset",
        "corpus_file": str(corpus),
        "orth_vocab": {"class": "SentencePieces", "model_file": model},
        "seq_ordering": ORDER,
    }

    def bare() -> None:
        processor = sentencepiece.SentencePieceProcessor(model_file=model)
        processor.encode(corpus.read_text().splitlines(), num_threads=1)

    def chain() -> None:
        pipe = rb.pipe(corpus, vocab=model).order(ORDER)
        drain(rb.Loader(pipe.batch(max_padded=MAX_PADDED, max_seqs=MAX_SEQS).collate()))

    def script(init: Any, wrappers: Any, pipes: Any) -> None:
        samples = wrappers.ReturnnDatasetIterDataPipe(init(dict(config)))
        batches = pipes.BatchingIterDataPipe(samples, batch_size=MAX_PADDED, max_seqs=MAX_SEQS)
        drain(pipes.create_data_loader_from_batches(batches, {"num_workers": 0}))

    peer = run.time(
        "RETURNN LmDataset",
        lambda: script(init_dataset, returnn_dataset_wrapper, pipeline),
        peer=True,
    )
    limit = run.time("limit: bare list encode", bare)
    ours = run.time("chain", chain)
    compatible = run.time("compat", lambda: script(compat.init_dataset, compat, compat))
    run.report("limit against RETURNN", peer / limit)
    run.report("chain against RETURNN", peer / ours, at_least=7)
    run.report("compat against RETURNN", peer / compatible, at_least=7)
