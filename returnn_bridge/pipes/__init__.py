"""The DataPipes and the machinery that runs a chain of stages."""
