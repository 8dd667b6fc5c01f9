"""One GEMM for every back end and size, and kernels that differ only in the epilogue that they give it."""

from typing import Any, NamedTuple

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.rows import single
from tile_ops.kernels.tensors import strided
from tile_ops.kernels.tiles import SUM_ROWS, add_bias, add_residual, parts_at, rasterize, sum_parts, unswapped

_GROUP_ROWS = 16


class Stream(NamedTuple):
    """How blocks share the last wave (stream-K). The first `whole` tiles are each one block's work.

    The iterations of the others are laid end to end, `span` for each tile, and each block takes `share` of them.
    """

    whole: Any
    span: Any
    share: Any


class Corner(NamedTuple):
    """Where a tile starts."""

    top: Any
    left: Any
    matrix: Any


def _element(tensor, matrix, row, column, transposed=False):
    """An element of matrix number `matrix`. A tensor of rank 2 is every matrix of the batch."""
    place = (column, row) if transposed else (row, column)
    return tensor[(matrix, *place) if tensor.ndim == 3 else place]


@T.macro
def gemm(A, B, shape, epilogue, tile, transposed, workers, stream=None):
    """Multiplies A by B on `workers` persistent blocks, and calls `epilogue(c, top, left, matrix)` on each tile.

    `shape` is (matrices, M, N, K). `transposed` says for A and for B whether it is stored as its transpose.
    B may be a list of matrices, which stand side by side.
    """
    matrices, M, N, K = shape
    rows, columns, iterations = T.ceildiv(M, tile.m), T.ceildiv(N, tile.n), T.ceildiv(K, tile.k)
    tiles, is_batched = matrices * rows * columns, 3 in (A.ndim, _listed(B)[0].ndim)
    if tile.split_k:  # a block's part of a shared tile goes to the slot with the sum of their numbers
        Parts = T.alloc_global((workers + tiles - stream.whole, T.min(M, tile.m), tile.n), T.float32)

    with T.Kernel(workers, threads=tile.threads) as worker:
        own = T.ceildiv(T.max((stream.whole if tile.split_k else tiles) - worker, 0), workers)
        turns = own
        if tile.split_k:
            begin = worker * stream.share
            end = T.min(begin + stream.share, (tiles - stream.whole) * stream.span)
            turns = own + T.if_then_else(begin < end, (end - 1) // stream.span - begin // stream.span + 1, 0)
        for turn in T.serial(turns):
            number, first, last = worker + turn * workers, 0, iterations
            if tile.split_k:
                shared = begin // stream.span + turn - own
                number = T.if_then_else(turn < own, number, stream.whole + shared)
                first = T.if_then_else(turn < own, 0, T.max(begin - shared * stream.span, 0))
                last = T.if_then_else(turn < own, last, T.min(end - shared * stream.span, last))
            corner = _locate(number, rows, columns, tile, is_batched)
            mainloop = _dot_products if tile.lanes else tile_products
            c = mainloop(A, B, corner, first, last, tile, transposed)
            if tile.split_k and turn >= own:
                T.copy(c, Parts[worker + shared, 0, 0])
            else:
                epilogue(c, *corner)

    if tile.split_k:
        height = min(SUM_ROWS, tile.m)
        with T.Kernel(T.ceildiv(Parts.shape[1], height), tiles - stream.whole, threads=128) as (band, shared):
            total = T.alloc_fragment((height, tile.n), T.float32)
            first = shared * stream.span // stream.share
            count = ((shared + 1) * stream.span - 1) // stream.share - first + 1

            def part(number, i, j):
                return Parts[
                    T.if_then_else(number < count, first + shared + number, Parts.shape[0]), band * height + i, j
                ]

            sum_parts(total, count, part)
            top, left, matrix = _locate(stream.whole + shared, rows, columns, tile, is_batched)
            epilogue(total, top + band * height, left, matrix)


def _listed(B):
    return B if isinstance(B, list) else [B]


def _turns(B, left, first, last, transposed):
    """Each matrix of B, the tile's column in it, and where its mainloop stops: at once, if the tile is elsewhere."""
    if not isinstance(B, list):
        return [(B, left, last)]
    places = parts_at(left, [Part.shape[0 if transposed else 1] for Part in B])
    return [(Part, column, T.if_then_else(holds, last, first)) for Part, (holds, column) in zip(B, places, strict=True)]


@T.macro
def tile_products(A, B, corner, first, last, tile, transposed):
    """The mainloop: the sum of these iterations, for one tile."""
    (top, left, matrix), (transpose_a, transpose_b) = corner, transposed
    a = T.alloc_shared((tile.k, tile.m) if transpose_a else (tile.m, tile.k), A.dtype)
    b = T.alloc_shared((tile.n, tile.k) if transpose_b else (tile.k, tile.n), A.dtype)
    accumulator = T.alloc_fragment((tile.n, tile.m) if tile.swap else (tile.m, tile.n), T.float32)
    T.clear(accumulator)
    for Part, column, stop in _turns(B, left, first, last, transpose_b):
        for iteration in T.Pipelined(first, stop, num_stages=tile.stages):
            T.copy(_element(A, matrix, top, iteration * tile.k, transpose_a), a)
            T.copy(_element(Part, matrix, iteration * tile.k, column, transpose_b), b)
            if tile.swap:
                T.gemm(b, a, accumulator, transpose_A=not transpose_b, transpose_B=not transpose_a)
            else:
                T.gemm(a, b, accumulator, transpose_A=transpose_a, transpose_B=transpose_b)
    return unswapped(accumulator, tile)


@T.macro
def _dot_products(A, B, corner, first, last, tile, transposed):
    """The same for very few rows. Each element of B is used at once, so it need not pass through shared memory."""
    (top, left, matrix), (transpose_a, transpose_b) = corner, transposed
    rows = [T.alloc_fragment((tile.n, tile.lanes), T.float32) for _ in range(tile.m)]
    for parts in rows:
        T.clear(parts)
    for iteration in T.serial(first, last):
        for j, lane in T.Parallel(tile.n, tile.lanes):
            depths = [iteration * tile.k + step + lane for step in range(0, tile.k, tile.lanes)]
            column = [single(_element(B, matrix, k, left + j, transpose_b)) for k in depths]
            for i, parts in enumerate(rows):
                row = [single(_element(A, matrix, top + i, k, transpose_a)) for k in depths]
                parts[j, lane] += sum(x * y for x, y in zip(row, column, strict=True))
    c, total = T.alloc_shared((tile.m, tile.n), T.float32), T.alloc_fragment((tile.n,), T.float32)
    for i, parts in enumerate(rows):
        T.reduce_sum(parts, total, dim=1)
        T.copy(total, c[i, :])
    return c


@T.macro
def _locate(number, rows, columns, tile, is_batched):
    matrix = number // (rows * columns) if is_batched else 0
    row, column = rasterize(
        number % (rows * columns) if is_batched else number, rows, _GROUP_ROWS, _GROUP_ROWS * columns
    )
    top = row * tile.m
    left = column * tile.n
    return Corner(top, left, matrix)


def _shape(tensor, batch, rows, columns, transposed):
    matrix = (columns, rows) if transposed else (rows, columns)
    return (batch, *matrix) if tensor.ndim == 3 else matrix


@tile_dsl.jit(name="_fused_gemm")
def fused_gemm(
    A,
    B,
    Bias,
    Residual,
    workers: T.int32,
    whole: T.int32,
    span: T.int32,
    share: T.int32,
    tile,
    transposed,
    activation,
    keep_preactivation: bool,
):
    """C = activation(A @ B + Bias) + Residual, for matrices or, with no Residual, batches of them.

    Bias, Residual and the function `activation` may be None.
    """
    batch, M, N, K = T.dynamic("batch, M, N, K")
    dtype, is_batched = A.dtype, 3 in (A.ndim, B.ndim)
    A: strided("A", _shape(A, batch, M, K, transposed[0]), dtype)
    B: strided("B", _shape(B, batch, K, N, transposed[1]), dtype)
    Bias: T.Tensor((N,), dtype)
    Residual: T.Tensor((M, N), Residual.dtype)
    C = T.empty((batch, M, N) if is_batched else (M, N), dtype if Residual is None else Residual.dtype)
    if keep_preactivation:
        Preactivation = T.empty(C.shape, dtype)

    @T.macro
    def epilogue(c, top, left, matrix):
        add_bias(c, Bias, left)
        if keep_preactivation:
            T.copy(c, _element(Preactivation, matrix, top, left))
        if activation is not None:
            for i, j in T.Parallel(*c.shape):
                c[i, j] = activation(c[i, j])
        add_residual(c, Residual, top, left)
        T.copy(c, _element(C, matrix, top, left))

    shape = batch if is_batched else 1, M, N, K
    gemm(A, B, shape, epilogue, tile, transposed, workers, Stream(whole, span, share))
    return (C, Preactivation) if keep_preactivation else (C,)


@tile_dsl.jit(name="_accumulating_gemm", writes=["C"])
def accumulating_gemm(A, B, C, workers: T.int32, tile, transpose_a: bool):
    """C += A @ B. Each element is added to once, so the result repeats bit for bit."""
    M, N, K = T.dynamic("M, N, K")
    A: T.Tensor((K, M) if transpose_a else (M, K), A.dtype)
    B: T.Tensor((K, N), A.dtype)
    C: T.Tensor((M, N), C.dtype)

    @T.macro
    def epilogue(c, top, left, matrix):
        T.atomic_add(C[top, left], c)

    gemm(A, B, (1, M, N, K), epilogue, tile, (transpose_a, False), workers)
