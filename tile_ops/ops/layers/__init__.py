"""The operators behind the layers of a transformer, other than attention and the plain GEMM."""

from tile_ops.ops.layers.cross_entropy import linear_cross_entropy, token_log_probs
from tile_ops.ops.layers.gated import gated_linear
from tile_ops.ops.layers.gated_merged import merged_gated_linear
from tile_ops.ops.layers.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from tile_ops.ops.layers.projections import qkv_linear
from tile_ops.ops.layers.residual import linear_add
from tile_ops.ops.layers.rotary import rotary
from tile_ops.ops.layers.softmax import softmax

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "gated_linear",
    "layer_norm",
    "linear_add",
    "linear_cross_entropy",
    "merged_gated_linear",
    "qkv_linear",
    "rms_norm",
    "rotary",
    "softmax",
    "token_log_probs",
]
