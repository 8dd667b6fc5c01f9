"""Blackwell's default: which back end builds a kernel, what it compiles to, and its values with the same tiles."""

import ctypes
import importlib.util
from pathlib import Path

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
import tile_ops
from tests.attention.attention_reference import assert_accurate, length_first, operands, reference
from tests.faults.tensors import integers
from tile_dsl.compat.triton_tensor_maps import mended
from tile_dsl.runtime.compilation import Compiler
from tile_dsl.targets import selection, triton_support
from tile_dsl.tools import diagnosis, explain

pytestmark = [pytest.mark.backends("triton"), pytest.mark.usefixtures("blackwell")]


@pytest.fixture
def blackwell(backend, monkeypatch):
    if torch.version.hip or triton_support.triton_shortfall("sm_100"):
        pytest.skip("Triton cannot build for Blackwell here")
    monkeypatch.setenv("TILE_TARGET", "auto:sm_100")


@pytest.fixture
def chosen(monkeypatch):
    """The back end of each build that is loaded, by its program's name."""
    kinds, compile = {}, Compiler.compile

    def recording(compiler, *wanted):
        artifact = compile(compiler, *wanted)
        kinds[compiler.program.name] = artifact.machine.kind
        return artifact

    monkeypatch.setattr(Compiler, "compile", recording)
    return kinds


def matmul(rows=128, columns=64, dtype=T.float16, threads=128, oddity="", **settings):
    @T.prim_func
    def program(A: T.Tensor((rows, 128), dtype), B: T.Tensor((columns, 128), dtype), C: T.Tensor((rows, columns))):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((rows, 32), dtype), T.alloc_shared((columns, 32), dtype)
            c, fed = T.alloc_fragment((rows, columns)), T.alloc_shared((rows, columns), dtype)
            T.clear(c)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(A[0, step * 32], a)
                T.copy(B[0, step * 32], b)
                if oddity == "fed back":
                    T.copy(c, fed)
                    T.copy(fed[:, :32], a)
                T.gemm(a, b, c, transpose_B=True)
                if oddity == "twice":
                    T.gemm(a, b, c, transpose_B=True)
            T.copy(c, fed if oddity == "shuffled" else C)
            if oddity == "shuffled":
                for i, j in T.Parallel(rows, columns):
                    C[i, j] = fed[(i + j) % rows, j]
            if oddity == "threads":
                C[0, T.get_thread_binding() % columns] = 0

    return tile_dsl.compile(program, out_idx=[2], **settings)


@pytest.mark.parametrize(
    ("capability", "explicit", "shortfall", "expected"),
    [
        ((10, 0), None, None, "auto:sm_100"),
        ((10, 3), "auto", None, "auto:sm_103"),
        ((10, 0), None, "Triton is not installed", "cuda:sm_100"),
        ((10, 0), "cuda", None, "cuda:sm_100"),
        ((10, 0), "cuda:sm_100", None, "cuda:sm_100"),
        ((12, 0), None, None, "cuda:sm_120"),
    ],
)
def test_only_a_gpu_with_tensor_memory_leaves_the_choice_open(monkeypatch, capability, explicit, shortfall, expected):
    monkeypatch.delenv("TILE_TARGET")
    monkeypatch.setattr(selection, "gpu_target", selection.gpu_target.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(selection, "triton_shortfall", lambda _: shortfall)
    assert str(tile_dsl.resolve_target(explicit, torch.device("cuda:0"))) == expected


def test_triton_is_not_chosen_where_it_could_not_build_its_launcher(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert "no C compiler" in triton_support.triton_shortfall.__wrapped__("sm_100")


def test_a_plain_kernel_gets_tcgen05_and_tma_unless_cuda_is_named():
    kernel = matmul()
    assert "UTCHMMA" in (sass := kernel.get_assembly("sass")) and "UTMALDG" in sass and not kernel.remarks()
    assert "tensormap.replace" not in kernel.get_assembly()  # which would need Triton's allocator, even in a CUDA graph
    for named in ("cuda", "cuda:sm_100"):
        assert "TILE_KERNEL" in matmul(target=named).get_kernel_source()
    report = explain(kernel)
    assert report.target == "triton:sm_100" and report.launches[0].spilled_bytes == 0
    assert "tcgen05.mma" in str(report) and "64 of 512 columns" in str(report)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"rows": 32}, "no accumulator has 64 rows"),
        ({"dtype": T.float32}, "TF32 is off"),
        ({"threads": 64, "rows": 64}, "128 or 256 threads"),
        ({"oddity": "threads"}, "code for single threads"),
        ({"oddity": "shuffled"}, "`fed` is kept in global memory"),
        ({"oddity": "twice"}, "also feeds a second matmul"),
        ({"oddity": "fed back"}, "also feeds a second matmul"),
        ({"compile_flags": ["-DNDEBUG"]}, "are for NVRTC"),
    ],
)
def test_what_does_not_suit_triton_stays_with_the_cuda_back_end_and_says_why(options, reason):
    pytest.importorskip("nvidia")
    kernel = matmul(**options)
    assert "TILE_KERNEL" in kernel.get_kernel_source() and reason in kernel.remarks()[0].message


