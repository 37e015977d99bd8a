"""Legacy datasets as fast, exact PyTorch DataPipes.

Names are imported on first use, so that reading and planning never wait for torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "core.errors": ("ConfigError", "DataError", "Error"),
    "core.fields": ("Field",),
    "core.plan": ("Plan",),
    "core.ragged": ("Ragged",),
    "core.rows": ("Rows",),
    "core.source": ("Source",),
    "core.stage": ("Context", "Stage"),
    "transforms.vocabularies": ("Vocabulary", "load_vocabulary"),
    "pipes.datapipe": ("Pipe",),
    "pipes.epochs": ("SharedEpoch",),
    "pipes.map_pipe": ("MapPipe",),
    "loading.loader": ("Loader",),
    "compat": (
        "ReturnnDatasetFullMapDataPipe",
        "ReturnnDatasetIterDataPipe",
        "ReturnnDatasetPerEpochMapDataPipe",
        "ReturnnDatasetResetDefaultEpochCounterCallback",
        "ReturnnDatasetResetMpSharedEpochCallback",
        "ReturnnDatasetResetNoOpCallback",
    ),
    "opening": ("concat", "join", "map_pipe", "mix", "open_source", "pipe"),
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name in ("compat", "testing", "writing"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_HOME_OF[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
