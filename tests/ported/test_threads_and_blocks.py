"""What threads and blocks do together: reductions, votes, atomics, barriers and tensor cores by hand."""

import pytest
import torch
from tile_dsl.cuda.intrinsics.macro.mma_macro_generator import TensorCoreIntrinEmitter

import tile_dsl
import tile_dsl.language as T

NOT_TRITON = pytest.mark.backends("cpu", "emulator", "cuda:sm_90a")


@NOT_TRITON
@pytest.mark.parametrize("shape", [(64, 2), (4, 24)])
def test_allreduce_along_each_axis_and_votes(device, shape):
    @tile_dsl.jit
    def kernel(X: T.Tensor(shape, T.int32)):
        Y = T.empty((3, *shape), T.int32)
        with T.Kernel(1, threads=shape):
            x, y, result = T.get_thread_binding(0), T.get_thread_binding(1), T.alloc_local((1,), T.int32)
            for row, axis in enumerate((x, y)):
                with T.attr(T.comm_reducer(lambda a, b: a + b, [T.int32(0)]), "reduce_scope", 0):
                    T.evaluate(T.tvm_thread_allreduce(T.uint32(1), X[x, y], x != 1, result[0], axis, dtype="handle"))
                Y[row, x, y] = result[0]
            Y[2, x, y] = T.syncthreads_count(X[x, y] > 4) * 4 + T.syncthreads_or(x == 2) * 2 + T.syncthreads_and(x > 0)
        return Y

    x = torch.randint(0, 9, shape, dtype=torch.int32, device=device)
    kept = x * (torch.arange(shape[0], device=device) != 1)[:, None]
    expected = torch.broadcast_tensors(kept.sum(0, keepdim=True), kept.sum(1, keepdim=True), (x > 4).sum() * 4 + 2)
    assert torch.equal(kernel(x), torch.stack(expected).int())


@tile_dsl.jit
def claims(Keys: T.Tensor((128,), T.int32), Table: T.Tensor((8,), T.int32), Flags: T.Tensor((3,), T.int32)):
    Seen = T.empty((128,), T.int32)
    with T.Kernel(2, threads=32) as block:
        for i in T.Parallel(64):
            own = block * 64 + i
            Seen[own] = T.atomic_cas(Table[Keys[own]], -1, own)
            T.atomic_or(Flags[0], 1 << Keys[own])
            T.atomic_xor(Flags[1], own * own)
            if own == 70:
                T.atomic_store(Flags[2], 9)
    return Seen


def test_one_claim_wins_each_slot(device):
    keys, parity = torch.randint(0, 7, (128,), dtype=torch.int32, device=device), 0
    table, flags = torch.full_like(keys[:8], -1), torch.zeros_like(keys[:3])
    seen = claims(keys, table, flags)
    is_winner = table[keys] == torch.arange(128, device=device)
    assert is_winner.sum() == 7 and torch.equal(seen, torch.where(is_winner, -1, table[keys]))
    for own in range(128):
        parity ^= own * own
    assert flags.tolist() == [127, parity, 9] and table[7] == -1


@tile_dsl.jit
def passed_on(X, rounds: int):
    N = T.dynamic("N")
    X: T.Tensor((2, N, 64), T.float32)
    with T.Kernel(N, threads=64) as block:
        own = T.alloc_fragment((64,), T.float32)
        for turn in range(rounds):
            T.copy(X[turn % 2, (block + 1) % N, :], own)
            for i in T.Parallel(64):
                X[1 - turn % 2, block, i] = own[i] + 1
            T.sync_grid()


@NOT_TRITON
def test_blocks_see_each_other_after_a_grid_barrier(device):
    blocks, rounds = (100, 200) if device == "cuda" else (5, 4)
    x = torch.randint(0, 99, (2, blocks, 64), device=device).float()
    expected = x[0].roll(-rounds, 0) + rounds
    passed_on(x, rounds)
    assert torch.equal(x[0], expected)


@pytest.mark.backends("cuda")
def test_a_grid_that_cannot_run_at_once_is_refused(device):
    with pytest.raises(tile_dsl.TileError, match="blocks that meet at T.sync_grid"):
        passed_on(torch.zeros(2, 50000, 64, device=device), 1)


