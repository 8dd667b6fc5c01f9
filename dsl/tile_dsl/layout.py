"""Layouts for `T.annotate_layout`. The compiler swizzles every shared tile that it can, so on tiles these are hints."""

import math
from typing import Any

from tile_dsl.language.tiles.layouts import Fragment, Layout

__all__ = [
    "Fragment",
    "Layout",
    "make_full_bank_swizzled_layout",
    "make_fully_replicated_layout_fragment",
    "make_gemm_fragment_8x8",
    "make_gemm_fragment_8x8_transposed",
    "make_half_bank_swizzled_layout",
    "make_linear_layout",
    "make_quarter_bank_swizzled_layout",
    "make_swizzled_layout",
    "make_tcgen05mma_swizzled_layout",
    "make_volta_swizzled_layout",
    "make_wgmma_swizzled_layout",
]

_CHUNK_BITS = 128


def _whole(buffer: Any) -> Any:
    return getattr(buffer, "__dict__", {}).get("tensor", buffer)


def _swizzled(buffer: Any, most_chunks: int) -> Layout:
    """Within each run of up to `most_chunks` 16-byte chunks of a row, the row's number permutes them."""
    shape, chunk = _whole(buffer).shape, _CHUNK_BITS // buffer.dtype.bits
    chunks = math.gcd(shape[-1] // chunk, most_chunks) if len(shape) > 1 and shape[-1] % chunk == 0 else 1

    def stored(*indices: Any) -> list[Any]:
        *outer, column = indices
        twist = outer[-1] * chunks // 8 % chunks if outer else 0
        return [*outer, (column // chunk ^ twist) * chunk + column % chunk]

    return Layout(shape, stored)


def make_swizzled_layout(buffer: Any, k_major: bool = True, allow_pad: bool = True) -> Layout:
    """The widest swizzle that the rows of `buffer` allow."""
    return _swizzled(buffer, 8)


def make_wgmma_swizzled_layout(buffer: Any, continuity: int | None = None, k_major: bool = True) -> Layout:
    """The widest swizzle that the rows of `buffer` allow."""
    return _swizzled(buffer, 8)


def make_full_bank_swizzled_layout(buffer: Any) -> Layout:
    """A swizzle over 128 bytes."""
    return _swizzled(buffer, 8)


def make_half_bank_swizzled_layout(buffer: Any) -> Layout:
    """A swizzle over 64 bytes."""
    return _swizzled(buffer, 4)


def make_quarter_bank_swizzled_layout(buffer: Any) -> Layout:
    """A swizzle over 32 bytes."""
    return _swizzled(buffer, 2)


def make_linear_layout(buffer: Any) -> Layout:
    """Plain row-major order."""
    return Layout(_whole(buffer).shape, lambda *indices: indices)


def make_fully_replicated_layout_fragment(buffer: Any, threads: int) -> Fragment:
    """Every thread holds all of a fragment."""
    return Fragment(_whole(buffer).shape, replicate=threads)


def make_gemm_fragment_8x8() -> Fragment:
    """How a warp holds an 8 by 8 tile of a matmul."""
    return Fragment((8, 8), lambda i, j: (i * 4 + j // 2, j % 2))


def make_gemm_fragment_8x8_transposed() -> Fragment:
    """`make_gemm_fragment_8x8`, with the axes swapped."""
    return Fragment((8, 8), lambda i, j: (j * 4 + i // 2, i % 2))


def make_volta_swizzled_layout(buffer: Any, is_a: bool = True, k_inner: bool = True) -> Layout:
    """The widest swizzle that the rows of `buffer` allow."""
    return _swizzled(buffer, 8)


make_tcgen05mma_swizzled_layout = make_wgmma_swizzled_layout
