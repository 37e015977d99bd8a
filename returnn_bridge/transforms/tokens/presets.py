"""The special ids of the tokenizers that public token files were made with."""

from __future__ import annotations

from dataclasses import dataclass
from types import MappingProxyType

from returnn_bridge.core.checks import one_of


@dataclass(frozen=True)
class TokenizerIds:
    """What a reader must know of a tokenizer. ``identifier`` is its name in lists of files."""

    vocab_size: int | None = None
    eos: int | None = None
    pad: int | None = None
    bos: int | None = None
    identifier: str | None = None


TOKENIZERS = MappingProxyType(
    {
        "dolma2": TokenizerIds(100278, 100257, 100277, identifier="allenai/dolma2-tokenizer"),
        "gpt-neox": TokenizerIds(50280, 50279, 1, identifier="allenai/gpt-neox-olmo-dolma-v1_5"),
        "gpt2": TokenizerIds(50257, 50256, 50256, identifier="gpt2"),
    }
)


def tokenizer_ids(tokenizer: str | TokenizerIds | None) -> TokenizerIds:
    if tokenizer is None or isinstance(tokenizer, TokenizerIds):
        return tokenizer or TokenizerIds()
    return TOKENIZERS[one_of("tokenizer", tokenizer, TOKENIZERS)]
