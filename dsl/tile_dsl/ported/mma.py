"""Tensor cores by hand: each warp loads its operands into local buffers, and multiplies them with mma.sync."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tile_dsl import layout
from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.loops import serial_nest
from tile_dsl.frontend.source import beyond_limit, refuse
from tile_dsl.frontend.tensors import Element, as_slice
from tile_dsl.frontend.values import ScalarType, Value
from tile_dsl.ir.expr import as_expr
from tile_dsl.language.launch import flat_thread
from tile_dsl.language.threads.tensor_cores import SUMMED_IN, multiply_add
from tile_dsl.language.tiles.layouts import Layout
from tile_dsl.language.tiles.sparse import sparsity
from tile_dsl.targets.architectures import WARP

_SIDE = 16  # of the tiles that a warp's part is cut into

GROUP_CONFIG = {ScalarType(name): sparsity(name) for name in (*SUMMED_IN, "float8_e4m3", "float8_e5m2")}


def get_e_replicate_factor(a_dtype: Any) -> int:
    """How many lanes hold each word of a sparse matrix's metadata."""
    return 1 if ScalarType(a_dtype).bits <= 8 else 2


def get_mma_micro_size(dtype: Any) -> tuple[int, int, int]:
    return _SIDE, _SIDE, 256 // ScalarType(dtype).bits


