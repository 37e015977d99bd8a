"""Train a tiny SimCLR model on two views of each image, and save a picture of views and masks.

python demos/contrastive.py [--images FOLDER] [--epochs 12] [--picture views.png]

Without a folder of your own it draws its images, so nothing is downloaded.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

import returnn_bridge as rb
from returnn_bridge.transforms import images as T

SIDE = 32
IMAGES_PER_BATCH = 32


def augmentation(side: int) -> T.Compose:
    return T.Compose(
        T.RandomResizedCrop(side, scale=(0.35, 1)),
        T.RandomHorizontalFlip(),
        T.ColorJitter(0.3, 0.3, 0.3, 0.04, p=0.8),
        T.GaussianBlur(sigma=(0.1, side / 40), p=0.5),
    )


def draw_images(folder: Path, count: int) -> None:
    """A few coloured polygons on a plain ground."""
    rng = np.random.default_rng(0)
    for number in range(count):
        ground, *colours = map(tuple, rng.integers(256, size=(6, 3)).tolist())
        image = Image.new("RGB", (96, 96), ground)
        for colour in colours:
            circle = *rng.integers(12, 84, 2).tolist(), int(rng.integers(12, 30))
            corners, turn = int(rng.integers(3, 8)), int(rng.integers(90))
            ImageDraw.Draw(image).regular_polygon(circle, corners, turn, colour)
        image.save(folder / f"{number}.png")


def train(data: rb.Pipe, epochs: int) -> list[float]:
    """Each epoch's mean loss."""
    views = (
        data.shuffle().views(2).random_map(augmentation(SIDE)).map(T.ToImage(mean=0.5, std=0.25))
    )
    loader = rb.Loader(views.batch(2 * IMAGES_PER_BATCH).collate_views(affinity="sample_idx"))
    torch.manual_seed(0)
    layers = [
        nn.Sequential(nn.Conv2d(narrow, wide, 3, 2, 1), nn.BatchNorm2d(wide), nn.ReLU())
        for narrow, wide in ((3, 16), (16, 32), (32, 64))
    ]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 32))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    history = []
    for epoch in range(1, epochs + 1):
        losses, hits = [], []
        for batch in loader:
            points = nn.functional.normalize(model(batch["image"]))
            itself = torch.eye(len(points), dtype=torch.bool)
            logits = (points @ points.T / 0.1).masked_fill(itself, -torch.inf)
            partner = batch["G"].masked_fill(itself, 0).argmax(1)
            loss = nn.functional.cross_entropy(logits, partner)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            hits += (logits.argmax(1) == partner).tolist()
        history.append(float(np.mean(losses)))
        print(f"epoch {epoch}: loss {history[-1]:.3f}, {np.mean(hits):.0%} find their other view")
    return history


def save_picture(data: rb.Pipe, path: Path, rows: int = 4, side: int = 128) -> None:
    """One image a row: the original, two views, and three kinds of mask over its centre."""
    patch, whole = side // 8, T.Compose(T.Resize(side), T.CenterCrop(side))
    views = {
        "original": whole,
        "view 1": augmentation(side),
        "view 2": augmentation(side),
        "PatchMasking": T.Compose(whole, T.PatchMasking(patch, 0.4, fill=128)),
        "MAE: visible": T.Compose(whole, T.RandomMask(patch), showing("mask_visible")),
        "I-JEPA": T.Compose(whole, T.ContextTargetsMask(patch)),
    }
    strips = []
    for sample in data.slice(0, rows).random_map(T.MultiView(views)):
        shown = dict(sample["views"])
        blocks = shown.pop("I-JEPA")
        shown["I-JEPA: context"] = showing("mask_context")(blocks)
        shown["I-JEPA: targets"] = showing("masks_target")(blocks)
        tiles = [
            np.pad(view["image"], [(2, 2), (2, 2), (0, 0)], constant_values=255)
            for view in shown.values()
        ]
        strips.append(np.hstack(tiles))
    picture = Image.fromarray(np.vstack([np.full_like(strips[0][:18], 255), *strips]))
    for column, title in enumerate(shown):
        ImageDraw.Draw(picture).text((column * (side + 4) + 4, 4), title, "black")
    picture.save(path)


def showing(key: str) -> T.Lambda:
    """Darkens all but the patches that ``key`` lists."""

    def darken(sample: dict) -> np.ndarray:
        image = sample["image"]
        listed = np.isin(np.arange(64), sample[key]).reshape(8, 8, 1)
        lit = listed.repeat(len(image) // 8, 0).repeat(len(image) // 8, 1)
        return np.where(lit, image, image // 6)

    return T.Lambda(darken)


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder of images (default: drawn ones)")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--picture", type=Path, default=Path("views.png"))
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as drawn:
        if options.images is None:
            draw_images(Path(drawn), 128)
        data = rb.pipe(options.images or drawn, format="images", classes=False)
        history = train(data, options.epochs)
        save_picture(data, options.picture)
    print(f"saved {options.picture}")
    return history


if __name__ == "__main__":
    main()
