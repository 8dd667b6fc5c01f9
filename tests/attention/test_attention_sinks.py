"""A sink is one more logit for each head, with a value of zero."""

from functools import partial

import pytest
import torch
from attention_reference import assert_accurate, operands, reference

from tile_ops import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tile_ops.ops.attention.arguments import Call


def with_sinks(function, **options):
    def run(q, k, v, sinks):
        out, lse, *_ = function(*(tensor.transpose(1, 2) for tensor in (q, k, v)), sinks=sinks, **options)
        return out.transpose(1, 2), lse

    return run


@pytest.mark.parametrize(("queries", "keys"), [(150, 140), (5, 0)])
def test_values_and_gradients(device, queries, keys):
    """The first queries see no key. One sink outweighs every key, and one counts for nothing."""
    sinks = torch.tensor([0.5, 60, -60, 2], device=device).half()
    tensors = [*operands(device, torch.float16, 2, 4, 2, queries, keys, 64), sinks]
    ours = with_sinks(flash_attn_func, causal=True, window_size=(20, 0), return_attn_probs=True)
    assert_accurate(ours, partial(reference, window=(20, 0)), tensors)


@pytest.mark.parametrize("splits", [1, 3])
def test_a_sink_counts_once_however_the_keys_are_split(device, splits):
    sinks = torch.tensor([5, -torch.inf, 0, 4], device=device).half()
    tensors = [*operands(device, torch.float16, 2, 4, 2, 1, 300, 64), sinks]
    ours = with_sinks(flash_attn_with_kvcache, softcap=3.0, num_splits=splits, return_softmax_lse=True)
    assert_accurate(ours, partial(reference, cap=3.0), tensors, gradients=False)


@pytest.mark.backends("cpu", "cuda")
def test_rows_of_no_sequence_give_a_sink_no_gradient(device):
    q, k, v = (x[0].transpose(0, 1) for x in operands(device, torch.float32, 1, 2, 1, 9, 9, 16))
    sinks, starts = torch.randn(2, device=device, requires_grad=True), torch.tensor([2, 7], device=device).int()
    pull = torch.full_like(q, torch.nan)
    pull[2:7] = 1
    (found,) = torch.autograd.grad(flash_attn_varlen_func(q, k, v, starts, starts, 5, 5, sinks=sinks), sinks, pull)
    wanted = reference(*(x[None, 2:7].transpose(1, 2) for x in (q, k, v)), sinks)[0]
    torch.testing.assert_close(found, torch.autograd.grad(wanted.sum(), sinks)[0])


@pytest.mark.backends("cpu", "cuda")
def test_it_is_an_operator(device):
    tensors = [x.requires_grad_() for x in (*operands(device, torch.float32, 2, 2, 1, 9, 9, 16), torch.randn(2))]
    call = Call(*tensors[:3], deterministic=True, sinks=tensors[3].detach().to(device).requires_grad_())
    torch.library.opcheck(torch.ops.tile.attention.default, call)
