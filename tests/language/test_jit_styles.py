"""What specialises a kernel, and the ways of defining and calling one. Annotations here are deferred."""

from __future__ import annotations

import importlib
import sys

import pytest
import torch
from snippets import run_cell

import tile_dsl
import tile_dsl.language as T


@tile_dsl.jit
def doubled(X, Bias=None, *, factor=2):
    rows, columns = T.dynamic("rows"), T.const("columns")
    assert columns % 2 == 0
    X: T.Tensor[[rows, columns], X.dtype]
    if Bias is not None:
        Bias: T.Tensor(columns, X.dtype)
    Y = T.empty(rows, tile_dsl.next_power_of_2(columns), dtype=X.dtype)
    with T.Kernel(rows) as (row,):
        for j in T.Parallel(Y.shape[1]):
            Y[row, j] = X[row, j] * factor + (Bias[j] if Bias is not None else 0)
        return Y


def test_only_constants_dtypes_and_const_sizes_make_a_variant():
    x = torch.ones(3, 6)
    variant = doubled.compile(x)
    assert doubled.compile(torch.ones(50, 6), None, factor=2) is variant
    others = [(torch.ones(3, 8),), (x.half(),), (x, torch.ones(6))]
    variants = [doubled.compile(*call) for call in others] + [
        doubled.compile(x, factor=f) for f in (2.0, 0.0, -0.0, 1, True)
    ]
    assert len({id(kernel) for kernel in [variant, *variants]}) == 9
    with pytest.raises(tile_dsl.TileError, match="Assertion failed: columns % 2 == 0"):
        doubled(torch.ones(3, 5))
    with pytest.raises(tile_dsl.TileError, match="no parameter or T.const named `colums`"):
        doubled.compile(x, colums=6)


def test_an_optional_tensor_and_a_dtype_from_the_argument(device):
    x = torch.ones(2, 6, dtype=torch.int64, device=device)
    assert doubled(x).tolist() == [[2] * 6 + [0] * 2] * 2
    assert doubled(x, Bias=x[0], factor=3).tolist() == [[4] * 6 + [0] * 2] * 2


@pytest.mark.parametrize("make", [T.const, lambda names: T.dynamic(names, "int64")], ids=["const", "dynamic"])
def test_strides_are_read_from_the_argument(make):
    @tile_dsl.jit
    def packed(X):
        across, down = make("across, down")
        X: T.StridedTensor((4, 4), (down, across), T.float32)
        Y = T.empty((4, 4))
        with T.Kernel(1):
            T.copy(X, Y)
            Y[0, 0] = X.strides[0]
        return Y

    base = torch.arange(64.0).view(8, 8)
    for x in (base[:4, :4], base[:4, :4].T, base[::2, ::2], base[:4, :4]):
        expected = x.clone()
        expected[0, 0] = x.stride(0)
        assert torch.equal(packed(x), expected)


def test_sizes_may_come_from_the_argument_itself():
    element = T.int32  # only annotations name it, so it is in no closure

    @tile_dsl.jit
    def sizes(X: T.Tensor, Z, count: element):
        Z: T.Tensor((int, 2), element)
        Y = T.empty((count,), "int32")
        Scratch = T.alloc_global((1,), "int32")
        with T.Kernel(1):
            Scratch[0] = X.shape[0] * 10 + Z.shape[0]
        with T.Kernel(1):
            T.fill(Y, Scratch[0])
        return Y

    z = torch.zeros(4, 2, dtype=torch.int32)
    assert [sizes(torch.ones(n), z, n).tolist() for n in (1, 3)] == [[14], [34] * 3]
    assert sizes(torch.ones(3, device="meta"), z.to("meta"), 5).shape == (5,)


def split(size, dtype):
    @T.prim_func
    def program(Low: T.Buffer(size, dtype), X: T.Tensor((2, size), dtype), High: T.Tensor(size, dtype), add: T.int32):
        with T.Kernel(1):
            T.copy(X[0, :], Low)
            for i in T.Parallel(size):
                High[i] = X[1, i] + add

    return program


def test_every_way_to_a_lazy_kernel_gives_the_same():
    @tile_dsl.jit(out_idx=[0, -2], target="cpu", pass_configs={tile_dsl.PassConfigKey.TL_DISABLE_TMA_LOWER: True})
    def factory(size, **options):
        return split(size, **options)

    program = split(3, torch.float32)
    kernels = factory(3, dtype="float"), tile_dsl.compile(program, [0, 2]), tile_dsl.JITKernel(program, out_idx=[0, 2])
    x = torch.arange(6.0).view(2, 3)
    for kernel in kernels:
        outputs = kernel(x, 10)
        assert type(outputs) is list and [output.tolist() for output in outputs] == [[0, 1, 2], [13, 14, 15]]
    with pytest.raises(tile_dsl.TileError, match=r"takes the 2 arguments \(X, add\), but was given 1"):
        kernels[0](x)


def test_generated_code_can_be_read_with_no_gpu(monkeypatch):
    pytest.importorskip("nvidia")
    monkeypatch.setenv("TILE_TARGET", "cuda:sm_90a")
    kernel = doubled.compile(torch.ones(3, 6, device="meta"))
    assert "row" in kernel.get_kernel_source() and "sm_90a" in kernel.get_assembly() and kernel.remarks() == ()


def test_rebinding_a_global_a_closure_variable_or_a_helper_traces_anew():
    notebook = run_cell("""
        SIZE, STEP = 2, 1
        def helper():
            return STEP
        @tile_dsl.jit
        def eager(Y):
            Y: T.Tensor(SIZE)
            with T.Kernel(1):
                T.fill(Y, helper())
    """)

    @tile_dsl.jit(out_idx=0)
    def lazy():
        @T.prim_func
        def program(Y: T.Tensor(1), X: T.Tensor(1)):
            with T.Kernel(1):
                Y[0] = value

        return program

    for value, change in ((1, {}), (2, {"STEP": 2}), (3, {"helper": lambda: 3}), (3, {"SIZE": 1})):
        notebook.update(change)
        notebook["eager"](y := torch.zeros(notebook["SIZE"]))
        assert y[0].item() == lazy().op(y[:1]).item() == value


MODULE = """
import tile_dsl, tile_dsl.language as T

@tile_dsl.jit(out_idx=0)
def factory(size):
    @T.prim_func
    def program(Y: T.Tensor(size)):
        with T.Kernel(1):
            T.fill(Y, {value})
    return program
"""


def test_an_edited_file_takes_effect_on_reload_and_not_before(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited_kernels", raising=False)
    path = tmp_path / "edited_kernels.py"
    path.write_text(MODULE.format(value=1))
    module = importlib.import_module("edited_kernels")
    path.write_text(MODULE.format(value=222))
    assert "value=1.0" in tile_dsl.ir.printer.format_program(module.factory(2).program)
    assert "value=222.0" in tile_dsl.ir.printer.format_program(importlib.reload(module).factory(2).program)
