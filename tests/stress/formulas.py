"""The schedules that formulas get, forward and backward. Every run must repeat the first."""

from functools import partial

import torch

from examples import formulas, formulas_with_tables
from tests.formulas.test_schedules import windowed

from .trials import Trial, with_gradients


def attention(bench, heads, length, dim):
    shape = bench.size((2, heads, length, dim), (1, 1, 296, dim))
    inputs = (bench.integers(*shape, dtype=torch.bfloat16) for _ in range(3))
    return Trial(with_gradients(bench, formulas.causal_attention, *inputs))


def windowed_attention(bench):
    inputs = (bench.integers(*bench.size((150, 700, 64), (1, 296, 64)), dtype=torch.bfloat16) for _ in range(3))
    return Trial(with_gradients(bench, windowed, *inputs))


def convolution(bench, side, channels):
    images, channels = bench.size((32, channels), (1, 32))
    x = bench.integers(images, side, side, channels, dtype=torch.bfloat16)
    w = bench.integers(channels, 3, 3, channels, dtype=torch.bfloat16)
    return Trial(with_gradients(bench, lambda x, w: formulas.conv_relu(x, w, 1), x, w))


def paged_attention(bench, page):
    batch, length = bench.size((48, 2048), (1, 128))
    pages = torch.randperm(batch * length // page, device=bench.device).view(batch, -1)
    lengths = torch.randint(1, length, (batch,), device=bench.device)
    caches = [bench.integers(pages.numel(), page, 4, 128, dtype=torch.bfloat16) for _ in range(2)]
    q = bench.integers(batch, 16, 128, dtype=torch.bfloat16)
    return Trial(lambda: formulas_with_tables.paged_attention(q, *caches, pages, lengths))


def masked_attention(bench, block):
    heads, length = bench.size((24, 2000), (1, 296))
    inputs = (bench.integers(1, heads, length, 128, dtype=torch.bfloat16) for _ in range(3))
    if not block:
        document = torch.randint(5, (length,), device=bench.device).sort().values
        return Trial(with_gradients(bench, lambda *x: formulas_with_tables.document_attention(*x, document), *inputs))
    mask = torch.rand(heads, *[-(-length // block)] * 2, device=bench.device) < 0.4
    mask[:, :, 0] = True
    formula = formulas_with_tables.block_sparse_attention
    return Trial(with_gradients(bench, lambda *x: formula(*x, mask, block), *inputs))


def block_routed_linear(bench):
    blocks, width = bench.size((70, 1024), (3, 64))
    expert = torch.randint(9, (blocks,), device=bench.device)
    x, w = (bench.integers(*shape, width, dtype=torch.bfloat16) for shape in ([128 * blocks - 9], [9, width]))
    return Trial(with_gradients(bench, lambda *x: formulas_with_tables.block_routed_linear(*x, expert, 128), x, w))


CASES = {
    **{f"formula attention in pages of {page}": partial(paged_attention, page=page) for page in (16, 128)},
    **{f"formula attention in blocks of {block}": partial(masked_attention, block=block) for block in (64, 128)},
    "formula attention in documents": partial(masked_attention, block=0),
    "formula experts for blocks": block_routed_linear,
    "formula attention 64": partial(attention, heads=48, length=2048, dim=64),
    "formula attention 64 short": partial(attention, heads=200, length=300, dim=64),
    "formula attention 128": partial(attention, heads=8, length=2100, dim=128),
    "formula attention in a window": windowed_attention,
    "formula convolution 30": partial(convolution, side=30, channels=128),
    "formula convolution 9": partial(convolution, side=9, channels=256),
}
