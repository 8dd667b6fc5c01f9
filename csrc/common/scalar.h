// Scalar types and arithmetic with one meaning on the GPU and on the host. On the GPU it includes nothing.
#pragma once

#ifdef __CUDACC__
#define TILE_INLINE __device__ __forceinline__
#else
#define TILE_INLINE inline __attribute__((always_inline))
#endif

namespace tile {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <int Bytes> struct Unsigned;
template <> struct Unsigned<1> { using type = u8; };
template <> struct Unsigned<2> { using type = u16; };
template <> struct Unsigned<4> { using type = u32; };
template <> struct Unsigned<8> { using type = u64; };

template <class To, class From>
TILE_INLINE To reinterpret(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
#ifdef __CUDACC__
  memcpy(&result, &value, sizeof(To));
#else
  __builtin_memcpy(static_cast<void*>(&result), &value, sizeof(To));
#endif
  return result;
}

}  // namespace tile

// Each defines `half` and `bfloat16` (explicit from float, implicit to float), and the float and double forms of
// the math functions in `FUNCTIONS`, with `max` and `min`.
#ifdef __CUDACC__
#include "cuda/math.cuh"
#else
#include "common/host_math.h"
#endif
#include "common/float8.h"

namespace tile {

// Integers, and the narrow floats by way of float.
template <class T> TILE_INLINE T max(T a, T b) {
  if constexpr (is_narrow_float<T>) return T(tile::max(float(a), float(b)));
  else return a < b ? b : a;
}

template <class T> TILE_INLINE T min(T a, T b) {
  if constexpr (is_narrow_float<T>) return T(tile::min(float(a), float(b)));
  else return b < a ? b : a;
}

enum class Update { add, mul, max, min, max_nan, min_nan, bit_and, bit_or, bit_xor, exchange, set_nibble };

template <Update Op, class T> TILE_INLINE T updated(T old, T term) {
  if constexpr (Op == Update::exchange) return term;
  else if constexpr (Op == Update::set_nibble) return T(term & 16 ? (old & 15) | term << 4 : (old & 0xf0) | term);
  else if constexpr (is_narrow_float<T>) return T(updated<Op>(float(old), float(term)));
  else if constexpr (Op == Update::add) return T(old + term);
  else if constexpr (Op == Update::mul && (same<T, float> || same<T, double>)) return old * term;
  else if constexpr (Op == Update::mul) return T(u64(old) * u64(term));
  else if constexpr (Op == Update::max) return tile::max(old, term);
  else if constexpr (Op == Update::min) return tile::min(old, term);
  else if constexpr (Op == Update::max_nan) return tile::max_nan(old, term);
  else if constexpr (Op == Update::min_nan) return tile::min_nan(old, term);
  else if constexpr (Op == Update::bit_and) return T(old & term);
  else if constexpr (Op == Update::bit_or) return T(old | term);
  else return T(old ^ term);
}

// What compare-and-swap leaves. It compares bits, so it can replace a NaN.
template <class T> TILE_INLINE T swapped(T old, T expected, T value) {
  using Bits = typename Unsigned<sizeof(T)>::type;
  return reinterpret<Bits>(old) == reinterpret<Bits>(expected) ? value : old;
}

template <class T> TILE_INLINE T absolute(T value) {
  return value < 0 ? T(0 - (typename Unsigned<sizeof(T)>::type)value) : value;
}

// `value`, of which NVRTC may then assume nothing.
template <class T> TILE_INLINE T opaque(T value) {
#ifdef __CUDACC__
  if constexpr (sizeof(T) == 8) asm("" : "+l"(value));
  else asm("" : "+r"(value));
#endif
  return value;
}

// `a | b`, or `a ^ b`, as a sum.
template <bool Exclusive, class T> TILE_INLINE T joined_bits(T a, T b) {
  using Wide = typename Unsigned<sizeof(T) == 8 ? 8 : 4>::type;
  const Wide first = opaque(Wide(a)), both = opaque(first & Wide(b));
  return T(first + Wide(b) - (both << Exclusive));
}

// A float or double as an integer. What does not fit gives the nearest that does, and NaN gives 0.
template <class T, class F> TILE_INLINE T truncated(F value) {
  constexpr bool is_signed = T(-1) < 0;
  constexpr T greatest = T(~0ull >> (64 - 8 * sizeof(T) + is_signed)), least = is_signed ? -greatest - 1 : 0;
#ifdef __CUDACC__
  if constexpr (same<F, float> && same<T, u32>) return __float2uint_rz(value);
  if constexpr (same<F, float> && same<T, i32>) return __float2int_rz(value);
  if constexpr (same<F, float> && sizeof(T) < 4) return T(tile::min<int>(tile::max<int>(__float2int_rz(value), least), greatest));
#endif
  return value >= F(greatest) ? greatest : value > F(least) ? T(value) : value == value ? least : 0;
}

template <class T> TILE_INLINE T infinity() { return reinterpret<float>(0x7f800000u); }
template <class T> TILE_INLINE T not_a_number() { return reinterpret<float>(0x7fc00000u); }

// Python's `//` and `%`; a zero divisor gives 0. Unsigned ones do not branch, so that repeats are seen and merged.
template <class T> TILE_INLINE T floor_divide(T a, T b) {
  if constexpr (T(-1) > 0) {
    return T(a / tile::max(b, T(1))) & T(0 - T(b != 0));
  } else {
    if (b == 0) return 0;
    if (b == -1) return T(0 - (typename Unsigned<sizeof(T)>::type)a);  // the one quotient that can trap
    const T quotient = a / b;
    return quotient - (quotient * b != a && (a < 0) != (b < 0));
  }
}

template <class T> TILE_INLINE T floor_modulo(T a, T b) {
  if constexpr (T(-1) > 0) {
    return T(a % tile::max(b, T(1)));
  } else {
    if (b == 0 || b == -1) return 0;
    const T remainder = a % b;
    return remainder != 0 && (remainder < 0) != (b < 0) ? remainder + b : remainder;
  }
}

}  // namespace tile
