"""Attention under PyTorch's machinery, and what it refuses."""

import pytest
import torch
import torch._dynamo
from attention_reference import operands
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_lower_right

from tile_dsl import TileError
from tile_ops import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tile_ops import scaled_dot_product_attention as sdpa
from tile_ops.ops.attention.arguments import Call

pytestmark = pytest.mark.backends("cpu", "cuda")

HALF = torch.float16


def trained(device, length=190, batch=2):
    return [tensor.requires_grad_() for tensor in operands(device, HALF, batch, 4, 2, length, length + 9, 64)]


def causal(q, k, v):
    return sdpa(q, k, v, is_causal=True, enable_gqa=True)


def cache_arguments(device):
    q, k, v = (tensor.transpose(1, 2) for tensor in operands(device, HALF, 2, 8, 2, 1, 1, 128))
    caches = [torch.randn(2, 9, 2, 128, device=device, dtype=HALF) for _ in range(2)]
    return q, *caches, k, v, *(torch.tensor(values, dtype=torch.int32, device=device) for values in ([3, 8], [1, 0]))


def test_operators_pass_opcheck(device):
    q, k, v = trained(device)
    length_first = q.detach().transpose(1, 2).contiguous().transpose(1, 2)
    torch.library.opcheck(torch.ops.tile.attention.default, Call(length_first, k, v, right=0, deterministic=True))
    q, k_cache, v_cache, k, v, lengths, entries = cache_arguments(device)
    torch.library.opcheck(torch.ops.tile.append_to_cache.default, (k_cache, v_cache, k, v, lengths, entries, None))
    tensors = [tensor.transpose(1, 2) for tensor in (q, k_cache, v_cache)]
    settings = lengths, entries, None, None, None, 0.0, -1, -1, 0, 0
    torch.library.opcheck(torch.ops.tile.attention_with_cache.default, (*tensors, *settings))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_every_length(device):
    torch.compiler.reset()  # or the other device's graph is the first
    compiled = torch.compile(
        causal, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for length, batch in ((190, 3), (170, 5), (380, 3)):
        tensors = trained(device, length, batch)
        outs = compiled(*tensors), causal(*tensors)
        torch.testing.assert_close(
            *([out, *torch.autograd.grad(out.sum(), tensors)] for out in outs), atol=2e-3, rtol=2e-3
        )


def test_compiled_decoding_keeps_the_write(device):
    def step(q, k_cache, v_cache, k, v, lengths, entries):
        return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, cache_batch_idx=entries)

    given = cache_arguments(device)
    copies = [tensor.clone() for tensor in given]
    assert torch.equal(torch.compile(step, fullgraph=True, backend="aot_eager")(*given), step(*copies))
    assert all(map(torch.equal, given, copies))


def test_export_keeps_packed_attention_as_one_node(device):
    class Layer(torch.nn.Module):
        def forward(self, q, starts):
            return flash_attn_varlen_func(q, q, q, starts, starts, 4, 4, causal=True)

    given = torch.randn(7, 2, 128, device=device).half(), torch.tensor([0, 3, 7], dtype=torch.int32, device=device)
    program = torch.export.export(Layer(), given)
    assert [node.target for node in program.graph.nodes].count(torch.ops.tile.attention.default) == 1
    assert torch.equal(program.module()(*given), Layer()(*given))


def test_autocast_lowers_the_operands(device):
    tensors = trained(device)
    with torch.autocast(device, dtype=HALF):
        assert torch.equal(causal(*(tensor.float() for tensor in tensors)), causal(*tensors))


