import runpy
from pathlib import Path

from PIL import Image


def test_contrastive_demo_learns_and_draws(tmp_path):
    demo = runpy.run_path(str(Path(__file__).parents[2] / "demos" / "contrastive.py"))
    losses = demo["main"](["--epochs", "4", "--picture", str(tmp_path / "views.png")])
    assert losses[-1] < 0.7 * losses[0]
    assert Image.open(tmp_path / "views.png").size == (7 * 132, 18 + 4 * 132)
