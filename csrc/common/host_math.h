// The 16-bit floats and the math functions on the host. Include "common/scalar.h", not this file.
//
// Builtins stand in for <cmath>, which alone takes longer to compile than a kernel. What kernels call most is
// written out without branches, so that loops over it vectorise.
#pragma once
#include <fenv.h>

namespace tile {

struct half {
  u16 bits;

  half() = default;

  TILE_INLINE explicit half(float value) {
    const u32 all = reinterpret<u32>(value), magnitude = all & 0x7fffffff;
    // Adding 0.5 lines the value up with the subnormals' last place, and the addition does the rounding.
    const u32 subnormal = reinterpret<u32>(reinterpret<float>(magnitude) + 0.5f) - 0x3f000000;
    const u32 normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const u32 finite = magnitude < (113u << 23) ? subnormal : normal;
    const u32 beyond = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    bits = u16((magnitude < (143u << 23) ? finite : beyond) | (all >> 16 & 0x8000));
  }

  TILE_INLINE operator float() const {
    const u32 magnitude = u32(bits & 0x7fff) << 13;
    const u32 normal = magnitude + (magnitude >= (31u << 23) ? 224u << 23 : 112u << 23);
    const u32 subnormal = reinterpret<u32>(reinterpret<float>(magnitude + (113u << 23)) - 0x1p-14f);
    return reinterpret<float>((magnitude < (1u << 23) ? subnormal : normal) | u32(bits & 0x8000) << 16);
  }
};

struct bfloat16 {
  u16 bits;

  bfloat16() = default;

  TILE_INLINE explicit bfloat16(float value) {
    const u32 all = reinterpret<u32>(value);
    bits = u16(((all & 0x7fffffff) > 0x7f800000 ? all | 0x400000 : all + 0x7fff + (all >> 16 & 1)) >> 16);
  }

