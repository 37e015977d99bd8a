"""Train a tiny model from a RETURNN HDF file, until the loss has clearly fallen.

    python demos/train_hdf.py              # on a small corpus that it makes
    python demos/train_hdf.py train.hdf    # on your own file

With labels for every frame it learns to predict them, and otherwise to predict the next frame.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.progress import Progress
from torch import nn

import returnn_bridge as rb
from returnn_bridge.writing import write_hdf

LONGEST = 200
MOST_CLASSES = 100_000


def made_up_corpus(count: int = 600, classes: int = 12) -> Iterator[dict[str, Any]]:
    """Noisy frames around one prototype for each label, held for a few frames as in speech."""
    rng = np.random.default_rng(0)
    prototypes = rng.normal(size=(classes, 20))
    for number in range(count):
        segments = rng.integers(5, 30)
        labels = np.repeat(rng.integers(classes, size=segments), rng.integers(2, 7, segments))
        frames = prototypes[labels] + rng.normal(scale=1.5, size=(len(labels), 20))
        yield {
            "seq_tag": f"utterance-{number}",
            "data": frames.astype(np.float32),
            "classes": labels.astype(np.int32),
        }


def is_sparse(field: rb.Field) -> bool:
    return len(field.shape) == 1 and np.dtype(field.dtype).kind in "iu"


def choose_keys(source: rb.Source) -> tuple[str, str | None]:
    """The input's key, and that of labels with the same lengths if there are any."""
    keys = [key for key, field in source.fields.items() if field.is_sequence]
    if not keys or not len(source):
        raise rb.DataError(f"{source.describe()} holds no sequences to train on")
    inputs = "data" if "data" in keys else keys[0]
    for key in keys:
        aligned = np.array_equal(source.lengths(key), source.lengths(inputs))
        if key != inputs and aligned and is_sparse(source.fields[key]):
            return inputs, key
    return inputs, None


def class_count(source: rb.Source, key: str) -> int:
    """Files often declare one class for a stream that has many, so look at the values too."""
    batches = rb.pipe(source).shuffle().batch(64).collate(packed=True)
    seen = max(int(b[key].max()) for b in itertools.islice(batches, 200) if b[key].numel())
    return min(max(source.fields[key].classes or 0, seen + 1), MOST_CLASSES)


class Model(nn.Module):
    def __init__(self, source: rb.Source, width: int = 64):
        super().__init__()
        self.inputs, self.labels = choose_keys(source)
        field = source.fields[self.inputs]
        self.embeds = is_sparse(field)
        size = class_count(source, self.inputs) if self.embeds else int(np.prod(field.shape[1:]))
        self.first = nn.Embedding(size, width) if self.embeds else nn.Linear(size, width)
        self.norm = nn.Identity() if self.embeds else nn.BatchNorm1d(size, affine=False)
        self.context = nn.Conv1d(width, width, 3)
        self.last = nn.Linear(width, class_count(source, self.labels) if self.labels else size)

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        """The mean loss over the frames that are not padding."""
        frames = batch[self.inputs]
        real = torch.arange(frames.shape[1]) < batch[f"{self.inputs}:seq_len"][:, None]
        if self.embeds:
            frames = frames.long().clamp(0, self.first.weight.shape[0] - 1)
        else:
            frames = frames.float().reshape(*real.shape, -1)
            frames[real] = self.norm(frames[real])
        past = nn.functional.pad(self.first(frames).transpose(1, 2), (2, 0))
        hidden = self.context(past).transpose(1, 2).relu()
        if self.labels:
            output, wanted = self.last(hidden[real]), batch[self.labels][real]
        else:
            output, wanted = self.last(hidden[:, :-1][real[:, 1:]]), frames[:, 1:][real[:, 1:]]
        if self.labels or self.embeds:
            return nn.functional.cross_entropy(output, wanted.long().clamp(0, output.shape[1] - 1))
        return nn.functional.mse_loss(output, wanted)


def train(path: Path, steps: int) -> tuple[float, float]:
    """The mean loss of the first few steps and of the last few."""
    torch.manual_seed(0)
    source = rb.open_source(path)
    model = Model(source)
    cut = {key: LONGEST for key in (model.inputs, model.labels) if key}
    pipe = (
        rb.pipe(source)
        .chunk(cut, min_size=2)
        .order("laplace:.100", key=model.inputs)
        .batch(max_padded={model.inputs: 2000})
        .shuffle()
        .collate()
    )
    pipe.explain()
    loader = rb.Loader(pipe)
    if not len(loader):
        raise rb.DataError("no sequence has two frames or more", file=path)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    losses = []
    with Progress() as progress:
        bar = progress.add_task("training", total=steps)
        for batch in itertools.islice(epochs, steps):
            loss = model(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            progress.update(
                bar, advance=1, description=f"epoch {loader.epoch}, loss {losses[-1]:.3f}"
            )
    few = max(steps // 10, 1)
    return float(np.mean(losses[:few])), float(np.mean(losses[-few:]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("hdf", nargs="?", type=Path, help="a RETURNN HDF file")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.hdf or Path(folder, "corpus.hdf")
        try:
            if arguments.hdf is None:
                write_hdf(made_up_corpus(), path)
            first, last = train(path, arguments.steps)
        except rb.Error as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    print(f"loss {'fell' if last < first else 'did not fall:'} from {first:.3f} to {last:.3f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
