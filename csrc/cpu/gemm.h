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
  copy<Rows, Columns>(from, window(&tile[0][0], {{0, Rows, Columns}, {0, Columns, 1}}));
  return {&tile[0][0], Columns, rows, columns};
}

namespace detail {

template <class T> struct WithoutConst { using type = T; };
template <class T> struct WithoutConst<const T> { using type = T; };
template <bool First, class A, class B> struct Choice { using type = A; };
template <class A, class B> struct Choice<false, A, B> { using type = B; };

// One matmul. With few rows in A it reads B once, by dot products or row after row; otherwise by packed panels.
template <class Sum, int M, int N, int K, bool TransposeA, bool TransposeB, class A, class B, class C>
struct Product {
  using Element = typename WithoutConst<typename B::Element>::type;  // A's too, unless they are two kinds of FP8
  static constexpr int lanes = Lanes<Sum>::count, wide_n = round_up(N, lanes), wide_k = round_up(K, lanes);
  static constexpr int panel = wide_n < block_vectors * lanes ? wide_n : block_vectors * lanes;
  static constexpr i64 scratch_bytes = sizeof(Sum) * ((i64(wide_k) + M) * wide_n + i64(lanes + M) * wide_k);
  static constexpr bool converts = !same<Element, Sum>, is_thin = M <= few_rows;
  static constexpr bool dots = is_thin && TransposeB && !TransposeA && lanes >= 4 && wide_k == K;
  static constexpr bool may_stream = is_thin && !TransposeB && !TransposeA && B::in_place && wide_n == N;
  static constexpr bool packs_a = converts || A::in_place;
  static constexpr bool borrows_a = A::in_place && !converts && !is_thin;  // but whole blocks stay in their tensor
  static constexpr bool packs_b = converts || TransposeB || B::in_place || !is_thin;
  static constexpr bool packs_c = !same<typename C::Element, Sum> || wide_n != N;
  static constexpr int a_pitch = !packs_a ? A::tile_pitch : TransposeA ? M : K;
  static constexpr int c_pitch = packs_c ? wide_n : C::tile_pitch;
  // Floats of eight bits take too long to convert again for every few rows.
  using Strip = typename Choice<dots && is_narrow_float<Element> && sizeof(Element) == 1, Sum, Element>::type;

  const A a;
  const B b;
  const C c;
  const bool clear;
  Sum* const packed_b;
  Sum* const packed_c = packed_b + wide_k * wide_n;
  Sum* const strip = packed_c + M * wide_n;
  Sum* const packed_a = strip + lanes * wide_k;
  const Sum* const dense_a = packs_a ? packed_a : reinterpret_cast<const Sum*>(a.data);
  Sum* const accumulator = packs_c ? packed_c : reinterpret_cast<Sum*>(c.data);

  // Past these, an operand is padding.
  const int m = min(M, TransposeA ? a.columns : a.rows), n = min(N, TransposeB ? b.rows : b.columns);
  const int a_depth = min(K, TransposeA ? a.rows : a.columns), b_depth = min(K, TransposeB ? b.columns : b.rows);
  const int depth = max(a_depth, b_depth), wide_depth = round_up(depth, lanes);
  const bool streams = may_stream && m < block_rows && n == N && b_depth == depth && depth > 0;
  const int borrowed = !borrows_a || a_depth < depth ? 0 : m == M ? M : m / block_rows * block_rows;

  TILE_INLINE void run() const {
    const int rows = min(M, round_up(max(m, 1), dots || streams ? 1 : block_rows));
    const int columns = min(wide_n, round_up(max(n, 1), dots ? lanes : panel));
    if constexpr (packs_a && TransposeA) pack(a.data, a.pitch, packed_a, M, depth, M, M);
    if constexpr (packs_a && !TransposeA) {
      pack(a.data + borrowed * a.pitch, a.pitch, packed_a + borrowed * K, K, m - borrowed, a_depth, min(K, wide_depth));
    }
    pad_a(m, rows);
    if constexpr (packs_c) {
      if (!clear) pack(c.data, C::tile_pitch, packed_c, wide_n, M, N, wide_n);
    }

    // Padding adds nothing, unless it meets an infinity or a NaN, which then shows in the first row or column.
    multiply({0, rows}, {0, columns});
    if (rows < M || columns < wide_n) {
      if (!is_finite(accumulator, 1, columns) || !is_finite(accumulator, c_pitch, rows)) {
        pad_a(rows, M);
        if (columns < wide_n) multiply({0, rows}, {columns, wide_n});
        multiply({rows, M}, {0, wide_n});
      } else if (clear) {
        for (int i = 0; i < M; ++i) {
          for (int j = i < rows ? columns : 0; j < wide_n; ++j) accumulator[i * c_pitch + j] = 0;
        }
      }
    }

    if constexpr (packs_c) pack(packed_c, wide_n, c.data, C::tile_pitch, M, N, N);
  }

  TILE_INLINE void pad_a(int from, int to) const {
    if constexpr (packs_a && !TransposeA) __builtin_memset(packed_a + from * K, 0, sizeof(Sum) * (to - from) * K);
  }

  __attribute__((noinline)) void multiply(Span rows, Span columns) const {
    if constexpr (may_stream) {
      if (streams) return stream_rows<N, a_pitch, c_pitch>(dense_a, b.data, b.pitch, accumulator, rows, depth, clear);
    }
    if constexpr (dots) {
      by_dot_products(rows, columns);
    } else {
      for (int j = columns.begin; j < columns.end; j += panel) by_panel(rows, j);
    }
  }

