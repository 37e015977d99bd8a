"""From a list of captioned videos to stored latents, and from those to training batches.

    python demos/video_clips.py [MERGE_FILE] [--epochs 20]

Without a file it draws some videos of its own. Pooling stands in for a VAE, and a table of random
vectors for a text encoder.
"""

import argparse
import json
import tempfile
from pathlib import Path

import av
import numpy as np
import torch

import returnn_bridge as rb
from returnn_bridge.transforms import clips
from returnn_bridge.transforms.embeddings import DropEmbedding, PadEmbedding
from returnn_bridge.writing import write_tensor_parquet

FRAMES, SIZE, TOKENS, WIDTH = 8, (32, 48), 32, 16
COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}


def write_video(path, colour, count):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=96, height=64)
        for number in range(count):
            pixels = np.full((64, 96, 3), colour, np.uint8)
            pixels[24:40, number : number + 16] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def write_dataset(folder):
    records = []
    for name, colour in COLOURS.items():
        for count in (5, 30, 40, 50, 60):  # the first is too short
            write_video(folder / f"{name}-{count}.mp4", colour, count)
            records.append(
                {
                    "path": f"{name}-{count}.mp4",
                    "cap": [f"a square on {name}", f"{name} behind a square"],
                    "resolution": {"width": 96, "height": 64},
                    "fps": 25,
                    "duration": count / 25,
                }
            )
    (folder / "captions.json").write_text(json.dumps(records))
    (folder / "merge.txt").write_text(".,captions.json\n")
    return folder / "merge.txt"


def clip_loader(merge_file):
    pipe = (
        rb.pipe(merge_file, format="video_captions", on_error="skip")
        .where(clips.AspectRatio(SIZE[0] / SIZE[1]))
        .select_frames(clips.ResampleFrames(16), clips.TemporalRandomCrop(FRAMES))
        .where(lambda columns: columns["num_frames"] == FRAMES, "too_short")
        .map(clips.CropResize(SIZE))
        .map(clips.NormalizeClip(layout="CTHW"))
        .random_map(clips.ChooseCaption())
        .map(clips.TokenizeCaption("bytes", TOKENS))
        .batch(4)
        .collate()
    )
    return rb.Loader(pipe, num_threads=2)


def latent_samples(loader):
    table = torch.randn(256, WIDTH)
    for batch in loader:
        latents = torch.nn.functional.avg_pool3d(batch["video"], (4, 8, 8))
        for row, latent in enumerate(latents):
            ids = batch["input_ids"][row][batch["cond_mask"][row] == 1]
            yield {
                "vae_latent": latent.half(),
                "text_embedding": table[ids],
                "caption": str(batch["caption"][row]),
            }


def train(folder, epochs):
    """Learn a latent's colour from its caption. Returns the first and the last epoch's loss."""
    pipe = (
        rb.pipe(folder)
        .shuffle(window=64)
        .map(PadEmbedding(TOKENS))
        .random_map(DropEmbedding(0.1))
        .batch(4)
        .collate()
    )
    loader, model, losses = rb.Loader(pipe), torch.nn.Linear(WIDTH, 3), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(epochs):
        losses.append(0.0)
        for batch in loader:
            tokens = batch["text_attention_mask"].sum(1, keepdim=True).clamp(min=1)
            guess = model(batch["text_embedding"].sum(1) / tokens)
            loss = (guess - batch["vae_latent"].float().mean((2, 3, 4))).square().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses[-1] += loss.item()
    print(f"loss: {losses[0]:.2f} in the first epoch, {losses[-1]:.2f} in the last")
    return losses[0], losses[-1]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("merge_file", nargs="?", help="one line: <folder>,<JSON list>")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        latents = Path(scratch) / "latents"
        try:
            loader = clip_loader(options.merge_file or write_dataset(Path(scratch)))
            write_tensor_parquet(latent_samples(loader), latents)
            too_short = loader.stats().get("too_short", 0)
            print(f"{len(rb.open_source(latents))} clips encoded, {too_short} too short")
            return train(latents, max(options.epochs, 1))
        except rb.Error as error:
            raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
