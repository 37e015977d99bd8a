"""Train a small CTC speech recogniser from a RETURNN OggZipDataset config.

The corpus is made on the spot: each letter is a synthetic vowel, sung by random voices in noise.

    python demos/ctc_oggzip.py
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress

import returnn_bridge as rb
from returnn_bridge.writing import write_oggzip

RATE = 8000
BANDS = 24
FORMANTS = {"a": (800, 1250), "e": (450, 2000), "i": (280, 2600), "o": (480, 850), "u": (300, 650)}
LETTERS = list(FORMANTS)
BLANK = len(LETTERS)


def utterances(name: str, count: int, seed: int) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(seed)
    for number in range(count):
        text = "".join(rng.choice(LETTERS, rng.integers(3, 9)))
        pitch = rng.uniform(90, 160)
        audio = np.concatenate([vowel(letter, pitch, rng.uniform(0.08, 0.16)) for letter in text])
        audio += 0.01 * rng.standard_normal(len(audio))
        yield {"seq_tag": f"{name}/{number}", "data": audio, "text": text}


def vowel(letter: str, pitch: float, seconds: float) -> np.ndarray:
    """The harmonics of ``pitch``, loud near the letter's two formants."""
    harmonics = np.arange(pitch, RATE / 2, pitch)
    gains = sum(1 / (1 + ((harmonics - formant) / 80) ** 2) for formant in FORMANTS[letter])
    time = np.arange(int(seconds * RATE)) / RATE
    return 0.15 * np.hanning(len(time)) * (np.sin(2 * np.pi * np.outer(time, harmonics)) @ gains)


def dataset_config(path: Path, seq_ordering: str) -> dict[str, Any]:
    """A dict as it would stand in a RETURNN setup."""
    return {
        "class": "OggZipDataset",
        "path": str(path),
        "audio": {
            "features": "log_mel_filterbank",
            "num_feature_filters": BANDS,
            "norm_mean": "per_seq",
            "norm_std_dev": "per_seq",
        },
        "targets": {
            "class": "CharacterTargets",
            "vocab_file": None,
            "labels": LETTERS,
            "unknown_label": None,
        },
        "seq_ordering": seq_ordering,
    }


def batches_of(config: dict[str, Any]) -> rb.Loader:
    return rb.Loader(rb.pipe(config).batch(max_padded={"data": 600}).collate())


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Conv1d(BANDS, 48, 5, stride=2, padding=2),
        torch.nn.ReLU(),
        torch.nn.Conv1d(48, 48, 5, padding=2),
        torch.nn.ReLU(),
        torch.nn.Conv1d(48, BLANK + 1, 1),
    )


def scores_of(model: torch.nn.Module, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Log probabilities as ``[time, batch, labels]``, and their lengths."""
    scores = model(batch["data"].transpose(1, 2)).permute(2, 0, 1).log_softmax(-1)
    return scores, (batch["data:seq_len"] + 1) // 2


def train(model: torch.nn.Module, loader: rb.Loader, epochs: int, console: Console) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    with Progress(console=console, transient=True) as progress:
        bar = progress.add_task("")
        for epoch in range(1, epochs + 1):
            loader.set_epoch(epoch)
            progress.reset(bar, total=len(loader), description=f"epoch {epoch} of {epochs}")
            losses = []
            for batch in loader:
                scores, lengths = scores_of(model, batch)
                loss = torch.nn.functional.ctc_loss(
                    scores, batch["classes"], lengths, batch["classes:seq_len"], blank=BLANK
                )
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
                progress.advance(bar)
            console.print(f"epoch {epoch}: loss {np.mean(losses):.3f}")


@torch.no_grad()
def recognise(model: torch.nn.Module, loader: rb.Loader) -> Iterator[tuple[str, str]]:
    """Each utterance's text, and what greedy decoding hears."""
    for batch in loader:
        scores, lengths = scores_of(model, batch)
        for best, length, text in zip(scores.argmax(-1).T, lengths, batch["raw"], strict=True):
            labels = best[:length].unique_consecutive().tolist()
            yield str(text), "".join(LETTERS[label] for label in labels if label != BLANK)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--utterances", type=int, default=300, help="size of the training set")
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()
    console = Console(highlight=False)
    torch.manual_seed(0)
    model = make_model()
    with tempfile.TemporaryDirectory() as folder:
        train_zip, test_zip = Path(folder, "train.ogg.zip"), Path(folder, "test.ogg.zip")
        with console.status("writing the corpus"):
            write_oggzip(utterances("train", arguments.utterances, 1), train_zip, sample_rate=RATE)
            write_oggzip(utterances("test", 30, 2), test_zip, sample_rate=RATE)
        loader = batches_of(dataset_config(train_zip, "laplace:.50"))
        train(model, loader, arguments.epochs, console)
        results = list(recognise(model, batches_of(dataset_config(test_zip, "default"))))
    for said, heard in results[:5]:
        console.print(f"said {said:8}  heard {heard}")
    right = sum(said == heard for said, heard in results)
    console.print(f"{right} of {len(results)} unseen utterances are recognised without an error")


if __name__ == "__main__":
    main()
