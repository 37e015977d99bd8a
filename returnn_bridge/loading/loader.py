"""The loader."""

from returnn_bridge.pipes.datapipe import Pipe


class Loader(Pipe):
    def __init__(self, pipe: Pipe):
        super().__init__(pipe._chain, pipe._passes.fresh())
