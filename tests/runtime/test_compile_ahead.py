"""`compile_ahead` builds on other threads, and launches nothing."""

import threading

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tile_dsl.backends import cpu
from tile_dsl.runtime import precompilation


def filler(value):
    @T.prim_func
    def fill(Out: T.Tensor((8,), T.float32)):
        with T.Kernel(1):
            for i in T.Parallel(8):
                Out[i] = value

    return tile_dsl.compile(fill)


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TILE_CACHE_DIR", str(tmp_path))


def test_builds_overlap_and_no_kernel_runs_until_the_block_ends(monkeypatch):
    kernels, out, counts = [filler(1.0), filler(2.0)], torch.zeros(8), []
    both, build = threading.Barrier(2, timeout=60), cpu.build
    monkeypatch.setattr(precompilation.os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(cpu, "build", lambda *given: (both.wait(), build(*given))[1])
    with tile_dsl.compile_ahead(lambda *given: counts.append(given)):
        for kernel in kernels * 2:
            kernel(out)
    assert counts[-1] == (2, 2) and not out.any()
    monkeypatch.setattr(cpu, "build", None)
    kernels[0](out)
    with tile_dsl.compile_ahead():
        kernels[1](out)
        kernels[0](torch.zeros(8))
        assert (out == 1).all()
        other = threading.Thread(target=kernels[1], args=(out,))
        other.start()
        other.join()
        kernels[0](out)
    assert (out == 2).all()


def test_a_failed_build_raises_at_the_real_call(monkeypatch):
    def fail(*given):
        raise tile_dsl.TileError("no compiler")

    kernel = filler(3.0)
    monkeypatch.setattr(cpu, "build", fail)
    with tile_dsl.compile_ahead():
        kernel(torch.zeros(8))
    with pytest.raises(tile_dsl.TileError, match="no compiler"):
        kernel(torch.zeros(8))
