// Vectors of any length, and their conversions from and to narrow types. Each equals the scalar conversion.
//
// Compilers split these conversions into many steps, and <immintrin.h> takes longer to compile than a kernel. So on
// x86 each is its one instruction, as assembly.
#pragma once
#include "common/scalar.h"

#if defined(__AVX2__) && defined(__F16C__) && defined(__FMA__)
#define TILE_AVX2
#endif

namespace tile {
namespace detail {

#if defined(__AVX512F__)
constexpr int vector_bytes = 64;
#elif defined(__AVX__)
constexpr int vector_bytes = 32;
#else
constexpr int vector_bytes = 16;
#endif

template <class T, int Count>
struct VectorOf {
  typedef T type __attribute__((vector_size(Count * sizeof(T))));
};

// A typedef's lesser alignment would be lost in templates.
template <class V>
struct __attribute__((packed)) Unaligned {
  V vector;
};

}  // namespace detail

template <class T, int Count> using Vector = typename detail::VectorOf<T, Count>::type;

template <class V> TILE_INLINE V load_vector(const void* from) {
  return static_cast<const detail::Unaligned<V>*>(from)->vector;
}

template <class V> TILE_INLINE void store_vector(void* to, V vector) {
  static_cast<detail::Unaligned<V>*>(to)->vector = vector;
}

// GCC compares a vector that is wider than a register one lane at a time, so this gives `compare` a half at a time.
template <class V, class Compare>
TILE_INLINE auto compared(V a, V b, Compare compare) {
  if constexpr (sizeof(V) <= detail::vector_bytes) {
    return compare(a, b);
  } else {
    using Half = Vector<decltype(+a[0]), sizeof(V) / sizeof(a[0]) / 2>;
    struct Halves { Half low, high; };
    const auto x = reinterpret<Halves>(a), y = reinterpret<Halves>(b);
    return reinterpret<decltype(a < b)>(Halves{Half(compare(x.low, y.low)), Half(compare(x.high, y.high))});
  }
}

// Each gives -1 in the lanes where it holds, and 0 in the others.
template <class V> TILE_INLINE auto less(V a, V b) { return compared(a, b, [](auto x, auto y) { return x < y; }); }
template <class V> TILE_INLINE auto equal(V a, V b) { return compared(a, b, [](auto x, auto y) { return x == y; }); }
template <class V> TILE_INLINE auto at_most(V a, V b) { return compared(a, b, [](auto x, auto y) { return x <= y; }); }

template <class Mask, class V>
TILE_INLINE V select(Mask holds, V a, V b) {
  if constexpr (sizeof(V) <= detail::vector_bytes) return holds ? a : b;
  else return V((holds & Mask(a)) | (~holds & Mask(b)));
}

template <class To, class From>
TILE_INLINE To convert(From value) {
  if constexpr (same<To, From>) return value;
  else if constexpr (is_narrow_float<From> || is_narrow_float<To>) return To(float(value));
  else return To(value);
}

// Takes `a` and then `b` as one row of lanes, and gives those named.
template <int... Lane, class V>
TILE_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lane...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Lane...});
#endif
}

// The same shuffle of each four lanes, with `b`'s counted from 4. Crossing between fours would take longer.
template <int A, int B, int C, int D, class V, int... Lane>
TILE_INLINE V mix_fours(V a, V b) {
  constexpr int lanes = sizeof(V) / sizeof(a[0]), taken[] = {A, B, C, D};
  if constexpr (sizeof...(Lane) < lanes) return mix_fours<A, B, C, D, V, Lane..., sizeof...(Lane)>(a, b);
  else return shuffle<(taken[Lane % 4] / 4 * lanes + Lane / 4 * 4 + taken[Lane % 4] % 4)...>(a, b);
}

// Each four lanes hold the totals of those lanes in `a`, `b`, `c` and `d`.
template <class V>
TILE_INLINE V totals_of_fours(V a, V b, V c, V d) {
  const V low = mix_fours<0, 4, 1, 5>(a, b) + mix_fours<2, 6, 3, 7>(a, b);
  const V high = mix_fours<0, 4, 1, 5>(c, d) + mix_fours<2, 6, 3, 7>(c, d);
  return mix_fours<0, 1, 4, 5>(low, high) + mix_fours<2, 3, 6, 7>(low, high);
}

