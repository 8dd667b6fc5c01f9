// The synchronous matmuls of one warp, and the load that feeds them. All 32 lanes take part in both.
#pragma once
#include "cuda/memory.cuh"

namespace tile {

#if __CUDA_ARCH__ >= 800

#define TILE_MMA(shape_and_types, accumulator)                                                                   \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
      : accumulator(d[0]), accumulator(d[1]), accumulator(d[2]), accumulator(d[3])                               \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))

// One m16n8k(32 bytes) instruction: d += a * b. `float` inputs multiply as TF32, without their last 13 bits.
// With g = lane / 4 and t = lane % 4, and K counted in words of 4 bytes, a lane holds:
//   a: the words (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4)
//   b: the words (t, g), (t + 4, g)
//   d: the elements (g, 2 t), (g, 2 t + 1), (g + 8, 2 t), (g + 8, 2 t + 1)
template <class Input, class Accumulator>
TILE_INLINE void mma(Accumulator* d, const Input* a, const Input* b, int site) {
  static_assert(same<Input, half> || same<Input, bfloat16> || same<Input, float> || same<Input, i8> || same<Input, u8>);
  static_assert(sizeof(Input) == 1 ? same<Accumulator, i32> : same<Accumulator, float>);
  const u32 *left = reinterpret_cast<const u32*>(a), *right = reinterpret_cast<const u32*>(b);
  if constexpr (same<Input, half>) TILE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (same<Input, bfloat16>) TILE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else if constexpr (same<Input, float>) TILE_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  else if constexpr (same<Input, i8>) TILE_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  else TILE_MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r");
}

#define TILE_LDMATRIX(qualifiers)                                                                                \
  if constexpr (Count == 1)                                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x1" qualifiers " {%0}, [%1];"                                       \
                 : "=r"(words[0]) : "r"(from) : "memory");                                                       \
  else if constexpr (Count == 2)                                                                                 \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" qualifiers " {%0, %1}, [%2];"                                   \
                 : "=r"(words[0]), "=r"(words[1]) : "r"(from) : "memory");                                       \
  else                                                                                                           \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" qualifiers " {%0, %1, %2, %3}, [%4];"                           \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(from) : "memory")

// ldmatrix: the warp loads `Count` matrices of eight 16-byte rows. Lane 8 m + r gives the address of row r of matrix m;
// later lanes' addresses are ignored. Word m of `registers` is word lane % 4 of row lane / 4 of matrix m, after the
// matrix is transposed as 16-bit elements if `Transposed`.
template <int Count, bool Transposed, class T>
TILE_INLINE void load_matrices(T* registers, const T* row, int site) {
  static_assert(Count == 1 || Count == 2 || Count == 4);
  u32* words = reinterpret_cast<u32*>(registers);
  const u32 from = shared_address(row);
  if constexpr (Transposed) {
    TILE_LDMATRIX(".trans.shared.b16");
  } else {
    TILE_LDMATRIX(".shared.b16");
  }
}

#endif

}  // namespace tile
