// The clocks that a timeline reads.
#pragma once
#include "common/scalar.h"

namespace tile {

// Writes the multiprocessor's cycle count to the low half of `records[*cursor]` and `event` to the high half, if the
// cursor is below `limit`; then moves the cursor on. It is predicated, so code between two matmuls stays one basic
// block; and it hides its address, which would be kept across loops in registers that a producer cannot spare.
TILE_INLINE void stamp(i64* records, int* cursor, int limit, int event) {
  asm volatile("{.reg .pred p; .reg .b32 t; .reg .b64 a; setp.lt.s32 p, %0, %2; mad.wide.s32 a, %0, 8, %1; "
               "mov.u32 t, %%clock; @p st.global.v2.b32 [a], {t, %3}; add.s32 %0, %0, 1;}"
               : "+r"(*cursor) : "l"(records), "r"(limit), "r"(event));
}

// `records[index] = value`, with the address hidden likewise.
TILE_INLINE void record(i64* records, int index, i64 value) {
  asm volatile("{.reg .b64 a; mad.wide.s32 a, %1, 8, %0; st.global.b64 [a], %2;}" :: "l"(records), "r"(index), "l"(value));
}

// One clock for the whole GPU. It moves in steps of up to a microsecond.
TILE_INLINE i64 nanoseconds() {
  i64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

}  // namespace tile
