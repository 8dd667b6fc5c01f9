"""Decoding against a cache of keys and values."""

from functools import partial

import pytest
import torch
from attention_reference import assert_accurate, length_first, operands, reference

from tile_dsl import TileError
from tile_ops import flash_attn_with_kvcache, scaled_dot_product_attention
from tile_ops.ops.attention import launch

HALF = torch.float16


def indices(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def up_to(lengths, **options):
    def run(*tensors):
        rows = zip(*(tensor.split(1) for tensor in tensors), lengths, strict=True)
        results = [reference(q, k[:, :, :length], v[:, :, :length], **options) for q, k, v, length in rows]
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    return run


def with_nan_after(lengths, tensor):
    """A cache with its length before its heads."""
    cache = tensor.transpose(1, 2).clone(memory_format=torch.contiguous_format)
    for entry, length in zip(cache, lengths, strict=True):
        entry[length:] = torch.nan
    return cache


@pytest.mark.parametrize("splits", [0, 1, 3, 20])
def test_only_the_used_keys_count_however_they_are_split(device, splits):
    lengths = [0, 1, 64, 700]

    def ours(q, k, v):
        caches = (with_nan_after(lengths, tensor).transpose(1, 2) for tensor in (k, v))
        options = {"cache_seqlens": indices(lengths, device), "num_splits": splits, "return_softmax_lse": True}
        return length_first(flash_attn_with_kvcache, **options)(q, *caches)

    assert_accurate(ours, up_to(lengths), operands(device, HALF, 4, 8, 2, 1, 720, 128), gradients=False)


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("page", [48, 24])
def test_pages_take_new_keys_and_serve_a_window(device, page):
    """Pages of three tiles, and pages that no tile divides. The keys and values interleave in one tensor."""
    count, old, pages = 23, [0, 120, 361], 384 // page
    lengths = [length + count for length in old]
    table = torch.randperm(3 * pages).view(3, pages).to(device, torch.int32)
    slopes = torch.rand(3, device=device) / 8

    def paged(lengths, k, v):
        whole = torch.stack([with_nan_after(lengths, tensor) for tensor in (k, v)], dim=2)
        return whole.view(3 * pages, page, 2, 1, 64)[table.flatten().argsort()]

    def ours(q, k, v):
        cache = paged(old, k, v)
        new = [torch.stack([x[b, :, n : n + count] for b, n in enumerate(old)]).transpose(1, 2) for x in (k, v)]
        out = flash_attn_with_kvcache(
            q.transpose(1, 2),
            *cache.unbind(2),
            *new,
            cache_seqlens=indices(old, device),
            block_table=table,
            causal=True,
            window_size=(150, -1),
            softcap=4.0,
            alibi_slopes=slopes,
            num_splits=1,
        )
        torch.testing.assert_close(cache, paged(lengths, k, v), rtol=0, atol=0, equal_nan=True)
        return out.transpose(1, 2)

    plain = up_to(lengths, window=(150, 0), cap=4.0, slopes=slopes)
    assert_accurate(ours, plain, operands(device, HALF, 3, 3, 1, count, 384, 64), gradients=False)


@pytest.mark.backends("cpu", "cuda")
def test_batch_indices_choose_the_entries_that_are_written_and_read(device):
    q, k, v = (tensor.transpose(1, 2) for tensor in operands(device, HALF, 2, 8, 2, 1, 1, 128))
    caches = [torch.zeros(4, 9, 2, 128, device=device, dtype=HALF) for _ in range(2)]
    out = flash_attn_with_kvcache(q * 0, *caches, k, v, cache_seqlens=1, cache_batch_idx=indices([3, 1], device))
    assert torch.equal(out, v.repeat_interleave(4, dim=2) / 2)
    for cache, new in zip(caches, (k, v), strict=True):
        assert torch.equal(cache[[3, 1], 1:2], new) and cache.count_nonzero() == new.count_nonzero()


@pytest.mark.backends("cpu", "cuda")
def test_a_single_query_with_a_mask_is_split_too(device):
    mask = torch.rand(2, 8, 1, 600, device=device) < 0.5
    mask[0, 0, 0, :400] = mask[1, 3] = False
    ours = partial(scaled_dot_product_attention, attn_mask=mask, enable_gqa=True)
    assert_accurate(ours, partial(reference, mask=mask), operands(device, HALF, 2, 8, 2, 1, 600, 32), gradients=False)


@pytest.mark.backends("cpu")
def test_appending_past_the_end_is_an_error(device):
    q, k, v = (tensor.transpose(1, 2) for tensor in operands(device, HALF, 2, 8, 2, 1, 1, 128))
    caches = [torch.zeros(2, 9, 2, 128, dtype=HALF) for _ in range(2)]
    options = {"cache_seqlens": indices([0, 9], device), "cache_batch_idx": indices([0, 1], device)}
    with pytest.raises(TileError, match="do not fit in the cache"):
        flash_attn_with_kvcache(q, *caches, k, v, **options)


@pytest.mark.backends("cpu")
def test_growing_lengths_need_two_kernels_at_most(device, monkeypatch):
    kernels, run = set(), launch._Plan.run
    monkeypatch.setattr(launch._Plan, "run", lambda plan, tensors: (kernels.add(plan.launch), run(plan, tensors)))
    q, k, v = (tensor.transpose(1, 2) for tensor in operands(device, HALF, 1, 4, 1, 1, 512, 128))
    for length in range(1, 513):
        flash_attn_with_kvcache(q, k[:, :length], v[:, :length], cache_seqlens=length)
    assert 1 <= len(kernels) <= 2


@pytest.mark.backends("cuda")
def test_a_cuda_graph_follows_the_lengths(device):
    q, k, v = (tensor.transpose(1, 2) for tensor in operands(device, HALF, 2, 8, 2, 1, 1, 128))
    caches = [torch.randn(2, 2048, 2, 128, device=device, dtype=HALF) for _ in range(2)]
    copies, lengths = [cache.clone() for cache in caches], indices([0, 0], device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths)
    for values in ([3, 2047], [1000, 0]):
        lengths.copy_(indices(values, device))
        graph.replay()
        assert torch.equal(out, flash_attn_with_kvcache(q, *copies, k, v, cache_seqlens=lengths))
        assert all(map(torch.equal, caches, copies))


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("heads", "options", "named"),
    [(3, {}, "has 3 heads"), (4, {"softcap": -1.0}, "softcap"), (4, {"num_splits": -1}, "num_splits")],
)
def test_a_refused_call_appends_nothing(device, heads, options, named):
    q, new, caches = torch.ones(1, 1, heads, 32), torch.ones(1, 1, 2, 32), torch.zeros(2, 1, 8, 2, 32)
    with pytest.raises(TileError, match=named):
        flash_attn_with_kvcache(q, *caches, new, new, cache_seqlens=3, **options)
    assert not caches.any()
