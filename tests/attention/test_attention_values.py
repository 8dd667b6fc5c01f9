"""Outputs and gradients of dense attention. A test packs many features into one kernel, since each is a compile."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from attention_reference import assert_accurate, length_first, operands, reference

from examples import attention_variants
from tile_dsl import TileError
from tile_ops import flash_attn_func, scaled_dot_product_attention
from tile_ops.ops.attention import tiling
from tile_ops.ops.attention.arguments import Call

HALF = torch.float16


def flash(**options):
    return length_first(flash_attn_func, return_attn_probs=True, **options)


def test_causal_masks_align_as_in_the_functions_that_they_replace(device):
    q, k, _ = operands(device, HALF, 1, 1, 1, 2, 5, 64)
    v = torch.arange(5, device=device, dtype=HALF)[:, None].repeat(1, 1, 1, 64)
    assert scaled_dot_product_attention(q * 0, k, v, is_causal=True)[0, 0, :, 0].tolist() == [0, 0.5]
    assert flash(causal=True)(q * 0, k, v)[0][0, 0, :, 0].tolist() == [1.5, 2]


@pytest.mark.parametrize(("queries", "keys"), [(190, 333), (381, 129), (191, 1)])
def test_causal_attention_with_grouped_heads(device, queries, keys):
    tensors = operands(device, HALF, 2, 4, 2, queries, keys, 64)
    ours = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    assert_accurate(ours, partial(reference, window=(-1, 0), from_end=False), tensors)


def test_queries_before_the_first_key_give_zeros(device):
    q, k, v = (tensor.requires_grad_() for tensor in operands(device, HALF, 1, 1, 1, 5, 2, 64))
    out, lse = flash(causal=True)(q, k, v)
    gradients = torch.autograd.grad(out.sum(), (q, k, v))
    assert not out[0, 0, :3].any() and not gradients[0][0, 0, :3].any()
    assert lse[0, 0, :3].tolist() == [-torch.inf] * 3
    assert all(tensor.isfinite().all() for tensor in (out, lse[0, 0, 3:], *gradients))


def test_full_attention_on_fewer_blocks_than_tiles(device, monkeypatch):
    monkeypatch.setattr(tiling, "workers", lambda problem, chosen, items: 5)
    monkeypatch.setattr(tiling, "_CACHED_BYTES", 2**19)
    tensors = operands(device, torch.bfloat16, 1, 21, 7, 130, 140, 128)
    assert_accurate(partial(scaled_dot_product_attention, enable_gqa=True), reference, tensors)


@pytest.mark.backends("emulator", "cuda")
def test_causal_tiles_dealt_out_in_pairs(device, monkeypatch):
    """An odd number of tiles, so that pairs straddle heads; the first tile of each head starts before its first row."""
    monkeypatch.setattr(tiling, "workers", lambda problem, chosen, items: 2)
    ours, tensors = partial(scaled_dot_product_attention, is_causal=True), operands(device, HALF, 1, 3, 3, 300, 300, 64)
    with tiling.overrides["forward"].forced(
        tiling.Tiling(tiling.Tile(128, 64, stages=2, threads=256), persistent=True)
    ):
        assert_accurate(ours, partial(reference, window=(-1, 0)), tensors, gradients=False)


@pytest.mark.parametrize(("queries", "keys", "window"), [(200, 500, (40, 7)), (400, 150, (0, 0)), (132, 132, (999, 0))])
def test_window_cap_and_slopes_with_a_gradient_through_the_log_sum_exp(device, queries, keys, window):
    """The first window hides whole tiles, and the first tile that a block reads from some of its rows."""
    options = {"scale": 0.3, "window": window, "cap": 3.0, "slopes": torch.rand(2, 2, device=device) / 8}
    ours = flash(softmax_scale=0.3, window_size=window, softcap=3.0, alibi_slopes=options["slopes"])
    assert_accurate(ours, partial(reference, **options), operands(device, HALF, 2, 2, 1, queries, keys, 80, 96))


@pytest.mark.parametrize(("dim", "value_dim"), [(30, 72), (192, 128), (256, 256)])
def test_head_sizes(device, dim, value_dim):
    tensors = operands(device, HALF, 1, 1, 1, 70, 135, dim, value_dim)
    assert_accurate(scaled_dot_product_attention, reference, tensors)


@pytest.mark.backends("emulator", "cuda")
def test_boolean_masks_broadcast_and_combine_with_the_causal_one(device):
    tensors = operands(device, HALF, 2, 2, 2, 70, 139, 32)
    for shape in ((70, 139), (2, 1, 1, 139), (1, 2, 70, 139)):
        mask = torch.rand(shape, device=device) < 0.6
        ours = partial(scaled_dot_product_attention, attn_mask=mask, is_causal=True)
        assert_accurate(ours, partial(reference, mask=mask, window=(-1, 0), from_end=False), tensors)


@pytest.mark.backends("cpu", "cuda")
def test_additive_masks_with_their_gradient_and_a_negative_scale_in_float32(device):
    """A row that holds only the least finite number attends evenly, as in torch, and so must its gradient."""
    mask = torch.randn(2, 1, 70, 90, device=device)
    mask[0, 0, 3], mask[0, 0, 4], mask[1, 0, :, :66] = torch.finfo(torch.float32).min, -torch.inf, -torch.inf
    tensors = operands(device, torch.float32, 2, 2, 2, 70, 90, 24)
    ours = partial(scaled_dot_product_attention, scale=-0.2)
    for bias in (mask, mask[1, 0, :1]):
        assert_accurate(ours, lambda *given: reference(*given[:3], mask=given[3], scale=-0.2), [*tensors, bias])
    with pytest.raises(TileError, match="not deterministic"):
        call = Call(*tensors, mask.requires_grad_(), scale=-0.2, deterministic=True)
        torch.ops.tile.attention(*call)[0].sum().backward()


def test_views_of_one_tensor_with_nan_around_them(device):
    whole = torch.full((2, 200, 3, 2, 72), torch.nan, device=device, dtype=HALF)
    whole[:, :190, :, :, :64].normal_()
    views = whole[:, :190, :, :, :64].unbind(2)
    out = flash_attn_func(*views, causal=True)
    assert out.is_contiguous()
    assert torch.equal(out, flash_attn_func(*(view.contiguous() for view in views), causal=True))


def test_nan_reaches_the_rows_that_see_it_and_no_others(device):
    q, k, v = operands(device, HALF, 1, 2, 2, 190, 190, 64)
    k[0, 0, 100, 5] = q[0, 0, 7, 0] = torch.nan
    out = scaled_dot_product_attention(q, k, v, is_causal=True)
    assert out[0, 0].isnan().any(-1).nonzero().flatten().tolist() == [7, *range(100, 190)]


def test_deterministic_gradients_repeat_bit_for_bit(backend, device, monkeypatch):
    tensors = operands(device, HALF, 1, 2, 1, 190, 1500 if backend == "cuda" else 300, 64)

    def ours(*given):
        return flash(causal=True, deterministic=True)(*given)[0]

    assert_accurate(ours, partial(reference, window=(-1, 0)), tensors)
    out = ours(*(tensor.requires_grad_() for tensor in tensors))
    pull, runs = torch.randn_like(out), []
    for seed in range(30):
        monkeypatch.setenv("TILE_EMULATOR_SEED", str(seed))
        runs.append(torch.cat([part.flatten() for part in torch.autograd.grad(out, tensors, pull, retain_graph=True)]))
    assert all(torch.equal(run, runs[0]) for run in runs)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("shapes", "enable_gqa"),
    [
        (((190, 64), (9, 64), (9, 64)), False),
        (((3, 190, 64), (1, 9, 64), (9, 64)), False),
        (((2, 1, 190, 64), (1, 3, 9, 64), (2, 3, 9, 64)), False),
        (((2, 2, 6, 190, 64), (2, 1, 3, 9, 64), (1, 2, 2, 9, 64)), True),
    ],
)
def test_leading_axes_broadcast_as_in_torch(device, shapes, enable_gqa):
    options = {"is_causal": True, "enable_gqa": enable_gqa}
    tensors = [torch.randn(shape).half() for shape in shapes]

    def plain(q, k, v):
        if enable_gqa:
            k, v = (tensor.repeat_interleave(q.shape[-3] // tensor.shape[-3], dim=-3) for tensor in (k, v))
        return (q @ k.mT / 8).masked_fill(torch.ones(190, 9).triu(1) > 0, -torch.inf).softmax(-1) @ v

    assert_accurate(partial(scaled_dot_product_attention, **options), plain, tensors)
    assert plain(*tensors).shape == F.scaled_dot_product_attention(*tensors, **options).shape


@pytest.mark.parametrize("sizes", [(0, 2, 2, 3, 4), (1, 2, 2, 0, 4), (1, 2, 2, 3, 0)])
def test_empty_axes_give_zeros(device, sizes):
    tensors = [tensor.requires_grad_() for tensor in operands(device, HALF, *sizes, 64)]
    out = scaled_dot_product_attention(*tensors)
    results = out, *torch.autograd.grad(out.sum(), tensors)
    for result, like in zip(results, (tensors[0], *tensors), strict=True):
        assert torch.equal(result, torch.zeros_like(like))


@pytest.mark.backends("emulator:sm_86")
def test_widest_heads_fit_a_gpu_with_little_shared_memory(device):
    assert_accurate(scaled_dot_product_attention, reference, operands(device, torch.float32, 1, 1, 1, 65, 20, 256))


@pytest.mark.backends("emulator", "cuda")
def test_the_variants_in_the_examples(device):
    attention_variants.check_capped_window_attention(device)
    attention_variants.check_alibi_attention(device)
