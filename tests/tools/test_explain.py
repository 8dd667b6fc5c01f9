import re
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from inspected_kernels import column_read, double, matmul, strided, two_launches

import tile_dsl
import tile_dsl.language as T
from tile_dsl import TileError
from tile_dsl.backends.cuda.codegen import nvrtc
from tile_dsl.targets import architecture_named
from tile_dsl.tools import Analyzer, explain

HOPPER = "cuda:sm_90a"


@pytest.fixture(autouse=True)
def at_the_root(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])


@pytest.fixture
def without_nvrtc(monkeypatch):
    def missing():
        raise TileError("no NVRTC")

    monkeypatch.setattr(nvrtc, "_library", missing)


def steady(explanation):
    """Without the figures that depend on ptxas's version, on the cost model, or on the GPU at hand."""
    text = re.sub(r"(?m)^(registers|roofline|estimate) .*", r"\1 ...", str(explanation))
    return re.sub(r"; \d+ an SM.*", "; ...", text)


def notes_on(explanation, kind):
    return [note.text for launch in explanation.launches for note in launch.notes if note.kind == kind]


def test_a_matmul_on_hopper():
    explanation = explain(matmul, M=1024, N=1024, K=512, target=HOPPER)
    assert_expected_inline(
        steady(explanation),
        """\
matmul on cuda:sm_90a

tests/tools/inspected_kernels.py
   13  with T.Kernel(T.ceildiv(N, tile), T.ceildiv(M, tile), threads=threads) as (col, row):
   14      x = T.alloc_shared((tile, 64), T.float16)
             | layout: x: 24 KiB of shared memory in 3 stages, 128-byte swizzle
   15      w = T.alloc_shared((64, tile), T.float16)
             | layout: w: 24 KiB of shared memory in 3 stages, 128-byte swizzle
   16      y = T.alloc_fragment((tile, tile), T.float32)
             | layout: y: 32x4 threads with 2x16 each; 32 registers a thread
   17      T.clear(y)
             | layout: as y
   18      for step in T.Pipelined(T.ceildiv(K, 64), num_stages=2):
             | pipeline: x and w: 3 stages (2 asked for), filled by a producer warp
   19          T.copy(X[row * tile, step * 64], x)
                 | instruction: TMA load, in boxes of 64x64
   20          T.copy(W[step * 64, col * tile], w)
                 | instruction: TMA load, in boxes of 64x64
   21          T.gemm(x, w, y)
                 | instruction: wgmma m64n64k16 on float16, with x from shared memory
                 | wait: for its result, with 1 later matmul in flight
   22      T.copy(y, Y[row * tile, col * tile])
             | layout: staging: 8 KiB of shared memory, 128-byte swizzle
             | layout: as y
             | barrier: before this
             | instruction: each warp gathers its rows in staging
             | instruction: TMA store, in boxes of 16x64
             | memory: writes staging: 16 bytes a lane by stmatrix, no bank conflict

grid            16x16 blocks of 160 threads (32 added for the producer); ...
shared memory   48 KiB of 227 KiB: x 24 KiB, w 24 KiB, staging 8 KiB; some share their bytes
registers ...
spills          none
bank conflicts  none
roofline ...
estimate ...""",
    )
    assert 32 < explanation.launches[0].registers <= 255