def test_a_matmul_that_triton_misplaces_in_tensor_memory_does_without_it():
    @T.prim_func
    def program(A: T.Tensor((64, 16)), B: T.Tensor((16, 512), T.float16), C: T.Tensor((64, 512))):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_fragment((64, 16), T.float16), T.alloc_shared((16, 512), T.float16)
            c = T.alloc_fragment((64, 512))
            for i, j in T.Parallel(64, 16):
                a[i, j] = T.exp2(A[i, j])
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C)

    named = tile_dsl.compile(program, target="triton:sm_100")
    assert "tcgen05.mma" not in named.get_assembly() and "over 256 columns" in named.remarks()[0].message
    assert "TILE_KERNEL" in tile_dsl.compile(program).get_kernel_source()


def test_accumulators_beyond_tensor_memory_are_refused():
    with pytest.raises(tile_dsl.TileError, match="1024 columns of tensor memory"):
        matmul(512, 256, threads=256, target="triton:sm_100").remarks()


def test_either_choice_runs_and_is_an_operator(chosen):
    for rows, kind in ((128, "triton"), (32, "emulator")):
        a, b = (integers(count, 128, device="cpu").half() for count in (rows, 64))
        kernel = matmul(rows)
        with tile_dsl.compile_ahead():
            kernel(a, b)
        result = torch.compile(lambda a, b, kernel=kernel: kernel(a, b), backend="aot_eager", fullgraph=True)(a, b)
        assert torch.equal(result, a.float() @ b.float().T) and chosen == {"program": kind}


def test_shipped_operators_are_right_with_blackwells_tiles(chosen):
    x, weight = (integers(rows, 72, device="cpu").half() for rows in (2000, 2100))
    assert torch.equal(tile_ops.linear(x, weight).float(), x.float() @ weight.float().T)
    ours = length_first(tile_ops.flash_attn_func, causal=True, return_attn_probs=True)
    tensors = operands("cpu", torch.bfloat16, 1, 2, 1, 70, 150, 104)
    assert_accurate(ours, lambda *qkv: reference(*qkv, window=(-1, 0)), tensors)
    assert chosen == dict.fromkeys(("fused_gemm", "attention_forward", "attention_backward"), "triton")


def test_the_doctors_matmul_is_right():
    assert "ran it" in diagnosis._multiply_on("triton:sm_100", "cpu")


def test_small_tensor_maps_lose_the_bit_that_drivers_set_wrongly():
    class TensorMap:
        __slots__ = tuple(f"word_{number}" for number in range(30))  # with the header, as large as Triton's

    for rows, expected in ((8, 0), (1024, 1 << 21)):
        made = TensorMap()
        word = ctypes.c_uint64.from_address(id(made) + 136)
        word.value = 1 << 21
        mended(lambda *_, made=made: made, 0, 0, 2, 0, [8, 64], [rows, 64], [192, 1], 0)
        found, word.value = word.value, 0
        assert found == expected
    source = (Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/driver.c").read_text()
    assert "PyObject_HEAD;\n  _Alignas(128) CUtensorMap tensorMap;" in source or "1llu << 21" in source
