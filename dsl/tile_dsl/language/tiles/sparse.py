"""Matmuls whose left operand keeps half of its elements: two of each four, or one of each two float32."""

from __future__ import annotations

from typing import Any

from tile_dsl.frontend.boxes import static_region
from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.loops import parallel_loop
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.values import ScalarType, Value, choose, named
from tile_dsl.ir.expr import Load, as_expr
from tile_dsl.ir.stmt import Region
from tile_dsl.language.memory import allocate
from tile_dsl.language.tiles.matmuls import GemmWarpPolicy, gemm, matrix_shape

_GROUP_BITS = 4  # of metadata: the positions of the two 16-bit or 8-bit elements that are kept


def sparsity(dtype: Any) -> tuple[int, int]:
    """How many elements are kept, of how many."""
    return (1, 2) if ScalarType(dtype).bits == 32 else (2, 4)


def get_e_factor(a_dtype: Any, meta_dtype: Any) -> int:
    """The number of dense elements that one element of metadata describes."""
    return ScalarType(meta_dtype).bits // _GROUP_BITS * sparsity(a_dtype)[1]


def _element(region: Region, is_transposed: bool, row: Value, column: Value) -> Value:
    *outer, top, left = region.starts
    down, across = (column, row) if is_transposed else (row, column)
    return Value(Load(region.buffer, (*outer, top + down.use(), left + across.use()), here()))


def gemm_sp(
    A_sparse: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    wg_wait: int = 0,
    annotations: Any = None,
) -> None:
    """`T.gemm` of the matrix whose kept elements are `A_sparse`, at the positions in `E`. It is made dense first."""
    builder = in_kernel("T.gemm_sp")
    kept, positions = (static_region(builder, operand, "An operand of T.gemm_sp") for operand in (A_sparse, E))
    (rows, half), (count, group) = matrix_shape(kept, transpose_A), sparsity(A_sparse.dtype)
    per_word = get_e_factor(A_sparse.dtype, E.dtype) // group
    if not positions.buffer.dtype.is_integer or matrix_shape(positions, transpose_E) != (rows, half / count / per_word):
        raise refuse(
            f"`{positions.buffer.name}` is not the metadata of a {rows}x{2 * half} matrix.",
            f"It has an integer for each {per_word * group} elements of a row.",
        )
    dense = allocate("dense", (rows, 2 * half), A_sparse.dtype, "shared")
    with parallel_loop(builder, [as_expr(rows), as_expr(2 * half)], "T.gemm_sp") as indices:
        row, column = map(Value, indices)
        number, own = column // group, column % group * (4 // group)
        word = _element(positions, transpose_E, row, number // per_word).astype(
            "int64" if E.dtype.bits > 32 else "int32"
        )
        code = Value(named("code", (word >> number % per_word * _GROUP_BITS).use()))
        value = dense.dtype(0)
        for slot in range(count):
            value = choose(
                (code >> 2 * slot & 3) == own, _element(kept, transpose_A, row, number * count + slot), value
            )
        dense[row, column] = value
    gemm(dense, B, C, False, transpose_B, policy, clear_accum)
