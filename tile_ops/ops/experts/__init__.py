"""The operators of a mixture of experts."""

from tile_ops.ops.experts.grouped import grouped_linear
from tile_ops.ops.experts.mixture import mix_experts
from tile_ops.ops.experts.quantized import dequant_experts

__all__ = ["dequant_experts", "grouped_linear", "mix_experts"]
