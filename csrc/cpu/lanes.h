// What the loops that the back end vectorises are made of: eight iterations at a time, each in 32 bits.
#pragma once
#include "cpu/vectors.h"

namespace tile::lanes {

constexpr int count = 8;
template <class T> using Of = Vector<T, count>;
using Integers = Of<i32>;
using Floats = Of<float>;

template <class T> TILE_INLINE Of<T> splat(T x) { return Of<T>{x, x, x, x, x, x, x, x}; }
template <class T, class... Rest> TILE_INLINE Of<T> of(T first, Rest... rest) { return Of<T>{first, rest...}; }

template <class T, class V> TILE_INLINE Of<T> bits_as(V x) { return Of<T>(x); }
template <class T, class V> TILE_INLINE Of<T> convert(V x) { return __builtin_convertvector(x, Of<T>); }
template <class T> TILE_INLINE Floats widen(Integers bits) { return tile::widen<T, count>(bits); }
template <class T> TILE_INLINE Integers narrow(Floats x) { return tile::narrow<T, count>(x); }

// What a small integer type keeps of each lane.
template <class T> TILE_INLINE Integers wrap(Integers x) {
  constexpr int spare = 32 - 8 * sizeof(T);
  if constexpr (T(-1) < 0) return x << spare >> spare;
  else return x & i32(T(-1));
}

using tile::at_most, tile::equal, tile::less, tile::select;
template <class V> TILE_INLINE Integers unequal(V a, V b) { return ~equal(a, b); }

TILE_INLINE Floats fma(Floats a, Floats b, Floats c) {
#ifdef TILE_AVX2
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#else
  for (int lane = 0; lane < count; ++lane) c[lane] = tile::fma(a[lane], b[lane], c[lane]);
#endif
  return c;
}

// A matmul's step, which is fused where that is quick.
TILE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#ifdef TILE_AVX2
  return fma(a, b, c);
#else
  return a * b + c;
#endif
}

template <class... Parts> TILE_INLINE Floats sum(Parts... parts) { return (parts + ...); }

template <class T> TILE_INLINE auto lane_of(T element) {
  if constexpr (is_narrow_float<T>) return i32(element.bits);
  else if constexpr (sizeof(T) < 4) return i32(element);
  else return element;
}

template <class T> TILE_INLINE auto load(const T& first) {
  if constexpr (sizeof(T) < 4) return load_extended<count>(&first);
  else return load_vector<Of<T>>(&first);
}

template <class T, class V> TILE_INLINE void store(T& first, V x) {
  if constexpr (sizeof(T) < 4) store_vector(&first, convert<typename Unsigned<sizeof(T)>::type>(x));
  else store_vector(&first, x);
}

// The lanes of `b` whose bits are set in `Mask`, and the others of `a`.
template <int Mask, class V> TILE_INLINE V blend(V a, V b) {
#ifdef TILE_AVX2
  asm("vpblendd %3, %2, %1, %0" : "=x"(a) : "x"(a), "x"(b), "n"(Mask));
  return a;
#else
  return select(-(splat(Mask) >> Integers{0, 1, 2, 3, 4, 5, 6, 7} & 1), b, a);
#endif
}

template <int... Offsets>
struct Pattern {
  static constexpr int offsets[] = {Offsets...};

  static constexpr int lanes_at(int offset) {
    int mask = 0;
    for (int lane = 0; lane < count; ++lane) mask |= (offsets[lane] == offset) << lane;
    return mask;
  }

  static constexpr bool is_run() {
    int lane = 0;
    return ((Offsets == offsets[0] + lane++) && ...);
  }

  static constexpr int span() {
    int last = 0;
    for (const int offset : offsets) last = offset > last ? offset : last;
    return last + 1;
  }

  // Each element is loaded into all lanes, which takes no arithmetic unit, and then blended in.
  template <int Lane, class T, class V> static TILE_INLINE V from_lane(const T* first, V earlier) {
    if constexpr (Lane == count) {
      return earlier;
    } else if constexpr (constexpr int mask = lanes_at(offsets[Lane]); mask % (1 << Lane)) {
      return from_lane<Lane + 1>(first, earlier);
    } else {
      return from_lane<Lane + 1>(first, blend<mask>(earlier, splat(lane_of(first[offsets[Lane]]))));
    }
  }
};

// Each lane takes the element that lies its offset after `first`. Nothing beyond those is read.
template <int... Offsets, class T> TILE_INLINE auto pick(const T& first) {
  using P = Pattern<Offsets...>;
  constexpr int bytes = P::span() * sizeof(T), lowest = P::offsets[0];
  if constexpr (P::is_run()) {
    return load((&first)[lowest]);
  } else if constexpr (sizeof(T) < 4 && (bytes == 2 || bytes == 4)) {
    const i32 word = load_vector<typename Unsigned<bytes>::type>(&first);
    const Integers shifted = splat(word) >> Integers{Offsets...} * i32(8 * sizeof(T));
    if constexpr (is_narrow_float<T>) return wrap<decltype(first.bits)>(shifted);
    else return wrap<T>(shifted);
  } else {
    return P::template from_lane<1>(&first, splat(lane_of((&first)[lowest])));
  }
}

template <class T> TILE_INLINE auto gather(const T& first, Integers index) {
  const auto at = [&](int lane) { return lane_of((&first)[index[lane]]); };
  return of(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7));
}

// From a short table, which is also given as one vector or two.
template <class T, class V, class... High>
TILE_INLINE V look_up(const T& first, Integers index, V low, High... high) {
#ifdef TILE_AVX2
  asm("vpermd %2, %1, %0" : "=v"(low) : "v"(index), "v"(low));
  if constexpr (sizeof...(High) > 0) return index << 28 < 0 ? look_up(first, index, high...) : low;
  else return low;
#else
  return gather(first, index);
#endif
}

// Lane i is the total of vector i.
TILE_INLINE Floats totals(const Floats (&rows)[count]) {
  const Floats a = totals_of_fours(rows[0], rows[1], rows[2], rows[3]);
  const Floats b = totals_of_fours(rows[4], rows[5], rows[6], rows[7]);
  return shuffle<0, 1, 2, 3, 8, 9, 10, 11>(a, b) + shuffle<4, 5, 6, 7, 12, 13, 14, 15>(a, b);
}

template <int Rows, int Columns>
__attribute__((noinline)) void add_totals(const float (&sums)[Rows][Columns][count], float (&c)[Rows][Columns],
                                          bool clear) {
  constexpr int size = Rows * Columns, whole = size / count * count;
  const float* const from = reinterpret_cast<const float*>(sums);
  float* const to = reinterpret_cast<float*>(c);
  Floats rows[count];
#pragma GCC unroll 1
  for (int first = 0; first < whole; first += count) {
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) rows[i] = load(from[(first + i) * count]);
    store(to[first], (clear ? Floats{} : load(to[first])) + totals(rows));
  }
  if constexpr (whole < size) {
    for (int i = 0; i < count; ++i) rows[i] = whole + i < size ? load(from[(whole + i) * count]) : Floats{};
    const Floats rest = totals(rows);
    for (int i = whole; i < size; ++i) to[i] = (clear ? 0 : to[i]) + rest[i - whole];
  }
}

}  // namespace tile::lanes
