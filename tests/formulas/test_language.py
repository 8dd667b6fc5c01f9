"""What a formula means, and what is refused at its line."""

import math
import runpy
import textwrap

import pytest
import torch
import torch.nn.functional as F

import tile_dsl

_HEADER = """\
import math, torch, tile_dsl, tile_dsl.language as T
from tile_dsl import tile_grid, tile_range
TABLE = torch.ones(9)
@tile_dsl.jit
def formula(X):
    M, N = X.shape
"""


@pytest.fixture
def formula(tmp_path):
    def define(body):
        (file := tmp_path / "user.py").write_text(_HEADER + textwrap.indent(body, "    ") + "\n    return Y\n")
        return runpy.run_path(str(file))["formula"]

    return define


def for_each_row(value, before=""):
    return f"Y = T.empty((M,), X.dtype)\nfor i in tile_range(M):\n{before}    Y[i] = {value}"


MEANINGS = {
    "a maximum of computed terms": (
        for_each_row("max(sum(a * b for a, b in zip(X[i], X[k])) for k in tile_range(M) if k != i)"),
        lambda x: (x @ x.T).fill_diagonal_(-math.inf).amax(1),
    ),
    "a maximum that is more than a shift": (
        for_each_row("T.exp(X[i, 0] - top) / (1 + sum(T.exp(x - top) for x in X[i]))", "    top = max(X[i])\n"),
        lambda x: (e := (x - x.amax(1, keepdim=True)).exp())[:, 0] / (1 + e.sum(1)),
    ),
    "a scale that differs within a maximum": (
        for_each_row("max(X[i, j] * (j + 1) for j in tile_range(N))"),
        lambda x: (x * torch.arange(1, 38, device=x.device)).amax(1),
    ),
    "a maximum of nothing": (
        for_each_row("max((X[i, j] for j in tile_range(i)), default=7.0)"),
        lambda x: torch.stack([row[:i].max() if i else x.new_tensor(7.0) for i, row in enumerate(x)]),
    ),
    "a maximum beyond the tensor": (
        for_each_row(
            "max(X[i, j + 3] - 9 * X[i, j + 3] ** 2 for j in tile_range(N)) + min(X[i, j + 30] for j in tile_range(N))"
        ),
        lambda x: ((y := F.pad(x, (0, 3))[:, 3:]) - 9 * y**2).amax(1) + F.pad(x, (0, 30))[:, 30:].amin(1),
    ),
    "an index of a maximum": (
        for_each_row("X[i, max(tile_range(N), key=lambda j: X[i, j]) - 1 + N * 0] + sum(reversed(X[i]))"),
        lambda x: F.pad(x, (1, 0)).gather(1, x.argmax(1, keepdim=True))[:, 0] + x.sum(1),
    ),
    "an arm that is not taken": (
        for_each_row("sum(T.log(x) if x > 0 else math.hypot(x, 1) for x in X[i]) / len([x for x in X[i] if x < 9])"),
        lambda x: torch.where(x > 0, x.abs().log(), (x * x + 1).sqrt()).mean(1),
    ),
    "a size that keeps stores apart": (
        "Y = T.zeros((M * 40,), X.dtype)\nfor i, j in tile_grid(M, N):\n    Y[i * 40 + j] = X[i, j]",
        lambda x: F.pad(x, (0, 3)).flatten(),
    ),
    "statistics of groups": (
        "Y = T.empty((M, N), X.dtype)\nfor i, j in tile_grid(M, N):\n"
        "    Y[i, j] = X[i, j] * sum(X[i, j // M * M + k] ** 2 for k in tile_range(M))",
        lambda x: x * F.pad(x, (0, 5)).view(6, 7, 6).square().sum(2).repeat_interleave(6, 1)[:, :37],
    ),
    "zeros from outside win a maximum": (
        for_each_row("max(X[i, j + 36] for j in tile_range(N)) + min(X[i, i * 20], X[i, i * 9])"),
        lambda x: (
            x[:, 36].relu() + torch.stack([F.pad(row, (0, 99))[[i * 20, i * 9]].amin() for i, row in enumerate(x)])
        ),
    ),
    "a pool": (
        "Y = T.empty((M, N // 2), X.dtype)\nfor i, j in tile_grid(*Y.shape):\n"
        "    Y[i, j] = max(X[i, 2 * j + a] for a in range(-2, 3) if 0 <= 2 * j + a < N)",
        lambda x: F.max_pool1d(x, 5, 2, 2)[:, :18],
    ),
    "a value that was read before an update": (
        "S, Y = T.empty((M, N), X.dtype), T.empty((M, N), X.dtype)\n"
        "for i, j in tile_grid(M, N):\n    S[i, j] = X[i, j]\n"
        "for i, j in tile_grid(M, N):\n    old = S[i, j]\n    S[i, j] += 1\n    Y[i, j] = old * S[i, j]",
        lambda x: x * (x + 1),
    ),
    "an old value outlives a store that nothing reads": (
        "Y = T.empty((M, N), X.dtype)\nfor i, j in tile_grid(M, N):\n    Y[i, j] = X[i, j]\n"
        "for i in tile_range(M):\n    total = sum(Y[i])\n    for j in tile_range(N):\n        Y[i, j] += 1\n"
        "        Y[i, j] = 2 * X[i, j]\n        Y[i, j] += total",
        lambda x: 2 * x + x.sum(1, keepdim=True),
    ),
    "an index that folds to a negative constant": (for_each_row("X[i, 0] + X[i, i % 1 - 1]"), lambda x: x[:, 0]),
    "a key with a default": (
        for_each_row("X[i, 0] * max(tile_range(i), key=lambda j: X[i, j], default=-1)"),
        lambda x: x[:, 0] * x.new_tensor([row[:i].argmax() if i else -1 for i, row in enumerate(x)]),
    ),
    "a key over values": (
        for_each_row("max(X[i], key=abs) * min(enumerate(reversed(X[i])), key=lambda pair: pair[1])[0]"),
        lambda x: x.gather(1, x.abs().argmax(1, keepdim=True))[:, 0] * x.flip(1).argmin(1),
    ),
    "the truth of a list": (
        for_each_row("sum(high) / len(high) if high else X[i, 0]", "    high = [x for x in X[i] if x > 2 * i - 4]\n"),
        lambda x: torch.stack([r[r > 2 * i - 4].mean() if (r > 2 * i - 4).any() else r[0] for i, r in enumerate(x)]),
    ),
    "a list counts from its end": (
        for_each_row("X[i, 0] * [2, 3, 5][i % 3 - 1] + (i in tile_range(2)) + (3 in [i, i + 1])"),
        lambda x: x[:, 0] * x.new_tensor([5, 2, 3] * 2) + x.new_tensor([1, 1, 1, 1, 0, 0]),
    ),
    "Python's numbers": (
        for_each_row("X[i, 0] + math.floor(X[i, 1] * 2**40) / 2**40 + round(X[i, 2], 1) * isinstance(N, int)"),
        lambda x: x[:, 0] + (x[:, 1] * 2**40).floor() / 2**40 + x[:, 2].round(decimals=1),
    ),
    "bounds that are not linear": (
        for_each_row("X[i, 0] * sum(X[k, j] > 0 for k in tile_range(M) for j in tile_range(math.ceil(i * N / 7)))"),
        lambda x: x[:, 0] * torch.stack([(x[:, : math.ceil(i * 37 / 7)] > 0).sum() for i in range(6)]),
    ),
    "a range of one": (for_each_row("sum(X[i, j + 2] ** 2 for j in tile_range(1))"), lambda x: x[:, 2] ** 2),
    "sums at a quotient": (
        "Y = T.zeros((M, 10), X.dtype)\nfor i, j in tile_grid(M, N):\n    Y[i, j // 4] += X[i, j] ** 2",
        lambda x: F.pad(x, (0, 3)).view(-1, 10, 4).square().sum(2),
    ),
}


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("name", MEANINGS)
def test_meaning(name, formula, device):
    body, reference = MEANINGS[name]
    x = torch.randn(6, 37, dtype=torch.float64, device=device, requires_grad=True)
    ours, theirs = (kernel := formula(body))(x), reference(x)
    torch.testing.assert_close(ours, theirs)
    assert "atomic" not in kernel.get_tile_source()
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (ours, theirs)))


