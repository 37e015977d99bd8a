"""Workload K: tokenising text to disk."""

from __future__ import annotations

import os
import tempfile

from benchmarks.harness import Run, workload
from benchmarks.text import write_corpus, write_model


@workload("K", "tokenising text to disk with SentencePiece", cores=2)
def tokenizing(run: Run) -> None:
    import sentencepiece

    from returnn_bridge.writing import tokenize

    corpus = run.made("corpus.txt", lambda path: write_corpus(path, run.scaled(1_000_000)))
    model = str(run.made("corpus.model", lambda path: write_model(path, corpus)))
    # The limit gets its lines and its model for free, and writes nothing.
    lines = corpus.read_text().splitlines()
    processor = sentencepiece.SentencePieceProcessor(model_file=model)
    cores = len(os.sched_getaffinity(0))

    def job() -> None:
        with tempfile.TemporaryDirectory(dir=run.folder) as output:
            counts = tokenize(corpus, output, vocab=model, progress=False)
        if counts["samples"] != len(lines):
            raise RuntimeError(f"the job wrote {counts['samples']} of {len(lines)} lines")

    limit = run.time("bare list encode", lambda: processor.encode(lines, num_threads=cores))
    ours = run.time("returnn_bridge", job)
    run.report("share of the limit", 100 * limit / ours, "%", at_least=80)
