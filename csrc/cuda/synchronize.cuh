// Barriers, shuffles and fences.
#pragma once
#include "cuda/memory.cuh"

namespace tile {

// Named barrier `id` (0 to 15) among `count` threads, a multiple of 32. A partial warp counts as a whole one.
TILE_INLINE void sync(int id, int count, int site) { asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(count) : "memory"); }
TILE_INLINE void arrive(int id, int count, int site) { asm volatile("bar.arrive %0, %1;" :: "r"(id), "r"(count) : "memory"); }

// Orders the memory accesses of a warp's 32 lanes.
TILE_INLINE void sync_warp(int site) { __syncwarp(); }

// Other blocks see this thread's earlier accesses, and those that it has seen, before its later ones.
TILE_INLINE void fence_memory() { __threadfence(); }

// The value of lane `lane`. All of the warp's lanes take part.
template <class T>
TILE_INLINE T shuffle(T value, int lane, int site) {
  using Bits = typename Unsigned<sizeof(T)>::type;
  using W = typename Unsigned<sizeof(T) == 8 ? 8 : 4>::type;
  return reinterpret<T>((Bits)__shfl_sync(~0u, (W)reinterpret<Bits>(value), lane));
}

// The value of lane `lane ^ mask`. All 32 lanes take part.
template <class T>
TILE_INLINE T shuffle_xor(T value, int mask, int site) {
  using Bits = typename Unsigned<sizeof(T)>::type;
  using W = typename Unsigned<sizeof(T) == 8 ? 8 : 4>::type;
  return reinterpret<T>((Bits)__shfl_xor_sync(~0u, (W)reinterpret<Bits>(value), mask));
}

// Lane 0's value. It tells the assembler that the result is the same across the warp. All 32 lanes take part.
TILE_INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

TILE_INLINE void mbarrier_init(u64* barrier, int count, int site) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(barrier)), "r"(count) : "memory");
}

TILE_INLINE void mbarrier_arrive(u64* barrier, int site) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(barrier)) : "memory");
}

// The current phase also waits for this thread's earlier cp.async copies.
TILE_INLINE void mbarrier_hold_for_copies(u64* barrier, int site) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" :: "r"(shared_address(barrier)) : "memory");
}

#if __CUDA_ARCH__ >= 900
#define TILE_TEST_PHASE "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
#else
#define TILE_TEST_PHASE "mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1;"
#endif

// As mbarrier_wait, for a barrier of the user's: after about half a minute it ends the kernel with an error.
// The timer is slow to read, so only a wait that has already been long looks at it.
TILE_INLINE void mbarrier_wait_or_trap(u64* barrier, int parity, int site) {
  asm volatile("{.reg .pred p; .reg .u32 start, now; mov.u32 now, 1024;"
               "SOON: " TILE_TEST_PHASE " @p bra DONE; sub.u32 now, now, 1; setp.ne.u32 p, now, 0; @p bra SOON;"
               "mov.u32 start, %%globaltimer_hi;"
               "AGAIN: " TILE_TEST_PHASE " @p bra DONE; mov.u32 now, %%globaltimer_hi; sub.u32 now, now, start;"
               "setp.lt.u32 p, now, 8; @p bra AGAIN; trap; DONE:}"
               :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}

#if __CUDA_ARCH__ >= 900

// True in one lane, always the same. All 32 lanes take part. Under it, the assembler knows that one thread runs.
TILE_INLINE bool elect() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// Makes the current phase also wait for `bytes` of asynchronous copies.
TILE_INLINE void mbarrier_expect(u64* barrier, int bytes, int site) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;"
               :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// Arrives, and makes the current phase also wait for `bytes` of asynchronous copies.
TILE_INLINE void mbarrier_arrive_expect(u64* barrier, int bytes, int site) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// Returns once the phase with this parity is over, so parity 1 passes on a fresh barrier.
TILE_INLINE void mbarrier_wait(u64* barrier, int parity, int site) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
               :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}

// Orders this thread's ordinary accesses to shared memory before later ones by TMA or wgmma.
TILE_INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for global memory.
TILE_INLINE void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// With programmatic dependent launch: blocks until the previous kernel is complete and its writes are visible.
TILE_INLINE void wait_for_previous_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
TILE_INLINE void allow_next_grid() { asm volatile("griddepcontrol.launch_dependents;"); }

// A whole warpgroup gives registers back to the block's pool, or takes them.
template <int N> TILE_INLINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(N)); }
template <int N> TILE_INLINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(N)); }

#endif

}  // namespace tile
