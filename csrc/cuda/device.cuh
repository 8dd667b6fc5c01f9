// Everything that generated CUDA kernels may call. Each wrapper has a host twin in `emulator/`.
//
// A `site` argument numbers a place in the user's program. The GPU ignores it; the emulator's sanitizer reports it.
#pragma once
#include "common/scalar.h"
#include "cuda/async_copy.cuh"
#include "cuda/cluster.cuh"
#include "cuda/memory.cuh"
#include "cuda/mma.cuh"
#include "cuda/pairs.cuh"
#include "cuda/synchronize.cuh"
#include "cuda/timer.cuh"
#include "cuda/tma.cuh"
#include "cuda/unaligned.cuh"
#include "cuda/wgmma.cuh"

// Generated kernels begin `TILE_KERNEL(threads, blocks per multiprocessor) name(parameters)`.
#define TILE_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define TILE_TENSOR_MAP const __grid_constant__ tile::TensorMap

namespace tile {

TILE_INLINE int thread_index() { return threadIdx.x; }
TILE_INLINE int block_x() { return blockIdx.x; }
TILE_INLINE int block_y() { return blockIdx.y; }
TILE_INLINE int block_z() { return blockIdx.z; }

// Marks each iteration of a `while` loop, where the emulator lets other threads run. NVRTC and ptxas drop a loop that
// has no side effect, as if it had ended. The cheapest that both respect is to trigger an empty set of profiling
// events.
TILE_INLINE void repeat(int site) { asm volatile("pmevent.mask 0;"); }

template <class... Values>
TILE_INLINE void print(const char* format, Values... values) {
  printf(format, values...);
}

TILE_INLINE void require(bool condition, const char* message, const char* file, int line, int site) {
  if (!condition) __assertfail(message, file, line, "a tile kernel", 1);
}

}  // namespace tile
