"""A small program for each row of the manual's table of constructs.

To add a row, write its line in docs/language.md and a function here. The function takes `X`, a 32 x 32 float32 tensor
of small integers, and `Y`, float32 zeros in the shape of the expected result. With a third parameter it also gets a
table that holds the address of `X`.
"""

import inspect
from dataclasses import dataclass

import torch

import tile_dsl
import tile_dsl.language as T


@dataclass(frozen=True)
class Row:
    program: object
    expected: object
    parameters: int


ROWS = {}


def row(label, expected):
    def register(function):
        ROWS[label] = Row(T.macro(function), expected, len(inspect.signature(function).parameters))

    return register


@row("`T.copy`, `T.fill`, `T.Parallel`, `T.transpose`", lambda x: x.T + 1)
def copies(X, Y):
    with T.Kernel(1, threads=64):
        tile, ones = T.alloc_shared((32, 32)), T.alloc_buffer((32,), scope="local.fragment")
        T.transpose(X, tile)
        T.transpose(tile, Y)
        T.copy(Y, tile)
        T.transpose(tile, tile)
        T.fill(ones, 1)
        for i, j in T.Parallel(32, 32):
            Y[i, j] = tile[i, j] + ones[i]


@row("`T.gemm` in `T.Pipelined`", lambda x: x @ x)
def products(X, Y):
    with T.Kernel(1, threads=32):
        a, b, c = T.alloc_shared((32, 16), T.half), T.alloc_shared((16, 32), T.half), T.alloc_fragment((32, 32))
        T.annotate_layout({a: tile_dsl.layout.make_swizzled_layout(a)})
        T.clear(c)
        for k in T.Pipelined(2, order=[0, 1, 2], stage=[0, 0, 1]):
            T.copy(X[0, k * 16], a)
            T.copy(X[k * 16, 0], b)
            T.gemm(a, b, c)
        T.copy(c, Y)


@row("`T.Persistent`, `T.use_swizzle`", lambda x: x[:3, :5])
def persistent(X, Y):
    with T.Kernel(4, threads=32) as block:
        T.use_swizzle(2)
        for i, j in T.Persistent([3, 5], 4, block, group_size=2):
            Y[i, j] += X[i, j]


@row("Reductions, `T.any_of`, `T.all_of`", lambda x: x.amax(1) + (x[0, :2] != 0).all() + 2 * (x[1] != 0).any())
def reductions(X, Y):
    with T.Kernel(1, threads=32):
        x, top = T.alloc_fragment((32, 32)), T.alloc_fragment((32,))
        T.copy(X, x)
        T.reduce_max(x, top)
        found = T.all_of(X[0, 0:2]) + 2 * T.any_of(X[1, :])
        for i in T.Parallel(32):
            Y[i] = top[i] + found


@row("`T.cumsum`, `T.cummax`", lambda x: x.cumsum(0).view(4, 256).flip(1).cumsum(1).flip(1).cummax(0)[0])
def scans(X, Y):
    with T.Kernel(1, threads=64):
        x = T.alloc_shared((32, 32))
        lines = T.reshape(x, (4, 256))
        T.copy(X, x)
        T.cumsum(x)
        T.cumsum(lines, dim=1, reverse=True)
        T.cummax(lines)
        T.copy(lines, Y)


@row("`T.alloc_reducer`", lambda x: 5 + x.sum(1) + x.view(16, 64).sum(1).repeat_interleave(2) * (torch.arange(32) % 2))
def reducers(X, Y):
    with T.Kernel(1, threads=64):
        total = T.alloc_reducer(32, T.float32, replication="all")
        T.fill(total, 5)
        for k in range(2):
            for i, j in T.Parallel(32, 16):
                total[i] += X[i, k * 16 + j]
        for i, j in T.Parallel(32, 32):
            T.reducer_update(total[i | 1], X[i, j])
        T.finalize_reducer(total, Y)


@row("Atomics, `T.atomic_addx4`, memory orders", lambda x: x.sum(0) + (torch.arange(32) == 3) * 32)
def atomics(X, Y):
    with T.Kernel(32, threads=32) as block:
        for j in T.Parallel(8):
            T.atomic_addx4(Y[j * 4], X[block, j * 4])
        if T.get_thread_binding() == 0:
            T.atomic_add(Y[3], 1, memory_order="release")


