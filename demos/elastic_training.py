"""Train on two ranks under torchrun, kill them within an epoch, and finish it on three.

    python demos/elastic_training.py

Afterwards it checks that the surviving steps trained on every sequence exactly once.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

SEQUENCES = 500
KILLED_AT_STEP = 8
CHECKPOINT_EVERY = 3


def make_corpus(path: Path) -> None:
    import numpy as np

    from returnn_bridge.writing import write_hdf

    rng = np.random.default_rng(0)
    frames = (rng.normal(size=(rng.integers(10, 80), 8)).astype("f4") for _ in range(SEQUENCES))
    write_hdf(
        (
            {"seq_tag": f"seq-{number}", "data": data, "classes": data[:, :4].argmax(axis=1)}
            for number, data in enumerate(frames)
        ),
        path,
    )


def train(folder: Path) -> None:
    """One rank of one epoch; the same code starts it and resumes it."""
    import torch
    import torch.distributed as dist

    import returnn_bridge as rb

    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    pipe = rb.pipe(folder / "corpus.hdf").tight_batches(max_padded=600)
    loader = rb.Loader(pipe.collate(pad={"classes": -100}, dtype={"classes": "int64"}))

    checkpoint, tags, step = folder / "checkpoint.pt", [], 0
    is_resumed = checkpoint.exists()
    if is_resumed:
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        tags, step = saved["tags"], saved["step"]

    for batch in loader:
        step += 1
        logits = model(batch["data"])
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["classes"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        of_ranks: list[list[str]] = [[] for _ in range(dist.get_world_size())]
        dist.all_gather_object(of_ranks, batch["seq_tag"].tolist())
        tags += [tag for own in of_ranks for tag in own]
        if dist.get_rank() == 0:
            print(
                f"step {step} of {len(loader)}, {len(of_ranks)} ranks, loss {loss.item():.3f}",
                flush=True,
            )
        if dist.get_rank() == 0 and step % CHECKPOINT_EVERY == 0:
            parts = {"model": model, "optimizer": optimizer, "loader": loader}
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**states, "tags": tags, "step": step}, folder / "draft.pt")
            os.replace(folder / "draft.pt", checkpoint)
        if step == KILLED_AT_STEP and not is_resumed:
            os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == 0:
        (folder / "tags.json").write_text(json.dumps(tags))


def run_rank(folder: Path) -> None:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    train(folder)
    # The model holds on to the group, whose threads can abort Python's exit if they outlive it.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


def torchrun(ranks: int, folder: Path) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return subprocess.run(
        [*command, __file__, str(folder)],
        env={**os.environ, **loopback},
        stderr=subprocess.PIPE,
        text=True,
    )


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_corpus(folder / "corpus.hdf")
        killed = torchrun(2, folder)
        if not (folder / "checkpoint.pt").exists():
            sys.exit(killed.stderr)
        print(f"killed (exit status {killed.returncode}); resuming on three ranks", flush=True)
        resumed = torchrun(3, folder)
        if resumed.returncode:
            sys.exit(resumed.stderr)
        seen = Counter(json.loads((folder / "tags.json").read_text()))
    lost, repeated = SEQUENCES - len(seen), seen.total() - len(seen)
    print(f"trained on {len(seen)} sequences: {lost} lost, {repeated} repeated")
    return 1 if lost or repeated else 0


if __name__ == "__main__":
    if "RANK" in os.environ and len(sys.argv) == 2:
        run_rank(Path(sys.argv[1]))
    else:
        sys.exit(main())
