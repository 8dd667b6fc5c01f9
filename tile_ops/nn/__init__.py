"""Modules over the shipped operators."""

from tile_ops.nn.experts import Experts
from tile_ops.nn.gated_mlp import GatedMLP
from tile_ops.nn.linear import Linear
from tile_ops.nn.norm import LayerNorm, RMSNorm
from tile_ops.nn.quant_experts import QuantStack
from tile_ops.nn.quant_linear import QuantLinear

__all__ = ["Experts", "GatedMLP", "LayerNorm", "Linear", "QuantLinear", "QuantStack", "RMSNorm"]
