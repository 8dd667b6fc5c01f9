// Reads 16 bytes from any address, as the one or two aligned chunks that hold them.
//
// A chunk is read only if it holds a wanted byte, so it lies on a page of the tensor. Its other bytes are dropped.
#pragma once
#include "cuda/async_copy.cuh"

namespace tile {

TILE_INLINE int misalignment(const void* address) { return (u64)address % 16; }

// Fills 32 bytes of registers. Of the elements at `address`, those from `first` up to `end` are wanted.
template <class T>
TILE_INLINE void load_chunks(T* registers, const T* address, int first, int end, int site) {
  const int shift = misalignment(address), size = sizeof(T);
  const uint4* chunks = reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(address) - shift);
  uint4* held = reinterpret_cast<uint4*>(registers);
  held[0] = held[1] = uint4{};
  if (first < end && shift + first * size < 16) held[0] = chunks[0];
  if (first < end && shift + end * size > 16) held[1] = chunks[1];
}

// The 16 bytes that start `shift` bytes into `chunks`. Both are registers.
template <class T>
TILE_INLINE void realign(T* values, const T* chunks, int shift) {
  const u32* words = reinterpret_cast<const u32*>(chunks);
  u32 six[6], five[5];
#pragma unroll
  for (int i = 0; i < 6; ++i) {
    const u32 near = words[i], far = words[i + 2];
    six[i] = shift & 8 ? far : near;
  }
#pragma unroll
  for (int i = 0; i < 5; ++i) five[i] = shift & 4 ? six[i + 1] : six[i];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    reinterpret_cast<u32*>(values)[i] = sizeof(T) < 4 ? __funnelshift_r(five[i], five[i + 1], 8 * shift) : five[i];
}

// Zeroes the elements of a 16-byte vector that are not from `first` up to `end`.
template <class T>
TILE_INLINE void trim(T* values, int first, int end) {
  if (first == 0 && end * sizeof(T) == 16) return;
  const int from = first * 8 * sizeof(T), to = end * 8 * sizeof(T);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    reinterpret_cast<u32*>(values)[i] &=
        __funnelshift_lc(0, ~0u, max(from - 32 * i, 0)) & ~__funnelshift_lc(0, ~0u, max(to - 32 * i, 0));
}

// Copies the aligned chunk with this number among those that hold `count` elements from `row` on, and zeros past them.
template <class T>
TILE_INLINE void copy_chunk_async(T* shared, const T* row, int chunk, int count, int site) {
  const int skipped = 16 * chunk - misalignment(row);
  const int bytes = count > 0 ? min(max(count * int(sizeof(T)) - skipped, 0), 16) : 0;
  copy_async<16>(shared, reinterpret_cast<const T*>(reinterpret_cast<const char*>(row) + skipped), bytes, site);
}

}  // namespace tile
