"""What the Triton back end makes of a program, and what it refuses."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tile_dsl import TileError

pytestmark = pytest.mark.backends("triton:interpreter")


def matmul(dtype, side=64, depth=64, stages=2):
    @T.prim_func
    def program(A: T.Tensor((1280, 512), dtype), B: T.Tensor((1280, 512), dtype), C: T.Tensor((1280, 1280))):
        with T.Kernel(1280 // side, 1280 // side, threads=256) as (column, row):
            a, b = T.alloc_shared((side, depth), dtype), T.alloc_shared((side, depth), dtype)
            c = T.alloc_fragment((side, side))
            T.clear(c)
            for step in T.Pipelined(512 // depth, num_stages=stages):
                T.copy(A[row * side, step * depth], a)
                T.copy(B[column * side, step * depth], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[row * side, column * side])

    return program


def shuffled(size):
    @T.prim_func
    def program(X: T.Tensor((size,)), Order: T.Tensor((size,), T.int32), Y: T.Tensor((size,))):
        with T.Kernel(1, threads=128):
            x = T.alloc_shared((size,))
            T.copy(X, x)
            for i in T.Parallel(size):
                Y[i] = x[Order[i]]

    return tile_dsl.compile(program, out_idx=[2])


@pytest.mark.parametrize(
    ("architecture", "dtype", "instruction"),
    [
        ("gfx90a", T.float8_e4m3fn, r"v_mfma_f32_16x16x16_?f16"),
        ("gfx942", T.float8_e4m3fn, r"v_mfma_f32_16x16x32_fp8_fp8"),
        ("gfx950", T.float8_e4m3fn, r"v_mfma_(scale_)?f32_16x16x\d+_(fp8_fp8|f8f6f4)"),
        ("gfx1100", T.bfloat16, r"v_wmma_f32_16x16x16_bf16"),
    ],
)
def test_assembly_for_an_absent_card_has_its_matrix_instruction(backend, architecture, dtype, instruction):
    assembly = tile_dsl.compile(matmul(dtype), target=f"hip:{architecture}").get_assembly()
    assert re.search(instruction, assembly) and re.search(rf"amdgcn_target .*{architecture}", assembly)


@pytest.mark.parametrize(("dtype", "least"), [(T.float16, 32), (T.float32, 32), (T.float8_e4m3fn, 64)])
def test_only_a_matmul_that_is_deep_enough_is_packed(backend, dtype, least):
    """Under Triton 3.6, the assembly of a shallower one has every matrix instruction twice."""
    for depth, k_pack in ((least // 2, 1), (least, 2)):
        source = tile_dsl.compile(matmul(dtype, depth=depth), target="hip:gfx942").get_kernel_source()
        assert f"'k_pack': {k_pack}," in source


def test_blocks_that_land_on_one_die_are_neighbours(backend):
    """An MI300X deals consecutive programs to its eight dies in turn."""

    @T.prim_func
    def program(A: T.Tensor((16, 16), T.float16), Clock: T.Tensor((1,), T.int32), Order: T.Tensor((19,), T.int32)):
        with T.Kernel(19, threads=1) as block:
            a, c = T.alloc_shared((16, 16), T.float16), T.alloc_fragment((16, 16))
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            Order[T.atomic_add(Clock[0], 1 + T.cast(c[0, 0], T.int32), return_prev=True)] = block

    order = torch.empty(19, dtype=torch.int32)
    tile_dsl.compile(program, target="triton:gfx942")(torch.zeros(16, 16).half(), torch.zeros(1).int(), order)
    assert [block for die in range(8) for block in order[die::8].tolist()] == list(range(19))


def test_stages_are_dropped_until_the_kernel_fits(backend):
    (remark,) = tile_dsl.compile(matmul(T.float16, depth=256, stages=3), target="triton:sm_86").remarks()
    assert re.search("there is room for only [12] of the 3 stages", remark.message)


def test_a_tile_too_large_for_the_card_is_refused(backend):
    with pytest.raises(TileError, match=r"a block on gfx942 can have 65536 \(64 KiB\)") as caught:
        tile_dsl.compile(matmul(T.float16, side=128, depth=512), target="hip:gfx942").remarks()
    assert caught.value.location.file == __file__


@pytest.mark.parametrize("size", [100, 1000])
def test_a_tile_read_at_any_indices_leaves_registers_only_if_it_is_large(device, size):
    kernel, x, order = shuffled(size), torch.randn(size), torch.randperm(size).int()
    assert torch.equal(kernel(x, order), x[order])
    remarks = [(remark.message[:28], "x[Order[i]]" in remark.location.excerpt()) for remark in kernel.remarks()]
    assert remarks == [("`x` is kept in global memory", True)] * (size > 256)


def test_the_source_has_the_users_names(backend):
    source = tile_dsl.compile(matmul(T.float16), target="hip:gfx90a").get_kernel_source()
    assert "for step in tl.range(0, 8, num_stages=STAGES):" in source and "c = tl.dot(a, tl.trans(b), c)" in source


def test_only_a_streamed_operand_arrives_by_tma(backend):
    @T.prim_func
    def program(A: T.Tensor((64, 64), T.int8), B: T.Tensor((4, 64, 64), T.int8), C: T.Tensor((64, 64), T.int32)):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), T.int8), T.alloc_shared((64, 64), T.int8)
            c = T.alloc_fragment((64, 64), T.int32)
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(B[step, :, :], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    source = tile_dsl.compile(program, target="triton:sm_90a").get_kernel_source()
    assert re.findall(r"(\w+)_tiles\.load", source) == ["B"]


def held_operand(is_computed):
    @T.prim_func
    def program(A: T.Tensor((64, 64), T.float16), B: T.Tensor((5, 64, 64), T.float16), C: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            a, b, again = (T.alloc_shared((64, 64), T.float16) for _ in range(3))
            scores, c = T.alloc_fragment((64, 64)), T.alloc_fragment((64, 64))
            T.copy(A, a)
            if is_computed:
                for i, j in T.Parallel(64, 64):
                    a[i, j] += 1
            T.clear(c)
            for step in T.Pipelined(5, num_stages=2):
                T.copy(B[step, :, :], b)
                T.gemm(a, b, scores, clear_accum=True)
                T.copy(scores, again)
                T.gemm(again, b, c)
            T.copy(c, C)

    return program


@pytest.mark.parametrize("is_computed", [False, True])
def test_wgmma_never_reads_registers_that_were_set_before_its_loop(backend, is_computed):
    kernel = tile_dsl.compile(held_operand(is_computed), target="triton:sm_90a")
    assert ("wgmma.mma" in kernel.get_assembly()) != is_computed
    assert ["does without wgmma" in remark.message for remark in kernel.remarks()] == [True] * is_computed


@pytest.mark.backends("cuda")
def test_an_operand_computed_before_a_loop_lasts_through_it(device):
    a, b = (torch.randint(-2, 3, shape, device=device).half() for shape in [(64, 64), (5, 64, 64)])
    result = tile_dsl.compile(held_operand(True), out_idx=[2])(a, b)
    assert torch.equal(result.double(), ((a.double() + 1) @ b.double() @ b.double()).sum(0))


@pytest.mark.parametrize(
    ("dtype", "sums", "depth", "slices"), [(T.int8, T.int32, 256, []), (T.float16, T.float32, 128, ["scf.for"])]
)
def test_operands_that_would_fill_the_registers_are_loaded_just_before_their_matmuls(
    backend, dtype, sums, depth, slices
):
    @T.prim_func
    def program(
        A: T.Tensor((2, 32, depth), dtype), B: T.Tensor((2, 64, depth), dtype), C: T.Tensor((32, 16), T.float32)
    ):
        with T.Kernel(1, threads=128):
            a, other_a = T.alloc_shared((32, depth), dtype), T.alloc_shared((32, depth), dtype)
            b, other_b = T.alloc_shared((16, depth), dtype), T.alloc_shared((16, depth), dtype)
            c = T.alloc_fragment((32, 16), sums)
            T.copy(A[0, 0, 0], a)
            T.copy(A[1, 0, 0], other_a)
            T.clear(c)
            for step in T.serial(4):
                T.copy(B[0, step * 16, 0], b)
                T.copy(B[1, step * 16, 0], other_b)
                T.gemm(a, b, c, transpose_B=True)
                T.gemm(other_a, other_b, c, transpose_B=True)
            T.copy(c, C)

    kernel = tile_dsl.compile(program, out_idx=[2], target="triton:gfx1100")
    order = re.findall(r"scf\.for|tt\.load|tt\.dot", kernel.get_assembly("ttir"))
    assert order == ["scf.for", *[*slices, "tt.load", "tt.load", "tt.dot"] * 2]
    a, b = (torch.randint(-3, 4, (2, rows, depth)).to(getattr(torch, str(dtype))) for rows in (32, 64))
    assert torch.equal(kernel(a, b), (a.float() @ b.float().mT).view(2, 32, 4, 16).sum((0, 2)))


@pytest.mark.backends("triton")
def test_a_loop_whose_last_step_may_overflow_counts_in_64_bits(device):
    @T.prim_func
    def program(Y: T.Tensor((1,), T.int32), stop: T.int32):
        with T.Kernel(1, threads=1):
            for i in T.serial(0, stop, 2**30):
                Y[0] += 1 + i // 2**30

    kernel, y = tile_dsl.compile(program), torch.zeros(1, device=device).int()
    kernel(y, 2**31 - 1)
    assert y.item() == 3 and re.search(r"tl\.range\(.*stop\.to\(tl\.int64\)", kernel.get_kernel_source())


def test_an_atomic_that_triton_lacks_swaps_the_word_around_it(device):
    @T.prim_func
    def program(X: T.Tensor((32,), T.float16), Y: T.Tensor((1,), T.float16)):
        with T.Kernel(1, threads=32):
            T.atomic_max(Y[0], X[T.get_thread_binding()])

    y = torch.zeros(2).half()
    tile_dsl.compile(program)(torch.randperm(32).half(), y[1:])
    assert y.tolist() == [0, 31]


def test_waiting_for_a_later_block_is_an_error_and_not_a_hang(device):
    @T.prim_func
    def program(Flag: T.Tensor((1,), T.int32)):
        with T.Kernel(2, threads=1) as block:
            if block == 0:
                while Flag[0] == 0:
                    pass
            else:
                T.atomic_add(Flag[0], 1)

    with pytest.raises(TileError, match="runs one block after another"):
        tile_dsl.compile(program)(torch.zeros(1).int())


def test_a_failed_assertion_names_its_line(device):
    @T.prim_func
    def program(X: T.Tensor((40,))):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(40):
                T.device_assert(X[i] > 0, "not positive")

    kernel, x = tile_dsl.compile(program), torch.ones(40)
    kernel(x)  # the lanes that pad 40 to 64 read zeros
    with pytest.raises(TileError, match="assertion failed: not positive") as caught:
        kernel(x.index_fill(0, torch.tensor(39), 0))
    assert "T.device_assert(X[i] > 0" in str(caught.value)


@pytest.mark.parametrize(
    ("target", "form", "message"),
    [
        ("hip:gfx803", None, "'gfx803' is not supported"),
        ("hip:gfx942", "sass", "has no 'sass' form"),
        ("triton:interpreter", None, "there is no assembly"),
    ],
)
def test_assembly_that_does_not_exist_is_refused(backend, target, form, message):
    with pytest.raises(TileError, match=message):
        tile_dsl.compile(matmul(T.float16), target=target).get_assembly(form)


def test_compiling_leaves_the_environment_alone(backend, monkeypatch):
    """A process that another thread starts would read it while it moves."""
    import triton

    seen, original = [], triton.compile
    monkeypatch.setattr(triton, "compile", lambda *given: seen.append(dict(os.environ)) or original(*given))
    tile_dsl.compile(matmul(T.float16), target="hip:gfx942").get_assembly()
    assert seen and all(environment == os.environ for environment in seen)


@pytest.mark.backends("cuda")
def test_a_thread_that_has_not_used_the_gpu_can_launch(device):
    kernel, a = tile_dsl.compile(matmul(T.float16)), torch.ones(1280, 512, device=device).half()
    first, second = torch.zeros(2, 1280, 1280, device=device)
    kernel(a, a, first)
    thread = threading.Thread(target=kernel, args=(a, a, second))
    thread.start()
    thread.join()
    assert (second == 512).all()


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_slice_of_the_shipped_kernels_is_in_order_on_absent_cards(backend):
    pytest.importorskip("nvidia")
    targets, cases = ["hip:gfx942", "hip:gfx1100", "cuda:sm_120"], "^(matmul|decode|quant int4)$"
    assert "12 of 12 programs" in run("-m", "tests.triton.survey", "--targets", *targets, "--match", cases)


@pytest.mark.parametrize(
    ("target", "case"),
    [
        ("cuda:sm_80", "attention 128"),
        ("hip:gfx1100", "attention fp32 128"),
        ("hip:gfx942", "attention 64 boolean mask"),
        ("auto:sm_100", "attention 128"),
    ],
)
def test_the_kernels_that_are_hardest_to_compile_are_in_order(backend, target, case):
    pytest.importorskip("nvidia")
    assert "2 of 2 programs" in run("-m", "tests.triton.survey", "--targets", target, "--match", f"^{case}$")


def test_generated_programs_compile_for_an_absent_card(backend, tmp_path):
    options = "--target", "hip:gfx942", "--compile-only", "--seeds", "61,248", "--out", str(tmp_path)
    assert "2 compiled, 0 wrong, 0 crashed" in run("-m", "tests.fuzz", *options)


def test_the_survey_has_a_case_for_every_shipped_kernel(backend):
    script = "from tests.triton import survey; print(len(survey.shipped_kernels()) > 10, *survey.unreached())"
    assert run("-c", script).split() == ["True"], "add a case to shipped_cases.py"
