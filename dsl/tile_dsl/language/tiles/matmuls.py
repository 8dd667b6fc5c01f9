"""Matmuls of tiles."""

from __future__ import annotations

import enum
from typing import Any

from tile_dsl.frontend.boxes import static_region
from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.source import beyond_limit, refuse
from tile_dsl.frontend.tensors import Element
from tile_dsl.frontend.values import truth
from tile_dsl.ir.dtypes import boolean, can_multiply, float32
from tile_dsl.ir.stmt import Gemm, Region
from tile_dsl.language.memory import allocate
from tile_dsl.language.tiles.coded_copies import coded_tensor
from tile_dsl.language.tiles.copies import copy

_HOLDS_EXACTLY = {"int4": "int8", "uint4": "int8", "float4_e2m1fn": "float16"}
_HOLDS_EXACTLY |= {"float8_e4m3fnuz": "float16", "float8_e5m2fnuz": "float16"}


class GemmWarpPolicy(enum.IntEnum):
    """How a matmul might be split among warps. It is a hint: the compiler chooses from how the result is used."""

    Square = 0
    FullRow = 1
    FullCol = 2


def matrix_shape(region: Region, transposed: bool) -> tuple[int, int]:
    if len(region.extents) < 2 or any(extent != 1 for extent in region.extents[:-2]):
        raise refuse(
            f"T.gemm needs matrices, but `{region.buffer.name}` has shape {region.extents}.",
            "The last two axes are the matrix; index any others with a scalar, as in `tiles[k, :, :]`.",
        )
    rows, columns = region.extents[-2:]
    return (columns, rows) if transposed else (rows, columns)


def _decoded(operand: Any) -> Any:
    """Tensor cores are given coded numbers in the narrowest type that holds them all."""
    tensor = coded_tensor(operand)
    if tensor is None or tensor.format not in _HOLDS_EXACTLY or isinstance(operand, Element):
        return operand
    wide = allocate("decoded", operand.shape[-2:], _HOLDS_EXACTLY[tensor.format], "shared")
    copy(operand, wide)
    return wide


def gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    annotations: Any = None,
    *,
    mbar: Any = None,
) -> None:
    """`C += A @ B`, or `C = A @ B` with `clear_accum`. `transpose_B` says that B is stored as (N, K)."""
    builder = in_kernel("T.gemm")
    if mbar is not None:
        raise beyond_limit(
            "A matmul cannot signal a barrier.", "Leave `mbar` out: it has ended when its result is read."
        )
    A, B = _decoded(A), _decoded(B)
    a, b = (static_region(builder, operand, "An operand of T.gemm") for operand in (A, B))
    c = static_region(builder, C, "The accumulator of T.gemm")
    if c.buffer.scope != "fragment" or c.buffer in (a.buffer, b.buffer):
        raise refuse(
            f"The accumulator `{c.buffer.name}` must be a fragment, and not one of the operands.",
            "Accumulate in a T.alloc_fragment of its own, and T.copy the result.",
        )
    (m, k), (depth, n), result = (
        matrix_shape(a, bool(transpose_A)),
        matrix_shape(b, bool(transpose_B)),
        matrix_shape(c, False),
    )
    if k != depth or result != (m, n):
        raise refuse(
            f"T.gemm cannot add a {m}x{k} by {depth}x{n} matmul to a {result[0]}x{result[1]} accumulator.",
            "A is (M, K), B is (K, N) and C is (M, N); if B is stored as (N, K), pass transpose_B=True.",
        )
    dtype = a.buffer.dtype
    if not can_multiply(dtype, b.buffer.dtype):
        raise refuse(
            f"The operands of T.gemm are {dtype} and {b.buffer.dtype}.", "T.copy one to a tile of the other's type."
        )
    if boolean in (dtype, c.buffer.dtype) or dtype.is_float != c.buffer.dtype.is_float:
        raise refuse(
            f"T.gemm cannot accumulate {dtype} matmuls in {c.buffer.dtype}.",
            "Accumulate floats in float32, and integers in int32.",
        )
    clear = builder.snapshot("clear", truth(clear_accum))
    is_tf32 = dtype == float32 and (builder.is_tilelang or "tfloat32" in (A.dtype, B.dtype))
    builder.emit(Gemm(a, b, c, bool(transpose_A), bool(transpose_B), clear, is_tf32=is_tf32))
