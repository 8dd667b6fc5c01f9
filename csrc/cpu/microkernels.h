// The inner loops of the matmul, blocked for registers. Vector extensions make them AVX-512, AVX2, SSE or NEON.
#pragma once
#include "cpu/copy.h"

namespace tile::detail {

// A block of sums takes three quarters of the registers, which leaves room for a row of B and an element of A.
#if defined(__AVX512F__)
constexpr int vector_bytes = 64, block_vectors = 4;
#elif defined(__AVX__)
constexpr int vector_bytes = 32, block_vectors = 2;
#elif defined(__aarch64__)
constexpr int vector_bytes = 16, block_vectors = 4;
#else
constexpr int vector_bytes = 16, block_vectors = 2;
#endif
constexpr int block_rows = 6;
// With up to this many rows in A, transposing B would take longer than the dot products' sums across lanes.
constexpr int few_rows = 16;

template <class T>
struct Lanes {
  static constexpr int count = vector_bytes / sizeof(T);
  typedef T Vector __attribute__((vector_size(vector_bytes), aligned(alignof(T))));
};

// Matmuls are the one place where a multiplication may fuse with an addition.
#ifdef __clang__
#define TILE_FUSING __attribute__((noinline))
#else
#define TILE_FUSING __attribute__((noinline, optimize("fp-contract=fast")))
#endif

template <int Rows, int Vectors, int ARow, int AStep, class T>
TILE_FUSING void multiply_block(const T* a, const T* b, i64 b_pitch, T* c, i64 c_pitch, int depth, bool clear) {
#ifdef __clang__
#pragma clang fp contract(fast)
#endif
  using Vector = typename Lanes<T>::Vector;
  Vector accumulator[Rows][Vectors];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j)
      accumulator[i][j] = clear ? Vector{} : reinterpret_cast<Vector*>(c + i * c_pitch)[j];
  }
  for (int k = 0; k < depth; ++k, a += AStep, b += b_pitch) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) accumulator[i][j] += a[i * ARow] * reinterpret_cast<const Vector*>(b)[j];
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) reinterpret_cast<Vector*>(c + i * c_pitch)[j] = accumulator[i][j];
  }
}

template <int First, class Vector, int... Lane>
TILE_INLINE Vector interleave(Vector even, Vector odd) {
  constexpr int lanes = sizeof(Vector) / sizeof(even[0]);
  if constexpr (sizeof...(Lane) < lanes) return interleave<First, Vector, Lane..., sizeof...(Lane)>(even, odd);
  else return Vector{(Lane % 2 ? odd[First + Lane / 2] : even[First + Lane / 2])...};
}

// Dot products of rows of A with four rows of B. A sum's order depends neither on `Rows` nor on its place.
template <int Rows, int APitch, int CPitch, class T>
TILE_FUSING void dot_block(const T* a, const T* b, i64 b_pitch, T* c, int depth, bool clear) {
#ifdef __clang__
#pragma clang fp contract(fast)
#endif
  using Vector = typename Lanes<T>::Vector;
  constexpr int lanes = Lanes<T>::count;
  Vector sums[Rows][4] = {};
  for (int k = 0; k < depth; k += lanes) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      const Vector right = *reinterpret_cast<const Vector*>(b + j * b_pitch + k);
      if constexpr (Rows > 1) __builtin_prefetch(b + (j + 4) * b_pitch + k);  // one row keeps memory busy by itself
#pragma GCC unroll 4
      for (int i = 0; i < Rows; ++i) sums[i][j] += *reinterpret_cast<const Vector*>(a + i * APitch + k) * right;
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < Rows; ++i, c += CPitch) {
    const Vector* const row = sums[i];
    const Vector even = interleave<0>(row[0], row[2]) + interleave<lanes / 2>(row[0], row[2]);
    const Vector odd = interleave<0>(row[1], row[3]) + interleave<lanes / 2>(row[1], row[3]);
    const Vector parts = interleave<0>(even, odd) + interleave<lanes / 2>(even, odd);  // lane j is of column j % 4
    typedef T Four __attribute__((vector_size(4 * sizeof(T)), aligned(alignof(T))));
    Four total = clear ? Four{} : *reinterpret_cast<Four*>(c);
#pragma GCC unroll 4
    for (int j = 0; j < lanes; j += 4) total += Four{parts[j], parts[j + 1], parts[j + 2], parts[j + 3]};
    *reinterpret_cast<Four*>(c) = total;
  }
}

