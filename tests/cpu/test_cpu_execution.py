"""How the CPU back end runs threads, blocks and tiles, and what it does about accesses out of range."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def test_each_thread_follows_its_own_control_flow():
    @tile_dsl.jit
    def wander(Y):
        Y: T.Tensor((3, 48), T.int32)
        with T.Kernel(1, threads=48):
            thread = T.get_thread_binding()
            mirror = T.alloc_shared((48,), T.int32)
            total = T.alloc_var(T.int32, init=0)
            for n in T.serial(20):
                if n % 3 == thread % 3:
                    continue
                if n > thread:
                    break
                total += n
            mirror[thread] = total
            seen = mirror[47 - thread]
            mirror[thread] = -1
            Y[0, thread] = seen

            value = T.alloc_var(T.int32, init=thread + 1)
            steps = T.alloc_var(T.int32, init=0)
            while value != 1:
                value = T.if_then_else(value % 2 == 0, value // 2, 3 * value + 1)
                steps += 1
            Y[1, thread] = steps

            total = 0
            for i, j in T.Parallel(10, 10):
                total += i * 10 + j
            Y[2, thread] = total

    def collatz(value):
        return 0 if value == 1 else 1 + collatz(3 * value + 1 if value % 2 else value // 2)

    y = torch.zeros(3, 48, dtype=torch.int32)
    wander(y)
    assert y[0].tolist() == [sum(n for n in range(min(t + 1, 20)) if n % 3 != t % 3) for t in reversed(range(48))]
    assert y[1].tolist() == [collatz(t + 1) for t in range(48)]
    assert y[2].tolist() == [sum(range(t, 100, 48)) for t in range(48)]


def test_atomics_hold_across_blocks_and_a_uniform_store_happens_once(four_threads):
    @tile_dsl.jit
    def contend(Counts, Sums, Peak, Tickets, Once):
        Counts: T.Tensor((1,), T.int32)
        Sums: T.Tensor((1,), T.float32)
        Peak: T.Tensor((1,), T.float16)
        Tickets: T.Tensor((2000 * 32,), T.int32)
        Once: T.Tensor((2000,), T.int32)
        with T.Kernel(2000, threads=32) as block:
            ticket = T.atomic_add(Counts[0], 1, return_prev=True)
            Tickets[ticket] = 1
            T.atomic_add(Sums[0], 1.0)
            T.atomic_add(Sums[block + 1], 1.0)
            T.atomic_max(Peak[0], T.cast(block, T.float16))
            Once[block] += 1

    counts, tickets, once = (torch.zeros(size, dtype=torch.int32) for size in (1, 64000, 2000))
    sums, peak = torch.zeros(2), torch.zeros(1, dtype=torch.float16)
    contend(counts, sums[:1], peak, tickets, once)
    assert (counts.item(), sums.tolist(), peak.item()) == (64000, [64000, 0], 1999)
    assert tickets.eq(1).all() and once.eq(1).all()


def test_blocks_that_wait_for_each_other_all_run():
    @tile_dsl.jit
    def meet(Arrived, Seen):
        Arrived: T.Tensor((2,), T.int32)
        Seen: T.Tensor((12,), T.int32)
        with T.Kernel(12, threads=32) as block:
            if T.get_thread_binding() == 0:
                for iteration in T.serial(2):
                    T.atomic_add(Arrived[iteration], 1)
                    while Arrived[iteration] < 12:
                        pass
                Seen[block] = Arrived[0] + Arrived[1]

    seen = torch.zeros(12, dtype=torch.int32)
    meet(torch.zeros(2, dtype=torch.int32), seen)
    assert seen.eq(24).all()


def test_global_accesses_are_checked_on_each_axis():
    @tile_dsl.jit
    def shifted(X, Y, down: T.int32, right: T.int32, end: T.int32):
        X: T.Tensor((20, 24), T.float32)
        Y: T.Tensor((3, 8, 16), T.float32)
        with T.Kernel(1):
            tile = T.alloc_shared((8, 16), T.float16)
            T.copy(X[down, right], tile)
            T.copy(tile, Y[0, 0, 0])
            for i, j in T.Parallel(8, 16):
                column = right + 15 - j
                Y[1, i, 15 - j] = X[down + i, column]
            T.copy(X[down:end, right : right + 16], tile)
            T.copy(tile, Y[2, 0, 0])
            T.copy(tile, Y[3 + end * end, 0, 0])

    x = torch.arange(1.0, 481).view(20, 24)
    padded = torch.nn.functional.pad(x, (40,) * 4)
    for down, right, end in [(0, 0, 8), (12, 8, 15), (13, 8, 30), (12, 9, 0), (-1, 3, 2), (3, -1, 9), (25, -30, 27)]:
        y = torch.full((4, 8, 16), torch.nan)
        shifted(x, y[:3], down, right, end)
        window = padded[40 + down : 48 + down, 40 + right : 56 + right]
        masked = window * (torch.arange(down, down + 8) < end)[:, None]
        assert torch.equal(y[:3], torch.stack([window, window, masked])) and y[3].isnan().all()


def test_an_index_outside_a_tile_is_reported_at_its_line():
    @tile_dsl.jit
    def stray(Where, Y):
        Where: T.Tensor((4,), T.int32)
        Y: T.Tensor((4,), T.int32)
        with T.Kernel(1):
            table = T.alloc_shared((8,), T.int32)
            T.clear(table)
            table[Where[0]] = 7
            Y[0] = table[Where[1]]
            start = Where[2]
            T.copy(table[start : start + 4], Y)
            T.device_assert(Where[3] == 0, "100% sure")

    def run(*where):
        y = torch.zeros(4, dtype=torch.int32)
        stray(torch.tensor(where, dtype=torch.int32), y)
        return y.tolist()

    for where, message, line in [
        ((8, 0, 0, 0), "index 8 is out of bounds for axis 0 of `table`", "table[Where[0]] = 7"),
        ((0, -1, 0, 0), "index -1 is out of bounds", "Y[0] = table[Where[1]]"),
        ((0, 0, 5, 0), "index 8 is out of bounds", "T.copy(table[start"),
        ((0, 0, 0, 1), "100% sure", "T.device_assert("),
    ]:
        with pytest.raises(tile_dsl.TileError, match=message) as raised:
            run(*where)
        assert line in str(raised.value)
    assert run(7, 7, 4, 0) == [0, 0, 0, 7]


def test_a_tile_larger_than_the_stack_works_with_names_that_c_keeps_for_itself(four_threads):
    @tile_dsl.jit
    def select(SEEK_SET):
        SEEK_SET: T.Tensor((4, 1024, 1024), T.float32)
        stdout = T.empty((4, 1024), T.float32)
        with T.Kernel(4) as worker:
            tiles = T.alloc_shared((1024, 1024), T.float64)
            packing = T.alloc_fragment((1024,), T.float32)
            T.copy(SEEK_SET[worker, 0, 0], tiles)
            T.reduce_sum(tiles, packing, dim=1)
            T.copy(packing, stdout[worker, 0])
        return stdout

    x = torch.randint(0, 4, (4, 1024, 1024)).float()
    assert torch.equal(select(x), x.sum(2))


def test_folds_along_either_axis():
    @tile_dsl.jit
    def folds(X):
        X: T.Tensor((5, 37), T.float32)
        Rows = T.empty((3, 5), T.float32)
        Columns = T.empty((37,), T.float32)
        Running = T.empty((5, 37), T.float32)
        with T.Kernel(1):
            x = T.alloc_fragment((5, 37), T.float32)
            row = T.alloc_fragment((5,), T.float32)
            column = T.alloc_fragment((37,), T.float32)
            T.copy(X, x)
            T.reduce_max(x, row, dim=1)
            T.copy(row, Rows[0, 0])
            T.reduce_sum(x, row, dim=1, clear=False)
            T.copy(row, Rows[1, 0])
            T.reduce_absmax(x, row, dim=1)
            T.copy(row, Rows[2, 0])
            T.reduce_min(x, column, dim=0)
            T.copy(column, Columns)
            T.cumsum(x, dim=1, reverse=True)
            T.cumsum(x, dim=0)
            T.copy(x, Running)
        return Rows, Columns, Running

    x = torch.randint(-900, -1, (5, 37)).float()
    rows, columns, running = folds(x)
    assert torch.equal(rows, torch.stack([x.amax(1), x.amax(1) + x.sum(1), x.abs().amax(1)]))
    assert torch.equal(columns, x.amin(0))
    assert torch.equal(running, x.flip(1).cumsum(1).flip(1).cumsum(0))


@pytest.mark.backends("cpu")
def test_the_source_keeps_the_users_names_and_checks_only_edge_tiles(backend):
    @tile_dsl.jit
    def doubled(Samples):
        count = T.dynamic("count")
        Samples: T.Tensor((count,), T.float32)
        Twice = T.empty((count,), T.float32)
        with T.Kernel(T.ceildiv(count, 256)) as chunk:
            for lane in T.Parallel(256):
                Twice[chunk * 256 + lane] = Samples[chunk * 256 + lane] * 2
        return Twice

    kernel = doubled.compile(torch.zeros(1))
    assert "Twice[chunk * 256ll + lane] = Samples[chunk * 256ll + lane] * 2.0f;" in kernel.get_kernel_source()
    assert "doubled_kernel_launch" in kernel.get_assembly()
