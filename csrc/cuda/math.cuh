// The 16-bit floats and the math functions on the GPU. `common/scalar.h` includes this; `common/host_math.h` twins it.
#pragma once

namespace tile {

struct alignas(2) half {
  u16 bits;
  half() = default;
  TILE_INLINE explicit half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  TILE_INLINE operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct alignas(2) bfloat16 {
  u16 bits;
  bfloat16() = default;
  TILE_INLINE explicit bfloat16(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  TILE_INLINE operator float() const {
    float wide;  // a shift would take a second instruction for the upper half of a word
    asm("mov.b32 %0, {0, %1};" : "=f"(wide) : "h"(bits));
    return wide;
  }
};

TILE_INLINE u32 popcount(u32 x) { return __popc(x); }
TILE_INLINE u64 popcount(u64 x) { return __popcll(x); }
TILE_INLINE u32 clz(u32 x) { return __clz(x); }
TILE_INLINE u64 clz(u64 x) { return __clzll(x); }

#define TILE_MATH_1(name, builtin)                            \
  TILE_INLINE float name(float x) { return ::builtin##f(x); } \
  TILE_INLINE double name(double x) { return ::builtin(x); }
#define TILE_MATH_2(name, builtin)                                        \
  TILE_INLINE float name(float x, float y) { return ::builtin##f(x, y); } \
  TILE_INLINE double name(double x, double y) { return ::builtin(x, y); }

TILE_MATH_1(abs, fabs)
TILE_MATH_1(exp, exp)
TILE_MATH_1(exp2, exp2)
TILE_MATH_1(exp10, exp10)
TILE_MATH_1(expm1, expm1)
TILE_MATH_1(log, log)
TILE_MATH_1(log2, log2)
TILE_MATH_1(log10, log10)
TILE_MATH_1(log1p, log1p)
TILE_MATH_1(sqrt, sqrt)
TILE_MATH_1(rsqrt, rsqrt)
TILE_MATH_1(erf, erf)
TILE_MATH_1(sin, sin)
TILE_MATH_1(cos, cos)
TILE_MATH_1(tan, tan)
TILE_MATH_1(asin, asin)
TILE_MATH_1(acos, acos)
TILE_MATH_1(atan, atan)
TILE_MATH_1(sinh, sinh)
TILE_MATH_1(cosh, cosh)
TILE_MATH_1(tanh, tanh)
TILE_MATH_1(asinh, asinh)
TILE_MATH_1(acosh, acosh)
TILE_MATH_1(atanh, atanh)
TILE_MATH_1(floor, floor)
TILE_MATH_1(ceil, ceil)
TILE_MATH_1(trunc, trunc)
TILE_MATH_1(round, rint)
TILE_MATH_2(max, fmax)
TILE_MATH_2(min, fmin)
TILE_MATH_2(pow, pow)
TILE_MATH_2(atan2, atan2)
TILE_MATH_2(fmod, fmod)
TILE_MATH_2(copysign, copysign)

TILE_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
TILE_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }

#define TILE_FAST(name) TILE_INLINE float fast_##name(float x) { return __##name##f(x); }
TILE_FAST(exp) TILE_FAST(exp10) TILE_FAST(log) TILE_FAST(log2) TILE_FAST(log10)
TILE_FAST(sin) TILE_FAST(cos) TILE_FAST(tan)

TILE_INLINE float fast_rcp(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Written out, since fast math makes the intrinsics flush subnormal numbers.
#define TILE_ROUNDED_AS(T, mode, suffix, r)                                                                    \
  TILE_INLINE T add_##mode(T a, T b) { asm("add" suffix " %0, %0, %1;" : "+" r(a) : r(b)); return a; }         \
  TILE_INLINE T mul_##mode(T a, T b) { asm("mul" suffix " %0, %0, %1;" : "+" r(a) : r(b)); return a; }         \
  TILE_INLINE T div_##mode(T a, T b) { asm("div" suffix " %0, %0, %1;" : "+" r(a) : r(b)); return a; }         \
  TILE_INLINE T sqrt_##mode(T a) { asm("sqrt" suffix " %0, %0;" : "+" r(a)); return a; }                       \
  TILE_INLINE T fma_##mode(T a, T b, T c) { asm("fma" suffix " %0, %0, %1, %2;" : "+" r(a) : r(b), r(c)); return a; }
#define TILE_ROUNDED(mode, ptx) TILE_ROUNDED_AS(float, mode, ptx ".f32", "f") TILE_ROUNDED_AS(double, mode, ptx ".f64", "d")
TILE_ROUNDED(rn, ".rn") TILE_ROUNDED(rz, ".rz") TILE_ROUNDED(ru, ".rp") TILE_ROUNDED(rd, ".rm")

template <class T> TILE_INLINE bool isnan(T x) { return x != x; }
template <class T> TILE_INLINE bool isinf(T x) { return tile::abs(x) == __uint_as_float(0x7f800000u); }
template <class T> TILE_INLINE bool isfinite(T x) { return tile::abs(x) < __uint_as_float(0x7f800000u); }
TILE_INLINE double sigmoid(double x) { return 1 / (1 + tile::exp(-x)); }
// An exact division is a branch and a call. This one is within 2 ulp, and gives 0 where the result is subnormal.
TILE_INLINE float sigmoid(float x) { return __fdividef(1, 1 + tile::exp(-x)); }

TILE_INLINE float max_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

TILE_INLINE float min_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

TILE_INLINE double max_nan(double a, double b) { return a < b || b != b ? b : a; }
TILE_INLINE double min_nan(double a, double b) { return b < a || b != b ? b : a; }

}  // namespace tile
