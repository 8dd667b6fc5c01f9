"""Rewrites, saved values and reused traces leave a formula's result as its Python has it."""

import math
import runpy

import numpy as np
import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tile_dsl import tile_grid, tile_range

pytestmark = pytest.mark.backends("cpu", "cuda")
ACCUMULATES = False


@tile_dsl.jit
def matmul(A, B):
    Y = T.empty((A.shape[0], B.shape[1]), T.float32)
    for i, j in tile_grid(*Y.shape):
        Y[i, j] = sum(A[i, k] * B[k, j] for k in tile_range(A.shape[1]))
    return Y


@tile_dsl.jit
def put(X, Y, Z=None):
    for i in tile_range(len(X)):
        if ACCUMULATES:
            Y[i] += X[i] * X[i]
        else:
            Y[i] = X[i] * X[i]
        if Z is not None:
            Z[i] = X[i]


def test_a_wide_operand_keeps_its_range_beside_a_narrow_one(device):
    a, b = torch.ones(32, 32, device=device, requires_grad=True), torch.ones(32, 32, device=device).half()
    (gradient,) = torch.autograd.grad(matmul(a, b), a, torch.full_like(a, 2.0**-30))
    assert (gradient == 2.0**-25).all()
    assert (matmul(torch.full_like(b, 2**17, dtype=torch.int32), b) == 2**22).all()


def test_integers_are_exact(device):
    @tile_dsl.jit
    def kernel(A, B, Long):
        Y = T.empty((7,), T.int64)
        Y[0] = T.int64(A[0]) * B[0] * B[1]
        Y[1] = sum(Long[0] * 3**j for j in tile_range(20))
        Y[2] = Long[0] ** Long[1]
        Y[3] = T.fmod(Long[2], 1000)
        Y[4] = A[1] >= -1
        Y[5] = max(A[j] for j in tile_range(2, 12))
        Y[6] = 2
        Y[6] += A[0] / -10
        return Y

    a, b = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([5, 2**31 - 1] + [-(2**31)] * 10, [10**5] * 2))
    result = kernel(a, b, torch.tensor([3, 20, -123456789123], device=device))
    assert result.tolist() == [5 * 10**10, 3 * (3**20 - 1) // 2, 3**20, -123, 1, -(2**31), 1]


def test_floats_divide_as_in_python(device):
    @tile_dsl.jit
    def kernel(A, B):
        Y = T.empty((len(A), 2), A.dtype)
        for i in tile_range(len(A)):
            Y[i, 0], Y[i, 1] = divmod(A[i], B[i])
        return Y

    pairs = [(1e18, 7.0), (5.0, math.inf), (1.0, 0.1), (-1.5, 4.0), (1.5, -4.0), (-8.0, 4.0)]
    a, b = torch.tensor(pairs, dtype=torch.float64, device=device).T.contiguous()
    assert kernel(a, b).tolist() == [list(divmod(*pair)) for pair in pairs]


def test_infinities_stay_where_python_has_them(device):
    @tile_dsl.jit
    def kernel(X, P, Lengths):
        Y, Ratio = T.empty(P.shape, P.dtype), T.empty(P.shape, P.dtype)
        for i in tile_range(len(P)):
            Y[i] = sum(X[i, j] * T.log(P[i]) for j in tile_range(Lengths[i]))
            Ratio[i] = T.exp(X[i, 0] + 20 - T.log(sum(T.exp(x) for x in X[i])))
        return Y, Ratio

    p = torch.tensor([0.0, 2.0], device=device, requires_grad=True)
    y, ratio = kernel(torch.full((2, 12), 80.0, device=device), p, torch.tensor([0, 12], device=device))
    assert torch.autograd.grad(y.sum(), p)[0].tolist() == [0, 480]
    torch.testing.assert_close(ratio, torch.full_like(p, math.exp(20) / 12), rtol=1e-4, atol=0)


def test_a_narrow_side_output_is_not_read_by_the_gradient(device):
    @tile_dsl.jit
    def softmax(X):
        Y, Top = T.empty(X.shape, X.dtype), T.empty((len(X),), T.bfloat16)
        for i in tile_range(len(X)):
            Top[i] = top = max(X[i])
            for j, x in enumerate(X[i]):
                Y[i, j] = T.exp(x - top) / sum(T.exp(other - top) for other in X[i])
        return Y, Top

    x = (torch.randn(3, 20, device=device) + 100).requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (softmax(x)[0], x.softmax(1))))


def test_parameters_may_have_the_names_of_lanes(device, tmp_path):
    @tile_dsl.jit
    def gate(i, j: T.int32):
        Y, scale = T.empty(i.shape, i.dtype), 10 if j > 1 else 1
        rows = [[i[r, c] for c in tile_range(r + 1)] for r in tile_range(len(i))]
        for r, c in tile_grid(*i.shape):
            Y[r, c] = i[r, c] * scale + (c == j) * len(rows[r])
        return Y

    x = torch.ones(2, 3, device=device)
    assert [gate(x, j)[1].tolist() for j in np.arange(1, 3)] == [[1, 3, 1], [10, 10, 12]]
    (file := tmp_path / "gate_source.py").write_text(gate.get_tile_source(x, 2))
    runpy.run_path(str(file))["gate"](x.requires_grad_(), 2).sum().backward()
    assert (x.grad == 10).all()


