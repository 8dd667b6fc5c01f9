"""Choosing a target, and what needs no GPU and no compiler."""

import os
import subprocess
import sys

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tile_dsl import TileError
from tile_dsl.targets import selection
from tile_dsl.targets.selection import Target


@T.prim_func
def increment(X: T.Tensor((64,), T.float32), Y: T.Tensor((64,), T.float32)):
    with T.Kernel(1, threads=64):
        for i in T.Parallel(64):
            Y[i] = X[i] + 1


@pytest.fixture
def gpu(monkeypatch):
    """Pretends that GPU 0 has the given compute capability."""
    selection.gpu_target.cache_clear()
    monkeypatch.setattr(torch.version, "hip", None)
    yield lambda *capability: monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    selection.gpu_target.cache_clear()


@pytest.mark.parametrize(
    ("explicit", "variable", "tensors", "expected"),
    [
        (None, "", "cpu", "cpu"),
        ("auto", "", "cuda:0", "cuda:sm_90a"),
        ("auto", "emulator", "cpu", "emulator:sm_90a"),
        ("cpu", "emulator", "cpu", "cpu"),
        ("cuda", "emulator:sm_80", "cpu", "emulator:sm_80"),
        ("cuda", "cuda:sm_80", "cuda:0", "cuda:sm_80"),
        ("cuda", "cpu", "cuda:0", "cuda:sm_90a"),
        ("cuda:sm_90", "emulator", "cuda:0", "cuda:sm_90a"),
    ],
)
def test_the_argument_beats_the_variable_which_beats_the_device(
    monkeypatch, gpu, explicit, variable, tensors, expected
):
    gpu(9, 0)
    monkeypatch.setenv("TILE_TARGET", variable)
    assert str(selection.resolve_target(explicit, torch.device(tensors))) == expected


def test_targets_that_cannot_work_are_refused(monkeypatch, gpu):
    with pytest.raises(TileError, match="'metal', which is not a known target"):
        tile_dsl.compile(increment, out_idx=[1], target="metal")(torch.ones(64))
    with pytest.raises(TileError, match="`X` is on cpu, but the target cuda:sm_90a takes cuda tensors"):
        tile_dsl.compile(increment, out_idx=[1], target="cuda:sm_90a")(torch.ones(64))
    for code, machine in [("sm_90a", "sm_80"), ("sm_90a", "sm_100"), ("sm_89", "sm_86")]:
        with pytest.raises(TileError, match=f"cannot run on this {machine} GPU"):
            selection.check_runs_on(Target("cuda", code), Target("cuda", machine))
    gpu(7, 5)
    with pytest.raises(TileError, match="sm_75 is too old"):
        selection.resolve_target(None, torch.device("cuda:0"))


def test_the_variable_is_read_on_every_call(monkeypatch):
    kernel, x = tile_dsl.compile(increment, out_idx=[1]), torch.ones(64)
    assert torch.equal(kernel(x), x + 1)
    monkeypatch.setenv("TILE_TARGET", "gpu")
    with pytest.raises(TileError, match="TILE_TARGET is 'gpu'"):
        kernel(x)


def test_a_named_architecture_compiles_without_a_gpu(monkeypatch):
    pytest.importorskip("nvidia")
    monkeypatch.setenv("TILE_TARGET", "cuda:sm_90a")
    kernel = tile_dsl.compile(increment, out_idx=[1])
    assert "increment_kernel" in kernel.get_kernel_source()
    assert ".target sm_90a" in kernel.get_assembly()


def test_importing_needs_no_compiler_and_loads_no_cuda_library():
    script = """
import torch
def libraries():
    return {line.split()[-1] for line in open("/proc/self/maps") if "libcuda" in line or "nvrtc" in line}
before = libraries()
import tile_dsl, tile_dsl.language, tile_ops
assert libraries() == before and not torch.cuda.is_initialized()
print(torch.ops.tile.matmul_relu.default)
"""
    environment = {**os.environ, "PATH": "", "CXX": "no-such-compiler"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout == "tile.matmul_relu.default\n", result.stderr