def test_a_matmul_before_hopper(without_nvrtc):
    x, w = torch.empty(1024, 512, dtype=torch.float16), torch.empty(512, 1024, dtype=torch.float16)
    assert_expected_inline(
        steady(explain(matmul, x, w, target="sm_80")),
        """\
matmul on cuda:sm_80

tests/tools/inspected_kernels.py
   13  with T.Kernel(T.ceildiv(N, tile), T.ceildiv(M, tile), threads=threads) as (col, row):
   14      x = T.alloc_shared((tile, 64), T.float16)
             | layout: x: 16 KiB of shared memory in 2 stages, 128-byte swizzle
   15      w = T.alloc_shared((64, tile), T.float16)
             | layout: w: 16 KiB of shared memory in 2 stages, 128-byte swizzle
   16      y = T.alloc_fragment((tile, tile), T.float32)
             | layout: y: 16x8 threads with 4x8 each; 32 registers a thread
   17      T.clear(y)
             | layout: as y
   18      for step in T.Pipelined(T.ceildiv(K, 64), num_stages=2):
             | pipeline: x and w: 2 stages, filled by the block's own threads
             | barrier: before this
             | barrier: in each iteration and after the last, once cp.async has landed
   19          T.copy(X[row * tile, step * 64], x)
                 | memory: writes x: 16 bytes a lane by cp.async, no bank conflict
                 | memory: reads X: 16 bytes a lane by cp.async, coalesced
   20          T.copy(W[step * 64, col * tile], w)
                 | memory: writes w: 16 bytes a lane by cp.async, no bank conflict
                 | memory: reads W: 16 bytes a lane by cp.async, coalesced
   21          T.gemm(x, w, y)
                 | instruction: mma.sync m16n8k16 on float16; a warp has 32x32 of the result
                 | memory: reads x: 16 bytes a lane by ldmatrix, no bank conflict
                 | memory: reads w: 16 bytes a lane by ldmatrix, no bank conflict
   22      T.copy(y, Y[row * tile, col * tile])
             | layout: y_rows: 8 KiB of shared memory, 128-byte swizzle
             | layout: as y
             | layout: threads take elements in turn
             | barrier: before this
             | memory: writes y_rows: 4 bytes a lane, no bank conflict
             | memory: reads y_rows: 16 bytes a lane, no bank conflict
             | memory: writes Y: 16 bytes a lane, coalesced

grid            16x16 blocks of 128 threads; ...
shared memory   32 KiB of 163 KiB: x 16 KiB, w 16 KiB, y_rows 8 KiB; some share their bytes
registers ...
spills          unknown
bank conflicts  none
roofline ...
estimate ...
remark          Without NVRTC, registers are estimated and spills unknown. See `tile-ops doctor`.""",
    )


def test_launches_macros_and_addresses_from_data():
    assert_expected_inline(
        steady(explain(two_launches, target=HOPPER)),
        """\
two_launches on cuda:sm_90a

tests/tools/inspected_kernels.py
   38  with T.Kernel(T.ceildiv(rows, 4), threads=128) as block:
   39      values = T.alloc_fragment((4, 128), T.float32)
             | layout: values: 4x32 threads with 1x4 each; 4 registers a thread
   40      sums = T.alloc_fragment((4,), T.float32)
             | layout: sums: 4 threads with 1 each, in 32 copies; 1 register a thread
   41      T.copy(X[block * 4, 0], values)
             | layout: as values
             | memory: reads X: 16 bytes a lane, coalesced
   42      normalise(values, sums)
   43      T.copy(values, X[block * 4, 0])
             | layout: as values
             | barrier: before this
             | memory: writes X: 16 bytes a lane, coalesced

tests/tools/inspected_kernels.py
   28  T.reduce_sum(values, sums, dim=1)
         | layout: as sums
         | instruction: shuffles among 32 lanes
   29  for i, j in T.Parallel(4, 128):
         | layout: as values
   30      values[i, j] /= sums[i]

grid            1024 blocks of 128 threads; ...
shared memory   0 B of 227 KiB
registers ...
spills          none
bank conflicts  none
roofline ...
estimate ...

tests/tools/inspected_kernels.py
   44  with T.Kernel(1, threads=32):
   45      thread = T.get_thread_binding()
   46      column = T.alloc_shared((32,), T.float32)
             | layout: column: 128 B of shared memory, plain rows
   47      column[thread] = X[thread, 0]
             | memory: reads X: 4 bytes a lane, using 12% of each sector
             | memory: writes column: 4 bytes a lane, no bank conflict
   48      X[thread, 1] = column[Order[thread]]
             | barrier: before this
             | memory: reads column: 4 bytes a lane, at addresses that depend on data
             | memory: reads Order: 4 bytes a lane, coalesced
             | memory: writes X: 4 bytes a lane, using 12% of each sector

grid            1 block of 32 threads; ...
shared memory   128 B of 227 KiB: column 128 B
registers ...
spills          none
bank conflicts  unknown on column at line 48
roofline ...
estimate ...
remark          Not given, and taken as 4096: rows.""",
    )


