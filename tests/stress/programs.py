"""Users' programs: the examples, and the kernels whose tiles TMA refills."""

from functools import partial

import torch

import tile_dsl
from examples import (
    adamw,
    attention,
    attention_variants,
    block_sparse_attention,
    convolution,
    gemm,
    gemm_ladder,
    grouped_gemm,
    linear_attention,
    mla_decode,
    rows,
    stream_k,
    top_k,
    warp_roles,
)

from . import refills, short_loops
from .trials import Trial


def matmul(bench, function, shape=(4096, 4096, 1024), transposed=False, dtype=torch.float16, then=torch.clone):
    m, n, k = bench.size(shape, (144, 256, 320))
    a, b = bench.integers(m, k, dtype=dtype), bench.integers(*((n, k) if transposed else (k, n)), dtype=dtype)
    return Trial(lambda: function(a, b), lambda: then(a.double() @ (b.T if transposed else b).double()))


def sized_matmul(bench, factory):
    m, n, k = bench.size((4096, 4096, 1024), (144, 256, 320))
    return matmul(bench, factory(m, n, k))


def split_k(a, b):
    gemm.split_k_gemm(a, b, y := a.new_zeros(len(a), len(b), dtype=torch.float32), 4)
    return y


def int4(bench):
    m, n, k = bench.size((16, 16384, 4096), (19, 128, 512))
    x, codes = bench.integers(m, k), torch.randint(256, (n, k // 2), dtype=torch.uint8, device=bench.device)
    scales = bench.scales(n, k // 128)

    def reference():
        levels = torch.stack([codes & 15, codes >> 4], -1).flatten(1).double() - 8
        return x.double() @ (levels * scales.repeat_interleave(128, 1)).T

    return Trial(lambda: gemm.int4_gemm(x, codes, scales), reference)


def grouped(bench):
    sizes, n, k = bench.size(((1300, 0, 5, 2048, 700, 1), 2048, 1024), ((130, 0, 5), 264, 320))
    x, w = (bench.integers(*shape, dtype=torch.bfloat16) for shape in [(sum(sizes), k), (len(sizes), n, k)])
    ends = torch.tensor(sizes, device=bench.device).cumsum(0).int()

    def reference():
        return torch.cat([part.double() @ each.double().T for part, each in zip(x.split(sizes), w, strict=True)])

    return Trial(lambda: grouped_gemm.grouped_gemm(x, w, ends), reference)


def softmax_attention(bench, factory, dim, **constants):
    shape = *bench.size((2, 16, 2048), (1, 1, 296)), dim
    kernel, inputs = factory(*shape, **constants), [bench.integers(*shape) for _ in range(3)]
    return Trial(lambda: kernel(*inputs))


def sparse_attention(bench):
    heads, length, most = bench.size((16, 4096, 8), (1, 384, 2))
    lists = block_sparse_attention.make_inputs(heads, length, 64, most, bench.device)[3:]
    inputs = [bench.integers(heads, length, 64) for _ in range(3)]
    return Trial(lambda: block_sparse_attention.block_sparse_attention(*inputs, *lists))


def on_integers(bench, kernel, full, small, dtype=torch.float16, reference=None, most=2):
    inputs = [bench.integers(*shape, dtype=dtype, most=most) for shape in bench.size(full, small)]
    return Trial(lambda: kernel(*inputs), reference and partial(reference, *inputs))


def latent_attention(bench):
    batch, capacity = bench.size((132, 1024), (2, 192))
    inputs = [bench.integers(batch, count, width) for count in (64, capacity) for width in (512, 64)]
    lengths = torch.randint(1, capacity, (batch,), device=bench.device).int()
    return Trial(lambda: mla_decode.mla_decode(*inputs, lengths))


def counted_bytes(bench):
    data = torch.randint(256, (bench.size(1 << 19, 5000),), dtype=torch.uint8, device=bench.device)

    def run():
        rows.count_bytes(data, counts := torch.zeros(256, dtype=torch.int32, device=bench.device))
        return counts

    return Trial(run, lambda: torch.bincount(data, minlength=256))


def optimizer_step(bench):
    sizes = bench.size((1 << 22, 5, 0, 70_000) * 8, (4480, 5, 0, 2048))
    params, grads = ([bench.integers(size, dtype=torch.float32) for size in sizes] for _ in range(2))

    def run():
        updated = [param.clone() for param in params]
        means, squares = ([torch.zeros_like(param) for param in params] for _ in range(2))
        adamw.adamw(updated, grads, means, squares, 0.1, 1.0)
        return torch.cat(updated), torch.cat(means), torch.cat(squares)

    return Trial(run)


def summed_runs(x):
    return x.unflatten(1, (-1, 64)).sum(1).flip(1)


def persistent_sums(bench, stages):
    blocks, iterations, k = bench.size((1056, 4, 256), (2, 3, 192))
    x, scale = (bench.integers(16 * blocks * iterations, width, dtype=torch.float32) for width in (k, 64))
    return Trial(lambda: refills.row_sums(x, scale, stages, blocks), lambda: summed_runs(x) * scale)


def thin(kernel, **constants):
    return partial(matmul, function=partial(kernel, **constants), shape=(2048, 2048, 512), transposed=True)


floats = partial(on_integers, dtype=torch.float32)

CASES = {
    "five products": partial(
        on_integers,
        kernel=short_loops.five_products,
        full=[(100_000, 64), (320, 64)],
        small=[(150, 64), (320, 64)],
        reference=short_loops.five_products_reference,
    ),
    "overwritten results": partial(
        on_integers,
        kernel=partial(short_loops.overwritten_results, rounds=8),
        full=[(8, 32768, 16), (16, 128)],
        small=[(8, 64, 16), (16, 128)],
        reference=short_loops.overwritten_results_reference,
    ),
    **{f"thin {stages} stages": thin(refills.thin_gemm, stages=stages) for stages in (1, 2, 3, 4)},
    **{f"thin {count} threads": thin(refills.thin_gemm, stages=1, threads=count) for count in (32, 128)},
    **{f"thin by hand {stages} stages": thin(refills.thin_gemm_by_hand, stages=stages) for stages in (1, 2, 4)},
    **{f"thin sums {stages} stages": partial(persistent_sums, stages=stages) for stages in (1, 2)},
    **{
        f"thin sums by hand, {way}": partial(
            floats,
            kernel=partial(refills.by_hand, hand_over=way),
            full=[(32768, 512)],
            small=[(32, 192)],
            reference=summed_runs,
        )
        for way in refills.HAND_OVERS
    },
    "example adamw": optimizer_step,
    "example gemm relu_gemm": partial(matmul, function=gemm.relu_gemm, then=torch.relu),
    "example gemm elementwise_fed_gemm": partial(
        sized_matmul, factory=lambda *sizes: tile_dsl.compile(gemm.elementwise_fed_gemm(*sizes), out_idx=[2])
    ),
    "example gemm split_k_gemm": partial(
        matmul, function=split_k, shape=(1024, 1024, 4096), transposed=True, dtype=torch.bfloat16
    ),
    "example gemm int4_gemm": int4,
    **{
        f"example gemm_ladder {name}": partial(
            matmul, function=step, shape=(1024, 1024, 128) if name == "scalar" else (4096, 4096, 1024)
        )
        for name, step in gemm_ladder.STEPS.items()
    },
    "example warp_roles": partial(sized_matmul, factory=warp_roles.gemm_with_roles),
    "example stream_k": partial(matmul, function=stream_k.stream_k_gemm, shape=(1000, 2048, 4096), transposed=True),
    "example grouped_gemm": grouped,
    "example attention 64": partial(softmax_attention, factory=attention.plain_attention, dim=64, causal=False),
    "example attention 128": partial(softmax_attention, factory=attention.plain_attention, dim=128, causal=True),
    "example attention_variants capped": partial(
        softmax_attention, factory=attention_variants.capped_window_attention, dim=64, cap=2.0, window=300
    ),
    "example attention_variants alibi": partial(softmax_attention, factory=attention_variants.alibi_attention, dim=64),
    "example block_sparse_attention": sparse_attention,
    "example mla_decode": latent_attention,
    "example linear_attention": partial(  # its state stays below 2048, which float16 holds exactly
        on_integers,
        kernel=linear_attention.linear_attention,
        full=[(132, 1024, 128)] * 3,
        small=[(1, 200, 128)] * 3,
        most=1,
        reference=linear_attention.reference,
    ),
    "example convolution": partial(
        on_integers,
        kernel=convolution.conv_silu,
        full=[(16, 56, 56, 128), (3, 3, 128, 256), (256,)],
        small=[(1, 12, 12, 64), (3, 3, 64, 256), (256,)],
    ),
    "example rows scaled": partial(
        on_integers,
        kernel=rows.scaled_rows,
        full=[(16384, 1024), (1024,)],
        small=[(7, 1024), (1024,)],
        dtype=torch.bfloat16,
    ),
    "example rows flipped": partial(
        floats, kernel=rows.flipped, full=[(4000, 4000)], small=[(100, 250)], reference=torch.t, most=100
    ),
    "example rows count_bytes": counted_bytes,
    "example top_k": partial(
        floats,
        kernel=partial(top_k.top_k, k=8),
        full=[(32768, 256)],
        small=[(37, 256)],
        reference=partial(top_k.reference, k=8),
        most=100,
    ),
}
