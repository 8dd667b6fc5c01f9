"""Each kind of mistake is reported with its lines, its threads and a remedy."""

import re
from contextlib import nullcontext

import pytest
import torch
from handwritten import Map, Module, Shape

from tile_dsl.ir.errors import TileError

pytestmark = pytest.mark.backends("emulator")

REPORTS = {
    "read_after_write": "race on shared memory: a read by thread 70 is not ordered after a write by thread 3",
    "write_after_read": "race on shared memory: a write by thread 127 is not ordered after a read by thread 0",
    "different_values": "race on shared memory: a write by thread 64 is not ordered after a write by thread 0",
    "one_of_many_readers": "a write by thread 127 is not ordered after a read by thread 5",
    "shuffle_is_no_barrier": "a read by thread 0 is not ordered after a write by thread 1, at byte 4",
    "warp_barrier_across_warps": "a read by thread 96 is not ordered after a write by thread 0",
    "arriving_is_not_waiting": "a read by thread 32 is not ordered after a write by thread 0",
    "read_during_atomics": "a read by thread 99 is not ordered after an atomic update by thread 9",
    "atomic_before_clearing": "an atomic update by thread 1 is not ordered after a write by thread 0",
    "atomic_on_unwritten": "uninitialised shared memory: an atomic update by thread 0 uses byte 8",
    "half_written": "uninitialised shared memory: a read by thread 0 uses byte 2",
    "written_by_an_earlier_block": "uninitialised shared memory: a read by thread 0 uses byte 0",
    "global_read_after_write": "race on global memory: a read by thread 70 is not ordered after a write by thread 3, "
    "at byte 8",
    "global_write_after_read": "race on global memory: a write by thread 127 is not ordered after a read by thread 0",
    "global_write_after_the_first_read": "race on global memory: a write by thread 127 is not ordered after a read",
    "tma_store_over_unfenced_writes": "missing proxy fence: a TMA store issued by thread 0 may overtake a write by",
    "release_before_the_store_lands": "is not ordered after a TMA store issued by thread 0 of block (0, 0, 0)",
    "release_by_a_thread_that_has_not_seen_the_write": "a read by thread 0 is not ordered after a write by thread 5 of",
    "acquire_by_another_thread": "a read by thread 1 is not ordered after a write by thread 0 of block (0, 0, 0)",
    "read_before_the_previous_kernel_ends": "thread 32 touches global memory while the previous kernel may still be",
    "tma_load_before_the_previous_kernel_ends": "thread 0 touches global memory while the previous kernel may still be",
    "exit_before_the_previous_kernel_ends": "the block ends without waiting for the previous kernel",
    "one_warp_waits_for_all_four": "a write by thread 0 is not ordered after a wgmma of threads 0 to 127",
    "tma_load_of_ordinary_writes": "missing proxy fence: a TMA load issued by thread 0 may not see a write by thread 0",
    "read_before_the_store_lands": "race on global memory: a read by thread 0 is not ordered after a TMA store",
    "past_shared": "out of bounds: thread 127 writes 4 bytes at byte 4096 of shared memory, which has 4096",
    "past_global": "out of bounds: thread 127 writes 4 bytes at byte 512 of the nearest tensor, which has 512",
    "before_global": "out of bounds: thread 0 reads 4 bytes at byte -4 of the nearest tensor",
    "past_axis": "out of bounds: thread 100 uses index 100 on an axis of 100 elements",
    "misaligned_vector": "misaligned access: thread 0 reads 16 bytes of global memory, 8 past a multiple of 16",
    "misaligned_registers": "misaligned access: thread 0 moves a vector of 16 bytes whose registers",
    "failed_assertion": "assertion failed in thread 77: no 77",
    "barrier_that_a_warp_skips": "deadlock: threads 0 to 95 wait at barrier 0, which 96 of 128 threads have reached; "
    "threads 96 to 127 have ended",
    "barrier_that_splits_a_warp": "thread 48 reaches a barrier while thread 32 waits in a barrier elsewhere",
    "barrier_with_two_counts": "thread 32 counts 96 threads at barrier 1, where others wait for 64",
    "arrives_twice": "the warp of thread 0 arrives twice at barrier 1",
    "barrier_sixteen": "thread 0 uses barrier 16",
    "shuffle_with_a_lane_missing": "thread 5 shuffles from thread 4, which is not running",
    "endless_loop": "seems to loop for ever: its block has made 100000 passes",
    "endless_spin": "keeps reading memory in a loop, as does every block that can run",
    "mbarrier_never_signalled": "deadlock: threads 0 to 127 wait for phase 0 of the mbarrier at byte 4088, "
    "which lacks 1 of 2 arrivals",
    "mbarrier_signalled_too_often": "thread 1 arrives at the mbarrier at byte 4088, whose phase has all its 1 arrivals",
    "mbarrier_overwritten": "a write by thread 0 overlaps an mbarrier initialised by thread 0, at byte 4092",
    "read_before_the_load_lands": "a read by thread 0 is not ordered after a TMA load issued by thread 0",
    "lane_zero_releases_for_the_warp": "a TMA load issued by thread 64 is not ordered after a read by thread 1",
    "refill_of_unfenced_reads": "missing proxy fence: a TMA load issued by thread 64 may overtake a read by thread 0",
    "refill_of_unfenced_writes": "missing proxy fence: a TMA load issued by thread 64 may overtake a write by thread 0",
    "exit_before_the_load_lands": "the block ends while a TMA load from thread 0 may be in flight",
    "fence_before_the_write": "missing proxy fence: a TMA store issued by thread 0 may not see a write by thread",
    "store_never_committed": "thread 0 ends while its TMA store may still be reading shared memory",
    "matmul_of_unfenced_writes": "missing proxy fence: a wgmma of threads 0 to 127 may not see a write by thread",
    "matmul_of_unwritten_memory": "uninitialised shared memory: a wgmma of threads 0 to 127",
    "matmul_past_shared": "out of bounds: a wgmma of threads 0 to 127 reads A at byte 4096 of shared memory",
    "matmul_with_differing_descriptors": "threads 0 and 64 give different operands to wgmma",
    "matmul_by_three_warps": "wgmma needs all of threads 0 to 127, and 96 are running",
    "no_first_wgmma_fence": "missing wgmma fence: thread 0 has executed none since it began",
    "no_wgmma_fence_after_use": "missing wgmma fence: thread 0 has executed none since it used the matmul's registers",
    "operand_written_in_flight": "registers in flight: thread 0 writes the A operand of a wgmma",
    "matmul_never_committed": "registers in flight: thread 0 reads the accumulator of a wgmma",
    "accumulator_as_operand": "registers in flight: a wgmma of threads 0 to 127 uses registers of an earlier one",
    "tile_written_under_its_matmul": "a write by thread 0 is not ordered after a wgmma of threads 0 to 127",
    "accumulator_never_cleared": "uninitialised registers: a wgmma of threads 0 to 127 adds to an accumulator",
    "exit_before_the_matmul_lands": "thread 0 ends while its wgmma is in flight",
    "registers_that_nobody_gave_back": "deadlock: threads 0 to 127 wait in setmaxnreg for 136 registers",
    "registers_shrunk_upwards": "threads 0 to 127 have 128 registers each, and cannot shrink to 136",
    "copy_never_committed": "a read by thread 0 is not ordered after a cp.async issued by thread 0",
    "copy_one_group_too_young": "a read by thread 0 is not ordered after a cp.async issued by thread 0, at byte 512",
    "copy_of_another_thread": "a read by thread 96 is not ordered after a cp.async issued by thread 0",
    "copy_over_a_matrix_being_read": "a cp.async issued by thread 127 is not ordered after a read by thread 7",
    "matmul_of_unfenced_copies": "missing proxy fence: a wgmma of threads 0 to 127 may not see a cp.async",
    "copy_past_global": "out of bounds: thread 127 copies 1 bytes at byte 512 of the nearest tensor",
    "misaligned_copy": "misaligned access: thread 0 copies from global memory, 4 bytes past a multiple of 16",
    "copy_of_too_many_bytes": "thread 0 asks a cp.async of 4 bytes to read 8",
    "mma_by_half_a_warp": "mma needs all 32 threads of the warp of thread 0",
}
MODULE = Module("broken.cu", [Shape(8, "half")], overlapping=[name for name in REPORTS if "previous_kernel" in name])


