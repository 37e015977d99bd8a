"""Spreading files over sub-epochs by their sizes."""

from __future__ import annotations

from collections.abc import Sequence


def bin_bounds(sizes: Sequence[int], bins: int) -> list[int]:
    """Offsets of ``bins`` consecutive runs of about equal total size, none of them empty."""
    starts, filled, after = [0], 0, sum(sizes)
    target = after / bins
    for position, size in enumerate(sizes):
        after -= size
        unopened, empty = bins - len(starts), starts[-1] == position
        if unopened and not empty and len(sizes) - position <= unopened:
            stays = False
        elif not unopened or filled + size <= target:
            filled += size
            continue
        else:
            stays = empty or filled + size - target <= target - filled
        starts.append(position + stays)
        filled = 0 if stays else size
        target = after / unopened
    return [*starts, len(sizes)]
