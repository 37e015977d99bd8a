"""Methods that turn documents into training instances."""

from __future__ import annotations

from returnn_bridge.pipes.methods.selecting import SelectingMethods


class TokenMethods(SelectingMethods):
    pass