def run(kernel, threads=128, grid=(4,), shared=4096):
    out = torch.zeros(128, dtype=torch.int32)
    MODULE.run(
        kernel, out, Map(out, (128,)), torch.zeros(1, dtype=torch.int32), threads=threads, grid=grid, shared=shared
    )
    return out


def marks_in(kernel):
    body = re.search(rf"\) {kernel}\(PARAMETERS\) \{{\n(.*?)\n\}}", MODULE.source, re.DOTALL)[1]
    return set(re.findall(r"// (.*)", body))


@pytest.mark.parametrize("kernel", REPORTS)
def test_the_report_names_the_lines_and_threads(device, monkeypatch, kernel):
    monkeypatch.setenv("TILE_EMULATOR_STEPS", "100000")
    with pytest.raises(TileError, match=re.escape(REPORTS[kernel])) as caught:
        run(kernel)
    assert MODULE.marked_lines(caught.value) == marks_in(kernel)
    assert caught.value.remedy or kernel == "failed_assertion"


def test_no_order_of_threads_hides_a_mistake(device, monkeypatch):
    monkeypatch.setenv("TILE_EMULATOR_STEPS", "100000")
    for seed, kernel in enumerate(list(REPORTS) * 3):
        monkeypatch.setenv("TILE_EMULATOR_SEED", str(seed))
        with pytest.raises(TileError, match=r"\(block \d, 0, 0\)"):
            run(kernel)


