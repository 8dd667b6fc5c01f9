"""A formula is an operator like any other, with derivatives of every kind."""

import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import tile_dsl
import tile_dsl.language as T
from examples import formulas
from tile_dsl import tile_grid, tile_range

pytestmark = pytest.mark.backends("cpu", "cuda")


@tile_dsl.jit
def soft_max_of(X, W, gain: T.float32 = 0.25):
    Y = T.empty((len(X),), X.dtype)
    for i in tile_range(len(X)):
        terms = [x * w * gain for x, w in zip(X[i], W, strict=True)]
        top = max(terms)
        Y[i] = top + T.log(sum(T.exp(term - top) for term in terms))
    return Y


def reference(x, w, gain):
    return (x * w * gain).logsumexp(1)


def inputs(device, rows=5, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in ((rows, 7), (7,))]


def assert_same_gradients(ours, theirs, leaves):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), leaves) for y in (ours, theirs)))


def test_opcheck(device):
    arguments = *inputs(device), 0.5
    soft_max_of(*arguments)
    assert set(torch.library.opcheck(soft_max_of.op, arguments).values()) == {"SUCCESS"}


def test_one_graph_serves_all_batches_and_scalars(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *given: soft_max_of(*given), backend=counter, fullgraph=True, dynamic=True)
    for rows in (5, 9, 33):
        leaves = inputs(device, rows)
        assert_same_gradients(compiled(*leaves, 0.5), reference(*leaves, 0.5), leaves)
    assert counter.frame_count == 1


def test_a_compiled_gradient_is_of_the_state_that_its_forward_pass_saw(device):
    state = {"gain": 3.0}

    @tile_dsl.jit
    def amplified(X):
        Y = T.empty(X.shape, X.dtype)
        for i in tile_range(len(X)):
            Y[i] = state["gain"] * X[i]
        return Y

    x = torch.ones(9, device=device, requires_grad=True)
    y = torch.compile(lambda x: amplified(x), backend="aot_eager", fullgraph=True)(x)
    state["gain"] = 5.0
    assert torch.autograd.grad(y.sum(), x)[0].eq(3).all()
    assert amplified(x).eq(5).all()


def test_export(device):
    untraced = tile_dsl.jit(soft_max_of.__wrapped__)

    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return untraced(x, w, 0.5)

    given = tuple(each.detach() for each in inputs(device))
    program = torch.export.export(Layer(), given, dynamic_shapes=({0: torch.export.Dim("rows")}, None))
    leaves = inputs(device, 11)
    assert_same_gradients(program.module()(*leaves), reference(*leaves, 0.5), leaves)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant, device):
    x, w = inputs(device)
    checkpoint(soft_max_of, x, w, 0.5, use_reentrant=is_reentrant).sum().backward()
    torch.testing.assert_close((x.grad, w.grad), torch.autograd.grad(reference(x, w, 0.5).sum(), (x, w)))


def test_second_derivatives_and_forward_mode(device):
    leaves = *inputs(device, 2, torch.float64), torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(soft_max_of, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(soft_max_of, leaves, fast_mode=True)


def test_torch_func(device):
    x, w = (each.detach() for each in inputs(device, 2))
    ours, theirs = (
        torch.func.vmap(torch.func.grad(lambda w, f=f: f(x, w, 0.5).sum()))(torch.stack([w, -w]))
        for f in (soft_max_of, reference)
    )
    torch.testing.assert_close(ours, theirs)


def test_autocast(device):
    @tile_dsl.jit(autocast=True)
    def double(X):
        Y = T.empty(X.shape, X.dtype)
        for i in tile_range(len(X)):
            Y[i] = 2 * X[i]
        return Y

    x = torch.randn(9, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y = double(x)
    torch.testing.assert_close(y, 2 * x.bfloat16())
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 2))


def test_a_rule_replaces_the_derived_gradient(device):
    @tile_dsl.jit
    def rounded(X):
        Y = T.empty(X.shape, X.dtype)
        for i in tile_range(len(X)):
            Y[i] = T.floor(X[i])
        return Y

    x = torch.randn(9, device=device, requires_grad=True)
    assert not torch.autograd.grad(rounded(x).sum(), x)[0].any()
    rounded.backward(lambda grad: grad)
    assert torch.autograd.grad(rounded(x).sum(), x)[0].eq(1).all()


def test_a_written_argument_has_a_gradient(device):
    @tile_dsl.jit
    def scale_rows(X, S: torch.Tensor):
        for i, j in tile_grid(*X.shape):
            X[i, j] = X[i, j] * S[j]

    x, s = inputs(device)
    scale_rows(y := x.clone(), s)
    assert_same_gradients(y, x * s, (x, s))


