// The inner loops of the matmul, blocked for registers. Vector extensions make them AVX-512, AVX2, SSE or NEON.
#pragma once
#include "cpu/copy.h"

namespace tile::detail {

// A block of sums takes three quarters of the registers, which leaves room for a row of B and an element of A.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int block_vectors = 4;
#else
constexpr int block_vectors = 2;
#endif
constexpr int block_rows = 6;
// With up to this many rows in A, transposing B would take longer than the dot products' sums across lanes.
constexpr int few_rows = 16;

template <class T>
struct Lanes {
  static constexpr int count = vector_bytes / sizeof(T);
  using Vector = tile::Vector<T, count>;
};

// The rows of A: element (i, k) is at `data + i * pitch + k * Step`. A `Pitch` other than 0 is a constant one.
template <class T, int Pitch, int Step>
struct Left {
  const T* data;
  i64 run_time_pitch = Pitch;

  TILE_INLINE i64 pitch() const { return Pitch ? Pitch : run_time_pitch; }
  TILE_INLINE Left from_row(i64 row) const { return {data + row * pitch(), run_time_pitch}; }
};

// Rows that are needed soon. A few at a time arrive while the arithmetic goes on; all at once would stall it.
struct Upcoming {
  static constexpr int line_bytes = 64;
  const void* row = nullptr;
  i64 pitch_bytes = 0;
  int row_bytes = 0, rows = 0, at_a_time = 0;

  TILE_INLINE void fetch_some() {
    for (int count = min(at_a_time, rows); count > 0; --count, --rows) {
#pragma GCC unroll 1
      for (int at = 0; at < row_bytes; at += line_bytes) __builtin_prefetch(static_cast<const u8*>(row) + at);
      row = static_cast<const u8*>(row) + pitch_bytes;
    }
  }
};

// Converts `columns` of each row, and pads it with zeros to `padded`.
template <class From, class To>
__attribute__((noinline)) void pack(const From* __restrict from, i64 from_pitch, To* __restrict to, i64 to_pitch,
                                    int rows, int columns, int padded) {
  for (int i = 0; i < rows; ++i, from += from_pitch, to += to_pitch) {
    convert_run(from, to, columns);
    for (int j = columns; j < padded; ++j) to[j] = convert<To>(0);
  }
}

// Matmuls are the one place where a multiplication may fuse with an addition.
#ifdef __clang__
#define TILE_FUSING __attribute__((noinline))
#else
#define TILE_FUSING __attribute__((noinline, optimize("fp-contract=fast")))
#endif

template <int Rows, int Vectors, int APitch, int AStep, class T>
TILE_FUSING void multiply_block(Left<T, APitch, AStep> left, const T* b, i64 b_pitch, T* c, i64 c_pitch, int depth,
                                bool clear) {
#ifdef __clang__
#pragma clang fp contract(fast)
#endif
  using Vector = typename Lanes<T>::Vector;
  constexpr int lanes = Lanes<T>::count;
  const T* a = left.data;
  const i64 a_pitch = left.pitch();
  Vector accumulator[Rows][Vectors];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j)
      accumulator[i][j] = clear ? Vector{} : load_vector<Vector>(c + i * c_pitch + j * lanes);
  }
#pragma GCC unroll 2
  for (int k = 0; k < depth; ++k, a += AStep, b += b_pitch) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) accumulator[i][j] += a[i * a_pitch] * load_vector<Vector>(b + j * lanes);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) store_vector(c + i * c_pitch + j * lanes, accumulator[i][j]);
  }
}

// Dot products of rows of A with four rows of B, `apart` from each other. A sum's order depends on nothing but `depth`.
template <int Rows, int APitch, int CPitch, class T, class B>
TILE_FUSING void dot_block(const T* a, const B* b, i64 b_pitch, int apart, T* c, int depth, bool clear) {
#ifdef __clang__
#pragma clang fp contract(fast)
#endif
  using Vector = typename Lanes<T>::Vector;
  constexpr int lanes = Lanes<T>::count;
  Vector sums[Rows][4] = {};
  int k = 0;
  for (; k + lanes <= depth; k += lanes) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      const Vector right = load_as<T, lanes>(b + j * apart * b_pitch + k);
      // With one row of A, the processor's own prefetcher does better.
      if constexpr (Rows > 1) __builtin_prefetch(b + (j * apart + 1) * b_pitch + k);
#pragma GCC unroll 4
      for (int i = 0; i < Rows; ++i) sums[i][j] += load_vector<Vector>(a + i * APitch + k) * right;
    }
  }
  if (k < depth) {  // A is padded to whole vectors, and B is not
    T ends[4][lanes];
    pack(b + k, apart * b_pitch, ends[0], lanes, 4, depth - k, lanes);
#pragma GCC unroll 16
    for (int at = 0; at < 4 * Rows; ++at) {
      sums[at / 4][at % 4] += load_vector<Vector>(a + at / 4 * APitch + k) * load_vector<Vector>(ends[at % 4]);
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < Rows; ++i, c += CPitch) {
    const Vector parts = totals_of_fours(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
    using Four = tile::Vector<T, 4>;
    Four total = clear ? Four{} : Four{c[0], c[apart], c[2 * apart], c[3 * apart]};
#pragma GCC unroll 4
    for (int j = 0; j < lanes; j += 4) total += four_from<T>(parts, j);
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) c[j * apart] = total[j];
  }
}

