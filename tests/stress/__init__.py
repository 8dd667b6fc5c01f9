"""Runs kernels many times on a busy GPU: `python -m tests.stress --help`."""
