// Tensor maps, and the boxes that TMA moves.
#pragma once
#include <algorithm>

#include "emulator/machine.h"

namespace tile::emulator {

// Within each 128-byte row of shared memory, a swizzle permutes the 16-byte chunks by the row's own address.
// `span` is 32, 64 or 128 bytes, or 16 for none.
inline u32 swizzled(u32 address, u32 span) { return address ^ (address >> 3 & (span - 16)); }

// What the emulator keeps in a `TensorMap`. Axes run innermost first; those past the rank have size 1.
struct MapFields {
  static constexpr u32 valid = 0x70616d74;

  u32 tag;
  u8 rank, element_bytes, swizzle_span, type;
  char* base;
  i64 sizes[5], strides[5];
  u16 box[5];
  // An im2col map has a `window_stride`. Its box is channels by pixels, and windows start between the two corners.
  u8 window_stride;
  i8 lower, upper;
};

static_assert(sizeof(MapFields) <= sizeof(TensorMap));

struct Box {
  MapFields map;
  int origin[6];  // for an im2col map: four coordinates, then the tap's offsets in width and height
  u32 offset;  // in shared memory
  bool is_watched;  // its tensor may be written, or has gaps

  u32 row_bytes() const { return map.box[0] * map.element_bytes; }
  u64 rows() const { return u64(map.box[1]) * map.box[2] * map.box[3] * map.box[4]; }
  u64 bytes() const { return row_bytes() * rows(); }
  // In shared memory. As measured on an H100, a row that is narrower than its swizzle leaves the rest alone.
  u32 pitch() const { return std::max<u32>(row_bytes(), map.swizzle_span); }

  // Calls visit(offset in shared memory, address in the tensor, bytes inside the tensor) for each 16-byte chunk.
  template <class Visit>
  void for_each_chunk(Visit visit) const {
    const i64 first = i64(origin[0]) * map.element_bytes, limit = map.sizes[0] * map.element_bytes;
    const u32 row_size = row_bytes(), end = offset + pitch() * rows();
    int step[5] = {};
    for (u32 row = offset; row < end; row += pitch()) {
      bool inside = true;
      u64 address = u64(map.base) + first;
      for (int axis = 1; axis < map.rank; ++axis) {
        const i64 coordinate = i64(origin[axis]) + step[axis] + (map.window_stride && axis < 3 ? origin[axis + 3] : 0);
        inside &= coordinate >= 0 && coordinate < map.sizes[axis];
        address += u64(coordinate) * map.strides[axis];
      }
      for (u32 byte = 0; byte < row_size; byte += 16) {
        const int count = inside && first + byte >= 0 ? std::clamp<i64>(limit - first - byte, 0, 16) : 0;
        visit(swizzled(row + byte, map.swizzle_span), reinterpret_cast<char*>(address + byte), count);
      }
      if (map.window_stride) next_window(step);
      else
        for (int axis = 1; axis < map.rank && ++step[axis] == map.box[axis]; ++axis) step[axis] = 0;
    }
  }

  // Along the row, then down the image, then on to the next image.
  void next_window(int* step) const {
    for (int axis = 1; axis < 3; ++axis) {
      if (origin[axis] + (step[axis] += map.window_stride) < map.sizes[axis] + map.upper) return;
      step[axis] = map.lower - origin[axis];
    }
    ++step[3];
  }
};

}  // namespace tile::emulator
