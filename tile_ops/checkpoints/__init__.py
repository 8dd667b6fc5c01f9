"""Loads quantised models: those that other tools wrote, and our own."""

from tile_ops.checkpoints.loading import load_quantized

__all__ = ["load_quantized"]
