// The host twin of "cuda/unaligned.cuh". Bytes that are not wanted come out as 0xff, which spoils an answer that uses them.
#pragma once
#include "emulator/machine.h"

namespace tile {

TILE_INLINE int misalignment(const void* address) { return u64(address) % 16; }

template <class T>
TILE_INLINE void load_chunks(T* registers, const T* address, int first, int end, int site) {
  emulator::check_vector_registers(registers, 16, true, site);
  emulator::load_chunks(registers, address, first * sizeof(T), end * sizeof(T), sizeof(T), site);
}

template <class T>
TILE_INLINE void realign(T* values, const T* chunks, int shift) {
  emulator::check_vector_registers(values, 16, true, -1);
  __builtin_memcpy(static_cast<void*>(values), reinterpret_cast<const char*>(chunks) + shift, 16);
}

template <class T>
TILE_INLINE void trim(T* values, int first, int end) {
  for (int i = 0; i < int(16 / sizeof(T)); ++i)
    if (i < first || i >= end) __builtin_memset(static_cast<void*>(values + i), 0, sizeof(T));
}

template <class T>
TILE_INLINE void copy_chunk_async(T* shared, const T* row, int chunk, int count, int site) {
  const int skipped = 16 * chunk - misalignment(row);
  const int bytes = count > 0 ? min(max(count * int(sizeof(T)) - skipped, 0), 16) : 0;
  emulator::copy_async(shared, reinterpret_cast<const char*>(row) + skipped, 16, bytes, site, max(-skipped, 0));
}

}  // namespace tile