  TILE_INLINE operator float() const { return reinterpret<float>(u32(bits) << 16); }
};

TILE_INLINE u32 popcount(u32 x) { return __builtin_popcount(x); }
TILE_INLINE u64 popcount(u64 x) { return __builtin_popcountll(x); }
TILE_INLINE u32 clz(u32 x) { return x ? __builtin_clz(x) : 32; }
TILE_INLINE u64 clz(u64 x) { return x ? __builtin_clzll(x) : 64; }

#define TILE_BUILTIN_1(name, builtin)                                   \
  TILE_INLINE float name(float x) { return __builtin_##builtin##f(x); } \
  TILE_INLINE double name(double x) { return __builtin_##builtin(x); }
#define TILE_BUILTIN_2(name)                                                     \
  TILE_INLINE float name(float x, float y) { return __builtin_##name##f(x, y); } \
  TILE_INLINE double name(double x, double y) { return __builtin_##name(x, y); }

TILE_BUILTIN_1(abs, fabs)
TILE_BUILTIN_1(expm1, expm1)
TILE_BUILTIN_1(log, log)
TILE_BUILTIN_1(log2, log2)
TILE_BUILTIN_1(log10, log10)
TILE_BUILTIN_1(log1p, log1p)
TILE_BUILTIN_1(sqrt, sqrt)
TILE_BUILTIN_1(sin, sin)
TILE_BUILTIN_1(cos, cos)
TILE_BUILTIN_1(tan, tan)
TILE_BUILTIN_1(asin, asin)
TILE_BUILTIN_1(acos, acos)
TILE_BUILTIN_1(atan, atan)
TILE_BUILTIN_1(sinh, sinh)
TILE_BUILTIN_1(cosh, cosh)
TILE_BUILTIN_1(asinh, asinh)
TILE_BUILTIN_1(acosh, acosh)
TILE_BUILTIN_1(atanh, atanh)
TILE_BUILTIN_1(floor, floor)
TILE_BUILTIN_1(ceil, ceil)
TILE_BUILTIN_1(trunc, trunc)
TILE_BUILTIN_1(round, nearbyint)
TILE_BUILTIN_2(pow)
TILE_BUILTIN_2(atan2)
TILE_BUILTIN_2(fmod)
TILE_BUILTIN_2(copysign)

#undef TILE_BUILTIN_1
#undef TILE_BUILTIN_2

TILE_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
TILE_INLINE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }

namespace detail {

// Fused only where the processor does that in one instruction.
TILE_INLINE float multiply_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// The coefficients run from the highest power down.
template <class... Floats>
TILE_INLINE float polynomial(float x, float sum, Floats... coefficients) {
  ((sum = multiply_add(sum, x, coefficients)), ...);
  return sum;
}

// NaN passes through.
TILE_INLINE float clamp(float x, float low, float high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

// Adding this leaves a small float's nearest integer in the low bits of the sum.
constexpr float round_shift = 0x1.8p23f;

// e^x * 2^n, for |x| <= ln(2) / 2 and `shifted` = n + round_shift.
TILE_INLINE float scaled_exp(float x, float shifted) {
  const float sum = polynomial(x, 1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f);
  // Two factors, since 2^n itself may be subnormal or too large.
  const i32 n = i32(reinterpret<u32>(shifted) - reinterpret<u32>(round_shift)), first = n >> 1;
  return sum * reinterpret<float>(u32(first + 127) << 23) * reinterpret<float>(u32(n - first + 127) << 23);
}

}  // namespace detail

TILE_INLINE float exp(float x) {
  x = detail::clamp(x, -110.0f, 90.0f);
  const float shifted = detail::multiply_add(x, 1.44269504f, detail::round_shift), n = shifted - detail::round_shift;
  // ln(2) in two parts, the first so short that its product with n is exact.
  const float rest = detail::multiply_add(n, 2.12194440e-4f, detail::multiply_add(n, -0.693359375f, x));
  return detail::scaled_exp(rest, shifted);
}

TILE_INLINE float exp2(float x) {
  x = detail::clamp(x, -160.0f, 130.0f);
  const float shifted = x + detail::round_shift;
  return detail::scaled_exp((x - (shifted - detail::round_shift)) * 0.693147181f, shifted);
}

// Least-squares fits at Chebyshev nodes: of erf(x) / x - 1 in x^2 up to 1, and of log(erfc(x)) from there to 4.
TILE_INLINE float erf(float x) {
  const float size = detail::clamp(abs(x), 0.0f, 4.0f);
  const float near = detail::polynomial(x * x, 7.88249745e-05f, -0.000801885501f, 0.00518931216f, -0.0268543288f,
                                        0.112835974f, -0.37612626f, 0.128379166f);
  const float far = detail::polynomial(size, -2.17903216e-05f, 0.000442607678f, -0.00421111425f, 0.0252266284f,
                                       -0.108448848f, -0.633190572f, -1.12959397f, 0.000191478495f);
  return size < 1 ? detail::multiply_add(x, near, x) : copysign(1 - exp(far), x);
}

// Near 0 the exponential form cancels, so there it is a fit of (tanh(x) / x - 1) / x^2 in x^2.
TILE_INLINE float tanh(float x) {
  const float size = abs(x);
  const float near = detail::polynomial(x * x, -0.0057040574f, 0.0206378773f, -0.0537391603f, 0.133314312f,
                                        -0.333332807f);
  const float far = 1 - 2 / (exp(2 * size) + 1);
  return copysign(size < 0.625f ? detail::multiply_add(size * size * size, near, size) : far, x);
}

TILE_INLINE double erf(double x) { return __builtin_erf(x); }
TILE_INLINE double tanh(double x) { return __builtin_tanh(x); }
TILE_INLINE double exp(double x) { return __builtin_exp(x); }
TILE_INLINE double exp2(double x) { return __builtin_exp2(x); }

#define TILE_FOR_FLOAT(T)                                                \
  TILE_INLINE bool isnan(T x) { return x != x; }                         \
  TILE_INLINE bool isinf(T x) { return abs(x) == __builtin_inff(); }     \
  TILE_INLINE bool isfinite(T x) { return abs(x) < __builtin_inff(); }   \
  TILE_INLINE T max(T a, T b) { return (a < b) | (a != a) ? b : a; }     \
  TILE_INLINE T min(T a, T b) { return (b < a) | (a != a) ? b : a; }     \
  TILE_INLINE T max_nan(T a, T b) { return (a < b) | (b != b) ? b : a; } \
  TILE_INLINE T min_nan(T a, T b) { return (b < a) | (b != b) ? b : a; } \
  TILE_INLINE T exp10(T x) { return pow(T(10), x); }                     \
  TILE_INLINE T rsqrt(T x) { return 1 / sqrt(x); }                       \
  TILE_INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }

TILE_FOR_FLOAT(float)
TILE_FOR_FLOAT(double)

#undef TILE_FOR_FLOAT

#define TILE_FAST(name) TILE_INLINE float fast_##name(float x) { return name(x); }
TILE_FAST(exp) TILE_FAST(exp10) TILE_FAST(log) TILE_FAST(log2) TILE_FAST(log10)
TILE_FAST(sin) TILE_FAST(cos) TILE_FAST(tan)
TILE_INLINE float fast_rcp(float x) { return 1 / x; }

// The operands and the result are volatile, which keeps the operation whole, and between the changes of mode.
template <int Mode, class T, class Function>
TILE_INLINE T rounded(Function function, T x, T y = 0, T z = 0) {
  const volatile T a = x, b = y, c = z;  // GCC forgets that a parameter is volatile when it inlines
  if (Mode != FE_TONEAREST) fesetround(Mode);
  const volatile T result = function(a, b, c);
  if (Mode != FE_TONEAREST) fesetround(FE_TONEAREST);
  return result;
}

#define TILE_ROUNDED_AS(name, Mode, value) \
  template <class T, class... Rest>        \
  TILE_INLINE T name(T first, Rest... rest) { return rounded<Mode, T>([](T a, T b, T c) { return value; }, first, rest...); }
#define TILE_ROUNDED(mode, Mode)                                                                                  \
  TILE_ROUNDED_AS(add_##mode, Mode, a + b) TILE_ROUNDED_AS(mul_##mode, Mode, a * b)                               \
  TILE_ROUNDED_AS(div_##mode, Mode, a / b) TILE_ROUNDED_AS(sqrt_##mode, Mode, sqrt(a))                            \
  TILE_ROUNDED_AS(fma_##mode, Mode, fma(a, b, c))
TILE_ROUNDED(rn, FE_TONEAREST) TILE_ROUNDED(rz, FE_TOWARDZERO) TILE_ROUNDED(ru, FE_UPWARD) TILE_ROUNDED(rd, FE_DOWNWARD)

#undef TILE_FAST
#undef TILE_ROUNDED
#undef TILE_ROUNDED_AS

}  // namespace tile
