"""Kernels under torch.compile, torch.export and CUDA graphs, and what happens when one is edited."""

import linecache
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sample_kernels import Model, accumulate, powered, scaler, shifted, sum_and_difference
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

import tile_dsl
import tile_dsl.language as T


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_a_long_chain_of_residual_connections_compiles():
    """With the oldest torch, too: see `shorten_inductors_messages`."""
    last = scaler(8, 0.5)

    def chain(x):
        y = x
        for _ in range(40):
            x, y = sum_and_difference(x, y)
        return last(x[None])

    x = torch.randn(8)
    torch.testing.assert_close(torch.compile(chain, fullgraph=True)(x), chain(x))


@pytest.mark.backends("cpu", "cuda")
def test_one_inductor_graph_serves_every_size(device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(Model(), backend=counter, fullgraph=True, dynamic=True)
    gain = torch.randn(6, device=device)
    with torch.no_grad():
        for rows in (2, 17, 300):
            x = torch.randn(rows, 6, device=device)
            torch.testing.assert_close(compiled(x, gain), -0.5 * x**3 * gain)
    assert counter.frame_count == 1
    assert [node.target for node in counter.graphs[0].graph.nodes].count(powered.op) == 1


def test_const_sizes_and_run_time_integers_do_not_recompile():
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def compiled(x):
        return shifted(x, offset=x.shape[0]) * 2

    with torch._dynamo.config.patch(error_on_recompile=True):
        for size in (2, 3, 9):
            assert compiled(torch.ones(size)).tolist() == [2 + 2 * size] * size + [2 * size]


def test_constants_of_every_kind_specialise_the_graph():
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def run(x, scale, dtype):
        return shifted(x, x, scale=scale, dtype=dtype), scaler(4, scale)(x[None]), scaler(4, 3)(x[None])

    for scale, dtype in ((2.5, T.float16), (0.5, T.float16), (0.5, T.float64), (3, torch.float64), (4, "float32")):
        y, scaled, tripled = run(torch.ones(4), scale, dtype)
        assert (y[0].item(), y.dtype) == (scale + 1, T.dtype(dtype).as_torch())
        assert (scaled[0, 0].item(), tripled[0, 0].item()) == (scale, 3)


def test_closures_of_one_function_are_different_constants():
    @tile_dsl.jit
    def mapped(X: T.Tensor((1,)), function):
        Y = T.empty(1)
        with T.Kernel(1):
            Y[0] = function(X[0])
        return Y

    def times(factor):
        return lambda x: x * factor

    compiled = torch.compile(lambda x, function: mapped(x, function), backend="eager", fullgraph=True)
    functions = times(2), times(3), T.floor, T.ceil
    assert [compiled(torch.tensor([1.5]), function).item() for function in functions * 2] == [3, 4.5, 1, 2] * 2


def test_compiled_code_keeps_writes_and_gradients():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(a, b, total):
        accumulate(b, total, 2.0)
        return torch.mul(*sum_and_difference(a, b)) + scaler(5, 7)(a[None])[0]

    a, b, total = torch.randn(5, requires_grad=True), torch.randn(5), torch.zeros(5)
    step(a, b, total).sum().backward()
    torch.testing.assert_close((a.grad, total), (2 * a + 7, 2 * b))


def test_a_missing_gradient_fails_only_the_compiled_backward():
    y = torch.compile(lambda x: shifted(x) + 1, backend="aot_eager", fullgraph=True)(torch.ones(3, requires_grad=True))
    assert y.tolist() == [2, 2, 2, 1]
    with pytest.raises(tile_dsl.TileError, match="has no gradient"):
        y.sum().backward()


def test_a_compiled_program_may_be_first_called_under_compile():
    @T.prim_func
    def twins(X: T.Tensor((4,)), Y: T.Tensor((4,)), Z: T.Tensor((4,), "int32")):
        with T.Kernel(1):
            T.copy(X, Y)
            T.copy(X, Z)

    kernel = tile_dsl.compile(twins, out_idx=[-1, 1])
    whole, same = torch.compile(lambda x: kernel(X=x), backend="aot_eager", fullgraph=True)(torch.full((4,), 2.5))
    assert (whole.tolist(), same.tolist()) == ([2] * 4, [2.5] * 4)
    assert torch.ops.tile.twins.default is kernel.op


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_its_dynamic_size(strict):
    x, gain = torch.randn(3, 6), torch.randn(6)
    rows = {"x": {0: torch.export.Dim("rows")}, "gain": None}
    program = torch.export.export(Model(), (x, gain), dynamic_shapes=rows, strict=strict)
    x = torch.randn(11, 6)
    torch.testing.assert_close(program.module()(x, gain), -0.5 * x**3 * gain)


def test_an_exported_program_loads_in_a_new_process(tmp_path):
    torch.export.save(torch.export.export(Model(), (torch.ones(3, 6), torch.ones(6))), tmp_path / "model.pt2")
    script = f"""
import logging, torch
logging.disable()
try:
    torch.export.load({str(tmp_path / "model.pt2")!r})
except Exception:
    print("needs the import")
import sample_kernels
print(torch.export.load({str(tmp_path / "model.pt2")!r}).module()(torch.full((3, 6), 2.0), torch.ones(6))[0, 0].item())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["needs the import", "-4.0"], done.stderr


CELL = """
@tile_dsl.jit
def edited(X):
    X: T.Tensor((4,))
    Y = T.empty(({size},))
    with T.Kernel(1):
        T.fill(Y, X[0] * {size})
    return Y

@edited.backward
def _(grad):
    return shifted(grad, scale={slope})[:1].expand(4)
"""


def run_cell(text, scope={}):  # noqa: B006
    """Runs source the way a notebook does."""
    name = f"<cell {len(linecache.cache)}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope.update(tile_dsl=tile_dsl, T=T, shifted=shifted, __name__="notebook")
    exec(compile(text, name, "exec"), scope)
    return scope


def test_an_edit_never_meets_a_stale_compile_cache():
    compiled = torch.compile(lambda x: torch.ops.tile.edited(x), fullgraph=True)
    counters.clear()
    for size, slope in ((2, 1), (2, 5), (3, 5), (2, 1)):
        run_cell(CELL.format(size=size, slope=slope))
        x = torch.ones(4, requires_grad=True)
        y = compiled(x)
        y.backward(torch.ones(size))
        assert (y.tolist(), x.grad.tolist()) == ([size] * size, [slope] * 4)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_a_redefined_kernel_takes_the_name_and_the_old_one_still_works():
    old = run_cell(CELL.format(size=2, slope=1))["edited"]
    old_handle = old.op
    new = run_cell(CELL.format(size=3, slope=1))["edited"]
    x = torch.ones(4)
    assert new.op is torch.ops.tile.edited.default
    assert [len(call(x)) for call in (new, new.op, old_handle, old, old.op)] == [3, 3, 3, 2, 2]


FACTORY = """
@tile_dsl.jit(out_idx=0)
def filler(size):
    @T.prim_func
    def program(Y: T.Tensor((size,)), X: T.Tensor((1,))):
        with T.Kernel(1):
            T.fill(Y, {value})
    return program
"""


def test_a_redefined_factory_takes_its_ops_names():
    old = run_cell(FACTORY.format(value=1))["filler"](2)
    name = old.op.name()
    new = run_cell(FACTORY.format(value=2))["filler"](2)
    assert new.op.name() == name != old.op.name()
    assert [kernel.op(torch.ones(1)).tolist() for kernel in (old, new)] == [[1, 1], [2, 2]]


@pytest.mark.backends("cuda")
def test_a_first_call_can_be_captured_in_a_cuda_graph(device):
    x, gain = torch.zeros(4, 24, device=device), torch.ones(24, device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = Model()(x, gain)
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [[-4] * 24] * 4
    compiled = torch.compile(Model(), mode="reduce-overhead", fullgraph=True)
    for value in (1, 2, 3, 4):
        assert compiled(x.fill_(value), gain)[0, 0].item() == -0.5 * value**3
