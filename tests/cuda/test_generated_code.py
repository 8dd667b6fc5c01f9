"""The instructions that programs compile to, and the remarks where they cannot have the fast ones."""

import linecache
import re

import pytest

import tile_dsl
import tile_dsl.language as T
from examples import attention, attention_variants, gemm, rows

EXAMPLES = {
    "relu_gemm": lambda: gemm.relu_gemm.compile(M=4096, N=4096, K=4096),
    "wide_relu_gemm": lambda: gemm.relu_gemm.compile(M=4096, N=4096, K=4096, tile_n=256, tile_k=64, threads=256),
    "elementwise_fed_gemm": lambda: tile_dsl.compile(gemm.elementwise_fed_gemm(4096, 4096, 4096)),
    "split_k_gemm": lambda: gemm.split_k_gemm.compile(M=128, N=4096, K=4096, splits=4),
    "int4_gemm": lambda: gemm.int4_gemm.compile(M=16, N=4096, K=4096),
    "plain_attention": lambda: attention.plain_attention(4, 16, 4096, 128, True),
    "capped_window_attention": lambda: attention_variants.capped_window_attention(4, 16, 4096, 128, 30.0, 1024),
    "alibi_attention": lambda: attention_variants.alibi_attention(4, 16, 4096, 128),
    "scaled_rows": lambda: rows.scaled_rows.compile(N=4096),
    "flipped": lambda: rows.flipped.compile(M=4096, N=4096),
}


@pytest.fixture(autouse=True)
def for_hopper(monkeypatch, same_start):
    monkeypatch.setenv("TILE_TARGET", "cuda:sm_90a")


def opcodes(kernel, prefix):
    return set(re.findall(rf"\b{prefix}[\w.:]*", kernel.get_assembly()))


def remarks(kernel):
    """Each remark's message, by the text of the line that it points at."""
    return {linecache.getline(r.location.file, r.location.line).strip(): r.message for r in kernel.remarks()}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_have_no_spill_serialised_matmul_or_other_remark(name):
    assert [remark.message for remark in EXAMPLES[name]().remarks()] == []


def test_a_matmul_is_loaded_and_stored_by_tma_alone():
    assert opcodes(EXAMPLES["relu_gemm"](), r"(?:cp\.async\.bulk\.tensor|ld\.global|st\.global|wgmma\.mma)") == {
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes",
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16",
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group",
    }


def test_atomic_additions_of_a_result_become_a_tma_reduction():
    assert opcodes(EXAMPLES["split_k_gemm"](), r"(?:cp\.reduce|atom\.|red\.)") == {
        "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group"
    }


@pytest.mark.parametrize(
    ("dtype", "columns", "widths"),
    [
        ("float16", 1024, {8}),
        ("float32", 1024, {4}),
        ("int8", 1024, {16}),
        ("float16", 1028, {4}),
        ("float32", 1025, set()),
    ],
)
def test_vectors_are_as_wide_as_the_rows_allow(dtype, columns, widths):
    @T.prim_func
    def program(X: T.Tensor((64, columns), dtype), Y: T.Tensor((64, columns), dtype)):
        with T.Kernel(16, threads=128) as block:
            for i, j in T.Parallel(4, columns):
                Y[block * 4 + i, j] = X[block * 4 + i, j] + 1

    source = tile_dsl.compile(program).get_kernel_source()
    for wrapper in ("load_vector", "store_vector"):
        assert {int(width) for width in re.findall(rf"{wrapper}<(\d+)>", source)} == widths


def test_a_copy_that_is_not_pipelined_is_remarked_on():
    @T.prim_func
    def program(X: T.Tensor((8, 16, 32)), Y: T.Tensor((8, 16, 32))):
        with T.Kernel(1, threads=128):
            x, y = T.alloc_shared((16, 32)), T.alloc_shared((16, 32))
            for step in T.Pipelined(8, num_stages=2):
                T.copy(X[step, :, :], x)
                T.copy(Y[step, :, :], y)
                for i, j in T.Parallel(16, 32):
                    Y[step, i, j] = x[i, j] + y[i, j]

    ((line, message),) = remarks(tile_dsl.compile(program)).items()
    assert line == "T.copy(Y[step, :, :], y)" and "not pipelined: this kernel also writes Y" in message


