"""Loads the quantised models in folders of GPTQ, of AWQ and of our own."""

from tile_ops.checkpoints.loading import load_quantized

__all__ = ["load_quantized"]