@NOT_TRITON
def test_clusters(device):
    @tile_dsl.jit
    def kernel(Y):
        N = T.dynamic("N")
        Y: T.Tensor((2, 6, N), T.int32)
        with T.ClusterKernel(N, 6, threads=32, cluster_dims=(2, 3)) as (x, y):
            Y[0, y, x] = T.block_rank_in_cluster() + 10 * T.get_cluster_id(0)
            T.cluster_sync()
            Y[1, y, x] = Y[0, y // 3 * 3 + (y + 1) % 3, x ^ 1]

    width = 4000 if device == "cuda" else 4
    kernel(found := torch.zeros(2, 6, width, dtype=torch.int32, device=device))
    y, x = torch.arange(6, device=device)[:, None], torch.arange(width, device=device)
    assert torch.equal(found[1], ((y + 1) % 3 * 2 + (x ^ 1) % 2 + x // 2 * 10).int())


@NOT_TRITON
@pytest.mark.parametrize(("dtype", "total", "transposed"), [("float16", "float32", False), ("int8", "int32", True)])
def test_a_matmul_by_hand(device, dtype, total, transposed):
    warps = TensorCoreIntrinEmitter(dtype, dtype, total, transposed, transposed, 2, 1, 16, 32, chunk=32)

    @tile_dsl.jit
    def kernel(A: T.Tensor((32, 32), dtype), B: T.Tensor((32, 32), dtype)):
        C = T.empty((32, 32), total)
        with T.Kernel(1, threads=64):
            a, b = T.alloc_local(warps.local_size_a, dtype), T.alloc_local(2 * warps.local_size_b, dtype)
            c = T.alloc_local(16, total)
            T.clear(c)
            for step in range(32 // warps.micro_size_k):
                warps.ldmatrix_a(a, A, step)
                warps.ldmatrix_b(b, B, step)
                warps.mma(a, b, c)
            warps.stmatrix(c, C)
        return C

    a, b = torch.randint(-5, 5, (2, 32, 32)).float()
    found = kernel(*(each.to(device, getattr(torch, dtype)) for each in (a, b)))
    assert torch.equal(found.cpu().float(), a.T @ b.T if transposed else a @ b)


def test_a_sparse_matmul(device):
    @tile_dsl.jit
    def kernel(A: T.Tensor((16, 16), T.half), E: T.Tensor((16, 2), T.int16), B: T.Tensor((32, 16), T.half)):
        C = T.empty((16, 16), T.float32)
        with T.Kernel(1, threads=32):
            a, e, b = (T.alloc_shared(each.shape, each.dtype) for each in (A, E, B))
            c = T.alloc_fragment((16, 16), T.float32)
            for tensor, tile in ((A, a), (E, e), (B, b)):
                T.copy(tensor, tile)
            T.gemm_sp(a, e, b, c, clear_accum=True)
            T.copy(c, C)
        return C

    kept, b = torch.randint(-5, 5, (16, 8, 2)).float(), torch.randint(-5, 5, (32, 16)).float()
    places = torch.rand(16, 8, 4).topk(2).indices.sort().values
    metadata = (places.view(16, 2, 8) << torch.arange(0, 16, 2)).sum(-1).to(device, torch.int16)
    dense = torch.zeros(16, 8, 4).scatter(2, places, kept).view(16, 32)
    assert torch.equal(kernel(kept.view(16, 16).half().to(device), metadata, b.half().to(device)).cpu(), dense @ b)


def test_a_nest_of_bound_loops_is_a_launch(device):
    rows = T.dynamic("rows")

    @T.prim_func
    def numbered(Out: T.Tensor((rows, 3, 2, 32), T.int32)):
        for by in T.thread_binding(3, thread="blockIdx.y"):
            for bx in T.thread_binding(rows, thread="blockIdx.x"):
                for ty in T.thread_binding(2, thread="threadIdx.y"):
                    for tx in T.thread_binding(32, thread="threadIdx.x"):
                        Out[bx, by, ty, tx] += ((bx * 3 + by) * 2 + ty) * 32 + tx

    out = torch.ones(5, 3, 2, 32, dtype=torch.int32, device=device)
    tile_dsl.compile(numbered)(out)
    assert out.flatten().tolist() == list(range(1, out.numel() + 1))
    assert isinstance(rows, T.Var) and not isinstance(rows + 1, T.Var)
    assert [numbered.buffer_map[param].dtype for param in numbered.params] == ["int32"]


def test_a_function_for_the_host_is_refused_when_it_is_compiled():
    @T.prim_func
    def on_the_host(X: T.Tensor((1,), T.int32)):
        X[0] = 1

    with pytest.raises(tile_dsl.ProgramError, match=r"(?s)outside any T.Kernel.*X\[0\] = 1"):
        tile_dsl.compile(on_the_host)


@tile_dsl.jit
def folded_in_place(X: T.Tensor((256,), T.int32)):
    Out = T.empty((128,), T.int32)
    with T.Kernel(1, threads=256):
        tile, thread = T.alloc_shared((256,), T.int32), T.get_thread_binding()
        tile[thread] = X[thread]
        if thread < 128:
            pair = tile[2 * thread] + tile[2 * thread + 1]
            tile[thread] = pair
        T.copy(tile[:128], Out)
    return Out


def test_whole_warps_in_a_branch_keep_the_order_of_statements(device):
    x = torch.randint(1000, (256,), dtype=torch.int32, device=device)
    for _ in range(200 if x.is_cuda else 1):
        assert torch.equal(folded_in_place(x), x.view(128, 2).sum(1, dtype=torch.int32))


@tile_dsl.jit
def places_of_two(X: T.Tensor((32, 4), T.int32)):
    Out = T.empty((32, 2), T.int32)
    with T.Kernel(1, threads=32):
        thread, places, count = T.get_thread_binding(), T.alloc_local((2,), T.uint8), T.alloc_var(T.int32)
        T.clear(places)
        for i in range(4):
            places[count] = T.if_then_else(X[thread, i] != 0, i, places[count])
            count += X[thread, i] != 0
        for i in range(2):
            X = places[i] + 0 * X[thread, i]
            Out[thread, i] = X
    return Out


def test_a_store_that_changes_nothing_may_be_past_the_end(device):
    places = torch.rand(32, 4).argsort(1)[:, :2].sort(1).values
    x = torch.zeros(32, 4, dtype=torch.int32).scatter(1, places, 7)
    assert places_of_two(x.to(device)).tolist() == places.tolist()


@tile_dsl.jit
def published(X: T.Tensor((64,), T.int32), waits_first: bool):
    Out = T.empty((2, 128), T.int32)
    with T.Kernel(1, threads=384):
        total, ready, thread = T.alloc_shared((1,), T.int32), T.alloc_barrier([128]), T.get_thread_binding()
        if thread < 128:
            T.barrier_arrive(ready[0])
            if thread == 0:
                total[0] = 0
                for i in range(64):
                    total[0] += X[i]
            T.sync_threads()
        elif thread < 256:
            if waits_first:
                T.barrier_wait(ready[0], 0)
            T.sync_threads()
            Out[0, thread - 128] = total[0]
        else:
            T.sync_threads()
            Out[1, thread - 256] = total[0]
    return Out


@pytest.mark.parametrize("waits_first", [False, True])
def test_a_barrier_in_every_thread_group_is_the_blocks(device, backend, waits_first):
    if backend == "triton":
        pytest.skip("Triton has no thread groups")
    for _ in range(200 if device == "cuda" else 1):
        x = torch.randint(1000, (64,), dtype=torch.int32, device=device)
        assert (published(x, waits_first) == x.sum()).all()


@NOT_TRITON
@pytest.mark.parametrize(
    ("name", "dtype", "depth"),
    [("fp16", "float16", 16), ("bf16", "bfloat16", 8), ("tf32", "float32", 8), ("int8", "int8", 16)],
)
def test_one_mma_instruction(device, name, dtype, depth):
    per_word, sums = 32 // T.dtype(dtype).bits, "int32" if name == "int8" else "float32"
    words = depth // per_word // 4

    @tile_dsl.jit
    def kernel(A: T.Tensor((16, depth), dtype), B: T.Tensor((depth, 8), dtype)):
        C = T.empty((16, 8), sums)
        with T.Kernel(1, threads=32):
            group, place = divmod(T.get_thread_binding(), 4)
            a, b, c = T.alloc_local(2 * words * per_word, dtype), T.alloc_local(16, dtype), T.alloc_local(8, sums)
            for word, i in T.grid(words, per_word):
                k = (word * 4 + place) * per_word + i
                b[8 + word * per_word + i] = B[k, group]
                for half in range(2):
                    a[(2 * word + half) * per_word + i] = A[group + 8 * half, k]
            T.fill(c, 1)
            T.ptx_mma(
                sums, f"m16n8k{depth}", "row", "col", name, name, sums, a.data, 0, b.data, 8, c.data, 4, T.bool(False)
            )
            for i in range(4):
                C[group + i // 2 * 8, 2 * place + i % 2] = c[4 + i]
        return C

    a, b = (torch.randint(-4, 5, shape).to(getattr(torch, dtype)) for shape in ((16, depth), (depth, 8)))
    assert torch.equal(kernel(a.to(device), b.to(device)).cpu().float(), a.float() @ b.float() + 1)


@NOT_TRITON
def test_each_half_of_a_block_meets_at_a_barrier_of_its_own(device):
    @tile_dsl.jit
    def kernel(X: T.Tensor((256,), T.int32)):
        Y = T.empty((256,), T.int32)
        with T.Kernel(1, threads=256):
            tile, thread = T.alloc_shared((256,), T.int32), T.get_thread_binding()
            tile[thread] = X[thread]
            T.sync_threads(thread // 128 + 1, 128)
            Y[thread] = tile[thread ^ 127]
        return Y

    x = torch.arange(256, dtype=torch.int32, device=device)
    for _ in range(200 if x.is_cuda else 1):
        assert torch.equal(kernel(x), x ^ 127)


@pytest.mark.parametrize("only_scales", [False, True])
def test_a_configuration_leaves_from_a_macro_and_has_an_empty_tile(device, only_scales):
    @T.macro
    def scale(X, Scales):
        codes, top = T.alloc_fragment((32, 8), T.float4_e2m1fn), T.alloc_fragment((32,), T.float32)
        T.copy(X, codes)
        T.reduce_absmax(codes, top, dim=1)
        for i in T.Parallel(32):
            Scales[i] = top[i] / float(T.max_value(T.float4_e2m1fn) * 0.5)
        if only_scales:
            T.thread_return()

    @tile_dsl.jit
    def kernel(X: T.Tensor((32, 8), T.float32), Y: T.Tensor((32, 8), T.float32)):
        Scales = T.empty((32,), T.float32)
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((0 if only_scales else 32, 8), T.float32)
            scale(X, Scales)
            T.copy(X, tile)
            T.copy(tile, Y)
        return Scales

    x = torch.tensor([-6, -3, -1.5, 0, 0.5, 1, 2, 4], device=device)[torch.randint(8, (32, 8))]
    y = torch.zeros_like(x)
    torch.testing.assert_close(kernel(x, y), x.abs().amax(1) / 3)
    assert torch.equal(y, x * (not only_scales))


@pytest.mark.parametrize("op", ["sum", "max"])
def test_a_reducer_that_a_serial_loop_indexes_needs_no_atomics(device, op):
    @tile_dsl.jit
    def kernel(X: T.Tensor((3, 8, 200), T.int32)):
        Rows, Planes = T.empty((3, 8), T.int32), T.empty((3,), T.int32)
        with T.Kernel(1, threads=64):
            rows, planes = T.alloc_reducer((3, 8), T.int32, op), T.alloc_reducer(3, T.int32, op)
            T.reducer_init(rows)
            T.reducer_init(planes)
            for step in T.serial(5):
                for plane in T.serial(3):
                    for i, j in T.Parallel(8, 40):
                        T.reducer_update(rows[plane, i], X[plane, i, step * 40 + j])
                        if i != 2:
                            T.reducer_update(planes[2 - plane], X[plane, i, step * 40 + j])
            T.finalize_reducer(rows, Rows)
            T.finalize_reducer(planes, Planes)
        return Rows, Planes

    x, fold = torch.randint(-999, 99, (3, 8, 200), dtype=torch.int32), torch.sum if op == "sum" else torch.amax
    rows, planes = kernel(x.to(device))
    assert rows.tolist() == fold(x, 2).tolist()
    assert planes.tolist() == fold(x[:, torch.arange(8) != 2], (1, 2)).flip(0).tolist()
    assert "atomic" not in tile_dsl.compile(kernel.get_tir(x), target="cuda:sm_90a").get_kernel_source()
