"""torch's own transformer layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from tile_ops.compat.torch_internals import is_computed, reason_to_call_sdpa
from tile_ops.models.swapping import Known, Swapped
from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.ops.attention import scaled_dot_product_attention
from tile_ops.ops.attention.arguments import LARGEST_HEAD
from tile_ops.ops.gemm.operators import linear

_INPUT_WEIGHTS = "in_proj_weight", "in_proj_bias"


class MultiheadAttention(Known, nn.MultiheadAttention):
    """It keeps the caller's layout, where torch's function would copy a batch-first one."""

    _tile_runs, _tile_calls = "tile.linear and tile.attention", ("linear", "multi_head_attention_forward")

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        reason = "the weights were asked for; pass need_weights=False" if need_weights else None
        reason = reason or self._tile_altered() or reason_to_fall_back(query, self.out_proj.weight)
        reason = reason or reason_to_call_sdpa()
        if reason := reason or self._tile_unusual(query, key, value, key_padding_mask, attn_mask, is_causal):
            self._tile_fallback = reason
            options = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            return super().forward(query, key, value, *options)

        order = (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3)
        q, k, v = (x.unflatten(2, (self.num_heads, -1)).permute(order) for x in self._tile_project(query, key, value))
        if is_causal and key_padding_mask is None:  # as in torch, the hint stands for the mask
            attn_mask = None
        elif attn_mask is not None and attn_mask.dim() == 3:
            attn_mask = torch.unflatten(attn_mask, 0, (-1, self.num_heads))
        padding = None if key_padding_mask is None else key_padding_mask[:, None, None]
        masks = [_additive(mask, q.dtype) for mask in (attn_mask, padding) if mask is not None]
        mask = None if not masks else masks[0] if len(masks) == 1 else masks[0] + masks[1]
        dropout = self.dropout if self.training else 0.0
        out = scaled_dot_product_attention(q, k, v, mask, dropout, is_causal and mask is None)
        out = out.permute((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3)).flatten(2)
        return linear(out, self.out_proj.weight, self.out_proj.bias), None

    def _tile_altered(self) -> str | None:
        """Each read of a computed weight may change its state, and torch reads some several times."""
        if self._tile_is_patched():
            return "it was patched"
        out = self.out_proj
        is_any = is_computed(out, "weight") or is_computed(out, "bias")
        return "a weight is computed" if is_any or any(is_computed(self, name) for name in _INPUT_WEIGHTS) else None

    def _tile_project(self, query: Tensor, key: Tensor, value: Tensor) -> Any:
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if weight is not None and query is key and key is value:
            return linear(query, weight, bias).chunk(3, -1)
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if weight is None else weight.chunk(3)
        biases = (None, None, None) if bias is None else bias.chunk(3)
        return [linear(*operands) for operands in zip((query, key, value), weights, biases, strict=True)]

    def _tile_unusual(self, query: Tensor, key: Tensor, value: Tensor, padding: Any, mask: Any, causal: bool) -> str:
        """torch also gets the calls that it refuses, so that none is taken to mean something by broadcasting."""
        if self.bias_k is not None or self.add_zero_attn or self.head_dim > LARGEST_HEAD:
            return f"it has add_bias_kv, add_zero_attn or heads larger than {LARGEST_HEAD}"
        if not query.dim() == key.dim() == value.dim() == 3:
            return "the input has no batch axis"
        axis = int(self.batch_first)
        batch, scores = query.shape[1 - axis], (query.shape[axis], key.shape[axis])
        fits = key.shape[1 - axis] == batch and key.shape[:2] == value.shape[:2]
        fits = fits and (padding is None or padding.shape == (batch, scores[1]))
        fits = fits and all(x is None or x.dtype == torch.bool or x.is_floating_point() for x in (padding, mask))
        if mask is not None:
            fits = fits and mask.shape == (scores if mask.dim() == 2 else (batch * self.num_heads, *scores))
        return "" if fits and not (causal and mask is None) else "the arguments do not fit each other"


class EncoderLayer(Swapped):
    """In inference torch's layer goes round its children, unless this attribute of its is zero."""

    _tile_runs = "tile.linear, tile.attention and tile.layer_norm, through its children"
    activation_relu_or_gelu = property(lambda self: 0, lambda self, value: None)

    def forward(self, src: Tensor, *args: Any, **named: Any) -> Any:
        if not src.is_nested:
            return super().forward(src, *args, **named)  # type: ignore[misc]
        self._tile_fallback = "the encoder nests padded inputs; make it with enable_nested_tensor=False"
        original: Any = object.__new__(self._tile_original)
        original.__dict__ = self.__dict__
        return original.forward(src, *args, **named)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)
    return mask if mask.dtype == dtype else mask.float()
