"""The shipped attention. A softmax is not exact, so these have no reference: every run must repeat the first."""

from functools import partial
from itertools import accumulate

import torch

import tile_ops

from .trials import Trial, with_gradients

_RUN = 16  # every tile of keys is a multiple of this


def sparse_keys(bench, length, heads, dim, dtype):
    """Keys of which each column is zero outside two runs of rows.

    Blocks add their shares of dQ with float atomics. With these keys at most two shares of an element are not zero,
    and a sum of two is the same in either order.
    """
    runs = torch.arange(length, device=bench.device)[:, None, None] // _RUN
    first, second = torch.randint(-(-length // _RUN), (2, heads, dim), device=bench.device)
    return bench.integers(length, heads, dim, dtype=dtype) * ((runs == first) | (runs == second))


def trained(bench, function, dim, length=2048, heads=(8, 8), dtype=torch.bfloat16, mask=None, **options):
    """`function` takes the axes (batch, length, heads, dim)."""
    batch, length, (heads, key_heads) = bench.size((2, length, heads), (1, 296, (heads[0] // heads[1], 1)))
    q, k, v = (bench.integers(batch, length, count, dim, dtype=dtype) for count in (heads, key_heads, key_heads))
    if not options.get("deterministic"):
        k = torch.stack([sparse_keys(bench, length, key_heads, dim, dtype) for _ in range(batch)])
    if options.pop("alibi", False):
        options["alibi_slopes"] = 0.5 ** torch.arange(1.0, heads + 1, device=bench.device)
    if options.pop("sinks", False):
        options["sinks"] = bench.integers(heads, dtype=dtype)
    if mask == "boolean":
        options["attn_mask"] = bench.integers(length, length) >= 0
    # A mask that is broadcast would get many shares of its gradient, in any order.
    masks = [bench.integers(batch, heads, length, length, dtype=dtype)] if mask == "trained" else []
    return Trial(with_gradients(bench, partial(function, **options), q, k, v, *masks))


def sdpa(q, k, v, *mask, **options):
    if "dropout_p" in options:
        torch.manual_seed(0)
    return tile_ops.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), *mask, **options)


def inference(bench, dim, length, causal):
    q, k, v = (bench.integers(*bench.size((2, length, 16), (1, 296, 1)), dim) for _ in range(3))
    return Trial(lambda: tile_ops.flash_attn_func(q, k, v, causal=causal))


def packed(bench):
    lengths, heads = bench.size(([1000, 1, 2047, 333, 1500], 8), ([200, 1, 70], 1))
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=bench.device)
    q, v = (bench.integers(sum(lengths), heads, 128) for _ in range(2))
    k = torch.cat([sparse_keys(bench, length, heads, 128, q.dtype) for length in lengths])

    def function(*given):
        return tile_ops.flash_attn_varlen_func(*given, starts, starts, max(lengths), max(lengths), causal=True)

    return Trial(with_gradients(bench, function, q, k, v))


def decode(bench, batch, page=0, dim=128):
    """Each run appends the same keys at the same places."""
    batch, capacity, heads = bench.size((batch, 4096, 8), (2, 512, 1))
    pages = batch * capacity // (page or capacity)
    caches = [bench.integers(pages, page or capacity, heads, dim) for _ in range(2)]
    table = torch.randperm(pages, device=bench.device).int().view(batch, -1) if page else None
    q, *new = (bench.integers(batch, 1, count, dim) for count in (4 * heads, heads, heads))
    lengths = torch.randint(capacity // 2, capacity, (batch,), device=bench.device).int()
    return Trial(lambda: tile_ops.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=lengths, block_table=table))


def packed_with_cache(bench, longest):
    count, pages, heads = bench.size((32, 16, 8), (2, 2, 1))
    limits = longest + 1, pages * 256
    counts = (torch.randint(limit // 2, limit, (count,)).tolist() for limit in limits)
    starts = [torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=bench.device) for each in counts]
    q, sinks = bench.integers(int(starts[0][-1]), 4 * heads, 128), bench.integers(4 * heads)
    caches = [bench.integers(count * pages, 256, heads, 128) for _ in range(2)]
    options = {"block_table": torch.randperm(count * pages, device=bench.device).int().view(count, -1), "sinks": sinks}
    return Trial(lambda: tile_ops.flash_attn_varlen_func(q, *caches, *starts, *limits, causal=True, **options))


torch_style = partial(trained, function=sdpa)
flash_style = partial(trained, function=tile_ops.flash_attn_func, heads=(16, 4), causal=True)

CASES = {
    "attention 64": partial(torch_style, dim=64, dtype=torch.float16),
    "attention 96 causal": partial(torch_style, dim=96, is_causal=True),
    "attention 64 short": partial(torch_style, dim=64, length=120, heads=(256, 256), is_causal=True),
    "attention 72 short": partial(torch_style, dim=72, length=300, heads=(96, 96)),
    "attention 128": partial(torch_style, dim=128),
    "attention 256": partial(torch_style, dim=256, length=1024),
    "attention fp32": partial(torch_style, dim=64, length=512, heads=(16, 16), dtype=torch.float32),
    "attention 128 dropout": partial(torch_style, dim=128, dropout_p=0.1),
    "attention 128 boolean mask": partial(torch_style, dim=128, mask="boolean"),
    "attention 64 trained mask": partial(torch_style, dim=64, length=1024, mask="trained"),
    "attention 32 causal": partial(flash_style, dim=32),
    "attention 128 causal": partial(flash_style, dim=128),
    "attention 64 capped": partial(flash_style, dim=64, softcap=30.0, window_size=(512, 0)),
    "attention 64 sinks": partial(flash_style, dim=64, sinks=True, window_size=(127, 0)),
    "attention 128 alibi": partial(flash_style, dim=128, alibi=True),
    "attention 64 deterministic": partial(flash_style, dim=64, deterministic=True),
    "attention 128 deterministic": partial(flash_style, dim=128, deterministic=True),
    "attention packed": packed,
    "attention 64 inference": partial(inference, dim=64, length=4096, causal=False),
    "attention 128 inference": partial(inference, dim=128, length=4000, causal=True),
    "decode packed": partial(packed_with_cache, longest=2),
    "decode packed chunks": partial(packed_with_cache, longest=100),
    "decode split": partial(decode, batch=2),
    "decode": partial(decode, batch=32, dim=64),
    "decode pages of 16": partial(decode, batch=16, page=16),
    "decode pages of 256": partial(decode, batch=16, page=256),
}
