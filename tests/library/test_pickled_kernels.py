"""Kernels in pickles and copies."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sample_kernels import powered, scaler

import tile_dsl
import tile_dsl.language as T
from tile_dsl.frontend import pickling


def compiled(slope):
    rows = T.dynamic("rows")

    @T.prim_func
    def sloped(X: T.Tensor((rows, 2)), Y: T.Tensor((rows, 2))):
        with T.Kernel(rows, threads=32) as row:
            x = T.alloc_fragment((2,))
            T.copy(X[row, :], x)
            for j in T.Parallel(2):
                Y[row, j] = x[j] * slope

    kernel = tile_dsl.compile(sloped, out_idx=-1)
    kernel.backward(lambda grad: kernel(torch.clone(grad)))
    return kernel


def value_and_gradient(kernel, *others):
    x = torch.full((3, 2), 2.0, requires_grad=True)
    y = kernel(x, *others)
    y.sum().backward()
    return y[0, 0].item(), x.grad[0, 0].item()


def test_every_kind_loads_in_a_new_process_with_its_gradient(tmp_path):
    variant = powered.compile(torch.ones(1, 2), torch.ones(2), power=3)
    torch.save([scaler(2, 5), compiled(7), variant, compiled(4).prim_func], tmp_path / "kernels.pt")
    script = f"""
import sys, torch, tile_dsl
lazy, whole, variant, program = torch.load({str(tmp_path / "kernels.pt")!r}, weights_only=False)
value_and_gradient = sys.modules["test_pickled_kernels"].value_and_gradient
print(value_and_gradient(lazy), value_and_gradient(whole), value_and_gradient(variant, torch.ones(2)))
print(tile_dsl.compile(program)(torch.ones(1, 2)).tolist(), lazy.op.name())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, text=True)
    expected = ["(10.0, 5.0) (14.0, 7.0) (8.0, 12.0)", f"[[4.0, 4.0]] {scaler(2, 5).op.name()}"]
    assert done.stdout.splitlines() == expected, done.stderr


def test_a_module_that_holds_kernels_is_saved_and_copied():
    module = torch.nn.Module()
    module.lazy, module.whole = scaler(2, 5), compiled(7)
    torch.save(module, file := io.BytesIO())
    for other in (copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert other.lazy is module.lazy and value_and_gradient(other.whole) == (14, 7)
        assert value_and_gradient(torch.compile(other.whole, backend="aot_eager", fullgraph=True)) == (14, 7)


SLOPE = 2


@tile_dsl.jit
def following():
    return compiled(SLOPE).prim_func


def test_a_kernel_keeps_its_program_when_its_factory_has_changed(monkeypatch):
    stored = pickle.dumps(following())
    monkeypatch.setitem(globals(), "SLOPE", 3)
    assert [kernel(torch.ones(1, 2))[0, 0].item() for kernel in (pickle.loads(stored), following())] == [2, 3]


def test_another_pythons_rule_fails_only_the_backward_pass(monkeypatch):
    stored = pickle.dumps(compiled(7))
    monkeypatch.setattr("importlib.util.MAGIC_NUMBER", b"other")
    kernel = pickle.loads(stored)
    assert kernel(torch.ones(1, 2)).tolist() == [[7, 7]]
    with pytest.raises(tile_dsl.TileError, match="another version of Python"):
        value_and_gradient(kernel)


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(pickling, "VERSION", 2)
        stored = pickle.dumps(scaler(2, 5))
    with pytest.raises(tile_dsl.TileError, match="pickled in format 2"):
        pickle.loads(stored)
