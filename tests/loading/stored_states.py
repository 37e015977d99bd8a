"""The pipes behind tests/samples/loader_state. Run it to write the samples of a new version."""

import itertools
import json
from pathlib import Path

import returnn_bridge as rb
from tests.helpers import TIERS, in_tier, tags

FOLDER = Path(__file__).parent.parent / "samples" / "loader_state"


def noisy(sample, rng):
    return {**sample, "noise": rng.random()}


def stored_loader(tier):
    pipe = in_tier(tier, [3, 1, 4, 1, 5, 9, 2, 6] * 20, seed=5)
    pipe = pipe.random_map(noisy, keeps_lengths=True).filter_length(max=8)
    pipe = pipe.order("laplace:.10", window=48).chunk(4).batch(6, max_padded=16)
    pipe = pipe.shuffle(window=4).collate(pad=-1, dtype={"data": "int64"})
    return rb.Loader(pipe, rank=1, world_size=2)


if __name__ == "__main__":
    for tier in TIERS:
        loader = stored_loader(tier)
        loader.set_epoch(2)
        batches = iter(loader)
        list(itertools.islice(batches, 16))
        state, rest = loader.state_dict(), list(batches)
        stored = {
            "state": state,
            "remaining_tags": [tags(batch) for batch in rest],
            "first_noise": rest[0]["noise"].tolist(),
        }
        (FOLDER / f"v{state['version']}_{tier}.json").write_text(json.dumps(stored) + "\n")
