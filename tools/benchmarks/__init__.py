"""The workloads of tools/bench.py, one family a file."""
