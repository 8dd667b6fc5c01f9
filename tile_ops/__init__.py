"""Operators written in the tile language. Importing this package defines them as `torch.ops.tile.*`."""

from tile_ops import nn
from tile_ops.checkpoints import load_quantized
from tile_ops.models import accelerate, report, restore
from tile_ops.models.experts import layers as _experts
from tile_ops.ops import flops as _flops
from tile_ops.ops import sharding as _sharding
from tile_ops.ops.attention import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
    scaled_dot_product_attention,
)
from tile_ops.ops.experts import grouped_linear, mix_experts
from tile_ops.ops.gemm.operators import linear, matmul, matmul_relu
from tile_ops.ops.layers import (
    add_layer_norm,
    add_rms_norm,
    gated_linear,
    layer_norm,
    linear_add,
    linear_cross_entropy,
    merged_gated_linear,
    qkv_linear,
    rms_norm,
    rotary,
    softmax,
    token_log_probs,
)
from tile_ops.ops.quant import dequant_matmul, dequantize, quantize, quantize_activations, scaled_mm
from tile_ops.ops.tuning import set_tuning

__tile_own_meaning__ = True  # these kernels follow torch on TF32, even under `tile_dsl.as_tilelang`

__all__ = [
    "accelerate",
    "add_layer_norm",
    "add_rms_norm",
    "dequant_matmul",
    "dequantize",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "gated_linear",
    "grouped_linear",
    "layer_norm",
    "linear",
    "linear_add",
    "linear_cross_entropy",
    "load_quantized",
    "matmul",
    "matmul_relu",
    "merged_gated_linear",
    "mix_experts",
    "nn",
    "qkv_linear",
    "quantize",
    "quantize_activations",
    "report",
    "restore",
    "rms_norm",
    "rotary",
    "scaled_dot_product_attention",
    "scaled_mm",
    "set_tuning",
    "softmax",
    "token_log_probs",
]

_flops.register_when_needed()
_sharding.register_when_needed()
_experts.register_when_needed()
