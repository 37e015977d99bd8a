"""Functions for spawned processes, which import this module and so stay clear of torch."""

import numpy as np


def stamp(item, *, epoch, seq_idx, **_):
    item["classes"].raw_tensor = np.append(item["classes"].raw_tensor, np.int32([epoch, seq_idx]))
    return item


def drawn(stream, *, rng, **_):
    for item in stream:
        if rng.rand() < 0.7:
            yield item