def test_what_is_saved_for_the_gradient_is_linear_in_the_length(device):
    tensors, saved = trained(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
        out = causal(*tensors)
    assert sum(saved) == sum(tensor.numel() for tensor in (*tensors, out, out[..., 0]))


def test_derivatives_that_do_not_exist_raise(device):
    q, k, v = trained(device)
    (gradient,) = torch.autograd.grad(causal(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(TileError, match="no second derivative"):
        (gradient.sum() + q.sum()).backward()
    with forward_ad.dual_level(), pytest.raises(TileError, match="no forward-mode derivative"):
        causal(forward_ad.make_dual(q.detach(), q.detach()), k.detach(), v.detach())
    q, k_cache, v_cache, _, _, lengths, entries = cache_arguments(device)
    out = flash_attn_with_kvcache(q.requires_grad_(), k_cache, v_cache, cache_seqlens=lengths, cache_batch_idx=entries)
    with pytest.raises(TileError, match="over a cache has no gradient"):
        out.sum().backward()


X = torch.zeros(2, 4, 4, 8, dtype=HALF)
STARTS = torch.tensor([0, 4], dtype=torch.int32)
REFUSALS = {
    "`query` is torch.float64": lambda: sdpa(*[X.double()] * 3),
    "`value` is torch.float32": lambda: sdpa(X, X, X.float()),
    "`key` is on meta": lambda: sdpa(X, X.to("meta"), X),
    "head size from 1 to 256": lambda: sdpa(*[X.repeat(1, 1, 1, 33)] * 3),
    "the length of `key` is 4, but that of `value` is 3": lambda: sdpa(X, X, X[:, :, :3]),
    "enable_gqa=True": lambda: sdpa(X, X[:, :2], X[:, :2]),
    "`query` has 4 heads, and `key` has 3": lambda: flash_attn_func(X, X[:, :, :3], X[:, :, :3]),
    "`attn_mask` has shape": lambda: sdpa(X, X, X, torch.zeros(4, 3)),
    "`attn_mask` is torch.int64": lambda: sdpa(X, X, X, torch.zeros(4, 4).long()),
    "`alibi_slopes` requires a": lambda: flash_attn_func(X, X, X, alibi_slopes=torch.zeros(4, requires_grad=True)),
    "`attn_mask` is a CausalBias": lambda: sdpa(X, X, X, causal_lower_right(4, 4)),
    "`dropout_p` is 1.5": lambda: sdpa(X, X, X, dropout_p=1.5),
    "`q` has shape": lambda: flash_attn_func(X[0], X, X),
    "`window_size` is": lambda: flash_attn_func(X, X, X, window_size=(-2, 0)),
    "-1 for no limit": lambda: flash_attn_func(X, X, X, window_size=(None, 0)),
    "`softcap` is -1": lambda: flash_attn_func(X, X, X, softcap=-1),
    "`alibi_slopes` has shape": lambda: flash_attn_func(X, X, X, alibi_slopes=torch.zeros(3)),
    "`cu_seqlens_k` is torch.int64": lambda: flash_attn_varlen_func(*[X[0]] * 3, STARTS, STARTS.long(), 4, 4),
    "`block_table` has shape": lambda: flash_attn_varlen_func(X[0], X, X, STARTS, STARTS, 4, 4, block_table=X),
    "the keys are paged": lambda: flash_attn_varlen_func(X[0], X, X, STARTS, STARTS, 4, 4, 0.1, block_table=X),
    "that of `sinks` is 3": lambda: flash_attn_func(X, X, X, sinks=torch.zeros(3)),
    "`rotary_cos`": lambda: flash_attn_with_kvcache(X, X, X, rotary_cos=X, rotary_sin=X),
    "`cache_leftpad`": lambda: flash_attn_with_kvcache(X, X, X, cache_leftpad=STARTS),
    "appending needs": lambda: flash_attn_with_kvcache(X, X, X, X, X),
    "the cache holds 4": lambda: flash_attn_with_kvcache(X, X, X, X, X, cache_seqlens=1),
    "that of `cache_seqlens` is 1": lambda: flash_attn_with_kvcache(X, X, X, cache_seqlens=STARTS[:1]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arguments_are_refused_by_name(message):
    with pytest.raises(TileError, match=message):
        REFUSALS[message]()
