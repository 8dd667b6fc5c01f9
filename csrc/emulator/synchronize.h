// The host twin of "cuda/synchronize.cuh".
#pragma once
#include "emulator/machine.h"

namespace tile {

TILE_INLINE void sync(int id, int count, int site) { emulator::named_barrier(id, count, true, site); }
TILE_INLINE void arrive(int id, int count, int site) { emulator::named_barrier(id, count, false, site); }
TILE_INLINE void sync_warp(int site) { emulator::sync_warp(site); }
TILE_INLINE void fence_memory() { emulator::fence_memory(); }

template <class T>
TILE_INLINE T shuffle_xor(T value, int mask, int site) {
  using Bits = typename Unsigned<sizeof(T)>::type;
  return reinterpret<T>(
      Bits(emulator::shuffle(reinterpret<Bits>(value), (emulator::thread_index() ^ mask) & 31, site)));
}

TILE_INLINE int uniform(int value) { return int(emulator::shuffle(u32(value), 0, -1)); }

template <class T>
TILE_INLINE T shuffle(T value, int lane, int site) {
  using Bits = typename Unsigned<sizeof(T)>::type;
  return reinterpret<T>(Bits(emulator::shuffle(reinterpret<Bits>(value), lane, site)));
}

TILE_INLINE void mbarrier_init(u64* barrier, int count, int site) { emulator::mbarrier_init(barrier, count, site); }
TILE_INLINE void mbarrier_arrive(u64* barrier, int site) { emulator::mbarrier_arrive(barrier, 0, site); }
TILE_INLINE void mbarrier_hold_for_copies(u64* barrier, int site) { emulator::mbarrier_hold_for_copies(barrier, site); }

TILE_INLINE void mbarrier_wait_or_trap(u64* barrier, int parity, int site) {
  emulator::mbarrier_wait(barrier, parity, site);
}

#if TILE_ARCHITECTURE >= 90

// The shuffle checks that the whole warp is here.
TILE_INLINE bool elect() { return uniform(emulator::thread_index()) == emulator::thread_index(); }

TILE_INLINE void mbarrier_expect(u64* barrier, int bytes, int site) { emulator::mbarrier_expect(barrier, bytes, site); }

TILE_INLINE void mbarrier_arrive_expect(u64* barrier, int bytes, int site) {
  emulator::mbarrier_arrive(barrier, bytes, site);
}

TILE_INLINE void mbarrier_wait(u64* barrier, int parity, int site) { emulator::mbarrier_wait(barrier, parity, site); }
TILE_INLINE void fence_proxy_async() { emulator::fence_proxy_async(); }
TILE_INLINE void fence_proxy_async_global() { emulator::fence_proxy_async_global(); }
TILE_INLINE void wait_for_previous_grid() { emulator::wait_for_previous_grid(); }

// Every kernel is taken to allow it at once.
TILE_INLINE void allow_next_grid() {}

template <int N>
TILE_INLINE void shrink_registers() {
  emulator::set_registers(N, false);
}
template <int N>
TILE_INLINE void grow_registers() {
  emulator::set_registers(N, true);
}

#endif

}  // namespace tile
