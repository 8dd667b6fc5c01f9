"""Other spellings of attention are right, and get the same schedule."""

import math

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tile_dsl import tile_grid, tile_range


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def weighted(keys, score, value):
    top = max(score(j) for j in keys)
    return sum(T.exp(score(j) - top) * value(j) for j in keys) / sum(T.exp(score(j) - top) for j in keys)


@tile_dsl.jit
def subtracted_mask(Q: T.Tensor, K: T.Tensor, V: T.Tensor):
    Out = T.empty(Q.shape, Q.dtype)
    for i, d in tile_grid(*Q.shape):
        keys = tile_range(len(Q))
        Out[i, d] = weighted(keys, lambda j, i=i: dot(Q[i], K[j]) - (0 if j <= i else math.inf), lambda j, d=d: V[j, d])
    return Out


@tile_dsl.jit
def stored_scores(Q: T.Tensor, K: T.Tensor, V: T.Tensor):
    Out, Scores = T.empty(Q.shape, Q.dtype), T.empty((len(Q), len(Q)), T.float32)
    for i, j in tile_grid(*Scores.shape):
        Scores[i, j] = dot(Q[i], K[j])
    for i, d in tile_grid(*Q.shape):
        Out[i, d] = weighted(tile_range(i + 1), lambda j, i=i: Scores[i, j], lambda j, d=d: V[j, d])
    return Out


@tile_dsl.jit
def lags(Q: T.Tensor, K: T.Tensor, V: T.Tensor):
    Out = T.empty(Q.shape, Q.dtype)
    for i, d in tile_grid(*Q.shape):
        keys = tile_range(min(i + 1, 40))
        Out[i, d] = weighted(keys, lambda w, i=i: dot(Q[i], K[i - w]), lambda w, i=i, d=d: V[i - w, d])
    return Out


@tile_dsl.jit
def chunks(Q: T.Tensor, K: T.Tensor, V: T.Tensor):
    Out = T.empty(Q.shape, Q.dtype)
    for i, d in tile_grid(*Q.shape):
        keys = tile_range(i // 100 * 100, i + 1)
        Out[i, d] = weighted(keys, lambda j, i=i: dot(Q[i], K[j]), lambda j, d=d: V[j, d])
    return Out


SPELLINGS = {
    "subtracted mask": (subtracted_mask, lambda i, j: j <= i),
    "stored scores": (stored_scores, lambda i, j: j <= i),
    "lags": (lags, lambda i, j: (j <= i) & (i - j < 40)),
    "chunks": (chunks, lambda i, j: (j <= i) & (i // 100 == j // 100)),
}


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("name", SPELLINGS)
def test_values_and_gradients(name, device):
    (formula, is_seen), places = SPELLINGS[name], torch.arange(333, device=device)
    q, k, v = leaves = [torch.randn(333, 8, device=device, requires_grad=True) for _ in range(3)]
    theirs = (q @ k.T).masked_fill(~is_seen(places[:, None], places), -math.inf).softmax(1) @ v
    ours, theirs = ((y, *torch.autograd.grad(y.sin().sum(), leaves)) for y in (formula(q, k, v), theirs))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", SPELLINGS)
def test_schedule(name, monkeypatch):
    monkeypatch.setenv("TILE_TARGET", "cuda:sm_90a")
    source = SPELLINGS[name][0].get_tile_source(*[torch.empty(32768, 64, dtype=torch.bfloat16, device="meta")] * 3)
    _, forward, _, backward = " ".join(source.replace("#", "").split()).split("@tile_dsl.jit")
    assert (forward.count("T.gemm("), backward.count("T.gemm(")) == (2, 7)
    assert "online, skipping hidden tiles" in forward
    assert "alloc_global" not in forward