def get_swizzle_layout(row_idx: Any, col_idx: Any, row_size: int, dtype: Any, swizzle_bytes: int | None = None) -> Any:
    """Where a swizzled tile keeps an element: its panel of columns, its row, and its column in the panel."""
    chunk = 128 // ScalarType(dtype).bits
    chunks = (swizzle_bytes or min(128, row_size * 16 // chunk)) // 16
    panel, column = divmod(col_idx, chunk * chunks)
    return panel, row_idx, (column // chunk ^ row_idx % 8 * chunks // 8) * chunk + column % chunk


def make_mma_swizzle_layout(shared_buf: Any, is_smooth: bool = False) -> Layout:
    return (layout.make_linear_layout if is_smooth else layout.make_swizzled_layout)(shared_buf)


def mma_store_index_map(thread_id: Any, local_id: Any) -> tuple[Any, Any]:
    """The row and column, in a 16 by 16 result, of one of a lane's eight elements."""
    return thread_id // 4 + local_id // 2 % 2 * 8, thread_id % 4 * 2 + local_id % 2 + local_id // 4 * 8


@dataclass
class TensorCoreIntrinEmitter:
    """A block's warps form a grid. Each has `warp_row_tiles` rows and `warp_col_tiles` columns of the result."""

    a_dtype: Any = "float16"
    b_dtype: Any = "float16"
    accum_dtype: Any = "float16"
    a_transposed: bool = False
    b_transposed: bool = False
    block_row_warps: int = 2
    block_col_warps: int = 2
    warp_row_tiles: int = 16
    warp_col_tiles: int = 16
    chunk: int = 16
    reduce_k: int = 1
    num_elems_per_byte: int = 1
    is_m_first: bool | None = False
    thread_var: Any = None

    def __post_init__(self) -> None:
        self.dtype = ScalarType(ScalarType(self.a_dtype).as_torch())
        if self.dtype not in SUMMED_IN or ScalarType(self.a_dtype) != ScalarType(self.b_dtype):
            raise beyond_limit(f"A warp cannot multiply {self.a_dtype} by {self.b_dtype} by hand.", "Use T.gemm.")
        if self.warp_row_tiles % _SIDE or self.warp_col_tiles % _SIDE:
            raise refuse(f"A warp's rows and columns come in multiples of {_SIDE}.", "Round them up, or use T.gemm.")
        self.micro_size_x, self.micro_size_y, self.micro_size_k = get_mma_micro_size(self.dtype)
        self.warp_rows, self.warp_cols = self.warp_row_tiles // _SIDE, self.warp_col_tiles // _SIDE
        self.local_size_a = self.local_size_b = _SIDE * self.micro_size_k // WARP
        self.local_size_out, self.threads = 8, WARP * self.block_row_warps * self.block_col_warps * self.reduce_k

    def get_thread_binding(self) -> Any:
        return flat_thread("A warp's matmul") if self.thread_var is None else self.thread_var

    def extract_thread_binding(self, thread_id: Any, is_m_first: bool | None = None) -> tuple[Any, Any, Any]:
        """The lane, the warp's column and the warp's row."""
        warp, rows, columns = thread_id // WARP, self.block_row_warps, self.block_col_warps
        if self.is_m_first if is_m_first is None else is_m_first:
            return thread_id % WARP, warp % columns, warp // columns % rows
        return thread_id % WARP, warp // rows % columns, warp % rows

    def _load(self, local: Any, tile: Any, start: Any, tiles: int, depth: Any, is_left: bool, is_k_major: bool) -> None:
        """Each tile takes four words. The left operand's alternate between rows, and the right one's along K."""
        source, lane = as_slice(tile, "An operand"), self.get_thread_binding() % WARP
        *outer, top, left = (span.start for span in source.spans)
        per_word, builder = self.local_size_a // 4, in_kernel("A warp's load")
        for number in range(4 * tiles):
            across, along = (number % 2, number // 2 % 2)[:: 1 if is_left else -1]
            with serial_nest(builder, [as_expr(per_word)], unroll=True) as (offset,):
                side = start + number // 4 * _SIDE + across * 8 + lane // 4
                k = depth + (along * 4 + lane % 4) * per_word + Value(offset)
                row, column = (side, k) if is_k_major else (k, side)
                local[number * per_word + Value(offset)] = Element(source.tensor, (*outer, top + row, left + column))

    def ldmatrix_a(self, A_local_buf: Any, A_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        start = self.extract_thread_binding(self.get_thread_binding())[2] * self.warp_row_tiles
        depth = rk * self.chunk + ki * self.micro_size_k
        self._load(A_local_buf, A_shared_buf, start, self.warp_rows, depth, True, not self.a_transposed)

    def ldmatrix_b(self, B_local_buf: Any, B_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        if self.num_elems_per_byte != 1:
            raise beyond_limit(
                "A warp cannot load packed elements by hand.", "Unpack them into a tile, and use T.gemm."
            )
        start = self.extract_thread_binding(self.get_thread_binding())[1] * self.warp_col_tiles
        depth = rk * self.chunk + ki * self.micro_size_k
        self._load(B_local_buf, B_shared_buf, start, self.warp_cols, depth, False, self.b_transposed)

    def mma(self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, k_inner: Any = 0) -> None:
        for row in range(self.warp_rows):
            for column in range(self.warp_cols):
                self.mma_atom(A_local_buf, B_local_buf, C_local_buf, row, column, k_inner)

    @property
    def mma_num_inst_m(self) -> int:
        return self.warp_rows

    @property
    def mma_num_inst_n(self) -> int:
        return self.warp_cols

    def mma_atom(
        self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, inst_m_idx: Any, inst_n_idx: Any, k_inner: Any = 0
    ) -> None:
        """One 16 by 16 tile of the result."""
        size, tile = self.local_size_a, inst_m_idx * self.warp_cols + inst_n_idx
        for half in range(2):
            a, b = (A_local_buf, inst_m_idx * size), (B_local_buf, inst_n_idx * size + half * size // 2)
            multiply_add(self.dtype, a, b, (C_local_buf, tile * self.local_size_out + half * 4))

    def stmatrix(self, C_local_buf: Any, C_buf: Any, pid_m: Any = None, pid_n: Any = None) -> None:
        """To a matrix, or to an array of 16 by 16 tiles. `pid_m` and `pid_n` say which block of a tensor."""
        lane, warp_n, warp_m = self.extract_thread_binding(self.get_thread_binding())
        first_row = ((0 if pid_m is None else pid_m) * self.block_row_warps + warp_m) * self.warp_rows
        first_column = ((0 if pid_n is None else pid_n) * self.block_col_warps + warp_n) * self.warp_cols
        counts = [as_expr(count) for count in (self.warp_rows, self.warp_cols, 8)]
        with serial_nest(in_kernel("A warp's store"), counts, unroll=True) as indices:
            i, j, number = map(Value, indices)
            pair, half = divmod(number, 2)
            row, column = mma_store_index_map(lane, pair * 2)
            tile = first_row + i, first_column + j
            place = (
                (*tile, row, column + half)
                if C_buf.ndim == 4
                else (tile[0] * _SIDE + row, tile[1] * _SIDE + column + half)
            )
            C_buf[place] = C_local_buf[(i * self.warp_cols + j) * self.local_size_out + number]