@row("`T.reshape`, `T.view` and `data=` on tensors", lambda x: x.T.contiguous().view(torch.int16).flip(1).view(x.dtype))
def tensor_views(X, Y):
    with T.Kernel(1, threads=64):
        T.copy(T.view(X, strides=(1, 32)), Y)
        halves, tile = T.Tensor((32, 64), T.int16, Y.data), T.alloc_shared((32, 64), T.int16)
        T.copy(halves, tile)
        for i, j in T.Parallel(32, 64):
            halves[i, j] = tile[i, 63 - j]


@row("Views of tiles and local buffers", lambda x: x.view(32, 4, 8).amax(2) + x.view(torch.uint8)[0, 7] + x[0, 2])
def tile_views(X, Y):
    with T.Kernel(1, threads=64):
        x, top, own = T.alloc_fragment((32, 32)), T.alloc_fragment((32, 4)), T.alloc_local((4,))
        T.copy(X, x)
        T.copy(X[0, 0], own)
        T.reduce_max(T.reshape(x, (32, 4, 8)), top)
        for i, j in T.Parallel(32, 4):
            Y[i, j] = top[i, j] + T.view(own, (16,), T.uint8)[7] + T.reshape(own, (2, 2))[1, 0]


@row("`T.make_tensor` at an address", lambda x: torch.cat([x.view(64, 16)[:5], torch.zeros(3, 16)]))
def addresses(X, Y, Table):
    with T.Kernel(1, threads=32):
        T.copy(T.make_tensor(Table[0], (5, 16))[0, 0], Y)