def test_a_conversion_through_shared_memory_is_remarked_on():
    @T.prim_func
    def program(X: T.Tensor((32, 32)), Y: T.Tensor((32, 32))):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((32, 32))
            T.copy(X, x)
            for i, j in T.Parallel(32, 32):
                Y[i, j] = x[i, j] + x[j, i]

    ((line, message),) = remarks(tile_dsl.compile(program)).items()
    assert line == "for i, j in T.Parallel(32, 32):" and "x goes through shared memory" in message


def test_a_spill_is_remarked_on():
    @T.prim_func
    def program(X: T.Tensor((8, 64, 1024)), Y: T.Tensor((64, 1024)), steps: T.int32):
        with T.Kernel(1, threads=1024):
            total = T.alloc_fragment((64, 1024))
            T.clear(total)
            for step in T.serial(steps):
                for i, j in T.Parallel(64, 1024):
                    total[i, j] += X[step, i, j]
            T.copy(total, Y)

    (remark,) = tile_dsl.compile(program).remarks()
    assert re.search(r"spill: \d+ bytes", remark.message)


def test_before_hopper_inner_iterations_copy_without_checks_and_results_leave_in_whole_rows(monkeypatch):
    monkeypatch.setenv("TILE_TARGET", "cuda:sm_80")
    kernel = gemm.relu_gemm.compile(M=4000, N=4000, K=4000, tile_k=64)
    copies = [line for line in kernel.get_kernel_source().splitlines() if "copy_async<" in line]
    assert sum("?" not in line for line in copies) == 2
    assert all(".v4." in opcode or ".v2.b64" in opcode for opcode in opcodes(kernel, r"st\.global"))


def test_before_hopper_inner_iterations_are_counted_once_and_addresses_share_registers(monkeypatch):
    monkeypatch.setenv("TILE_TARGET", "cuda:sm_80")
    kernel = gemm.relu_gemm.compile(M=4000, N=4000, K=4000, tile_k=64)
    assert "break;" not in kernel.get_kernel_source()
    copies = re.findall(r"LDGSTS\S* \[(\w+)(\+\w+)?\]", kernel.get_assembly("sass"))
    assert sum(bool(offset) for _, offset in copies) > 0.7 * len(copies)


def test_a_result_gathered_block_by_block_stays_in_registers():
    @T.prim_func
    def program(A: T.Tensor((64, 64), T.float16), C: T.Tensor((64, 128))):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 64), T.float16)
            part, whole = T.alloc_fragment((64, 64)), T.alloc_fragment((64, 128))
            T.copy(A, a)
            for left in [0, 64]:
                T.gemm(a, a, part, transpose_B=left > 0, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    whole[i, left + j] = part[i, j]
            T.copy(whole, C)

    assert remarks(tile_dsl.compile(program)) == {}


def test_lists_of_options_for_the_assembler_are_taken_as_nvcc_takes_them():
    @T.prim_func
    def program(Y: T.Tensor((1,))):
        with T.Kernel(1, threads=32):
            Y[0] = 1

    flags = ["--ptxas-options=-v,--register-usage-level=10", "-Xptxas -O2,-v", "-Xcompiler -fPIC"]
    assert not tile_dsl.compile(program, target="cuda:sm_90a", compile_flags=flags).remarks()


def test_ptxas_sees_no_16_bit_negation_and_no_joined_choices():
    @tile_dsl.jit
    def kernel(X: T.Tensor((64,), T.int16), Y: T.Tensor((64,), T.int32), n: T.int32):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                flags = T.if_then_else(i >= n, 1, 0) | T.if_then_else(i % 8 > n, 2, 0)
                Y[i] = T.if_then_else(flags == 0 or i > 50, -X[i], 7)

    assert opcodes(kernel.compile(), r"(?:neg\.s|or\.b32)") == {"neg.s32"}