def test_work_lands_late_unless_a_seed_says_otherwise(device, monkeypatch):
    assert run("peek_at_matmul", grid=(1,)).tolist() == [1] * 128
    assert run("peek_at_store", grid=(1,))[0] == 1
    matmuls, stores = set(), set()
    for seed in range(12):
        monkeypatch.setenv("TILE_EMULATOR_SEED", str(seed))
        seen = run("peek_at_matmul", grid=(1,))
        assert torch.equal(seen, run("peek_at_matmul", grid=(1,)))
        matmuls |= set(seen.tolist())
        stores.add(run("peek_at_store", grid=(1,))[0].item())
    assert (matmuls, stores) == ({0, 1}, {1, 11})


def test_blocks_that_wait_for_more_blocks_than_a_gpu_holds_are_reported(device, monkeypatch):
    monkeypatch.setenv("TILE_EMULATOR_STEPS", "100000")
    module, counter, out = (
        Module("threads.cu"),
        torch.zeros(1, dtype=torch.int32),
        torch.zeros(133, 64, dtype=torch.int32),
    )
    with pytest.raises(TileError, match="must all fit on the GPU at once") as caught:
        module.run("grid_barrier", counter, 133, out, threads=64, grid=(133,), shared=120_000)
    assert module.marked_lines(caught.value) == {"spin"}
    assert counter.item() == 132


@pytest.mark.parametrize("shape, strides", [((8, 16), (20, 1)), ((16, 8), (1, 20)), ((2, 4, 16), (100, 16, 1))])
def test_the_gaps_of_a_strided_tensor_are_out_of_bounds(device, shape, strides):
    kernel = "TILE_KERNEL(1, 1) poke(int* out, int at) { store(out + at, 1, -1); }"
    module, storage = Module("copies.cu", after=kernel), torch.zeros(164, dtype=torch.int32)
    owned = torch.arange(164).as_strided(shape, strides).flatten().tolist()
    for at in (0, 15, 16, 19, 20, 63, 64, 99, 100, 155):
        with nullcontext() if at in owned else pytest.raises(TileError, match="between its elements"):
            module.run("poke", storage.as_strided(shape, strides), at, threads=1)
        assert storage[at] == (at in owned)


def test_a_launch_that_the_driver_would_refuse_is_refused(device):
    with pytest.raises(TileError, match="256 threads in a block, and the kernel takes 1 to 128"):
        run("peek_at_store", threads=256)
    with pytest.raises(TileError, match="needs 232449 bytes of shared memory, and sm_90 has 232448"):
        run("peek_at_store", shared=232449)


def test_local_memory_that_would_overflow_a_stack_is_refused(device):
    kernel = "TILE_KERNEL(1, 1) large(int* out) { int values[200000]; touch(values, true, -1); }"
    with pytest.raises(TileError, match="more than the 512 KiB of local memory"):
        Module("copies.cu", after=kernel).run("large", torch.zeros(1, dtype=torch.int32), threads=1)


@pytest.mark.parametrize("variable", ["TILE_EMULATOR_SEED", "TILE_EMULATOR_STEPS"])
def test_a_setting_that_is_no_number_is_refused(device, monkeypatch, variable):
    monkeypatch.setenv(variable, "1e3")
    with pytest.raises(TileError, match=f"{variable} is '1e3'"):
        run("peek_at_store")
