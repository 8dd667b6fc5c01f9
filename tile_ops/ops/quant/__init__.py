"""Defines the operators on quantised weights and 8-bit matrices."""

from tile_ops.ops.quant.conversions import dequantize, quantize, quantize_activations
from tile_ops.ops.quant.matmul import dequant_matmul, scaled_mm

__all__ = ["dequant_matmul", "dequantize", "quantize", "quantize_activations", "scaled_mm"]
