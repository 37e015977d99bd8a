"""Workload M: a few frames of a long clip."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Run, workload

FPS, SECONDS, FRAMES = 25, 30, 32
HEIGHT, WIDTH = 360, 640


def write_clips(folder: Path, count: int) -> None:
    """One clip under many names: a slow pan over a texture, with x264's default key frames."""
    import av
    import cv2

    folder.mkdir(exist_ok=True)
    coarse = np.random.default_rng(0).integers(0, 256, (HEIGHT // 8, 400, 3), np.uint8)
    texture = cv2.resize(coarse, None, fx=8, fy=8, interpolation=cv2.INTER_CUBIC)
    with av.open(str(folder / "0.mp4"), "w") as container:
        options = {"preset": "veryfast"}
        stream = container.add_stream("libx264", FPS, options, width=WIDTH, height=HEIGHT)
        for number in range(FPS * SECONDS):
            move = np.array([[1, 0, -1.7 * number], [0, 1, 0]])
            pixels = cv2.warpAffine(texture, move, (WIDTH, HEIGHT))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    for number in range(1, count):
        (folder / f"{number}.mp4").write_bytes((folder / "0.mp4").read_bytes())


@workload("M", "32 frames from a 30 s clip")
def frames_of_a_clip(run: Run) -> None:
    import av
    import torch

    import returnn_bridge as rb
    from returnn_bridge.transforms.clips import TemporalRandomCrop, UniformTemporalSubsample

    folder = run.made("videos", lambda path: write_clips(path, max(run.scaled(24), 6)))
    paths = sorted(folder.glob("*.mp4"))

    def ours(selection: Any) -> None:
        for path in paths:  # so that nothing is known of the file from an earlier pass
            os.utime(path)
        for batch in rb.Loader(rb.pipe(folder).select_frames(selection).batch(1).collate()):
            if batch["video"].shape != (1, FRAMES, HEIGHT, WIDTH, 3):
                raise RuntimeError(f"a batch has the shape {batch['video'].shape}")

    def whole() -> None:
        """It decodes every frame, but converts only those that it keeps."""
        for path in paths:
            with av.open(str(path)) as container:
                container.streams.video[0].codec_context.thread_count = 1
                frames = enumerate(container.decode(video=0))
                kept = [frame.to_ndarray(format="rgb24") for at, frame in frames if at < FRAMES]
            torch.from_numpy(np.stack(kept))

    peer = run.time("decoding the whole clip", whole, peer=True)
    window = run.time("returnn_bridge, a random window", lambda: ours(TemporalRandomCrop(FRAMES)))
    spread = run.time(
        "returnn_bridge, spread over the clip", lambda: ours(UniformTemporalSubsample(FRAMES))
    )
    run.report("a random window against the whole clip", peer / window, at_least=3)
    run.report("spread frames against the whole clip", peer / spread)
