// Clusters of two blocks, each of which is the other's peer. An address in shared memory names the same place in both.
#pragma once
#include "cuda/tma.cuh"

namespace tile {

#if __CUDA_ARCH__ >= 900

// Whether the launch is in clusters. Without them, nothing else here may be called.
TILE_INLINE bool has_peer() {
  u32 blocks;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  return blocks > 1;
}

// All threads of both blocks meet. Each block may then use the mbarriers that its peer has initialised, or end.
TILE_INLINE void sync_cluster(int site) {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// For the thread that has initialised mbarriers, before `sync_cluster`.
TILE_INLINE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

TILE_INLINE void mbarrier_arrive_at_peer(u64* barrier, int site) {
  asm volatile("{.reg .u32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at];}"
               :: "r"(shared_address(barrier)), "r"(~blockIdx.x & 1) : "memory");
}

#define TILE_MULTICAST(rank) TILE_TMA_LOAD(rank) ".multicast::cluster"

// As tma_load, into both blocks, with one read of the cache. Each block's `barrier` counts its own bytes.
template <class... Coordinates>
TILE_INLINE void tma_multicast(void* destination, const TensorMap& map, u64* barrier, int site,
                               Coordinates... coordinates) {
  static_assert(sizeof...(coordinates) >= 2 && sizeof...(coordinates) <= 4);
  const int at[] = {coordinates...};
  const u32 to = shared_address(destination), signal = shared_address(barrier);
  const u16 both = 3;
  if constexpr (sizeof...(coordinates) == 2)
    asm volatile(TILE_MULTICAST(2) " [%0], [%1, {%4, %5}], [%2], %3;"
                 :: "r"(to), "l"(&map), "r"(signal), "h"(both), "r"(at[0]), "r"(at[1]) : "memory");
  else if constexpr (sizeof...(coordinates) == 3)
    asm volatile(TILE_MULTICAST(3) " [%0], [%1, {%4, %5, %6}], [%2], %3;"
                 :: "r"(to), "l"(&map), "r"(signal), "h"(both), "r"(at[0]), "r"(at[1]), "r"(at[2]) : "memory");
  else
    asm volatile(TILE_MULTICAST(4) " [%0], [%1, {%4, %5, %6, %7}], [%2], %3;"
                 :: "r"(to), "l"(&map), "r"(signal), "h"(both), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]) : "memory");
}

#endif

}  // namespace tile
