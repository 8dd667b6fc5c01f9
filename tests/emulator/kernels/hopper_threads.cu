// Right programs that use the thread-level wrappers that came with Hopper.

// Lane l gives the address of row `rows[l]`.
TILE_KERNEL(32, 1) matrices(const u16* in, const int* rows, int transposed, u16* out) {
  const int lane = thread_index();
  u16* const staged = reinterpret_cast<u16*>(shared_memory());
  alignas(16) u16 values[8];
  load_vector<8>(values, in + 8 * lane, HERE);
  if (transposed)
    store_matrices<true>(staged + 8 * load(rows + lane, HERE), values, HERE);
  else
    store_matrices<false>(staged + 8 * load(rows + lane, HERE), values, HERE);
  sync_warp(HERE);
  load_vector<8>(values, staged + 8 * lane, HERE);
  store_vector<8>(out + 8 * lane, values, HERE);
}

// Two warps sum the rows of X out of one slot, with ordinary reads and no proxy fence. Each warp's lane 0 releases it.
TILE_KERNEL(96, 1) ordinary_consumers(TILE_TENSOR_MAP X, int rows, float* out) {
  float* const slot = reinterpret_cast<float*>(shared_memory());
  u64 *const full = reinterpret_cast<u64*>(slot + 64), *const empty = full + 1;
  const int t = thread_index();
  wait_for_previous_grid();
  allow_next_grid();
  if (t == 0) {
    mbarrier_init(full, 1, HERE);
    mbarrier_init(empty, 2, HERE);
    fence_proxy_async();
  }
  sync(0, 96, HERE);
  float sum = 0;
  for (int row = 0; row < rows; ++row) {
    if (t == 64) {
      mbarrier_wait(empty, row % 2 ^ 1, HERE);
      mbarrier_arrive_expect(full, 256, HERE);
      tma_load(slot, X, full, HERE, 0, row);
    } else if (t < 64) {
      mbarrier_wait(full, row % 2, HERE);
      sum += load(slot + 63 - t, HERE);
      fence_proxy_async();
      sync_warp(HERE);
      if (t % 32 == 0) mbarrier_arrive(empty, HERE);
    }
  }
  if (t < 64) store(out + 63 - t, sum, HERE);
}

// Each round adds 1 to X in place, by way of shared memory; the last adds what a neighbour holds, by ordinary accesses.
TILE_KERNEL(64, 1) round_trips(TILE_TENSOR_MAP map, int* X, int rounds) {
  int* const slot = reinterpret_cast<int*>(shared_memory());
  u64* const full = reinterpret_cast<u64*>(slot + 64);
  const int t = thread_index();
  if (t == 0) mbarrier_init(full, 1, HERE);
  fence_proxy_async();
  sync(0, 64, HERE);
  for (int round = 0; round < rounds; ++round) {
    if (t == 0) mbarrier_arrive_expect(full, 256, HERE), tma_load(slot, map, full, HERE, 0);
    mbarrier_wait(full, round % 2, HERE);
    store(slot + t, load(slot + t, HERE) + 1, HERE);
    fence_proxy_async();
    sync(0, 64, HERE);
    if (t == 0) tma_store(map, slot, HERE, 0), tma_commit(), tma_wait<0>();
  }
  sync(0, 64, HERE);
  const int neighbour = load(X + (t ^ 32), HERE);
  sync(0, 64, HERE);
  store(X + t, load(X + t, HERE) + neighbour, HERE);
}

// The one proxy fence comes after the barrier, in the thread that issues the store.
TILE_KERNEL(64, 1) issuer_fences(TILE_TENSOR_MAP Y) {
  store(reinterpret_cast<int*>(shared_memory()) + thread_index(), thread_index(), HERE);
  sync(0, 64, HERE);
  if (thread_index() != 7) return;
  fence_proxy_async();
  tma_store(Y, shared_memory(), HERE, 0);
  tma_commit();
  tma_wait_read<0>();
}