@pytest.mark.parametrize("derivative", [torch.autograd.functional.jacobian, torch.autograd.functional.hessian])
def test_batched_gradients(derivative, device):
    leaves = tuple(inputs(device))
    ours, theirs = (
        derivative(lambda x, w, f=f: f(x, w, 0.5).square().sum(), leaves, vectorize=True)
        for f in (soft_max_of, reference)
    )
    torch.testing.assert_close(ours, theirs)


def test_batched_gradients_in_another_thread():
    """As a GPU's are."""
    x, w = inputs("cpu")
    results = soft_max_of(x, w, 0.5), reference(x, w, 0.5)
    pulls = torch.randn(3, *results[0].shape, dtype=x.dtype)

    def gradient(result):
        with ThreadPoolExecutor(1) as pool:
            return torch._vmap_internals._vmap(lambda pull: pool.submit(torch.autograd.grad, result, x, pull).result())(
                pulls
            )

    torch.testing.assert_close(*map(gradient, results))


def test_batched_tangents(device):
    leaves = inputs(device, dtype=torch.float64)
    assert torch.autograd.gradcheck(soft_max_of, leaves, check_forward_ad=True, check_batched_forward_grad=True)


def test_strided_arguments(device):
    x, w = torch.randn(7, 5, device=device, requires_grad=True), torch.randn(14, device=device, requires_grad=True)
    assert_same_gradients(soft_max_of(x.T, w[::2], 0.5), reference(x.T, w[::2], 0.5), (x, w))


def test_the_tile_source_runs_with_its_gradient(device, tmp_path):
    leaves = inputs(device)
    (file := tmp_path / "by_hand.py").write_text(soft_max_of.get_tile_source(*leaves, 0.5))
    by_hand = runpy.run_path(str(file))["soft_max_of"]
    assert_same_gradients(by_hand(*leaves, 0.5), reference(*leaves, 0.5), leaves)
    assert_same_gradients(by_hand(*leaves), reference(*leaves, 0.25), leaves)


def test_a_scatter_has_no_atomics_when_torch_is_deterministic(device):
    @tile_dsl.jit
    def lookup(Table, Ids):
        Y = T.empty((len(Ids), Table.shape[1]), Table.dtype)
        for i, j in tile_grid(*Y.shape):
            Y[i, j] = Table[Ids[i], j]
        return Y

    table, ids = inputs(device)[0], torch.randint(5, (40,), device=device)
    assert "atomic_add" in lookup.get_tile_source(table, ids)
    torch.use_deterministic_algorithms(True)
    try:
        assert "atomic_add" not in lookup.get_tile_source(table, ids)
        assert_same_gradients(lookup(table, ids), F.embedding(ids, table), table)
    finally:
        torch.use_deterministic_algorithms(False)


def test_autotune_needs_no_configurations(device):
    tuned = tile_dsl.autotune(formulas.matmul)
    a, b, c = (torch.randn(shape, device=device) for shape in ((70, 30), (30, 50), (70, 50)))
    tuned(a, b, c)
    torch.testing.assert_close(c, a @ b)


@pytest.mark.backends("cuda")
def test_cuda_graphs(device):
    x, w = (each.detach() for each in inputs(device))
    soft_max_of(x, w, 0.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = soft_max_of(x, w, 0.5)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, reference(x, w, 0.5))


def test_an_unused_tensor_is_named():
    @tile_dsl.jit
    def double(X, Unused):
        Y = T.empty(X.shape, X.dtype)
        for i in T.tile_range(len(X)):
            Y[i] = 2 * X[i]
        return Y

    with pytest.raises(tile_dsl.TileError, match="Nothing uses `Unused` as a tensor"):
        double(torch.ones(3), torch.ones(3))


@pytest.mark.parametrize("compiles", [False, True])
def test_equal_gradients_are_made_once_and_accumulate_apart(compiles):
    @tile_dsl.jit
    def squared_sum(X, Residual, Other):
        Y = T.empty(X.shape, X.dtype)
        for i in T.tile_range(len(X)):
            Y[i] = (X[i] + Residual[i] - Other[i]) ** 2
        return Y

    inputs = [torch.randn(9, requires_grad=True) for _ in range(3)]
    first, second, _ = torch.autograd.grad(squared_sum(*inputs).sum(), inputs)
    assert first.data_ptr() == second.data_ptr()
    longer = torch.randn(11, requires_grad=True)
    _, padded = torch.autograd.grad(squared_sum(inputs[0], longer, inputs[2]).sum(), (inputs[0], longer))
    assert padded.shape == (11,) and not padded[9:].any()
    call = torch.compile(lambda *given: squared_sum(*given), backend="aot_eager") if compiles else squared_sum
    for _ in range(2):
        call(*inputs).sum().backward()
    expected = 4 * (inputs[0] + inputs[1] - inputs[2])
    torch.testing.assert_close([each.grad for each in inputs], [expected, expected, -expected])