def ways_of_reads(explanation):
    return max(a.ways for a in explanation.launches[0].accesses if (a.buffer, a.verb) == ("tile", "reads"))


@pytest.mark.parametrize(
    "dtype, stride, ways",
    [
        *[("float32", stride, ways) for stride, ways in [(0, 1), (1, 1), (2, 2), (3, 1), (12, 4), (32, 32), (33, 1)]],
        *[("float16", stride, ways) for stride, ways in [(1, 1), (2, 1), (4, 2), (32, 16)]],
        *[("float64", stride, ways) for stride, ways in [(1, 1), (2, 2), (16, 16)]],
    ],
)
def test_bank_conflicts_follow_the_stride(dtype, stride, ways, without_nvrtc):
    explanation = explain(strided[1, 32], torch.empty(32, dtype=getattr(torch, dtype)), stride, dtype)
    assert ways_of_reads(explanation) == ways
    assert (f"bank conflicts  {ways}-way on tile at line 56" in str(explanation)) == (ways > 1)


@pytest.mark.parametrize("width, ways", [(32, 4), (33, 1), (34, 2)])
def test_bank_conflicts_follow_the_swizzle(width, ways, without_nvrtc):
    """A swizzle spreads a column over eight chunks; rows of 33 and 34 floats have none."""
    assert ways_of_reads(explain(column_read, width)) == ways


def test_run_time_sizes_choose_the_build(without_nvrtc):
    aligned, odd = (explain(double, rows=3, columns=columns, target=HOPPER) for columns in (1024, 1023))
    assert "reads X: 16 bytes a lane" in notes_on(aligned, "memory")[0]
    assert "reads X: 4 bytes a lane" in notes_on(odd, "memory")[0]
    assert odd.launches[0].estimate.blocks == 6 and "Not given" not in str(odd)
    assert notes_on(explain(double, torch.empty(3, 1023), target=HOPPER), "memory") == notes_on(odd, "memory")


def test_large_figures_have_no_exponent(without_nvrtc):
    assert "70370 GFLOP of matmuls" in str(explain(matmul, M=32768, N=32768, K=32768, target=HOPPER))


def test_spills_are_those_of_ptxas():
    explanation = explain(matmul, M=256, N=256, K=64, tile=96, threads=32, target="cuda:sm_80")
    (launch,) = explanation.launches
    assert launch.spilled_bytes > 0 and launch.registers == 255
    assert f"spills          {launch.spilled_bytes} bytes a thread" in str(explanation)


@tile_dsl.jit
def streamed(X, width):
    """Its fragment is larger than the register file, but ptxas stores each element before it makes the next."""
    X: T.Tensor((1,), T.float32)
    Y = T.empty((width,), T.float32)
    with T.Kernel(1, threads=32):
        values = T.alloc_fragment((width,), T.float32)
        T.fill(values, X[0])
        T.copy(values, Y)
    return Y


def test_the_estimate_takes_spills_and_registers_from_ptxas():
    (launch,) = explain(streamed, width=32 * 320, target=HOPPER).launches
    assert launch.spilled_bytes == 0 and launch.estimate.bound != "spills"
    assert launch.estimate.registers == launch.registers <= 64 and launch.estimate.resident == 32


