"""Where the elements of a shared tile live.

All axes but the last count as rows. A tile whose rows allow it is stored as swizzle atoms of `[rows][32, 64 or 128
bytes]`, with the 16-byte chunks of each row permuted by the row's number. That is the form that TMA writes and wgmma
reads, and it spreads a column over the banks, so every such tile gets it, whoever reads it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tile_dsl.ir.expr import Buffer, Expr, as_expr, binary, flat_index

CHUNK_BYTES = 16
PATTERN_ROWS = 8


@dataclass(frozen=True)
class SharedLayout:
    shape: tuple[int, ...]
    element_bytes: int
    swizzle: int  # the width of a swizzle atom in bytes, or 0 for plain rows

    @staticmethod
    def of(buffer: Buffer) -> SharedLayout:
        shape = buffer.static_shape or (1,)
        row_bytes = shape[-1] * buffer.dtype.bytes
        widths = (128, 64, 32) if math.prod(shape[:-1]) % PATTERN_ROWS == 0 and not buffer.is_addressed else ()
        return SharedLayout(shape, buffer.dtype.bytes, next((width for width in widths if row_bytes % width == 0), 0))

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def atom_columns(self) -> int:
        return self.swizzle // self.element_bytes or self.shape[-1]

    @property
    def alignment(self) -> int:
        """The permutation is one of address bits, so a tile starts where its pattern does; TMA needs 128 bytes."""
        return max(128, self.swizzle * PATTERN_ROWS)

    @property
    def bytes(self) -> int:
        """The size, rounded up so that a copy can follow at once."""
        return -(-math.prod(self.shape) * self.element_bytes // self.alignment) * self.alignment

    def row(self, indices: tuple[Expr, ...]) -> Expr:
        return flat_index(indices[:-1], self.shape[:-1])

    def offset(self, indices: tuple[Expr, ...]) -> Expr:
        """In elements."""
        return self.place(self.row(indices), indices[-1] if indices else as_expr(0), permuted=True)

    def place(self, row: Expr, column: Expr, permuted: bool = False) -> Expr:
        """The offset in elements. TMA and wgmma take it before the permutation, which they apply themselves."""
        width = self.atom_columns
        if not self.swizzle:
            return row * width + column
        within = column % width
        if permuted:
            chunk = CHUNK_BYTES // self.element_bytes
            twist = row % PATTERN_ROWS // (128 // self.swizzle)
            within = binary("^", within // chunk, twist) * chunk + column % chunk
        return column // width * (self.rows * width) + row * width + within
