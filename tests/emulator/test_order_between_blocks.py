"""Blocks and thread groups are ordered only by ordered atomics. Each wrong program has a right neighbour."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

pytestmark = pytest.mark.backends("emulator")
on_both = pytest.mark.backends("emulator", "cuda")
BETWEEN_BLOCKS = r"race on global memory: .* is not ordered after .* of block \(\d, 0, 0\)"


@pytest.fixture(params=[1, 3], ids="{}-workers".format)
def any_workers(request):
    threads = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(threads)


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@tile_dsl.jit
def scatter(Places: T.Tensor((4,), T.int32), Values: T.Tensor((4,), T.int32), Y: T.Tensor((4,), T.int8)):
    with T.Kernel(4, threads=32) as block:
        Y[Places[block]] = Values[block]


def test_blocks_may_store_neighbouring_bytes_or_equal_values_but_not_different_ones(device, any_workers):
    y = torch.zeros(4, dtype=torch.int8)
    scatter(integers([3, 2, 1, 0], device), integers([1, 2, 3, 4], device), y)
    assert y.tolist() == [4, 3, 2, 1]
    scatter(integers([0, 0, 0, 1], device), integers([7, 7, 7, 8], device), y)
    assert y.tolist() == [7, 8, 2, 1]
    with pytest.raises(tile_dsl.TileError, match=BETWEEN_BLOCKS):
        scatter(integers([0, 1, 2, 0], device), integers([1, 2, 3, 4], device), y)


@tile_dsl.jit
def move(Sources: T.Tensor((3,), T.int32), X: T.Tensor((6, 64), T.int32)):
    with T.Kernel(3, threads=64) as block:
        for i in T.Parallel(64):
            X[block, i] = X[Sources[block], i] + 1


@pytest.mark.parametrize("sources", [[3, 4, 0], [2, 4, 5]], ids=["read after write", "write after read"])
def test_a_block_may_not_read_what_another_writes(device, any_workers, sources):
    move(integers([0, 5, 5], device), x := torch.zeros(6, 64, dtype=torch.int32))
    assert x[:, 0].tolist() == [1, 1, 1, 0, 0, 0]
    with pytest.raises(tile_dsl.TileError, match=BETWEEN_BLOCKS):
        move(integers(sources, device), x)


@tile_dsl.jit
def overlapping_tiles(Tops: T.Tensor((2,), T.int32), X: T.Tensor((2, 32, 64)), Y: T.Tensor((64, 64))):
    with T.Kernel(2, threads=128) as block:
        tile, top = T.alloc_shared((32, 64)), Tops[block]
        T.copy(X[block, :, :], tile)
        T.copy(tile, Y[top, 0])


def test_tma_stores_of_two_blocks_may_overlap_only_where_they_agree(device, any_workers):
    x, y, tops = torch.ones(2, 32, 64), torch.zeros(64, 64), integers([0, 31], device)
    assert "tma_store" in overlapping_tiles.compile(tops, x, y).get_kernel_source()
    overlapping_tiles(tops, x, y)
    assert y.sum() == 63 * 64
    x[1, 0, 9] = 2
    with pytest.raises(tile_dsl.TileError, match=BETWEEN_BLOCKS):
        overlapping_tiles(tops, x, y)


@tile_dsl.jit
def last_block_sums(X: T.Tensor((6, 96), T.int32), Count: T.Tensor((1,), T.int32), order: str):
    Parts, Y = T.alloc_global((6, 96), T.int32), T.empty((96,), T.int32)
    with T.Kernel(6, threads=96) as block:
        ticket = T.alloc_shared((1,), T.int32)
        for i in T.Parallel(96):
            Parts[block, i] = 2 * X[block, i]
        if T.get_thread_binding() == 0:
            ticket[0] = T.atomic_add(Count[0], 1, memory_order=order, return_prev=True)
        if ticket[0] == 5:
            for i in T.Parallel(96):
                Y[i] = sum(Parts[part, 95 - i] for part in (0, 1, 2, 3, 4, 5))
            Count[0] = 0
    return Y


@on_both
def test_the_last_block_to_count_itself_sees_what_all_wrote(device, any_workers):
    x, count = torch.randint(99, (6, 96), device=device).int(), integers([0], device)
    for _ in range(2):
        assert torch.equal(last_block_sums(x, count, "acq_rel"), 2 * x.sum(0).flip(0).int())


def test_a_relaxed_count_orders_nothing(device, any_workers):
    with pytest.raises(tile_dsl.TileError, match="`Parts`: " + BETWEEN_BLOCKS):
        last_block_sums(torch.ones(6, 96, dtype=torch.int32), integers([0], device), "relaxed")


@tile_dsl.jit
def relay(Awaited: T.Tensor((4,), T.int32), Read: T.Tensor((4,), T.int32), Flags: T.Tensor((4,), T.int32), late: bool):
    """Block b waits for block `Awaited[b]`, and adds 1 to the row of block `Read[b]`. -1 is no block."""
    Y = T.empty((4, 64), T.int32)
    with T.Kernel(4, threads=64) as block:
        seen = T.alloc_var(T.int32)
        if T.get_thread_binding() == 0:
            while seen == 0 and Awaited[block] >= 0:
                seen = T.atomic_load(Flags[Awaited[block]], "acquire")
            if late:
                T.atomic_add(Flags[block], 1, memory_order="release")
        for i in T.Parallel(64):
            Y[block, i] = 1 + (Y[Read[block], 63 - i] if Read[block] >= 0 else 0)
        if not late and T.get_thread_binding() == 0:
            T.atomic_add(Flags[block], 1, memory_order="release")
    return Y


@on_both
def test_order_passes_through_a_chain_of_flags(device, any_workers):
    awaited, read, flags = (integers(each, device) for each in ([1, 2, 3, -1], [3, 2, 3, -1], [0] * 4))
    assert relay(awaited, read, flags, False)[:, 0].tolist() == [2, 3, 2, 1]


@pytest.mark.parametrize(
    "awaited, late", [([-1, -1, 1, -1], False), ([-1, -1, 0, -1], True)], ids=["the wrong flag", "a write after it"]
)
def test_a_flag_orders_only_what_its_block_did_before(device, any_workers, awaited, late):
    with pytest.raises(tile_dsl.TileError, match="`Y`: " + BETWEEN_BLOCKS):
        relay(integers(awaited, device), integers([-1, -1, 0, -1], device), integers([0] * 4, device), late)


@tile_dsl.jit
def split_sum(Cleared: T.Tensor((1,), T.int32), Y: T.Tensor((64,), T.float32)):
    with T.Kernel(3, threads=64) as block:
        for i in T.Parallel(64):
            if block == Cleared[0]:
                Y[i] = 0
        for i in T.Parallel(64):
            T.atomic_add(Y[i], 1)


def test_one_block_cannot_clear_what_others_add_to(device, any_workers):
    split_sum(integers([-1], device), y := torch.zeros(64))
    assert y.tolist() == [3] * 64
    for cleared in (0, 2):
        with pytest.raises(tile_dsl.TileError, match=BETWEEN_BLOCKS):
            split_sum(integers([cleared], device), y)


@tile_dsl.jit
def flag_between_roles(X: T.Tensor((2, 16, 64)), order: str):
    """The readers of a tile tell the loader, by a flag in shared memory, that it may be refilled."""
    Y = T.empty((16, 64), T.float32)
    with T.Kernel(1, threads=96):
        x, flag, full = T.alloc_shared((16, 64)), T.alloc_shared((1,), T.int32), T.alloc_barrier(32)
        thread = T.get_thread_binding()
        T.clear(flag)
        if thread < 64:
            y = T.alloc_fragment((16, 64))
            T.barrier_wait(full, 0)
            T.copy(x, y)
            if thread == 0:
                T.atomic_add(flag[0], 1, memory_order=order)
            T.barrier_wait(full, 1)
            for i, j in T.Parallel(16, 64):
                Y[i, j] = y[i, j] + x[15 - i, j]
        else:
            for iteration in T.serial(2):
                seen = T.alloc_var(T.int32)
                if thread == 64:
                    while seen < iteration:
                        seen = T.atomic_load(flag[0], order)
                T.sync_threads()
                T.tma_copy(X[iteration, :, :], x, barrier=full)
                T.barrier_arrive(full)
    return Y


@on_both
def test_ordered_atomics_hand_a_tile_from_role_to_role(device):
    x = torch.randn(2, 16, 64, device=device)
    assert torch.equal(flag_between_roles(x, "acq_rel"), x[0] + x[1].flip(0))


def test_relaxed_atomics_do_not(device):
    with pytest.raises(tile_dsl.TileError, match="`x`: race on shared memory"):
        flag_between_roles(torch.randn(2, 16, 64), "relaxed")