  // Each quarter of B's rows is read in order. Four long runs come from memory faster than four adjacent rows do.
  TILE_INLINE void by_dot_products(Span rows, Span columns) const {
    for (int j = columns.begin, count; j < columns.end; j += count) {
      const auto from = strip_at(j);
      const bool is_stored = is_strip_stored(j);
      count = is_stored ? (min<i64>(n, columns.end) - j) / lanes * lanes : lanes;
      for (int row = 0; row < count / 4; ++row) {
        dot_panel<a_pitch, c_pitch>(dense_a, from.data + row * from.pitch, from.pitch, count / 4, accumulator + j + row,
                                    rows, is_stored ? b_depth : wide_depth, clear);
      }
    }
  }

  TILE_INLINE void by_panel(Span rows, int j) const {
    using Rows = Left<Sum, borrows_a ? 0 : TransposeA ? 1 : a_pitch, TransposeA ? a_pitch : 1>;
    constexpr int rest = wide_n % panel;
    const int width = min(panel, wide_n - j);
    const auto right = panel_at(j, width);
    const i64 split = min(max<i64>(borrowed, rows.begin), rows.end);
    Upcoming upcoming = after(j);
    upcoming.at_a_time = 1 + upcoming.rows * block_rows / max<int>(rows.end - rows.begin, 1);
#pragma GCC unroll 1
    for (int is_dense = !borrows_a; is_dense < 2; ++is_dense) {
      const Rows left = is_dense ? Rows{dense_a, a_pitch} : Rows{reinterpret_cast<const Sum*>(a.data), a.pitch};
      const Span part = is_dense ? Span{split, rows.end} : Span{rows.begin, split};
      Sum* const sums = accumulator + j;
      if (width == panel) {
        multiply_panel<M, panel / lanes>(left, right.data, right.pitch, sums, c_pitch, part, depth, clear, upcoming);
      } else if constexpr (rest > 0) {
        multiply_panel<M, rest / lanes>(left, right.data, right.pitch, sums, c_pitch, part, depth, clear, upcoming);
      }
    }
  }

  TILE_INLINE bool is_strip_stored(int j) const {
    return same<Strip, Element> && j + lanes <= n && (dots ? round_up(b_depth, lanes) : b_depth) == wide_depth;
  }

  // `lanes` rows of a transposed B, with their padding.
  TILE_INLINE Matrix<const Strip, wide_k> strip_at(int j) const {
    const int rows = max(0, min(lanes, n - j));
    const Element* const first = b.data + min(j, n) * b.pitch;
    if constexpr (same<Strip, Element>) {
      if (is_strip_stored(j)) return {first, b.pitch};
    }
    Strip* const padded = reinterpret_cast<Strip*>(strip);
    if (rows < lanes) __builtin_memset(strip, 0, sizeof(Strip) * lanes * wide_k);
    pack(first, b.pitch, padded, wide_k, rows, b_depth, wide_depth);
    return {padded};
  }

  // `width` columns of B as sums, with their padding.
  TILE_INLINE Matrix<const Sum, panel> panel_at(int j, int width) const {
    if constexpr (TransposeB) {
      for (int part = 0; part < width; part += lanes) {
        const auto from = strip_at(j + part);
        transpose_strip<panel>(from.data, from.pitch, packed_b + part, depth);
      }
    } else if (j + panel > n || b_depth < depth) {
      pack(b.data + min(j, n), b.pitch, packed_b, panel, b_depth, max(0, min(width, n - j)), width);
      __builtin_memset(packed_b + b_depth * panel, 0, sizeof(Sum) * (depth - b_depth) * panel);
    } else if constexpr (packs_b) {
      pack_panel<panel>(b.data + j, b.pitch, packed_b, depth);
    } else {
      return {b.data + j, b.pitch};
    }
    return {packed_b};
  }

  // What to fetch during the panel at `j`. The next matmul is likely to take the tile that follows this one along K.
  TILE_INLINE Upcoming after(int j) const {
    constexpr int bytes = sizeof(Element), share = (K * panel + wide_n - 1) / wide_n;
    const i64 pitch = b.pitch * bytes;
    if (!B::in_place) return {};
    if (TransposeB && j + panel < n) {
      return {b.data + (j + panel) * b.pitch, pitch, b_depth * bytes, min(panel, n - j - panel)};
    }
    if (b_depth < K) return {};
    if (TransposeB) return {b.data + K, pitch, K * bytes, min(panel, n)};
    return {b.data + (K + j / panel * share) * b.pitch, pitch, n * bytes, share};
  }
};

}  // namespace detail

// c = (clear ? 0 : c) + a @ b, summed as `Sum`. Operands that the blocks cannot use in place pass through `scratch`.
template <class Sum, int M, int N, int K, bool TransposeA, bool TransposeB, class A, class B, class C, int Bytes>
__attribute__((noinline)) void gemm(A a, B b, C c, bool clear, u8 (&scratch)[Bytes]) {
  using Product = detail::Product<Sum, M, N, K, TransposeA, TransposeB, A, B, C>;
  static_assert(Product::scratch_bytes <= Bytes);
  Product{a, b, c, clear, reinterpret_cast<Sum*>(scratch)}.run();
}

}  // namespace tile
