"""Loads the quantised models in folders of GPTQ, of AWQ and of our own."""

from tile_ops.checkpoints.loading import load_quantized
from tile_ops.checkpoints.marking import mark_model

__all__ = ["load_quantized", "mark_model"]
