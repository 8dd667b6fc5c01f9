// The tile matmul: it packs the operands that need it, and leaves out their padding.
#pragma once
#include "cpu/microkernels.h"

namespace tile {

// A row-major matrix, which is zeros from `rows` and `columns` on. In place, in its tensor, those are not stored.
template <class T, int Pitch, bool InPlace = false>
struct Matrix {
  using Element = T;
  static constexpr int tile_pitch = Pitch;
  static constexpr bool in_place = InPlace;
  T* data;
  i64 pitch = Pitch;
  int rows = 1 << 30, columns = 1 << 30;
};

template <int Pitch, class T> TILE_INLINE Matrix<T, Pitch> matrix(T* data) { return {data}; }

// Copies a box of a tensor to a tile. With `InPlace`, rows that are dense stay where they are.
template <bool InPlace, class From, class T, int Rows, int Columns>
TILE_INLINE Matrix<const T, Columns, InPlace> load_operand(const Window<From, 2>& from, T (&tile)[Rows][Columns]) {
  const Axis down = from.axes[0], across = from.axes[1];
  const int rows = detail::clip(down, {0, Rows}).end, columns = detail::clip(across, {0, Columns}).end;
  if constexpr (InPlace) {
    if (from.present && down.start >= 0 && across.start >= 0 && across.stride == 1 && rows && columns) {
      return {from.origin + down.start * down.stride + across.start, down.stride, rows, columns};
    }
  }
  copy(from, window(&tile[0][0], {{0, Rows, Columns}, {0, Columns, 1}}), {Rows, Columns});
  return {&tile[0][0], Columns, rows, columns};
}

// c = (clear ? 0 : c) + a @ b, summed as `Sum`. Operands that the blocks cannot use in place pass through `scratch`.
template <class Sum, int M, int N, int K, bool TransposeA, bool TransposeB, class A, class B, class C, int Bytes>
__attribute__((noinline)) void gemm(A a, B b, C c, bool clear, u8 (&scratch)[Bytes]) {
  using namespace detail;
  constexpr int lanes = Lanes<Sum>::count, wide_n = round_up(N, lanes), wide_k = round_up(K, lanes);
  constexpr int panel = wide_n < block_vectors * lanes ? wide_n : block_vectors * lanes;
  constexpr bool converts = !same<const typename A::Element, const Sum>;
  constexpr bool dots = TransposeB && !TransposeA && M <= few_rows && lanes >= 4 && wide_k == K;
  constexpr bool packs_a = converts || A::in_place;
  constexpr bool packs_b = converts || TransposeB || wide_n != N || M > few_rows;  // a panel at a time
  constexpr bool packs_c = !same<typename C::Element, Sum> || wide_n != N;
  static_assert(sizeof(Sum) * ((i64(wide_k) + M) * wide_n + i64(lanes + M) * wide_k) <= Bytes);
  Sum* const packed_b = reinterpret_cast<Sum*>(scratch);
  Sum* const packed_c = packed_b + wide_k * wide_n;
  Sum* const strip = packed_c + M * wide_n;
  Sum* const packed_a = strip + lanes * wide_k;

  constexpr int a_pitch = !packs_a ? A::tile_pitch : TransposeA ? M : K;
  constexpr int a_row = TransposeA ? 1 : a_pitch, a_step = TransposeA ? a_pitch : 1;
  constexpr int b_pitch = packs_b ? panel : B::tile_pitch, c_pitch = packs_c ? wide_n : C::tile_pitch;
  const Sum* const left = packs_a ? packed_a : reinterpret_cast<const Sum*>(a.data);
  Sum* const accumulator = packs_c ? packed_c : reinterpret_cast<Sum*>(c.data);

  // Past these, an operand is padding.
  const int m = min(M, TransposeA ? a.columns : a.rows), n = min(N, TransposeB ? b.rows : b.columns);
  const int a_depth = min(K, TransposeA ? a.rows : a.columns), b_depth = min(K, TransposeB ? b.columns : b.rows);
  const int depth = max(a_depth, b_depth), wide_depth = round_up(depth, lanes);
  const int rows = min(M, round_up(max(m, 1), dots ? 1 : block_rows));
  const int columns = min(wide_n, round_up(max(n, 1), dots ? lanes : panel));

  const auto pad_a = [&](int from, int to) {
    if constexpr (packs_a && !TransposeA) __builtin_memset(packed_a + from * K, 0, sizeof(Sum) * (to - from) * K);
  };
  if constexpr (packs_a && TransposeA) pack(a.data, a.pitch, packed_a, M, depth, M, M);
  if constexpr (packs_a && !TransposeA) pack(a.data, a.pitch, packed_a, K, m, a_depth, min(K, wide_depth));
  pad_a(m, rows);
  if constexpr (packs_c) {
    if (!clear) pack(c.data, C::tile_pitch, packed_c, wide_n, M, N, wide_n);
  }

  // `lanes` rows of a transposed B, as sums, with their padding.
  const auto strip_at = [&](int j) -> Matrix<const Sum, wide_k> {
    const int rows = max(0, min(lanes, n - j));
    const auto* const first = b.data + min(j, n) * b.pitch;
    if (!converts && rows == lanes && b_depth == wide_depth) return {reinterpret_cast<const Sum*>(first), b.pitch};
    if (rows < lanes) __builtin_memset(strip, 0, sizeof(Sum) * lanes * wide_k);
    pack(first, b.pitch, strip, wide_k, rows, b_depth, wide_depth);
    return {strip};
  };
  const auto multiply = [&](Span rows, Span columns) __attribute__((noinline)) {
    if constexpr (dots) {
      for (int j = columns.begin; j < columns.end; j += lanes) {
        const auto from = strip_at(j);
        for (int part = 0; part < lanes; part += 4) {
          dot_panel<a_pitch, c_pitch>(left, from.data + part * from.pitch, from.pitch, accumulator + j + part, rows,
                                      wide_depth, clear);
        }
      }
    } else {
      constexpr int rest = wide_n % panel;
      for (int j = columns.begin; j < columns.end; j += panel) {
        const int width = min(panel, wide_n - j);
        if constexpr (TransposeB) {
          for (int part = 0; part < width; part += lanes) {
            const auto from = strip_at(j + part);
#pragma GCC unroll 1
            for (int k = 0; k < depth; k += lanes) {
              transpose_square(from.data + k, from.pitch, packed_b + k * panel + part, panel);
            }
          }
        } else if constexpr (packs_b) {
          if (j + panel <= N) pack_panel<panel>(b.data + j, b.pitch, packed_b, depth);
          else pack(b.data + j, b.pitch, packed_b, panel, depth, N - j, width);
        }
        const Sum* const right = packs_b ? packed_b : reinterpret_cast<const Sum*>(b.data) + j;
        Sum* const sums = accumulator + j;
        if (width == panel) {
          multiply_panel<M, panel / lanes, a_row, a_step>(left, right, b_pitch, sums, c_pitch, rows, depth, clear);
        } else if constexpr (rest > 0) {
          multiply_panel<M, rest / lanes, a_row, a_step>(left, right, b_pitch, sums, c_pitch, rows, depth, clear);
        }
      }
    }
  };

  // Padding adds nothing, unless it meets an infinity or a NaN, which then shows in the first row or column.
  multiply({0, rows}, {0, columns});
  if (rows < M || columns < wide_n) {
    if (!is_finite(accumulator, 1, columns) || !is_finite(accumulator, c_pitch, rows)) {
      pad_a(rows, M);
      multiply({0, rows}, {columns, wide_n});
      multiply({rows, M}, {0, wide_n});
    } else if (clear) {
      for (int i = 0; i < M; ++i) {
        for (int j = i < rows ? columns : 0; j < wide_n; ++j) accumulator[i * c_pitch + j] = 0;
      }
    }
  }

  if constexpr (packs_c) pack(packed_c, wide_n, c.data, C::tile_pitch, M, N, N);
}

}  // namespace tile
