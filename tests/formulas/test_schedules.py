"""Each rule that only a GPU's schedule has is applied, and leaves values and gradients as they were."""

import re
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F

import tile_dsl
import tile_dsl.language as T
from examples import formulas
from tile_dsl import tile_grid, tile_range
from tile_dsl.runtime.compilation import Compiler

pytestmark = pytest.mark.backends("emulator", "cuda")


@tile_dsl.jit
def halves(X):
    M, N = X.shape
    Y = T.empty((M, N), X.dtype)
    for i, j in tile_grid(M, N // 2):
        Y[i, j] = X[i, N // 2 + j] * X[i, j]
        Y[i, N // 2 + j] = X[i, j] - X[i, N // 2 + j]
    return Y


@tile_dsl.jit
def channels_last(A, B):
    (M, K, C), N = A.shape, len(B)
    Y = T.empty((M, N, C), A.dtype)
    for i, j, c in tile_grid(M, N, C):
        Y[i, j, c] = sum(A[i, k, c] * B[j, k, c] for k in tile_range(K))
    return Y


@tile_dsl.jit
def decaying(Q, K, V, Gate):
    L, H, D = Q.shape
    Out = T.empty(Q.shape, Q.dtype)
    for h, i in tile_grid(H, L):

        def score(j, h=h, i=i):
            return sum(Q[i, h, d] * K[j, h, d] for d in tile_range(D)) / 4 + Gate[i, h] - Gate[j, h]

        top = max(score(j) for j in tile_range(i + 1))
        total = sum(T.exp(score(j) - top) for j in tile_range(i + 1))
        for d in tile_range(D):
            Out[i, h, d] = sum(T.exp(score(j) - top) * V[j, h, d] for j in tile_range(i + 1)) / total
    return Out


@tile_dsl.jit
def padded_conv(X, W):
    (B, height, width, C), F = X.shape, len(W)
    Y = T.empty((B, height, width, F), X.dtype)
    for b, y, x, f in tile_grid(*Y.shape):
        Y[b, y, x, f] = sum(X[b, y + 2 * r - 2, x + s - 1, c] * W[f, r, s, c] for r, s, c in tile_grid(3, 3, C))
    return Y


@tile_dsl.jit
def channels_first_conv(X, W):
    Y = T.empty((len(X), len(W), *X.shape[2:]), X.dtype)
    for b, f, y, x in tile_grid(*Y.shape):
        total = sum(X[b, c, y + r - 1, x + s - 1] * W[f, c, r, s] for c, r, s in tile_grid(*W.shape[1:]))
        Y[b, f, y, x] = total * T.sigmoid(total)
    return Y


@tile_dsl.jit
def windowed(Q, K, V):
    H, L, D = Q.shape
    Out = T.empty(Q.shape, Q.dtype)
    for h, i in tile_grid(H, L):
        for d in tile_range(D):
            keys = tile_range(max(i - 69, 0), i + 1)
            Out[h, i, d] = sum(
                T.sigmoid(sum(Q[h, i, c] * K[h, j, c] for c in tile_range(D))) * V[h, j, d] for j in keys
            )
    return Out


@tile_dsl.jit
def grouped_queries(Q, K, V):
    (L, G, D), S = Q.shape, len(K)
    Out = T.empty(Q.shape, Q.dtype)
    for i, g, d in tile_grid(L, G, D):
        keys = tile_range(i + S - L + 1)
        Out[i, g, d] = sum(T.sigmoid(sum(Q[i, g, c] * K[j, c] for c in tile_range(D))) * V[j, d] for j in keys)
    return Out


@tile_dsl.jit
def batched_linear(X, W, Bias):
    Y = T.empty((*X.shape[:2], len(W)), X.dtype)
    for b, t, n in tile_grid(*Y.shape):
        Y[b, t, n] = sum(X[b, t, k] * W[n, k] for k in tile_range(X.shape[2])) + (
            Bias[n] if Bias.ndim == 1 else Bias[t, n]
        )
    return Y


def torch_image_conv(x, w, **options):
    return F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), **options).permute(0, 2, 3, 1)


def torch_halves(x):
    low, high = x.chunk(2, 1)
    return torch.cat([high * low, low - high], 1)


def torch_decaying(q, k, v, gate):
    scores = torch.einsum("ihd,jhd->hij", q, k) / 4 + gate.T[:, :, None] - gate.T[:, None]
    hidden = torch.ones_like(scores[0], dtype=torch.bool).triu(1)
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


def torch_norm(x, residual, weight, bias, eps):
    return F.layer_norm(x + residual, weight.shape, weight, bias, eps), x + residual


def torch_conv(x, w, bias):
    return F.silu(F.conv1d(F.pad(x.mT, (3, 0)), w.flip(1)[:, None], bias, groups=len(w))).mT


def torch_log_probs(x, head, target):
    return (x @ head.T).log_softmax(1).gather(1, target[:, None])[:, 0]


def torch_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


# The formula, torch's version, shapes or other arguments, what the source holds, and what it lacks.
CASES = {
    "aligned halves": (halves, torch_halves, [(9, 48)], "// 8", "atomic"),
    "odd halves": (halves, torch_halves, [(9, 38)], "N // 2", "// 8"),
    "a transposed result": (
        channels_last,
        lambda a, b: torch.einsum("ikc,jkc->ijc", a, b),
        [(70, 24, 3), (40, 24, 3)],
        "# Sums, in",
        "atomic",
    ),
    "sums in both directions": (decaying, torch_decaying, [*[(200, 2, 16)] * 3, (200, 2)], "# grad_Gate, in", "atomic"),
    "narrow columns summed": (
        formulas.add_layer_norm,
        torch_norm,
        [*[(1100, 40)] * 2, 40, 40, 1e-5],
        "columns of",
        "atomic",
    ),
    "wide columns summed": (
        formulas.add_layer_norm,
        torch_norm,
        [*[(300, 2104)] * 2, 2104, 2104, 1e-5],
        "columns of",
        "atomic",
    ),
    "a window's factor": (formulas.causal_conv, torch_conv, [(2, 37, 24), (24, 4), 24], "# Terms, in", "0 < l_start"),
    "a shared window": (formulas.causal_conv, torch_conv, [(2, 37, 264), (264, 4), 264], "x[i + 3, j]", "atomic"),
    "a scatter and a gather in one operand": (
        formulas.token_log_probs,
        torch_log_probs,
        [(70, 32), (300, 32), torch.arange(70) % 9 * 37],
        "== ",
        "operand =",
    ),
    "grouped narrow heads": (
        formulas.causal_attention,
        torch_attention,
        [(1, 2, 210, 32), *[(1, 1, 210, 32)] * 2],
        "threads=384",
        "atomic",
    ),
    "many tiles, an odd number in each head": (
        formulas.causal_attention,
        torch_attention,
        [(3, 5, 400, 16)] * 3,
        "T.log2(",
        "atomic",
    ),
    "boxes of pixels": (
        formulas.conv_relu,
        lambda x, w, _: torch_image_conv(x, w).relu(),
        [(3, 13, 16, 72), (40, 3, 3, 72), numpy.int64(1)],
        "i % 16",
        "atomic",
    ),
    "boxes past an image's edges": (
        padded_conv,
        lambda x, w: torch_image_conv(x, w, padding=(2, 1), dilation=(2, 1)),
        [(5, 7, 7, 32), (24, 3, 3, 32)],
        "i // 8 % 8",
        "atomic",
    ),
    "channels that come first": (
        channels_first_conv,
        lambda x, w: F.silu(F.conv2d(x, w, padding=1)),
        [(2, 32, 9, 14), (40, 32, 3, 3)],
        "= packed_X[",
        "atomic",
    ),
    "equal tiles in persistent blocks": (
        windowed,
        lambda q, k, v: (q @ k.mT).sigmoid().tril().triu(-69) @ v,
        [(5, 400, 16)] * 3,
        "in T.serial(worker, ",
        "atomic",
    ),
    "queries, not their few heads, as rows": (
        grouped_queries,
        lambda q, k, v: ((q.transpose(0, 1) @ k.T).sigmoid().tril(30) @ v).transpose(0, 1),
        [(100, 3, 16), *[(130, 16)] * 2],
        "Q[l_start : ",
        "g_start",
    ),
    "a batch and a length as one": (batched_linear, F.linear, [(3, 37, 32), (24, 32), 24], "T.reshape(X", "atomic"),
    "a length that is also used alone": (
        batched_linear,
        lambda x, w, bias: x @ w.T + bias,
        [(3, 37, 32), (24, 32), (37, 24)],
        "T.gemm",
        "T.reshape(Y",
    ),
    "rows that TMA cannot read": (
        formulas.swiglu,
        lambda x, gate, up: F.silu(x @ gate.T) * (x @ up.T),
        [(100, 259), *[(104, 259)] * 2],
        "T.copy(packed_Gate[",
        "T.copy(Gate[",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_rule_keeps_values_and_gradients(name, device):
    check_rule(*CASES[name], device)


def check_rule(formula, reference, kinds, present, absent, device):
    given = [torch.randn(each).bfloat16() if isinstance(each, int | tuple) else each for each in kinds]
    results = []
    for function, dtype in ((formula, torch.bfloat16), (reference, torch.float64)):
        arguments = [each.to(device) if torch.is_tensor(each) else each for each in given]
        drawn = [at for at, each in enumerate(kinds) if isinstance(each, int | tuple)]
        for at in drawn:
            arguments[at] = arguments[at].to(dtype, copy=True).requires_grad_()
        outputs = function(*arguments)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        seeds = [torch.arange(y.numel(), device=device).sin().bfloat16().to(y.dtype).view(y.shape) for y in outputs]
        results.append((*outputs, *torch.autograd.grad(outputs, [arguments[at] for at in drawn], seeds)))
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= 0.015 * theirs.norm()
    if device == "cpu" or torch.cuda.get_device_capability()[0] == 9:
        source = formula.get_tile_source()
        assert present in source and absent not in source


def test_a_mean_loss_needs_no_atomics_and_its_ignored_rows_reach_nothing(device):
    @tile_dsl.jit
    def mean_loss(X, Head, Targets):
        Loss, rows, words = T.empty((), T.float32), tile_range(len(X)), tile_range(len(Head))

        def loss(i):
            def logit(v):
                return sum(X[i, k] * Head[v, k] for k in tile_range(X.shape[1]))

            top = max(logit(v) for v in words)
            return top + T.log(sum(T.exp(logit(v) - top) for v in words)) - logit(Targets[i])

        Loss[()] = sum(loss(i) for i in rows if Targets[i] != -100) / sum(Targets[i] != -100 for i in rows)
        return Loss

    x, head = (torch.randn(rows, 32, device=device).bfloat16() for rows in (70, 300))
    targets = torch.where(torch.arange(70) % 3 == 0, -100, torch.arange(70) % 9 * 37).to(device)
    wide = [each.double().requires_grad_() for each in (x, head)]
    expected = torch.autograd.grad(F.cross_entropy(wide[0] @ wide[1].T, targets), wide)
    x[::3] = torch.nan
    found = torch.autograd.grad(mean_loss(x.requires_grad_(), head.requires_grad_(), targets), (x, head))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= 0.01 * theirs.norm()
    assert not re.search("atomic|operand =", mean_loss.get_tile_source())


def test_a_maximum_over_merged_rows_neither_divides_nor_tracks_padding(monkeypatch):
    @tile_dsl.jit
    def tops(X):
        B, L, V = X.shape
        Y = T.empty((B, L), X.dtype)
        for b, t in tile_grid(B, L):
            Y[b, t] = max(X[b, t, v] for v in tile_range(V))
        return Y

    monkeypatch.setenv("TILE_TARGET", "cuda:sm_90a")
    for width in (64, 32000):
        source = tops.get_kernel_source(torch.empty(4, 100, width, device="meta"))
        assert "_padding" not in source and "floor_" not in source


@pytest.mark.backends("cpu", "emulator", "cuda")
@pytest.mark.parametrize("is_transposed", [False, True])
def test_int8_is_multiplied_exactly_on_tensor_cores(device, is_transposed):
    @tile_dsl.jit
    def scaled(X, W, Scale):
        Y = T.empty((len(X), len(W)), T.float64)
        for i, j in tile_grid(*Y.shape):
            Y[i, j] = sum(X[i, k] * W[j, k] for k in tile_range(X.shape[1]) if k != 3) * Scale[j]
        return Y

    x, w = (torch.randint(-128, 128, (rows, 1104), dtype=torch.int8, device=device) for rows in (70, 48))
    x[0], w[0], scale = 127, 127, torch.arange(1, 49, device=device)
    w = w.T.contiguous().T if is_transposed else w
    kept = torch.arange(1104, device=device) != 3
    assert torch.equal(scaled(x, w, scale), x.double() * kept @ w.double().T * scale)
    assert "T.gemm" in scaled.get_tile_source()


def test_each_term_of_a_mean_loss_gets_a_block(device):
    @tile_dsl.jit
    def mean_loss(X, Targets):
        Loss, rows = T.empty((), X.dtype), tile_range(len(X))

        def loss(i):
            top = max(X[i])
            return top + T.log(sum(T.exp(x - top) for x in X[i])) - X[i, Targets[i]]

        Loss[()] = sum(loss(i) for i in rows if Targets[i] >= 0) / sum(Targets[i] >= 0 for i in rows)
        return Loss

    x, targets = torch.randn(4, 600, device=device), torch.tensor([5, -100, 599, 0], device=device)
    torch.testing.assert_close(mean_loss(x, targets), F.cross_entropy(x, targets))
    assert "# Terms, in tiles of" in mean_loss.get_tile_source()


def test_short_rows_are_summed_together(device):
    @tile_dsl.jit
    def channel_sums(X):
        N, C, H, W = X.shape
        Y = T.empty((C,), X.dtype)
        for c in tile_range(C):
            Y[c] = sum(X[n, c, y, x] for n, y, x in tile_grid(N, H, W))
        return Y

    x = torch.randint(-4, 5, (2, 3, 19, 21), device=device).float()
    assert torch.equal(channel_sums(x), x.sum((0, 2, 3)))
    assert "H * W" in channel_sums.get_tile_source()


@pytest.mark.backends("emulator")
@pytest.mark.parametrize(("side", "is_aligned"), [(8, True), (5, False)])
def test_a_flat_view_of_an_image_keeps_its_alignment(device, side, is_aligned):
    @tile_dsl.jit
    def pointwise(X, W):
        Y = T.empty((len(X), len(W), *X.shape[2:]), X.dtype)
        for b, f, y, x in tile_grid(*Y.shape):
            Y[b, f, y, x] = sum(X[b, c, y, x] * W[f, c] for c in tile_range(X.shape[1]))
        return Y

    x, w = (torch.randint(-3, 4, shape, device=device).half() for shape in ((2, 32, 9, side), (72, 32)))
    with mock.patch.object(Compiler, "compile", autospec=True, side_effect=Compiler.compile) as built:
        assert torch.equal(pointwise(x, w).float(), torch.einsum("bcyx,fc->bfyx", x.float(), w.float()))
    assert all(built.call_args.args[2].aligned) == is_aligned