LOOPS = "Y = T.empty((M, N), X.dtype)\nfor i, j in tile_grid(M, N):\n    "
REFUSED = [
    ("total = 0.0\n" + LOOPS + "total = total + X[i, j]", "carry a value"),
    (LOOPS + "Y[i, j] = X[i, j]\n    Y[i, j + 1] = Y[i, j]", "Another iteration"),
    (LOOPS + "Y[i, 0] = X[i, j]", "Several iterations"),
    (LOOPS + "Y[i, j] += X[i, j]", "Nothing has written"),
    (LOOPS + "Y[j, i] = X[i, j]", r"`Y` has shape \(3, 4\), but this needs 4"),
    (LOOPS + "Y[i, j] = X[j, i]", r"Argument `X` has shape \(3, 4\)"),
    (LOOPS + "Y[i, j] = sum(X[i, :2])", "no slices"),
    ("for i in tile_grid(M):\n    Y[i, 0] = X[i, 0]", "single axis with `tile_range`"),
    (LOOPS + "Y[i, j] = X[i, j].exp()", "has no `exp`"),
    (LOOPS + "Y[i, j] = TABLE[j]", "Pass it as an argument"),
    (LOOPS + "terms = (x for x in X[i])\n    Y[i, j] = sum(terms) / max(terms)", "used this generator up"),
    (LOOPS + "Y[i, j] = sum(a * b for a, b in zip(X[i], tile_range(M), strict=True))", "different lengths"),
    (LOOPS + "c = 1\n    terms = (x * c for x in X[i])\n    c = 2\n    Y[i, j] = sum(terms)", "has changed"),
    (LOOPS + "Y[i, j] = [x for x in X[i]] == [x for x in X[0]]", "cannot be compared"),
    (LOOPS + "Y[i, j] = (X[i, j] > 0) is True", "Use `==`"),
    (LOOPS + "Y[i, j] = math.prod(X[i, k] for k in tile_range(99))", "sum of logs"),
    (LOOPS + "Y[i, j] = math.gamma(X[i, j])", "math.gamma cannot take"),
    (
        "Y = T.zeros((M,), X.dtype)\nterms = (y for y in Y)\nfor i in tile_range(M):\n    Y[i] = 1\ntotal = sum(terms)",
        "`Y` has changed",
    ),
    (LOOPS + "tile = T.alloc_shared((4,), X.dtype)", "belongs in a tile program"),
    ("rows = tile_range(M)\nY = torch.empty_like(X)", "T.empty"),
    ("Z = T.zeros((M,), T.uint64)\n" + LOOPS + "Y[i, j] = Z[i] > 0", "is uint64"),
    ("rows = tile_grid(X.shape)", r"\*X.shape"),
]