@row("`T.annotate_layout` on a tensor", lambda x: x.view(4, 8, 16, 2).permute(0, 2, 3, 1).reshape(32, 32))
def layouts(X, Y):
    with T.Kernel(1, threads=64):
        T.atomic_add(Y, X)
        T.annotate_layout({Y: T.Layout(Y.shape, lambda i, j: [i // 8, j // 2, j % 2, i % 8])})


def _windows(x):
    planes = torch.nn.functional.unfold(x.view(2, 8, 8, 8).permute(0, 3, 1, 2), 3, padding=1, stride=2)
    return planes.view(2, 8, 9, 16).permute(0, 3, 2, 1).reshape(32, 72)


@row("`T.im2col`", _windows)
def patches(X, Y):
    with T.Kernel(2, threads=32) as block:
        tile = T.alloc_shared((16, 16))
        for k in range(5):
            T.im2col(T.reshape(X, (2, 8, 8, 8)), tile, block, k, 3, 2, 1, 1)
            T.copy(tile, Y[block * 16, k * 16])


@row("`T.thread_binding`, `T.vectorized`, `T.sync_threads`", lambda x: x[:24].flip(0) * 2)
def threads(X, Y):
    with T.Kernel(1, threads=(4, 32)):
        tile, own = T.alloc_shared((32, 32)), T.alloc_local((8,))
        x = T.thread_binding(0, 4, thread="threadIdx.x")
        for k in T.vectorized(8):
            column = x * 8 + k
            tile[T.get_thread_binding(1), column] = X[T.get_thread_binding(1), column] * 2
        T.sync_threads()
        for y in T.thread_binding(24, thread="threadIdx.y"):
            T.copy(tile[23 - y, x * 8], own)
            T.copy(own, Y[y, x * 8])


@row(
    "`T.dp4a`, bit operations", lambda x: (((x[:, :4] * x[:, 4:8]).sum(1).int() << 2) ^ 5).div(3, rounding_mode="trunc")
)
def integers(X, Y):
    with T.Kernel(1, threads=32):
        own, total = T.alloc_local((8,), T.int8), T.alloc_local((1,), T.int32)
        T.copy(X[T.get_lane_idx(), 0], own)
        T.clear(total)
        T.dp4a(own[0], own[4], total[0])
        Y[T.get_lane_idx()] = T.truncdiv(T.bitwise_xor(T.shift_left(total[0], 2), 5), 3)


@row("8-bit floats, 4-bit types", lambda x: (x * 3).to(torch.float8_e4m3fn).float() + (x.view(torch.uint8)[0, 3] >> 4))
def narrow_types(X, Y):
    with T.Kernel(1, threads=64):
        for i, j in T.Parallel(32, 32):
            Y[i, j] = T.cast(X[i, j] * 3, T.fp8.determine_fp8_type()) * 1.0 + T.view(X, (32, 256), T.uint4)[0, 7]


# Philox 4x32-10 of zeros, from the known answers that its authors publish.
@row("`T.rng_init`, `T.rng_rand`", lambda x: torch.tensor([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]) >> 8)
def streams(X, Y):
    with T.Kernel(1, threads=32):
        T.rng_init(0)
        first = T.rng_rand()
        for i in T.Parallel(64):
            drawn = T.rng_rand() >> 8
            if i < 2:
                Y[i + 1] = drawn
        last = T.rng_rand()
        if T.get_thread_binding() == 0:
            Y[0], Y[3] = first >> 8, last >> 8


@row("Short vectors", lambda x: x[:, :2].abs())
def short_vectors(X, Y):
    with T.Kernel(1, threads=32):
        Y[T.get_lane_idx(), 0:2] = T.abs2(X[T.get_lane_idx(), 0:2])


@row("`T.scan`, `T.reduce`, `T.sort`, `T.topk`", lambda x: x[0].cumsum(0).sort().values)
def ordered(X, Y):
    with T.Kernel(1, threads=32):
        line = T.alloc_fragment((32,))
        T.copy(X[0, :], line)
        T.scan(line, line, lambda a, b: a + b)
        T.sort(line)
        T.copy(line, Y)


@row("`T.sync_grid`, `T.cluster_sync`", lambda x: x[:2].flip(0))
def grid_barrier(X, Y):
    Passed = T.alloc_global((2, 32))
    with T.ClusterKernel(2, threads=32, cluster_dims=2) as block:
        T.copy(X[block, :], Passed[block, :])
        T.sync_grid()
        T.cluster_sync()
        T.copy(Passed[1 - block, :], Y[block, :])


@row("`T.ws`, tile operations in a range of threads", lambda x: x + 1)
def roles(X, Y):
    with T.Kernel(1, threads=160):
        tile = T.alloc_shared((32, 32))
        with T.ws(0):
            T.copy(X, tile)
        if T.get_thread_binding() >= 128:
            for i, j in T.Parallel(32, 32):
                Y[i, j] = tile[i, j] + 1


@row("`T.alloc_barrier`, `T.tma_copy`, `T.cp_async_barrier_noinc`", lambda x: x + x[0, :].view(32, 1))
def barriers(X, Y):
    with T.Kernel(1, threads=32):
        tile, line, ready = T.alloc_shared((32, 32)), T.alloc_shared((32,)), T.alloc_barrier(64)
        lane = T.get_lane_idx()
        T.tma_copy(X, tile, barrier=ready)
        T.barrier_arrive(ready)
        T.ptx_cp_async(T.access_ptr(line[lane], "w"), T.access_ptr(X[0, lane], "r"), 1)
        T.cp_async_barrier_noinc(ready)
        T.barrier_wait(ready, 0)
        for i, j in T.Parallel(32, 32):
            Y[i, j] = tile[i, j] + line[i]


@row("Named barriers", lambda x: x[0].flip(0))
def named_barriers(X, Y):
    with T.Kernel(1, threads=64):
        line, thread = T.alloc_shared((32,)), T.get_thread_binding()
        if thread < 32:
            line[thread] = X[0, thread]
            T.named_barrier_arrive(3, 64)
        else:
            T.sync_threads(3, 64)
            Y[thread - 32] = line[63 - thread]


@row("Warp shuffles and votes", lambda x: x[0].flip(0))
def shuffles(X, Y):
    with T.Kernel(1, threads=32):
        Y[T.get_lane_idx()] = T.shfl_xor(X[0, T.get_lane_idx()], 31)


@row("`T.wgmma_gemm`, `T.ptx_cp_async` in groups", lambda x: x @ x + x[1].view(32, 1))
def asynchronous(X, Y):
    with T.Kernel(1, threads=32):
        tile, line, c = T.alloc_shared((32, 32), T.half), T.alloc_shared((32,)), T.alloc_fragment((32, 32))
        T.ptx_cp_async(T.access_ptr(line[T.get_lane_idx()], "w"), T.access_ptr(X[1, T.get_lane_idx()], "r"), 1)
        T.ptx_commit_group()
        T.copy(X, tile)
        T.wgmma_gemm(tile, tile, c, clear_accum=True)
        T.wait_wgmma(0)
        T.ptx_wait_group(0)
        for i, j in T.Parallel(32, 32):
            Y[i, j] = c[i, j] + line[i]


@row("`T.import_source`, `T.call_extern`", lambda x: x[0] * 2)
def imported(X, Y):
    with T.Kernel(1, threads=32):
        T.import_source("__device__ float twice(float x) { return x + x; }")
        for i in T.Parallel(32):
            Y[i] = T.call_extern(T.float32, "twice", X[0, i])
