"""Stand-ins for what RETURNN hands to postprocessing functions."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any


class Tensor:
    """An array in ``raw_tensor``. Further keywords, such as ``dims``, are kept as attributes."""

    def __init__(self, name: str = "", dims: Any = None, dtype: Any = None, **declared: Any):
        self.name = name
        self.dims = dims
        self.dtype = dtype
        self.raw_tensor: Any = None
        self.sparse_dim: Any = None
        vars(self).update(declared)

    def copy(self, name: str | None = None) -> Tensor:
        other = copy.copy(self)
        other.name = name or self.name
        return other

    def copy_template(self, name: str | None = None, *, dtype: Any = None) -> Tensor:
        other = self.copy(name)
        other.raw_tensor, other.dtype = None, dtype or self.dtype
        return other


class TensorDict:
    """One sample: a :class:`Tensor` for each key, in ``data``."""

    def __init__(self, data: Any = None):
        self.data: dict[str, Any] = {}
        if data is not None:
            self.update(data)

    def update(self, data: Any, *, auto_convert: bool = False) -> None:
        """Add another one's tensors, a dict of tensors or of their keywords, or a list of them."""
        data = data if isinstance(data, Mapping | list | tuple) else data.data
        named = data if isinstance(data, Mapping) else {tensor.name: tensor for tensor in data}
        for key, tensor in named.items():
            is_spec = isinstance(tensor, Mapping)
            self.data[key] = Tensor(**{"name": key, **tensor}) if is_spec else tensor.copy()

    def __getitem__(self, key: str) -> Any:
        return self.data[key]

    def __contains__(self, key: str) -> bool:
        return key in self.data

    def copy_template(self) -> TensorDict:
        return TensorDict({key: tensor.copy_template() for key, tensor in self.data.items()})
