"""The schedules that formulas get, forward and backward. Every run must repeat the first."""

from functools import partial

import torch

from examples import formulas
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


CASES = {
    "formula attention 64": partial(attention, heads=48, length=2048, dim=64),
    "formula attention 64 short": partial(attention, heads=200, length=300, dim=64),
    "formula attention 128": partial(attention, heads=8, length=2100, dim=128),
    "formula attention in a window": windowed_attention,
    "formula convolution 30": partial(convolution, side=30, channels=128),
    "formula convolution 9": partial(convolution, side=9, channels=256),
}
