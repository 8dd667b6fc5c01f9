// C = relu(A @ B), hand-scheduled: persistent blocks, one producer warpgroup and WG consumers of 64 rows each.
// `fault` plants one mistake. The comments that end lines are what tests expect a report to point at.
constexpr int BM = 64 * WG, A_BYTES = BM * 128, STAGE = A_BYTES + BN * 128, GROUP = 2;
enum { SOUND, EARLY_RELEASE, WRONG_PARITY, FEW_BYTES, MANY_BYTES, NO_LAST_WAIT, NO_PROXY_FENCE, NO_STORE_WAIT,
       NO_BARRIER, NO_EXIT_WAIT, NO_INIT_BARRIER, NO_INIT_FENCE, ONE_RELEASE_MISSING };

TILE_KERNEL(128 * (WG + 1), 1) gemm(TILE_TENSOR_MAP A, TILE_TENSOR_MAP B, TILE_TENSOR_MAP C, int M, int N, int K,
                                    int blocks, int fault) {
  char *const pipeline = shared_memory(), *const out = pipeline + STAGES * STAGE;
  u64 *const full = reinterpret_cast<u64*>(out + WG * 16384), *const empty = full + STAGES;
  const int wg = uniform(thread_index() / 128), t = thread_index() % 128;
  if (thread_index() == 0) {
    for (int s = 0; s < STAGES; ++s) {
      mbarrier_init(full + s, 1, HERE);  // init
      mbarrier_init(empty + s, 4 * WG, HERE);  // init
    }
    if (fault != NO_INIT_FENCE) fence_proxy_async();
  }
  if (fault != NO_INIT_BARRIER) sync(0, 128 * (WG + 1), HERE);
  const int tm = (M + BM - 1) / BM, tn = (N + BN - 1) / BN, tk = (K + 63) / 64;
  int s = 0, phase = 0, m, n;
  auto place = [&](int number) {
    const int first = number / (GROUP * tn) * GROUP, rows = tile::min(GROUP, tm - first), i = number % (GROUP * tn);
    m = (first + i % rows) * BM;
    n = i / rows * BN;
  };
  if (wg == WG) {
    if constexpr (WG > 1) shrink_registers<40>();
    if (t != 0) return;
    tma_prefetch_map(A);
    for (int number = block_x(); number < tm * tn; number += blocks) {
      place(number);
      for (int k = 0; k < tk; ++k) {
        mbarrier_wait(empty + s, phase ^ 1, HERE);  // wait empty
        mbarrier_arrive_expect(full + s, STAGE + (fault == FEW_BYTES ? -8192 : fault == MANY_BYTES ? 16 : 0), HERE);
        tma_load(pipeline + s * STAGE, A, full + s, HERE, k * 64, m);  // load
        for (int p = 0; p < BN / 64; ++p)
          tma_load(pipeline + s * STAGE + A_BYTES + p * 8192, B, full + s, HERE, n + p * 64, k * 64);  // load
        if (++s == STAGES) s = 0, phase ^= 1;
      }
    }
    return;
  }
  if constexpr (WG > 1) grow_registers<232>();
  auto release = [&](int stage) {
    if (t % 32 == 0 && !(fault == ONE_RELEASE_MISSING && t == 0)) mbarrier_arrive(empty + stage, HERE);
  };
  float sums[BN / 2];
  for (int number = block_x(); number < tm * tn; number += blocks) {
    place(number);
    int last = 0;
    for (int k = 0; k < tk; ++k) {
      mbarrier_wait(full + s, fault == WRONG_PARITY ? 0 : phase, HERE);  // wait full
      const u64 a = descriptor(pipeline + s * STAGE + wg * 8192, 16, 1024, 128);
      const u64 b = descriptor(pipeline + s * STAGE + A_BYTES, 8192, 1024, 128);
      pin(sums);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        Wgmma<BN, half, float, false, true>::shared(sums, a + 2 * i, b + 128 * i, k > 0 || i > 0, HERE);  // matmul
      wgmma_commit();
      wgmma_wait<1>();
      if (fault == EARLY_RELEASE) release(s);
      else if (k > 0) release(last);
      last = s;
      if (++s == STAGES) s = 0, phase ^= 1;
    }
    if (fault != NO_LAST_WAIT) wgmma_wait<0>();
    pin(sums);
    touch(sums, false, HERE);  // epilogue
    if (fault != EARLY_RELEASE) release(last);
#pragma unroll
    for (int p = 0; p < BN / 64; ++p) {
      float values[32];
#pragma unroll
      for (int i = 0; i < 32; ++i) values[i] = tile::max(sums[p * 32 + i], 0.f);
      char* const panel = out + wg * 16384 + p % 2 * 8192;
      if (t == 0 && fault != NO_STORE_WAIT) tma_wait_read<(BN > 64)>();
      sync(1 + wg, 128, HERE);
      store_panel(panel, values, t, HERE);  // stage
      if (fault != NO_PROXY_FENCE) fence_proxy_async();
      if (fault != NO_BARRIER) sync(1 + wg, 128, HERE);
      if (t == 0) {
        tma_store(C, panel, HERE, n + p * 64, m + wg * 64);  // store
        tma_commit();
      }
    }
  }
  if (t == 0 && fault != NO_EXIT_WAIT) tma_wait_read<0>();
}