#undef TILE_FUSING

// Some rows of a few columns, so that those columns of B stay in the first cache. `rows` starts at a whole block.
template <int M, int Vectors, int ARow, int AStep, class T>
TILE_INLINE void multiply_panel(const T* a, const T* b, i64 b_pitch, T* c, i64 c_pitch, Span rows, int depth,
                                bool clear) {
  constexpr int rest = M % block_rows;
  a += rows.begin * ARow, c += rows.begin * c_pitch;
#pragma GCC unroll 1
  for (i64 i = rows.begin; i < rows.end; i += block_rows, a += block_rows * ARow, c += block_rows * c_pitch) {
    if (rest == 0 || i < M - rest) {
      multiply_block<block_rows, Vectors, ARow, AStep>(a, b, b_pitch, c, c_pitch, depth, clear);
    } else if constexpr (rest > 0) {
      multiply_block<rest, Vectors, ARow, AStep>(a, b, b_pitch, c, c_pitch, depth, clear);
    }
  }
}

// Some rows of four columns.
template <int APitch, int CPitch, class T>
TILE_INLINE void dot_panel(const T* a, const T* b, i64 b_pitch, T* c, Span rows, int depth, bool clear) {
  i64 i = rows.begin;
  for (; i + 3 <= rows.end; i += 3) {
    dot_block<3, APitch, CPitch>(a + i * APitch, b, b_pitch, c + i * CPitch, depth, clear);
  }
  for (; i < rows.end; ++i) dot_block<1, APitch, CPitch>(a + i * APitch, b, b_pitch, c + i * CPitch, depth, clear);
}

// Converts `columns` of each row, and pads it with zeros to `padded`.
template <class From, class To>
__attribute__((noinline)) void pack(const From* __restrict from, i64 from_pitch, To* __restrict to, i64 to_pitch,
                                    int rows, int columns, int padded) {
  for (int i = 0; i < rows; ++i, from += from_pitch, to += to_pitch) {
#pragma GCC unroll 1
    for (int j = 0; j < columns; ++j) to[j] = convert<To>(from[j]);
    for (int j = columns; j < padded; ++j) to[j] = convert<To>(0);
  }
}

template <int Columns, class From, class To>
__attribute__((noinline)) void pack_panel(const From* __restrict from, i64 from_pitch, To* __restrict to, int rows) {
#pragma GCC unroll 1
  for (int i = 0; i < rows; ++i, from += from_pitch, to += Columns) {
    for (int j = 0; j < Columns; ++j) to[j] = convert<To>(from[j]);
  }
}

template <class T>
TILE_INLINE bool is_finite(const T* values, i64 step, int count) {
  bool result = true;
  for (int i = 0; i < count; ++i) result &= values[i * step] - values[i * step] == 0;
  return result;
}

// Transposes a square of vectors: each round of interleaving moves one bit of the row into the column.
template <class T>
__attribute__((noinline)) void transpose_square(const T* from, i64 from_pitch, T* to, i64 to_pitch) {
  using Vector = typename Lanes<T>::Vector;
  constexpr int lanes = Lanes<T>::count;
  Vector rows[lanes], mixed[lanes];
#pragma GCC unroll 16
  for (int i = 0; i < lanes; ++i) rows[i] = *reinterpret_cast<const Vector*>(from + i * from_pitch);
#pragma GCC unroll 1
  for (int bit = 1; bit < lanes; bit *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < lanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + lanes / 2]);
      mixed[2 * i + 1] = interleave<lanes / 2>(rows[i], rows[i + lanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < lanes; ++i) *reinterpret_cast<Vector*>(to + i * to_pitch) = rows[i];
}

constexpr int round_up(int size, int multiple) { return (size + multiple - 1) / multiple * multiple; }

}  // namespace tile::detail
