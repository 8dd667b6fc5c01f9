// The host twin of "cuda/cluster.cuh".
#pragma once
#include "emulator/machine.h"

namespace tile {

#if TILE_ARCHITECTURE >= 90

TILE_INLINE bool has_peer() { return emulator::has_peer(); }
TILE_INLINE void sync_cluster(int site) { emulator::sync_cluster(site); }
TILE_INLINE void fence_mbarrier_init() { emulator::fence_mbarrier_init(); }
TILE_INLINE void mbarrier_arrive_at_peer(u64* barrier, int site) { emulator::mbarrier_arrive_at_peer(barrier, site); }

template <class... Coordinates>
TILE_INLINE void tma_multicast(void* destination, const TensorMap& map, u64* barrier, int site,
                               Coordinates... coordinates) {
  const int at[] = {coordinates...};
  emulator::tma_multicast(destination, map, barrier, sizeof...(coordinates), at, site);
}

#endif

}  // namespace tile