// Adds `Depth` rows of B, each times its element of `a`, to one row of sums. They are in `multiply_block`'s order.
template <int Depth, int N, class T, class B>
TILE_FUSING void add_rows(const T* __restrict a, const B* b, i64 b_pitch, T* __restrict c, bool clear) {
#ifdef __clang__
#pragma clang fp contract(fast)
#endif
  using Vector = typename Lanes<T>::Vector;
  constexpr int lanes = Lanes<T>::count;
#pragma GCC unroll 1
  for (int j = 0; j < N; j += lanes) {
    Vector sum = clear ? Vector{} : load_vector<Vector>(c + j);
#pragma GCC unroll 8
    for (int k = 0; k < Depth; ++k) sum += a[k] * load_as<T, lanes>(b + k * b_pitch + j);
    store_vector(c + j, sum);
  }
}

#undef TILE_FUSING

// For very few rows of A: reads B in the order in which it is stored.
template <int N, int APitch, int CPitch, class T, class B>
TILE_INLINE void stream_rows(const T* a, const B* b, i64 b_pitch, T* c, Span rows, int depth, bool clear) {
  for (int k = 0, step; k < depth; k += step, clear = false) {
    step = k + 8 <= depth ? 8 : 1;
    for (i64 i = rows.begin; i < rows.end; ++i) {
      const auto add = step == 8 ? add_rows<8, N, T, B> : add_rows<1, N, T, B>;
      add(a + i * APitch + k, b + k * b_pitch, b_pitch, c + i * CPitch, clear);
    }
  }
}

// Some rows of a few columns, so that those columns of B stay in the first cache. `rows` starts at a whole block.
template <int M, int Vectors, class A, class T>
TILE_INLINE void multiply_panel(A a, const T* b, i64 b_pitch, T* c, i64 c_pitch, Span rows, int depth, bool clear,
                                Upcoming& upcoming) {
  constexpr int rest = M % block_rows;
#pragma GCC unroll 1
  for (i64 i = rows.begin; i < rows.end; i += block_rows) {
    upcoming.fetch_some();
    if constexpr (rest == 2 && M > block_rows) {
      if (i == M - 8 && rows.end == M) {  // two rows alone are too few sums to hide a multiply-add's latency
        for (; i < M; i += 4) {
          multiply_block<4, Vectors>(a.from_row(i), b, b_pitch, c + i * c_pitch, c_pitch, depth, clear);
        }
        return;
      }
    }
    if (rest == 0 || i < M - rest) {
      multiply_block<block_rows, Vectors>(a.from_row(i), b, b_pitch, c + i * c_pitch, c_pitch, depth, clear);
    } else if constexpr (rest > 0) {
      multiply_block<rest, Vectors>(a.from_row(i), b, b_pitch, c + i * c_pitch, c_pitch, depth, clear);
    }
  }
}

// Some rows of four columns.
template <int APitch, int CPitch, class T, class B>
TILE_INLINE void dot_panel(const T* a, const B* b, i64 b_pitch, int apart, T* c, Span rows, int depth, bool clear) {
  i64 i = rows.begin;
  for (; i + 3 <= rows.end; i += 3) {
    dot_block<3, APitch, CPitch>(a + i * APitch, b, b_pitch, apart, c + i * CPitch, depth, clear);
  }
  for (; i < rows.end; ++i) {
    dot_block<1, APitch, CPitch>(a + i * APitch, b, b_pitch, apart, c + i * CPitch, depth, clear);
  }
}

template <int Columns, class From, class To>
__attribute__((noinline)) void pack_panel(const From* __restrict from, i64 from_pitch, To* __restrict to, int rows) {
  constexpr int lanes = Lanes<To>::count;
#pragma GCC unroll 1
  for (int i = 0; i < rows; ++i, from += from_pitch, to += Columns) {
#pragma GCC unroll 4
    for (int j = 0; j < Columns; j += lanes) store_vector(to + j, load_as<To, lanes>(from + j));
  }
}

template <class T>
TILE_INLINE bool is_finite(const T* values, i64 step, int count) {
  bool result = true;
  for (int i = 0; i < count; ++i) result &= values[i * step] - values[i * step] == 0;
  return result;
}

// Transposes a vector's worth of rows, as far as the whole vector that holds `columns`. Fours are turned in registers.
template <int ToPitch, class From, class T>
__attribute__((noinline)) void transpose_strip(const From* from, i64 from_pitch, T* to, int columns) {
  using Row = typename Lanes<T>::Vector;
  constexpr int lanes = Lanes<T>::count;
#pragma GCC unroll 1
  for (int k = 0; k < columns; k += lanes, from += lanes, to += lanes * ToPitch) {
    if constexpr (lanes < 4) {
      for (int i = 0; i < lanes; ++i) {
        for (int j = 0; j < lanes; ++j) to[j * ToPitch + i] = convert<T>(from[i * from_pitch + j]);
      }
    } else {
#pragma GCC unroll 4
      for (int top = 0; top < lanes; top += 4) {
        Row rows[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) rows[i] = load_as<T, lanes>(from + (top + i) * from_pitch);
        const Row a = mix_fours<0, 4, 1, 5>(rows[0], rows[1]), b = mix_fours<0, 4, 1, 5>(rows[2], rows[3]);
        const Row c = mix_fours<2, 6, 3, 7>(rows[0], rows[1]), d = mix_fours<2, 6, 3, 7>(rows[2], rows[3]);
        const Row turned[] = {mix_fours<0, 1, 4, 5>(a, b), mix_fours<2, 3, 6, 7>(a, b), mix_fours<0, 1, 4, 5>(c, d),
                              mix_fours<2, 3, 6, 7>(c, d)};
#pragma GCC unroll 16
        for (int j = 0; j < lanes; ++j) store_vector(to + j * ToPitch + top, four_from<T>(turned[j % 4], j / 4 * 4));
      }
    }
  }
}

constexpr int round_up(int size, int multiple) { return (size + multiple - 1) / multiple * multiple; }

}  // namespace tile::detail
