"""Which rows came before."""

from __future__ import annotations

import numpy as np

from returnn_bridge.core.types import Array


class SeenRows:
    """A set of digests as sorted runs, which take a sixth of the memory of a Python set."""

    def __init__(self, digests: Array):
        self._runs = [np.sort(digests)] if len(digests) else []

    def are_new(self, digests: Array) -> Array:
        """True for the first of each digest, unless it was added before."""
        distinct, first = np.unique(digests, return_index=True)
        new = np.zeros(len(digests), bool)
        new[first] = True
        for run in self._runs:
            nearest = np.minimum(np.searchsorted(run, distinct), len(run) - 1)
            new[first[run[nearest] == distinct]] = False
        return new

    def add(self, digests: Array) -> None:
        run = np.sort(digests)
        # Merging runs of like size keeps their number logarithmic.
        while self._runs and len(self._runs[-1]) <= 2 * len(run):
            run = np.concatenate([self._runs.pop(), run])
            run.sort(kind="stable")
        if len(run):
            self._runs.append(run)