@pytest.mark.parametrize(("body", "words"), REFUSED)
def test_refusal_names_the_line(body, words, formula):
    with pytest.raises(tile_dsl.TileError, match=words) as caught:
        formula(body)(torch.randn(3, 4))
    assert caught.value.location.line == (_HEADER + body).count("\n") + 1
    assert str(caught.value).count("Remedy:") == 1


def test_a_loop_that_never_runs_may_divide_by_zero(formula):
    kernel = formula(LOOPS + "Y[i, j] = X[i, j] * (1 / sum(x * x for x in X[i]))")
    assert kernel(torch.ones(2, 0)).shape == (2, 0)


def test_a_size_from_a_float_compiles_at_any_length(formula):
    kernel = formula("Y = T.empty((int(M * 1.5),), X.dtype)\nfor i in tile_range(len(Y)):\n    Y[i] = X[i // 2, 0]")
    compiled = torch.compile(kernel, fullgraph=True, backend="aot_eager")
    for x in (torch.randn(9, 2), torch.randn(12, 2)):
        assert torch.equal(compiled(x), x[:, 0].repeat_interleave(2)[: int(len(x) * 1.5)])


def test_a_formula_with_no_effect_is_refused(formula):
    with pytest.raises(tile_dsl.TileError, match="returns nothing"):
        formula(LOOPS + "Y[i, j] = X[i, j]\nY = None")(torch.randn(3, 4))
