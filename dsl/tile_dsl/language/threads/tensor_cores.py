"""One tensor-core instruction by hand, on the local buffers of a warp."""

from __future__ import annotations

from typing import Any

from tile_dsl.frontend.source import beyond_limit, refuse
from tile_dsl.frontend.tensors import Data
from tile_dsl.frontend.values import ScalarType, constant
from tile_dsl.ir.explicit import WarpMatmul
from tile_dsl.ir.stmt import Region
from tile_dsl.language.memory import alloc_local
from tile_dsl.language.threads.warp_specialization import outside_parallel

SUMMED_IN = {"float16": "float32", "bfloat16": "float32", "float32": "float32", "int8": "int32", "uint8": "int32"}
_PTX_TYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "tf32": "float32"}

Registers = tuple[Any, Any]  # a local buffer, and the place of the first element


def multiply_add(dtype: ScalarType, a: Registers, b: Registers, c: Registers, depth: int = 32) -> None:
    """Adds a 16-row by 8-column matmul over `depth` bytes to `c`. `csrc/cuda/mma.cuh` has the layouts."""
    builder = outside_parallel("A warp's matmul")
    if any(buffer.buffer.scope != "local" for buffer, _ in (a, b, c)):
        raise beyond_limit("A warp's matmul by hand takes local buffers.", "Use T.gemm on fragments.")

    def part(buffer: Any, first: Any, words: int, kind: ScalarType, given: int = 32) -> Any:
        count = words * 32 // kind.bits
        registers, held = alloc_local(count, kind), count * given // 32
        registers[:held] = buffer[first : first + held]
        for place in range(held, count):  # the shallow instruction's words are the first of the deep one's
            registers[place] = 0
        return registers

    parts = part(*c, 4, ScalarType(SUMMED_IN[dtype])), part(*a, 4, dtype, depth), part(*b, 2, dtype, depth)
    sums, left, right = (Region.whole(each.buffer) for each in parts)
    builder.emit(WarpMatmul("A warp's matmul", (sums, left, right), (sums.buffer,), None))
    c[0][c[1] : c[1] + 4] = parts[0][:]


def ptx_mma(
    dtype: Any,
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: Any,
    B_dtype: Any,
    C_dtype: Any,
    multiplicand_a: Any,
    a_index: Any,
    multiplicand_b: Any,
    b_index: Any,
    accumulator: Any,
    c_index: Any,
    saturate: Any,
    operator: str | None = None,
) -> None:
    """PTX's `mma.sync` of shape m16n8, on the `.data` of three local buffers of one axis."""
    left, right, result = (ScalarType(_PTX_TYPES.get(name, name)) for name in (A_dtype, B_dtype, C_dtype))
    depths = {f"m16n8k{depth * 8 // left.bits}": depth for depth in (16, 32)}
    is_plain = (A_layout, B_layout, operator) == ("row", "col", None) and not constant(saturate + 0, "`saturate`")
    if not is_plain or shape not in depths or left != right or SUMMED_IN.get(left) != result:
        raise beyond_limit(
            f"T.ptx_mma has no {shape}.{A_layout}.{B_layout} of {A_dtype} by {B_dtype} into {C_dtype} like this.",
            "It has m16n8, by rows and columns, into fp32 or int32, and does not saturate. Use T.gemm.",
        )
    buffers = [
        each.tensor if isinstance(each, Data) else None for each in (multiplicand_a, multiplicand_b, accumulator)
    ]
    for buffer, kind in zip(buffers, (left, right, result), strict=True):
        if buffer is None or buffer.ndim != 1 or buffer.dtype.as_torch() != kind.as_torch():
            raise refuse(f"T.ptx_mma takes the `.data` of a {kind} buffer of one axis here.", "Pass `a_local.data`.")
    a, b, c = zip(buffers, (a_index, b_index, c_index), strict=True)
    multiply_add(left, a, b, c, depths[shape])
