"""Our side of a ROCm build of torch, against stand-ins for the GPU. Such a build calls its GPUs "cuda"."""

import re
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
import tile_ops
from tests.triton.survey import builds_for
from tile_dsl import TileError
from tile_dsl.backends import triton
from tile_dsl.backends.interface import Site
from tile_dsl.targets import selection
from tile_dsl.targets.selection import Target
from tile_ops.ops import tiling
from tile_ops.ops.machine import machine_for

pytestmark = pytest.mark.backends("triton:interpreter")
GPU = torch.device("cuda:0")


@T.prim_func
def increment(X: T.Tensor((T.dynamic("n"),)), step: T.float32):
    with T.Kernel(T.ceildiv(X.shape[0], 1024), threads=256) as block:
        for i in T.Parallel(1024):
            X[block * 1024 + i] += step


@pytest.fixture
def card(backend, monkeypatch):
    properties = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=228)
    monkeypatch.delenv("TILE_TARGET")
    monkeypatch.setattr(torch.version, "hip", "7.2.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    selection.gpu_target.cache_clear()
    yield properties
    selection.gpu_target.cache_clear()


@pytest.mark.parametrize("asked", [None, "cuda", "hip", "triton", "hip:gfx942:sramecc+:xnack-"])
def test_gpu_tensors_get_the_cards_own_architecture(card, asked):
    assert str(tile_dsl.resolve_target(asked, GPU)) == "hip:gfx942"


def test_cpu_tensors_stay_on_the_cpu_back_end(card):
    assert str(tile_dsl.resolve_target(None, torch.device("cpu"))) == "cpu"


@pytest.mark.parametrize("asked", ["cuda:sm_80", "hip:gfx90a"])
def test_code_for_another_card_is_refused(card, asked):
    target = tile_dsl.resolve_target(asked, GPU)
    with pytest.raises(TileError, match="cannot run on this gfx942 GPU"):
        selection.check_runs_on(target, selection.machine_for(target, GPU))


@pytest.mark.parametrize(("name", "threads", "tile_m"), [("gfx942:sramecc+:xnack-", 512, 256), ("gfx1100", 256, 128)])
def test_the_cost_model_reads_the_card_and_the_table(card, name, threads, tile_m):
    card.gcnArchName = name
    machine = machine_for(GPU)
    chosen = tiling.choose(tiling.Problem(1, 8192, 8192, 8192, 2), machine)
    assert (machine.sms, machine.shared_bytes) == (228, 65536)
    assert (chosen.threads, chosen.tile_m, chosen.stages) == (threads, tile_m, 2)


def test_tensors_in_the_fnuz_flavour_are_refused_by_name(device):
    a, one = torch.zeros(16, 16).to(torch.float8_e4m3fnuz), torch.ones(1)
    with pytest.raises(TileError, match="`a` is torch.float8_e4m3fnuz"):
        tile_ops.scaled_mm(a, a, one, one)


@pytest.mark.parametrize("found", ["gfx", ""])
def test_make_installs_rocms_torch_and_keeps_its_triton(backend, tmp_path, found):
    command = ["make", "--dry-run", "test", f"ROCM={found}", f"VENV={tmp_path}"]
    steps = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True).stdout
    assert ("/whl/rocm" in steps, ",triton]" in steps) == (bool(found), not found)


@pytest.mark.parametrize(("size", "is_small"), [(2**29 - 1, True), (2**29, False)])
def test_buffer_instructions_serve_only_tensors_under_2_gib(backend, size, is_small):
    kernel, target = tile_dsl.compile(increment), Target("hip", "gfx942")
    ((compiler, assumptions),) = builds_for(target, lambda: kernel(torch.empty(size), 1.0))
    assembly = triton.assembly(compiler.lower(target, assumptions), target, compiler.options)
    assert ("buffer_load" in assembly, "global_load" in assembly) == (is_small, not is_small)


def test_a_loop_that_waits_on_memory_reads_it_on_every_iteration(backend):
    @T.prim_func
    def waiting(Flags: T.Tensor((64,), T.int32), X: T.Tensor((64,), T.int32)):
        with T.Kernel(2, threads=64) as block:
            thread = T.get_thread_binding()
            if block == 0:
                T.atomic_add(Flags[thread], X[thread])
            else:
                while Flags[thread] == 0:
                    pass

    kernel, flags = tile_dsl.compile(waiting, target="triton:gfx942"), torch.zeros(64).int()
    assembly = kernel.get_assembly()
    assert re.search(r"Inner Loop Header.*global_load_dword [^\n]* sc0 sc1", assembly, re.DOTALL)
    assert re.findall(r"%(\w+): [^%]*tt.pointer_range", kernel.get_assembly("ttir")) == ["X"]
    kernel(flags, torch.ones(64).int())
    assert flags.tolist() == [1] * 64


def test_triton_gets_the_binary_the_grid_and_torchs_stream(card, monkeypatch):
    from triton.runtime import driver

    active = mock.Mock()
    active.get_current_device.return_value = 0
    active.get_current_target.return_value.warp_size = 64
    monkeypatch.setattr("triton.compiler.compiler.max_shared_mem", lambda _: 65536)  # the real one remembers its answer
    active.utils.load_binary.return_value = None, "function", 32, 0, 1024
    monkeypatch.setattr(driver, "_active", active)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", {0: 77}.get, raising=False)

    source = tile_dsl.compile(increment, target="hip:gfx942").get_kernel_source()
    launch = triton.load(source.encode(), selection.gpu_target(0), 0, (Site(None),))
    launch("increment_kernel", 3, [4096, 0.5, 3000])
    assert b"gfx942" in active.utils.load_binary.call_args.args[1]
    given = active.launcher_cls.return_value.call_args.args
    assert given[:5] == (3, 1, 1, 77, "function") and given[-3:] == (4096, 0.5, 3000)
    with pytest.raises(TileError, match=r"fewer than 2\*\*32 threads"):
        launch("increment_kernel", 2**24, [4096, 0.5, 3000])
