// The host twin of "cuda/timer.cuh". Each stamp takes one cycle of one nanosecond, so times show only an order.
// The sanitizer does not see stamps, the first of which come before the wait for the previous kernel.
#pragma once
#include "emulator/memory.h"

namespace tile {

// All of a block runs on one host thread.
inline thread_local i64 emulated_time = 0;

TILE_INLINE void stamp(i64* records, int* cursor, int limit, int event) {
  if (*cursor < limit) records[*cursor] = i64(event) << 32 | u32(++emulated_time);
  ++*cursor;
}

TILE_INLINE void record(i64* records, int index, i64 value) { records[index] = value; }

TILE_INLINE i64 nanoseconds() { return emulated_time; }

}  // namespace tile