def test_arguments_that_share_memory_under_autograd(device):
    x = torch.tensor([1.0, 2, 3], device=device, requires_grad=True)
    put((h := x * 1)[:], h)
    assert torch.autograd.grad(h.sum(), x)[0].tolist() == [2, 4, 6]
    with pytest.raises(tile_dsl.TileError, match="overlap"):
        put(x, (y := x.new_zeros(4))[1:], y[:3])


def test_a_compiled_gradient_is_as_fresh_and_as_checked_as_an_eager_one(device, monkeypatch):
    def call(x):
        put(x, y := torch.ones_like(x))
        return y

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    x = torch.ones(2, device=device, requires_grad=True)
    assert compiled(x).tolist() == [1, 1]
    monkeypatch.setitem(globals(), "ACCUMULATES", True)
    assert compiled(x).tolist() == [2, 2]
    with pytest.raises(tile_dsl.TileError, match="needs 6 elements"):
        compiled = torch.compile(lambda a, b: matmul(a, b), backend="aot_eager", dynamic=True, fullgraph=True)
        compiled(x.new_ones(3, 6).requires_grad_(), x.new_ones(5, 4))


def test_a_term_that_no_sum_takes_passes_no_infinity_back(device):
    @tile_dsl.jit
    def spread(X, Edges, Degree):
        Y = T.empty(X.shape, X.dtype)
        for i, d in tile_grid(*X.shape):
            Y[i, d] = sum(X[j, d] / Degree[j] for j in tile_range(len(X)) if Edges[i, j])
        return Y

    edges = torch.ones(9, 9, dtype=torch.bool, device=device)
    edges[3] = edges[:, 3] = False
    x, degree = torch.ones(9, 4, device=device, requires_grad=True), edges.sum(1).float().requires_grad_()
    of_x, of_degree = torch.autograd.grad(spread(x, edges, degree).sum(), (x, degree))
    assert torch.equal(of_x, edges[0, :, None].float().expand(9, 4)) and torch.equal(of_degree, edges[0] * -0.5)


def test_a_masked_keys_value_may_be_anything(device):
    @tile_dsl.jit
    def attend(Q, K, V, Keep):
        B, L, D = Q.shape
        Out = T.empty(Q.shape, Q.dtype)
        for b, i, e in tile_grid(B, L, D):
            scores = [sum(Q[b, i, d] * K[b, j, d] for d in tile_range(D)) for j in tile_range(L)]
            top = max(scores[j] for j in tile_range(L) if Keep[b, j])
            total = sum(T.exp(scores[j] - top) for j in tile_range(L) if Keep[b, j])
            Out[b, i, e] = sum(T.exp(scores[j] - top) * V[b, j, e] for j in tile_range(L) if Keep[b, j]) / total
        return Out

    (q, k, v), keep = torch.randn(3, 1, 20, 16, device=device), torch.arange(20, device=device) != 5
    v[0, 5] = math.nan
    torch.testing.assert_close(attend(q, k, v, keep[None]), (q @ k[:, keep].mT).softmax(-1) @ v[:, keep])


def test_a_matmul_through_a_codebook(device):
    @tile_dsl.jit
    def looked_up(X, Codes, Book):
        Y = T.empty((len(X), len(Codes)), X.dtype)
        for i, j in tile_grid(*Y.shape):
            Y[i, j] = sum(X[i, k] * Book[Codes[j, k]] for k in tile_range(X.shape[1]))
        return Y

    x, book = torch.randn(19, 44, device=device), torch.randn(4, device=device)
    codes = torch.randint(4, (21, 44), device=device)
    torch.testing.assert_close(looked_up(x, codes, book), x @ book[codes].T)


def test_flags_past_their_end_count_as_false_in_a_maximum(device):
    @tile_dsl.jit
    def extremes(X, Flags):
        Y, keys = T.empty((3,), X.dtype), tile_range(len(X))
        Y[0] = max(X[j] for j in keys if not Flags[j + 3])
        Y[1] = min(T.float32(Flags[j + 3]) for j in keys)
        Y[2] = max(1.0 if Flags[j + 3] else 2.0 for j in keys)
        return Y

    x = torch.arange(40.0, device=device)
    assert extremes(x, x >= 0).tolist() == [39, 0, 2]


def test_a_test_of_one_index_says_nothing_of_a_reduction_over_its_range(device):
    @tile_dsl.jit
    def spread(X, Valid):
        Y, keys = T.empty(X.shape, X.dtype), tile_range(len(X))

        def prefix(j):
            return sum(X[k] for k in tile_range(j + 1))

        for i in keys:
            Y[i] = sum(max(prefix(j) if Valid[j] else -math.inf, 1.0) for j in keys) if Valid[i] else 0.0
        return Y

    x = torch.tensor([5.0, 7.0, 0.0] * 4, device=device)
    assert spread(x, x != 7).tolist() == [216, 0, 216] * 4
