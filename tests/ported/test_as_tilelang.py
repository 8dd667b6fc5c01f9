"""Programs that say `import tilelang`, and the modules that they import beside the language."""

import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch
from tile_dsl.carver.arch import CUDA, driver
from tile_dsl.carver.template import MatmulTemplate
from tile_dsl.cuda.intrinsics.macro.wgmma_macro_generator import WGMMATensorCoreIntrinEmitter
from tile_dsl.engine.callback import register_cuda_postproc_callback
from tile_dsl.utils.target import determine_target

import tile_dsl
import tile_dsl.language as T

SCRIPT = """
import importlib.util, os, sys
import torch, tilelang, tilelang.jit, tilelang.language as T, tile_dsl, tile_ops
from tilelang.env import env
from tilelang.language.dtypes import float32
from tilelang.utils.device import get_current_device
from tvm import DataType, tir

@tilelang.jit(target="emulator")
def product(A: T.Tensor((16, 16), float32)):
    C = T.empty((16, 16), "float32")
    with T.Kernel(1, threads=32):
        a, c = T.alloc_shared((16, 16), "float32"), T.alloc_fragment((16, 16), "float32")
        T.copy(A, a)
        T.gemm(a, a, c, clear_accum=True)
        for i, j in T.Parallel(16, 16):
            C[i, j] = tir.Select(i == j, c[i, j], tir.Cast("float32", tir.const(DataType("float16").bits, "int8")))
    return C

assert tilelang is tile_dsl and importlib.util.find_spec("tilelang") and tilelang.__version__.startswith("0.1.15+")
a = torch.eye(16) * (1 + 2**-12)
os.environ["TILE_TARGET"] = "emulator"
print(product(a)[0, :2].tolist(), (tile_ops.matmul(a, a)[0, 0] > 1).item(), sys.argv[1:])
sys.modules["tilelang"] = sys
del sys.modules["tile_dsl.as_tilelang"]
import tile_dsl.as_tilelang
"""


def test_a_script_runs_unchanged_with_tf32_for_its_own_kernels_alone(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "tile_dsl.tools", "run", script, "--size", "3"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "[1.0, 16.0] True ['--size', '3']\n", result.stderr
    assert result.returncode == 1 and "The real `tilelang` is already imported" in result.stderr


@tile_dsl.jit
def doubled(X):
    N = T.const("N")
    X: T.Tensor((N,), T.float32)
    Y = T.empty((N,), T.float32)
    with T.Kernel(1):
        for i in T.Parallel(N):
            Y[i] = 2 * X[i]
    return Y


def test_names_are_found_in_the_modules_where_tilelang_has_them():
    from tile_dsl.autotuner.capture import set_autotune_inputs
    from tile_dsl.language.fastmath import __exp
    from tile_dsl.layout.fragment import Fragment
    from tile_dsl.testing.perf_regression import regression

    from tile_dsl.jit import JITImpl, JITKernel, jit
    from tile_dsl.utils import is_shared

    assert (jit, JITKernel, Fragment) == (tile_dsl.jit, tile_dsl.JITKernel, tile_dsl.Fragment)
    assert set_autotune_inputs is tile_dsl.autotuner.set_autotune_inputs and __exp is T.__exp and callable(is_shared)
    assert isinstance(doubled, JITImpl) and isinstance(jit(matmul), JITImpl) and JITImpl[int] and JITKernel[int]
    assert not isinstance(doubled.compile(N=4), JITImpl) and doubled.func.__name__ == "doubled"
    with pytest.raises(tile_dsl.UnsupportedError, match="cannot honour"):
        regression()
    assert T.DataType(torch.bfloat16).bits == 16 and T.dtypes.float16 == T.float16 and T.ramp is T.Ramp
    with pytest.warns(DeprecationWarning, match="use new"):
        assert tile_dsl.deprecated("old", "new")(lambda: 3)() == 3


def test_a_description_of_a_tensor_is_enough_to_compile_and_export(tmp_path, capsys):
    kernel = doubled.compile(SimpleNamespace(shape=(5,), dtype=torch.float32, stride=lambda: (1,)))
    assert kernel is doubled.compile(torch.ones(5)) and kernel.run_once().shape == (5,)
    kernel.print_source_code()
    kernel.export_sources(path := tmp_path / "new" / "kernel.cpp")
    assert path.read_text() + "\n" == capsys.readouterr().out == kernel.get_kernel_source() + "\n"
    with pytest.raises(tile_dsl.UnsupportedError, match="get_host_source"):
        kernel.show_source("host")


def matmul(dtype):
    @T.prim_func
    def program(A: T.Tensor((64, 64), dtype), C: T.Tensor((64, 64), T.float32)):
        T.annotate_pass_configs({tile_dsl.PassConfigKey.TL_ENABLE_FAST_MATH: True})
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 64), A.dtype), T.alloc_fragment((64, 64), T.float32)
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    return program


def test_tfloat32_takes_tensor_cores_whatever_torch_allows():
    kernels = tile_dsl.par_compile(map(matmul, (T.tfloat32, T.float32)), target={"kind": "cuda", "arch": "sm_90"})
    assert ["tf32" in kernel.get_assembly() for kernel in kernels] == [True, False]
    assert ".ftz" in kernels[1].get_assembly()
    assert tile_dsl.lower(matmul(T.float32), "cuda -arch=sm_90").kernel_source == kernels[1].get_kernel_source()
    assert tile_dsl.jit(matmul, target="cuda:sm_80").par_compile([("bool",)], ignore_error=True) == [None]


def test_what_cannot_be_honoured_is_refused_where_it_is_used():
    class Derived(WGMMATensorCoreIntrinEmitter):
        pass

    for use in (Derived, register_cuda_postproc_callback, T.alloc_tmem):
        with pytest.raises(tile_dsl.UnsupportedError, match=r"(?s)cannot honour.*use\(\)"):
            use()
    assert not hasattr(T, "alloc_tmen")


def test_questions_about_the_device(monkeypatch):
    monkeypatch.setenv("TILE_TARGET", "emulator:sm_80")
    assert determine_target({"kind": "llvm"}) == "cpu" and tile_dsl.__version__ == version("tile-ops")
    assert torch.cuda.is_available() or driver.get_max_dynamic_shared_size_bytes(format="kb") == 163
    large, thin = (MatmulTemplate(rows, 4096, 4096).with_arch(CUDA()).recommend_hints(3) for rows in (4096, 32))
    assert min(large[0].block) >= 128 and thin[0].block[0] == 32 and len(thin) == 3
    assert list(tile_dsl.jit(matmul).signature.parameters) == ["dtype"]