@pytest.mark.parametrize(
    "name, threads, registers, shared_bytes, blocks",
    [
        ("sm_80", 288, 40, 32728, 4),
        ("sm_87", 96, 141, 14746, 4),
        ("sm_89", 160, 192, 0, 1),
        ("sm_103", 48, 42, 18280, 12),
        ("sm_110", 96, 82, 21431, 6),
        ("sm_121", 32, 205, 0, 8),
    ],
)
def test_resident_blocks_are_those_of_nvidias_occupancy_calculator(name, threads, registers, shared_bytes, blocks):
    assert architecture_named(name).resident_blocks(threads, registers, shared_bytes) == blocks


@pytest.mark.backends("cpu", "cuda")
def test_registers_are_known_when_nvrtc_has_seen_the_source_before(backend):
    """NVRTC has a cache of its own wherever there is a driver."""
    first, second = (explain(column_read, 32).launches[0].registers for _ in range(2))
    assert first is not None and first == second


def test_remarks_stand_at_their_line(without_nvrtc):
    notes = explain(matmul, M=64, N=66, K=128, target=HOPPER).launches[0].notes
    remarks = [(note.location.line, note.text) for note in notes if note.kind == "remark"]
    assert_expected_inline(
        repr(remarks), """[(22, 'Y is written without TMA: the rows of Y do not start at multiples of 16 bytes.')]"""
    )


def test_roles_by_hand(without_nvrtc):
    from examples.warp_roles import gemm_with_roles

    explanation = explain(gemm_with_roles, 256, 256, 256, target=HOPPER)
    assert notes_on(explanation, "role") == ["threads 0 to 255", "threads 256 to 383"]
    assert "loaded: 3 mbarriers" in notes_on(explanation, "layout")


def test_a_tuned_kernel_is_shown_without_a_search(without_nvrtc):
    tuned = tile_dsl.autotune(configs=[{"width": 34}, {"width": 33}])(tile_dsl.jit(column_read))
    assert (ways_of_reads(explain(tuned)), ways_of_reads(explain(tuned, width=32))) == (2, 4)


def test_the_target_defaults_to_the_variable(monkeypatch, without_nvrtc):
    monkeypatch.setenv("TILE_TARGET", "emulator:sm_86")
    assert explain(column_read, 32).target == "cuda:sm_86"


@pytest.mark.parametrize(
    "kernel, keywords, message",
    [
        (matmul, {"M": 64, "N": 64, "K": 64, "tiles": 32}, "no parameter or size named `tiles`"),
        (matmul, {"M": 64, "N": 64, "K": 64, "target": "cpu"}, "cannot for cpu"),
        (double, {"rows": -1}, "The size `rows` must be at least 0"),
        (double.compile(), {"rows": 1.5}, "The size `rows` is 1.5"),
        (double, {"X": torch.empty(2, 4), "rows": 3}, "`rows` is given as 3, but a tensor has 2"),
        (strided, {}, "needs a grid and a block"),
        (column_read, {}, "missing a required argument: 'width'"),
        (torch.nn.ReLU(), {}, "A ReLU is not a tile kernel"),
        (torch.relu, {}, "not a tile kernel"),
        (lambda: 3, {}, "not a tile kernel"),
    ],
)
def test_bad_arguments_are_named(kernel, keywords, message):
    with pytest.raises(TileError, match=re.escape(message)):
        explain(kernel, **keywords)


def test_the_analyzer_counts_work_and_stays_under_the_roofs():
    class Device:
        compute_capability = "80"

    kernel = matmul.compile(M=1024, N=512, K=256)
    result = Analyzer.analysis(kernel, Device())
    assert result == Analyzer(kernel, "cuda:sm_80").ir_pass().calculate()
    assert result.total_flops == 2 * 1024 * 512 * 256
    assert result.total_global_bytes == 16 * 8 * (2 * 64 * 256 + 64 * 64) * 2
    assert result.estimated_time > result.total_flops / (result.expected_tflops * 1e12)
    assert result.expected_tflops < Analyzer.analysis(kernel, HOPPER).expected_tflops
