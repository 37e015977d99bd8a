"""What the functions on collated batches share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from returnn_bridge.core.checks import known_keys
from returnn_bridge.core.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor

Batch = Mapping[str, Any]

ATTENTION_MASK = "attention_mask"
ATTENTION_BIAS = "attention_bias"
INSTANCE_MASK = "instance_mask"


def ids_of(batch: Batch, key: str) -> Tensor:
    """The ``[rows, width]`` tensor of token ids."""
    if isinstance(batch, Mapping):
        known_keys("a function on token batches", [key], list(batch))
        if hasattr(batch[key], "is_cuda") and batch[key].ndim == 2:
            ids: Tensor = batch[key]
            return ids
    raise ConfigError(
        f"this needs a batch whose {key!r} is a [rows, width] tensor; "
        "put it after .collate(), without packed="
    )


def real_tokens(batch: Batch, key: str) -> Tensor:
    """Where collation added no padding: by the attention mask, or else taken to be on the right."""
    ids_of(batch, key)  # refuses what is no batch
    if ATTENTION_MASK in batch:
        mask: Tensor = batch[ATTENTION_MASK].bool()
        return mask
    return unpadded(batch, key, left=False)


def unpadded(batch: Batch, key: str, left: bool) -> Tensor:
    """Where collation added no padding, given the side on which it pads."""
    ids = ids_of(batch, key)
    mask = within_lengths(ids, batch.get(f"{key}:seq_len"))
    mask = mask.flip(1) if left else mask
    # Looking at the ids on a GPU would make the training loop wait for it.
    if ids.is_cpu and not mask.all() and _vary(ids[~mask]) and not _vary(ids[~mask.flip(1)]):
        raise ConfigError(
            f"the batch is padded on the {'right' if left else 'left'}; "
            f"call add_attention_mask(batch, left={not left}) first"
        )
    return mask


def _vary(ids: Tensor) -> bool:
    return bool((ids != ids[0]).any())


def within_lengths(ids: Tensor, lengths: Tensor | None) -> Tensor:
    import torch

    if lengths is None:
        return torch.ones_like(ids, dtype=torch.bool)
    return torch.arange(ids.shape[1], device=ids.device) < lengths.to(ids.device)[:, None]
