"""Thread groups, barriers and asynchronous work that a program writes by hand, on each back end that has them."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from examples.warp_roles import check_gemm_with_roles, gemm_with_roles
from tile_dsl import TileError

pytestmark = pytest.mark.backends("cpu", "emulator", "cuda")
HALF = T.float16


def operands(device, m=64, n=64, k=192):
    a, b = (torch.randint(-2, 3, shape, device=device).half() for shape in [(m, k), (k, n)])
    return a, b, a.float() @ b.float()


@pytest.mark.backends("emulator:sm_80", "cuda:sm_80")
def test_a_card_without_tma_runs_the_same_roles(device):
    a, b, expected = operands(device, 70, 72, 200)
    assert torch.equal(gemm_with_roles(70, 72, 200, 64, 64)(a, b), expected.half())


def test_a_producer_and_two_consumers(device):
    check_gemm_with_roles(device)


def test_roles_get_tma_wgmma_and_the_registers_that_they_need(monkeypatch):
    monkeypatch.setenv("TILE_TARGET", "cuda:sm_90a")
    kernel = gemm_with_roles(4096, 4096, 4096)
    assert kernel.remarks() == ()
    assert all(word in kernel.get_assembly() for word in ("wgmma.mma", "cp.async.bulk.tensor", "setmaxnreg.inc"))


def test_roles_take_iterations_in_one_loop_and_a_fragment_follows_its_role(device):
    @tile_dsl.jit
    def matmul(A: T.Tensor((64, 192), HALF), B: T.Tensor((192, 64), HALF)):
        C = T.empty((64, 64), T.float32)
        with T.Kernel(1, threads=256):
            a, b, c = T.alloc_shared((64, 64), HALF), T.alloc_shared((64, 64), HALF), T.alloc_fragment((64, 64))
            ready, done = T.alloc_barrier(arrive_count=128), T.alloc_barrier(arrive_count=128)
            T.clear(c)
            for step in T.Pipelined(3, num_stages=0):
                with T.ws(0):
                    T.barrier_wait(done, step + 1)
                    T.tma_copy(A[0, step * 64], a, barrier=ready)
                    T.copy(B[step * 64, 0], b)
                    T.barrier_arrive(ready)
                with T.ws(1):
                    T.mbarrier_wait_parity(mbarrier=ready, parity=step % 2)
                    T.gemm(a, b, c)
                    T.mbarrier_arrive(done)
            T.copy(c, C)
        return C

    a, b, expected = operands(device)
    assert torch.equal(matmul(a, b), expected)


@pytest.mark.parametrize("stages", [0, 2])
def test_without_barriers_of_their_own_roles_are_ordered_like_statements(device, stages):
    @tile_dsl.jit
    def halves(A: T.Tensor((64, 192), HALF), B: T.Tensor((192, 128), HALF)):
        C, Greatest = T.empty((64, 128), T.float32), T.empty((64,), T.float32)
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((64, 64), HALF), T.alloc_shared((2, 64, 64), HALF)
            sums = [T.alloc_fragment((64, 64)) for _ in range(2)]
            gathered, greatest = T.alloc_shared((64, 128)), T.alloc_fragment((64,))
            group = T.get_thread_binding() // 128
            for step in T.Pipelined(3, num_stages=stages):
                T.copy(A[0, step * 64], a)
                for number, own in enumerate(sums):
                    with T.ws(number):
                        T.copy(B[step * 64, group * 64], b[group, :, :])
                        T.gemm(a, b[group, :, :], own, clear_accum=step == 0)
            T.copy(sums[0], gathered[:, :64])
            T.copy(sums[1], gathered[:, 64:])
            if 32 <= T.get_thread_binding() < 96:
                T.reduce_max(gathered, greatest, dim=1)
                T.copy(greatest, Greatest)
            T.copy(gathered, C)
        return C, Greatest

    a, b, expected = operands(device, n=128)
    c, greatest = halves(a, b)
    assert torch.equal(c, expected) and torch.equal(greatest, expected.amax(1))


def test_one_thread_loads_and_matmuls_stay_in_flight(device):
    @tile_dsl.jit
    def matmul(A: T.Tensor((64, 320), HALF), B: T.Tensor((320, 64), HALF)):
        C = T.empty((64, 64), T.float32)
        with T.Kernel(1, threads=160):
            a, b, c = T.alloc_shared((3, 64, 64), HALF), T.alloc_shared((192, 64), HALF), T.alloc_fragment((64, 64))
            full, empty = T.alloc_barrier([1, 1, 1]), T.alloc_barrier([1, 1, 1])
            thread, stage = T.get_thread_binding(), T.alloc_var(T.int32)
            if thread == 128:
                for step in range(5):
                    T.barrier_wait(empty[stage], step // 3 + 1)
                    T.tma_copy(A[0, step * 64], a[stage, :, :], barrier=full[stage])
                    T.tma_copy(B[step * 64, 0], b[stage * 64 : stage * 64 + 64, :], barrier=full[stage])
                    T.barrier_arrive(full[stage])
                    stage = (stage + 1) % 3
            elif thread < 128:
                T.clear(c)
                for step in range(5):
                    T.barrier_wait(full[stage], step // 3)
                    T.wgmma_gemm(a[stage, :, :], b[stage * 64 : stage * 64 + 64, :], c)
                    T.wait_wgmma(1)
                    if thread == 0 and step > 0:
                        T.barrier_arrive(empty[(stage + 2) % 3])
                    stage = (stage + 1) % 3
                T.wait_wgmma(0)
                T.copy(c, C)
        return C

    a, b, expected = operands(device, k=320)
    assert torch.equal(matmul(a, b), expected)


def test_a_producer_gathers_rows_by_its_own_copies(device):
    @tile_dsl.jit
    def gathered_matmul(A: T.Tensor((64, 64), HALF), Rows: T.Tensor((100, 64), HALF), Picks: T.Tensor((128,), T.int32)):
        C = T.empty((64, 128), T.float32)
        with T.Kernel(1, threads=256):
            a, rows, c = T.alloc_shared((64, 64), HALF), T.alloc_shared((64, 64), HALF), T.alloc_fragment((64, 64))
            ready, free = T.alloc_barrier(128), T.alloc_barrier(128)
            lane = T.get_thread_binding() - 128
            T.copy(A, a)
            with T.ws(1):
                for step in range(2):
                    T.barrier_wait(free, step + 1)
                    for part in range(4):
                        row, column = part * 16 + lane // 8, lane % 8 * 8
                        pick = Picks[step * 64 + row]
                        source = T.access_ptr(Rows[pick, column], "r", 8)
                        T.ptx_cp_async(T.access_ptr(rows[row, column], "w", 8), source, 8, predicate=pick != 7)
                    T.cp_async_barrier_noinc(ready)
            with T.ws(0):
                for step in range(2):
                    T.barrier_wait(ready, step)
                    T.gemm(a, rows, c, transpose_B=True, clear_accum=True)
                    T.barrier_arrive(free)
                    T.copy(c, C[0, step * 64])
        return C

    a, rows = (torch.randint(-2, 3, (count, 64), device=device).half() for count in (64, 100))
    picks = (torch.randperm(128, device=device) - 3).int()
    wanted = ((picks >= 0) & (picks < 100) & (picks != 7))[:, None]
    expected = a.float() @ (rows[picks.clamp(0, 99)] * wanted).float().T
    assert torch.equal(gathered_matmul(a, rows, picks), expected)


@pytest.mark.parametrize("shift", [0, 1])
def test_groups_of_copies_land_in_order_whether_or_not_they_are_aligned(device, shift):
    @tile_dsl.jit
    def reversed_rows(X: T.Tensor((2, 132), T.float32)):
        Y = T.empty((2, 128), T.float32)
        with T.Kernel(1, threads=32):
            rows, thread = T.alloc_shared((2, 128)), T.get_thread_binding()
            for row in [0, 1]:
                source = T.access_ptr(X[row, thread * 4 + shift], "r")
                T.ptx_cp_async(T.access_ptr(rows[row, thread * 4], "w"), source, 4)
                T.ptx_commit_group()
            for row in [0, 1]:
                T.ptx_wait_group(1 - row)
                for column in T.Parallel(128):
                    Y[row, column] = rows[row, 127 - column]
        return Y

    x = torch.randn(2, 132, device=device)
    assert torch.equal(reversed_rows(x), x[:, shift : shift + 128].flip(1))


def test_named_barriers_pass_a_tile_between_warps(device):
    @tile_dsl.jit
    def sums(X: T.Tensor((3, 32), T.float32)):
        Y = T.empty((32,), T.float32)
        with T.Kernel(1, threads=96):
            row, total, thread = T.alloc_shared((32,)), T.alloc_var(T.float32), T.get_thread_binding()
            if thread < 32:
                for _ in range(3):
                    T.sync_threads(1, 64)
                    total += row[31 - thread]
                    T.sync_threads(2, 64)
                Y[thread] = total
            elif thread >= 64:
                for step in range(3):
                    row[thread - 64] = X[step, thread - 64]
                    T.named_barrier_arrive(1, 64)
                    T.sync_threads(2, 64)
        return Y

    x = torch.randint(-9, 9, (3, 32), device=device).float()
    assert torch.equal(sums(x), x.sum(0).flip(0))


def test_threads_of_one_warp_wait_for_each_other(device):
    @tile_dsl.jit
    def relay(X: T.Tensor((8,), T.int32)):
        Y = T.empty((8,), T.int32)
        with T.Kernel(1, threads=32):
            box, posted, thread = T.alloc_shared((8,), T.int32), T.alloc_barrier(8), T.get_thread_binding()
            if thread < 8:
                T.barrier_wait(posted, 0)
                Y[thread] = box[thread]
            elif thread < 16:
                box[15 - thread] = X[thread - 8]
                T.barrier_arrive(posted)
        return Y

    x = torch.arange(8, dtype=torch.int32, device=device)
    assert torch.equal(relay(x), x.flip(0))


@pytest.mark.backends("cpu", "emulator")
def test_a_wait_that_can_never_end_is_reported_at_its_line(device):
    @tile_dsl.jit
    def stuck(Y: T.Tensor((1,), T.int32)):
        with T.Kernel(1, threads=256):
            ready = T.alloc_barrier(256)
            with T.ws(0):
                T.barrier_arrive(ready)
            with T.ws(1):
                T.barrier_wait(ready, 0)
                Y[0] = 1

    with pytest.raises(TileError, match=r"(?s)deadlock.*T\.barrier_wait\(ready, 0\)"):
        stuck(torch.zeros(1, dtype=torch.int32))


@pytest.mark.backends("emulator")
def test_a_tile_read_before_it_has_landed_is_reported(device):
    @tile_dsl.jit
    def early(X: T.Tensor((64, 64), HALF), Y: T.Tensor((64, 64), HALF)):
        with T.Kernel(1, threads=256):
            tile, ready = T.alloc_shared((64, 64), HALF), T.alloc_barrier(128)
            with T.ws(0):
                T.tma_copy(X, tile, barrier=ready)
                T.barrier_arrive(ready)
            with T.ws(1):
                T.barrier_wait(ready, 1)
                for i, j in T.Parallel(64, 64):
                    Y[i, j] = tile[i, j] + 1

    with pytest.raises(TileError, match="`tile`"):
        early(*torch.zeros(2, 64, 64, dtype=torch.float16))


def test_every_group_reads_what_the_block_worked_out_element_by_element(device):
    @T.prim_func
    def program(X: T.Tensor((4, 64)), Y: T.Tensor((3, 64))):
        with T.Kernel(1, threads=96):
            total = T.alloc_fragment((2,))
            T.clear(total)
            for row in T.serial(4):
                total[row % 2] += X[row, 0]
            for j in T.Parallel(64):
                Y[0, j] = X[0, j] * total[0]
            if T.get_thread_binding() < 32:
                if total[0] > 0:
                    for j in T.Parallel(64):
                        Y[1, j] = total[j % 2]
            else:
                for j in T.Parallel(64):
                    Y[2, j] = X[2, j] + total[1]

    x, y = torch.arange(256.0, device=device).view(4, 64), torch.zeros(3, 64, device=device)
    tile_dsl.compile(program)(x, y)
    total = x[:2, 0] + x[2:, 0]
    assert torch.equal(y, torch.stack([x[0] * total[0], total.repeat(32), x[2] + total[1]]))


def shared_fragment(Y):
    held = T.alloc_fragment((128,))
    with T.ws(0):
        T.clear(held)
    with T.ws(1):
        T.copy(held, Y)


def missing_group(Y):
    with T.ws(2):
        T.clear(Y)


MISUSES = {
    "in the registers of threads 0 to 127": shared_fragment,
    "adjacent groups": missing_group,
    "holds 2 barriers": lambda Y: T.barrier_arrive(T.alloc_barrier([1, 1])),
    "no barrier 2 among 2": lambda Y: T.alloc_barrier([1, 1])[2],
    "needs a barrier": lambda Y: T.tma_copy(Y, T.alloc_shared((128,))),
    "no barrier 1 for 48": lambda Y: T.sync_threads(1, 48),
    "not 4, 8 or 16 bytes": lambda Y: T.ptx_cp_async(T.address_of(T.alloc_shared((8,))[0]), T.address_of(Y[0]), 3),
    "has no address": lambda Y: T.access_ptr(T.alloc_fragment((128,))),
}


@pytest.mark.parametrize("message", MISUSES)
def test_what_cannot_be_right_is_refused(message):
    misuse = MISUSES[message]

    with pytest.raises(TileError, match=message):

        @T.prim_func
        def program(Y: T.Tensor((128,))):
            with T.Kernel(1, threads=256):
                misuse(Y)

        tile_dsl.compile(program)


def test_triton_refuses_roles_at_their_line(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TILE_TARGET", "hip:gfx942")
    with pytest.raises(TileError, match=r"(?s)Triton has no barriers between thread groups.*T\.alloc_barrier"):
        gemm_with_roles(128, 256, 64).get_kernel_source()


@pytest.mark.backends("cpu")
def test_a_wait_that_the_first_iteration_skips_still_leaves_a_matmul_in_flight(device):
    @T.prim_func
    def program(A: T.Tensor((2, 64, 64), HALF), C: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            a, c, done = T.alloc_shared((2, 64, 64), HALF), T.alloc_fragment((64, 64)), T.alloc_barrier(128)
            T.copy(A, a)
            T.clear(c)
            for step in range(6):
                T.wgmma_gemm(a[0, :, :], a[step % 2, :, :], c)
                if step > 0:
                    T.wait_wgmma(1)
                    T.barrier_arrive(done)
            T.copy(c, C)

    assert "wgmma_wait<1>" in tile_dsl.compile(program, target="cuda:sm_90a").get_kernel_source()


@pytest.mark.backends("cpu")
def test_a_thread_groups_threads_cannot_store_their_own_values_in_its_tile(device):
    def compiled(span):
        @T.prim_func
        def program(X: T.Tensor((256,)), Y: T.Tensor((2,))):
            with T.Kernel(1, threads=256):
                thread, held = T.get_thread_binding(), T.alloc_fragment((2,))
                if thread >= 128:
                    T.clear(held)
                    held[0] = X[thread // span]
                    T.copy(held, Y)

        return tile_dsl.compile(program, out_idx=[1])

    assert compiled(span=128)(torch.arange(256.0)).tolist() == [1, 0]
    with pytest.raises(TileError, match=r"different values to `held\[0\]`") as caught:
        compiled(span=1)
    assert "held[0] = X" in caught.value.location.excerpt()


def test_a_barrier_inside_a_role_orders_nothing_for_the_rest_of_the_block(device):
    @tile_dsl.jit
    def kernel(X: T.Tensor((256,), T.float32)):
        Y, Z = T.empty((256,), T.float32), T.empty((256,), T.float32)
        with T.Kernel(1, threads=256):
            first, second = T.alloc_shared((256,), T.float32), T.alloc_shared((256,), T.float32)
            with T.ws(0):
                T.copy(X, first)
                T.copy(X, second)
                for i in T.Parallel(256):
                    Y[i] = second[255 - i]
            for i in T.Parallel(256):
                Z[i] = first[255 - i]
        return Y, Z

    x = torch.arange(256.0, device=device)
    assert all(torch.equal(result, x.flip(0)) for result in kernel(x))


def test_a_role_pipelines_a_strided_tile_with_its_own_threads(device):
    @tile_dsl.jit
    def kernel(X: T.StridedTensor((3, 384), (768, 2), T.float32)):
        Y = T.empty((384,), T.float32)
        with T.Kernel(1, threads=256):
            tile, total = T.alloc_shared((384,), T.float32), T.alloc_fragment((384,), T.float32)
            if T.get_thread_binding() < 64:
                T.clear(total)
                for k in T.Pipelined(3, num_stages=2):
                    T.copy(X[k, 0:384], tile)
                    for i in T.Parallel(384):
                        total[i] += tile[i]
                T.copy(total, Y)
        return Y

    x = torch.arange(3 * 768.0, device=device).view(3, 768)[:, ::2]
    assert torch.equal(kernel(x), x.sum(0))
