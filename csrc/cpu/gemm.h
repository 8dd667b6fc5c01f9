// The tile matmul, blocked for registers. Vector extensions make it AVX-512, AVX2, SSE or NEON.
#pragma once
#include "cpu/copy.h"

namespace tile {

// A row-major matrix inside a tile.
template <class T, int Pitch>
struct Matrix {
  using Element = T;
  static constexpr int pitch = Pitch;
  T* data;
};

template <int Pitch, class T> TILE_INLINE Matrix<T, Pitch> matrix(T* data) { return {data}; }

namespace detail {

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

#undef TILE_FUSING

// All rows of a few columns, so that those columns of B stay in the first cache.
template <int M, int Vectors, int ARow, int AStep, class T>
TILE_INLINE void multiply_panel(const T* a, const T* b, i64 b_pitch, T* c, i64 c_pitch, int depth, bool clear) {
  constexpr int rest = M % block_rows;
#pragma GCC unroll 1
  for (int i = 0; i < M - rest; i += block_rows, a += block_rows * ARow, c += block_rows * c_pitch) {
    multiply_block<block_rows, Vectors, ARow, AStep>(a, b, b_pitch, c, c_pitch, depth, clear);
  }
  if constexpr (rest > 0) multiply_block<rest, Vectors, ARow, AStep>(a, b, b_pitch, c, c_pitch, depth, clear);
}

// Converts `Columns` of each row, and pads it with zeros to `Padded`.
template <int Columns, int Padded, class From, class To>
__attribute__((noinline)) void pack(const From* __restrict from, i64 from_pitch, To* __restrict to, i64 to_pitch,
                                    int rows) {
  for (int i = 0; i < rows; ++i, from += from_pitch, to += to_pitch) {
#pragma GCC unroll 1
    for (int j = 0; j < Columns; ++j) to[j] = convert<To>(from[j]);
    for (int j = Columns; j < Padded; ++j) to[j] = convert<To>(0);
  }
}

template <int First, class Vector, int... Lane>
TILE_INLINE Vector interleave(Vector even, Vector odd) {
  constexpr int lanes = sizeof(Vector) / sizeof(even[0]);
  if constexpr (sizeof...(Lane) < lanes) return interleave<First, Vector, Lane..., sizeof...(Lane)>(even, odd);
  else return Vector{(Lane % 2 ? odd[First + Lane / 2] : even[First + Lane / 2])...};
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

}  // namespace detail

// c = (clear ? 0 : c) + a @ b, summed as `Sum`. Operands that the blocks cannot use in place pass through `scratch`.
template <class Sum, int M, int N, int K, bool TransposeA, bool TransposeB, class A, class B, class C, int Bytes>
__attribute__((noinline)) void gemm(A a, B b, C c, bool clear, u8 (&scratch)[Bytes]) {
  using namespace detail;
  constexpr int lanes = Lanes<Sum>::count, wide_n = round_up(N, lanes), wide_k = round_up(K, lanes);
  constexpr int panel = wide_n < block_vectors * lanes ? wide_n : block_vectors * lanes;
  constexpr bool converts = !same<typename A::Element, Sum>;
  constexpr bool packs_b = converts || TransposeB || wide_n != N;
  constexpr bool packs_c = !same<typename C::Element, Sum> || wide_n != N;
  static_assert(sizeof(Sum) * ((i64(wide_k) + M) * wide_n + i64(lanes + M) * wide_k) <= Bytes);
  Sum* const packed_b = reinterpret_cast<Sum*>(scratch);
  Sum* const packed_c = packed_b + wide_k * wide_n;
  Sum* const strip = packed_c + M * wide_n;
  Sum* const packed_a = strip + lanes * wide_k;

  constexpr int a_rows = TransposeA ? K : M, a_columns = TransposeA ? M : K, a_pitch = converts ? a_columns : A::pitch;
  constexpr int a_row = TransposeA ? 1 : a_pitch, a_step = TransposeA ? a_pitch : 1;
  constexpr int b_pitch = packs_b ? wide_n : B::pitch, c_pitch = packs_c ? wide_n : C::pitch;
  const Sum* const left = converts ? packed_a : reinterpret_cast<const Sum*>(a.data);
  const Sum* const right = packs_b ? packed_b : reinterpret_cast<const Sum*>(b.data);
  Sum* const accumulator = packs_c ? packed_c : reinterpret_cast<Sum*>(c.data);

  if constexpr (converts) pack<a_columns, a_columns>(a.data, A::pitch, packed_a, a_pitch, a_rows);
  if constexpr (TransposeB) {
#pragma GCC unroll 1
    for (int j = 0; j < N; j += lanes) {
      constexpr bool in_place = !converts && wide_n == N && wide_k == K;
      if constexpr (!in_place) {
        if (N - j < lanes) __builtin_memset(strip, 0, sizeof(Sum) * lanes * wide_k);
        pack<K, wide_k>(b.data + j * B::pitch, B::pitch, strip, wide_k, min(lanes, N - j));
      }
      const Sum* const rows = in_place ? reinterpret_cast<const Sum*>(b.data + j * B::pitch) : strip;
#pragma GCC unroll 1
      for (int k = 0; k < K; k += lanes) {
        transpose_square(rows + k, in_place ? B::pitch : wide_k, packed_b + k * wide_n + j, wide_n);
      }
    }
  } else if constexpr (packs_b) {
    pack<N, wide_n>(b.data, B::pitch, packed_b, wide_n, K);
  }
  if constexpr (packs_c) {
    if (!clear) pack<N, wide_n>(c.data, C::pitch, packed_c, wide_n, M);
  }

  constexpr int rest = wide_n % panel;
#pragma GCC unroll 1
  for (int j = 0; j < wide_n - rest; j += panel) {
    multiply_panel<M, panel / lanes, a_row, a_step>(left, right + j, b_pitch, accumulator + j, c_pitch, K, clear);
  }
  if constexpr (rest > 0) {
    constexpr int j = wide_n - rest;
    multiply_panel<M, rest / lanes, a_row, a_step>(left, right + j, b_pitch, accumulator + j, c_pitch, K, clear);
  }

  if constexpr (packs_c) pack<N, N>(packed_c, wide_n, c.data, C::pitch, M);
}

}  // namespace tile
