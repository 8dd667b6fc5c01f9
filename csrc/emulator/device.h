// The host twin of "cuda/device.cuh". Each header here twins the one of its name in `cuda/`, which documents it.
#pragma once

// Registers start as bytes of 0xfe, so that reading one before writing it spoils the answer on every run.
#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC optimize("trivial-auto-var-init=pattern")
#endif

#include "emulator/async_copy.h"
#include "emulator/cluster.h"
#include "emulator/machine.h"
#include "emulator/memory.h"
#include "emulator/mma.h"
#include "emulator/pairs.h"
#include "emulator/synchronize.h"
#include "emulator/timer.h"
#include "emulator/tma.h"
#include "emulator/unaligned.h"
#include "emulator/wgmma.h"

#define TILE_KERNEL(threads, blocks) static void
#define TILE_TENSOR_MAP const tile::TensorMap&

namespace tile {

TILE_INLINE int thread_index() { return emulator::thread_index(); }
TILE_INLINE int block_x() { return emulator::block_index(0); }
TILE_INLINE int block_y() { return emulator::block_index(1); }
TILE_INLINE int block_z() { return emulator::block_index(2); }

TILE_INLINE void repeat(int site) { emulator::repeat(site); }

template <class... Values>
TILE_INLINE void print(const char* format, Values... values) {
  emulator::print(format, values...);
}

TILE_INLINE void require(bool condition, const char* message, const char* file, int line, int site) {
  if (!condition) emulator::fail_assertion(message, site);
}

}  // namespace tile
