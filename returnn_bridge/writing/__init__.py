"""Writers of HDF, OggZip and Parquet files, and tokenisation jobs.

Names are imported on first use, so that no writer waits for another's libraries.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from returnn_bridge.writing.hdf import write_hdf
    from returnn_bridge.writing.oggzip import write_oggzip
    from returnn_bridge.writing.parquet import write_parquet
    from returnn_bridge.writing.tensor_parquet import write_tensor_parquet
    from returnn_bridge.writing.tokenizing import branch, tokenize

__all__ = [
    "branch",
    "tokenize",
    "write_hdf",
    "write_oggzip",
    "write_parquet",
    "write_tensor_parquet",
]

_HOME_OF = {
    "branch": "tokenizing",
    "tokenize": "tokenizing",
    "write_hdf": "hdf",
    "write_oggzip": "oggzip",
    "write_parquet": "parquet",
    "write_tensor_parquet": "tensor_parquet",
}


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
