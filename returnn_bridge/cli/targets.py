"""The files that commands write."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path

from returnn_bridge.core.errors import ConfigError


def checked_suffix(target: Path, suffixes: Collection[str], overwrite: bool) -> str:
    """Refuse before the work what would be refused after it."""
    suffix = target.suffix.lower()
    if suffix not in suffixes:
        raise ConfigError(f"{target} must end in one of {', '.join(suffixes)}")
    if os.path.lexists(target.expanduser()) and not overwrite:
        raise ConfigError(f"{target} exists already; pass --overwrite to replace it")
    return suffix
