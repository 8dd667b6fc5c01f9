"""The functions whose queries, keys and values come in one tensor."""

import pytest
import torch
import torch.nn.functional as F

import tile_ops
from tile_dsl import TileError


@pytest.mark.backends("cpu", "cuda")
def test_each_form_is_causal_attention(device):
    qkv = torch.randn(2, 70, 3, 2, 16, device=device, requires_grad=True)
    rows, starts = qkv.flatten(0, 1), torch.tensor([0, 70, 140], dtype=torch.int32, device=device)
    wanted = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True).transpose(1, 2)
    (slope,) = torch.autograd.grad(wanted.square().sum(), qkv)
    for found in (
        tile_ops.flash_attn_qkvpacked_func(qkv, 0.0, None, True),
        tile_ops.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], causal=True),
        tile_ops.flash_attn_varlen_qkvpacked_func(rows, starts, 70, causal=True),
        tile_ops.flash_attn_varlen_kvpacked_func(rows[:, 0], rows[:, 1:], starts, starts, 70, 70, causal=True),
    ):
        torch.testing.assert_close(found.view(wanted.shape), wanted, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(torch.autograd.grad(found.square().sum(), qkv)[0], slope, rtol=1e-4, atol=1e-4)
    with pytest.raises(TileError, match="stack 2 tensors"):
        tile_ops.flash_attn_kvpacked_func(qkv[:, :, 0], qkv)