template <class T, class V>
TILE_INLINE Vector<T, 4> four_from(V vector, int first) {
  Vector<T, 4> four;
  __builtin_memcpy(&four, reinterpret_cast<const T*>(&vector) + first, sizeof four);
  return four;
}

// Loads `Count` small integers, or the bits of narrow floats, each into 32 bits.
template <int Count, class T>
TILE_INLINE Vector<i32, Count> load_extended(const T* from) {
  if constexpr (is_narrow_float<T>) {
    return load_extended<Count>(&from->bits);
  } else {
#ifdef TILE_AVX2
    const auto& small = *reinterpret_cast<const T (*)[Count]>(from);
    Vector<i32, Count> result;
    if constexpr (same<T, u8>) asm("vpmovzxbd %1, %0" : "=v"(result) : "m"(small));
    if constexpr (same<T, i8>) asm("vpmovsxbd %1, %0" : "=v"(result) : "m"(small));
    if constexpr (same<T, u16>) asm("vpmovzxwd %1, %0" : "=v"(result) : "m"(small));
    if constexpr (same<T, i16>) asm("vpmovsxwd %1, %0" : "=v"(result) : "m"(small));
    return result;
#else
    return __builtin_convertvector(load_vector<Vector<T, Count>>(from), Vector<i32, Count>);
#endif
  }
}

// The floats for which these are the bits of a `T`.
template <class T, int Count>
TILE_INLINE Vector<float, Count> widen(Vector<i32, Count> bits) {
  using Floats = Vector<float, Count>;
  using Integers = Vector<i32, Count>;
  if constexpr (same<T, bfloat16>) {
    return Floats(bits << 16);
  } else if constexpr (same<T, float8_e4m3>) {
    const Integers magnitude = bits << 20 & 0x7f << 20;
    // Without its leading 1 a subnormal is twice this, less the least normal number. For others that is no less.
    const Floats normal = Floats(magnitude + (120 << 23)), subnormal = normal + normal - 0x1p-6f;
    const Integers number = select(less(Integers(subnormal), Integers(normal)), Integers(subnormal), Integers(normal));
    const Integers is_nan = equal(magnitude, Integers{} + (0x7f << 20));
    return Floats(select(is_nan, Integers{} + 0x7fc00000, number) | bits >> 7 << 31);
  } else if constexpr (same<T, float8_e5m2>) {
    return widen<half, Count>(bits << 8);
  } else {
    Floats result;
#ifdef TILE_AVX2
    asm("vcvtph2ps %1, %0" : "=v"(result) : "v"(__builtin_convertvector(bits, Vector<u16, Count>)));
#else
    for (int lane = 0; lane < Count; ++lane) result[lane] = reinterpret<half>(u16(bits[lane]));
#endif
    return result;
  }
}

// The bits of each float, rounded to `half` or `bfloat16`.
template <class T, int Count>
TILE_INLINE Vector<i32, Count> narrow(Vector<float, Count> values) {
  using Integers = Vector<i32, Count>;
  if constexpr (same<T, bfloat16>) {
    const auto all = Vector<u32, Count>(values);
    return Integers(select(equal(values, values), all + 0x7fff + (all >> 16 & 1), all | 0x400000) >> 16);
  } else {
    Integers result;
#ifdef TILE_AVX2
    Vector<u16, Count> halves;
    asm("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(values));
    asm("vpmovzxwd %1, %0" : "=v"(result) : "v"(halves));
#else
    for (int lane = 0; lane < Count; ++lane) result[lane] = half(values[lane]).bits;
#endif
    return result;
  }
}

// Loads `Count` elements as `To`.
template <class To, int Count, class T>
TILE_INLINE Vector<To, Count> load_as(const T* from) {
  if constexpr (same<T, To>) {
    return load_vector<Vector<T, Count>>(from);
#ifdef TILE_AVX2
  } else if constexpr (same<T, half> && same<To, float>) {
    Vector<float, Count> result;
    asm("vcvtph2ps %1, %0" : "=v"(result) : "m"(*reinterpret_cast<const T (*)[Count]>(from)));
    return result;
#endif
  } else if constexpr (is_narrow_float<T> && same<To, float>) {
    return widen<T, Count>(load_extended<Count>(from));
  } else if constexpr (sizeof(T) < 4 && !same<T, bool> && same<To, i32>) {
    return load_extended<Count>(from);
  } else {
    Vector<To, Count> result;
    for (int lane = 0; lane < Count; ++lane) result[lane] = convert<To>(from[lane]);
    return result;
  }
}

}  // namespace tile
