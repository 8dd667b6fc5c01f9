// The names that imported source expects, on the GPU and on the host.
#pragma once
#include "common/scalar.h"

#ifdef __CUDACC__
using int8_t = tile::i8;
using int16_t = tile::i16;
using int32_t = tile::i32;
using int64_t = tile::i64;
using uint8_t = tile::u8;
using uint16_t = tile::u16;
using uint32_t = tile::u32;
using uint64_t = tile::u64;
#if __has_include(<cuda_fp16.h>)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif
#else
#include <math.h>
#include <stdint.h>

#include <cstdint>
// The host's own 64-bit integers may be `long`, to which no pointer to a `long long` converts.
using tile_int64_t = tile::i64;
using tile_uint64_t = tile::u64;
namespace std {
using ::tile_int64_t;
using ::tile_uint64_t;
}  // namespace std
#define int64_t tile_int64_t
#define uint64_t tile_uint64_t
#define __device__
#define __forceinline__ inline
// CUDA's arithmetic that has one value wherever it runs, or an error that the exact result is within.
// As templates, they yield to a source's own definitions for the host.
template <int = 0>
inline float __fdividef(float x, float y) { return x / y; }
template <int = 0>
inline float __frcp_rn(float x) { return 1.0f / x; }
template <int = 0>
inline float __fadd_rn(float x, float y) { return x + y; }
template <int = 0>
inline float __fmul_rn(float x, float y) { return x * y; }
template <int = 0>
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
template <int = 0>
inline int __popc(unsigned int x) { return __builtin_popcount(x); }
template <int = 0>
inline int __ffs(int x) { return __builtin_ffs(x); }
#endif

#define TL_DEVICE __device__ __forceinline__
using uint = unsigned int;
using half_t = tile::half;
using bfloat16_t = tile::bfloat16;
