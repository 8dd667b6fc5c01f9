"""The operators of a mixture of experts."""

from tile_ops.ops.experts.grouped import grouped_linear
from tile_ops.ops.experts.mixture import experts
from tile_ops.ops.experts.quantized import dequant_experts

__all__ = ["dequant_experts", "experts", "grouped_linear"]
