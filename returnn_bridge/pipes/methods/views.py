"""Methods that sample rows, and make views of them."""

from __future__ import annotations

from returnn_bridge.pipes.methods.base import Chainable


class ViewMethods(Chainable):
    pass
