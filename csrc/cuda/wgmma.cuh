// Hopper's asynchronous warpgroup matmuls.
#pragma once
#include "cuda/memory.cuh"

namespace tile {

// One m64nNk(32 bytes) instruction: d = (accumulate ? d : 0) + a * b. `float` inputs multiply as TF32.
// A major flag is true for an operand whose M or N axis is the contiguous one. B may be the other kind of FP8.
//
//   static void shared(Accumulator* d, u64 a, u64 b, bool accumulate, int site);
//   static void registers(Accumulator* d, const Input* a, u64 b, bool accumulate, int site);  // 16 bytes of a
//
// The operand list depends on N, so the compiler writes the specialisations that a kernel uses into "wgmma_shapes.cuh".
template <int N, class Input, class Accumulator, bool MajorM, bool MajorN, class Right = Input>
struct Wgmma;

#if __CUDA_ARCH__ == 900

// A matrix descriptor; offsets and the swizzle (32, 64 or 128) are in bytes. Adding n moves its start by 16 n bytes.
TILE_INLINE u64 descriptor(const void* start, int leading_offset, int stride_offset, int swizzle) {
  const u64 mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : 3;
  u32 low = (shared_address(start) & 0x3ffff) >> 4 | (leading_offset >> 4) << 16;
  asm volatile("" : "+r"(low));  // or each instruction's descriptor is hoisted out of the loop, and takes two registers
  return low | (u64)(stride_offset >> 4) << 32 | mode << 62;
}

TILE_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TILE_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N> TILE_INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(N) : "memory"); }

// Reads these registers in a branch that is never taken. ptxas 12.8 to 13.0 otherwise gives the registers of an operand
// that only wgmma reads, from one iteration of a loop to the next, to another operand.
template <class T, int N>
TILE_INLINE void keep_alive(T (&registers)[N]) {
  int shared_bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared_bytes));
  if (shared_bytes < 0) {
#pragma unroll
    for (int i = 0; i < N * (int)sizeof(T) / 4; ++i)
      asm volatile("st.volatile.shared.b32 [%0], %1;" :: "r"(shared_bytes), "r"(reinterpret_cast<u32*>(registers)[i]));
  }
}

// Keeps the C++ compiler from moving uses of these registers across a fence or a wait. It is no instruction.
template <class T, int N>
TILE_INLINE void pin(T (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N * (int)sizeof(T) / 4; ++i) {
    if constexpr (same<T, float>)
      asm volatile("" : "+f"(registers[i]) :: "memory");
    else
      asm volatile("" : "+r"(reinterpret_cast<u32*>(registers)[i]) :: "memory");
  }
}

#endif

}  // namespace tile
