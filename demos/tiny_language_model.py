"""From a text file to a tiny trained language model.

    python demos/tiny_language_model.py [TEXT_FILE] [--steps 300]

Without a file it makes up sentences of its own.
"""

import argparse
import itertools
import random
import tempfile
from pathlib import Path

import sentencepiece
import torch

import returnn_bridge as rb
from returnn_bridge.writing import tokenize

WINDOW = 32


def write_sentences(path):
    rng = random.Random(0)
    slots = [
        ["the cat", "a dog", "my neighbour", "the old king"],
        ["sees", "follows", "paints", "forgets"],
        ["a bird", "the river", "every tree", "her garden"],
        ["at night.", "in spring.", "once more."],
    ]
    path.write_text("".join(" ".join(map(rng.choice, slots)) + "\n" for _ in range(5000)))
    return path


def train_vocabulary(text, path):
    lines = (sample["data"] for sample in rb.open_source(text))
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=itertools.islice(lines, 100_000),
            model_writer=file,
            vocab_size=1000,
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=0.99,
            minloglevel=2,
        )
    return rb.load_vocabulary(path)


class LanguageModel(torch.nn.Module):
    def __init__(self, classes, width=64):
        super().__init__()
        self.embed = torch.nn.Embedding(classes, width)
        self.recurrent = torch.nn.LSTM(width, width, batch_first=True)
        self.output = torch.nn.Linear(width, classes)

    def forward(self, ids):
        return self.output(self.recurrent(self.embed(ids))[0])

    def loss(self, ids):
        logits = self(ids[:, :-1])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def batches(folder, split):
    windows = rb.pipe(folder, split=split).windows(WINDOW + 1)
    return rb.Loader(windows.shuffle().batch(16).collate(dtype="int64"))


@torch.no_grad()
def evaluate(model, held_out):
    return sum(model.loss(ids).item() * len(ids) for ids in held_out) / sum(map(len, held_out))


@torch.no_grad()
def continue_text(model, vocabulary):
    ids = [vocabulary.eos_id]
    while len(ids) < WINDOW and (len(ids) == 1 or ids[-1] != vocabulary.eos_id):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    return vocabulary.decode(ids)


def train(text, steps, folder):
    """Returns the validation loss before and after training."""
    vocabulary = train_vocabulary(text, folder / "pieces.model")
    counts = tokenize(text, folder / "tokens", vocab=vocabulary)
    print(f"{counts['train_tokens']} tokens to train on, {counts['val_tokens']} held out")
    if counts["val_tokens"] <= WINDOW:
        raise SystemExit(f"{text} is too short; it needs some hundred lines")

    torch.manual_seed(0)
    model = LanguageModel(vocabulary.size)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    held_out = [batch["data"] for batch in itertools.islice(batches(folder / "tokens", "val"), 50)]
    before = evaluate(model, held_out)
    # Each pass over a loader is the next epoch, in a new order.
    epochs = itertools.chain.from_iterable(itertools.repeat(batches(folder / "tokens", "train")))
    for batch in itertools.islice(epochs, steps):
        optimizer.zero_grad()
        model.loss(batch["data"]).backward()
        optimizer.step()
    after = evaluate(model, held_out)
    print(f"validation loss: {before:.2f} before, {after:.2f} after {steps} steps")
    print(f"the model writes: {continue_text(model, vocabulary)}")
    return before, after


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", help="one document a line")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        text = options.text or write_sentences(Path(scratch) / "text.txt")
        try:
            return train(text, options.steps, Path(scratch))
        except rb.Error as error:
            raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
