// O = softmax(Q K^T / sqrt(D)) V over [heads, S, D], hand-scheduled: the consumer warpgroups take turns, and each
// runs one step's second matmul under the next step's softmax.
constexpr int BM = 64 * WG, Q_BYTES = BM * D * 2, KV_BYTES = BN * D * 2;

TILE_KERNEL(128 * (WG + 1), 1) attention(TILE_TENSOR_MAP Q, TILE_TENSOR_MAP K, TILE_TENSOR_MAP V, TILE_TENSOR_MAP O,
                                         int S, float scale, int causal) {
  char *const sq = shared_memory(), *const sk = sq + Q_BYTES, *const sv = sk + 2 * KV_BYTES;
  u64* const q_full = reinterpret_cast<u64*>(sv + 2 * KV_BYTES);
  u64 *const k_full = q_full + 1, *const v_full = k_full + 2, *const k_empty = v_full + 2, *const v_empty = k_empty + 2;
  const int wg = uniform(thread_index() / 128), t = thread_index() % 128, head = block_y(), m = block_x() * BM;
  const int steps = ((causal ? tile::min(S, m + BM) : S) + BN - 1) / BN;
  if (thread_index() == 0) {
    mbarrier_init(q_full, 1, HERE);
    for (int s = 0; s < 2; ++s) {
      mbarrier_init(k_full + s, 1, HERE);
      mbarrier_init(v_full + s, 1, HERE);
      mbarrier_init(k_empty + s, 4 * WG, HERE);
      mbarrier_init(v_empty + s, 4 * WG, HERE);
    }
    fence_proxy_async();
  }
  sync(0, 128 * (WG + 1), HERE);
  if (wg == WG) {
    shrink_registers<WG == 3 ? 32 : 24>();
    if (t != 0) return;
    auto fetch = [&](const TensorMap& map, char* pipeline, u64* full, u64* empty, int j) {
      mbarrier_wait(empty + j % 2, j / 2 % 2 ^ 1, HERE);
      mbarrier_arrive_expect(full + j % 2, KV_BYTES, HERE);
      for (int p = 0; p < D / 64; ++p)
        tma_load(pipeline + j % 2 * KV_BYTES + p * BN * 128, map, full + j % 2, HERE, p * 64, (steps - 1 - j) * BN, head);
    };
    mbarrier_arrive_expect(q_full, Q_BYTES, HERE);
    for (int p = 0; p < D / 64; ++p) tma_load(sq + p * BM * 128, Q, q_full, HERE, p * 64, m, head);
    fetch(K, sk, k_full, k_empty, 0);
    for (int j = 0; j < steps; ++j) {
      if (j + 1 < steps) fetch(K, sk, k_full, k_empty, j + 1);
      fetch(V, sv, v_full, v_empty, j);
    }
    return;
  }
  grow_registers<WG == 3 ? 160 : 240>();
  const float lowest = reinterpret<float>(0xff800000u);
  const int row = m + wg * 64 + t / 32 * 16 + t % 32 / 4;
  float s[BN / 2], o[D / 2] = {}, top[2] = {lowest, lowest}, sum[2] = {}, shrink[2];
  alignas(16) half p[BN / 2];
  auto next_iteration = [&] { arrive(4 + (wg + 1) % WG, 256, HERE); };
  auto issue_qk = [&](int j) {
    const u64 a = descriptor(sq + wg * 8192, 16, 1024, 128), b = descriptor(sk + j % 2 * KV_BYTES, 16, 1024, 128);
    pin(s);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < D / 16; ++i)
      Wgmma<BN, half, float, false, false>::shared(s, a + i / 4 * BM * 8 + i % 4 * 2, b + i / 4 * BN * 8 + i % 4 * 2,
                                                   i > 0, HERE);
    wgmma_commit();
  };
  auto issue_pv = [&](int j) {
    mbarrier_wait(v_full + j % 2, j / 2 % 2, HERE);
    const u64 b = descriptor(sv + j % 2 * KV_BYTES, BN * 128, 1024, 128);
    pin(o);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < BN / 16; ++i)
      Wgmma<D, half, float, false, true>::registers(o, p + 8 * i, b + 128 * i, true, HERE);
    wgmma_commit();
  };
  auto softmax = [&](int j, bool masked) {
    pin(s);
    touch(s, true, HERE);
    if (t % 32 == 0) mbarrier_arrive(k_empty + j % 2, HERE);
    if (masked) {
      const int column = (steps - 1 - j) * BN + t % 4 * 2;
#pragma unroll
      for (int i = 0; i < BN / 2; ++i)
        if (i / 4 * 8 + i % 2 >= (causal ? tile::min(S, row + i / 2 % 2 * 8 + 1) : S) - column) s[i] = lowest;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float x = top[r];
#pragma unroll
      for (int i = 0; i < BN / 4; ++i) x = tile::max(x, s[i / 2 * 4 + r * 2 + i % 2]);
      x = tile::max(x, shuffle_xor(x, 1, HERE));
      x = tile::max(x, shuffle_xor(x, 2, HERE));
      const float base = x == lowest ? 0.f : x * scale;
      shrink[r] = tile::exp2(top[r] * scale - base);
      top[r] = x;
      sum[r] *= shrink[r];
#pragma unroll
      for (int i = 0; i < BN / 4; ++i) {
        float& score = s[i / 2 * 4 + r * 2 + i % 2];
        score = tile::exp2(score * scale - base);
        sum[r] += score;
      }
    }
  };
  auto finish_pv = [&](int j) {
    wgmma_wait<0>();
    pin(o);
    if (t % 32 == 0) mbarrier_arrive(v_empty + j % 2, HERE);
  };
  auto prepare_pv = [&] {
    touch(p, true, HERE);
    touch(o, true, HERE);
#pragma unroll
    for (int i = 0; i < BN / 2; i += 2) convert_pair(p + i, s[i], s[i + 1]);
#pragma unroll
    for (int i = 0; i < D / 2; ++i) o[i] *= shrink[i / 2 % 2];
  };
  if (wg == WG - 1) next_iteration();
  mbarrier_wait(q_full, 0, HERE);
  mbarrier_wait(k_full, 0, HERE);
  issue_qk(0);
  wgmma_wait<0>();
  softmax(0, true);
  prepare_pv();
  const int edge = causal ? steps - m / BN : 1;
#pragma unroll 1
  for (int j = 1; j < steps; ++j) {
    mbarrier_wait(k_full + j % 2, j / 2 % 2, HERE);
    sync(4 + wg, 256, HERE);
    issue_qk(j);
    issue_pv(j - 1);
    next_iteration();
    wgmma_wait<1>();
    softmax(j, j < edge);
    finish_pv(j - 1);
    prepare_pv();
  }
  issue_pv(steps - 1);
  finish_pv(steps - 1);
  touch(o, true, HERE);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    sum[r] += shuffle_xor(sum[r], 1, HERE);
    sum[r] += shuffle_xor(sum[r], 2, HERE);
  }
#pragma unroll
  for (int i = 0; i < D / 2; ++i) o[i] /= sum[i / 2 % 2];
#pragma unroll
  for (int c = 0; c < D / 64; ++c) store_panel(sq + c * BM * 128 + wg * 8192, o + 32 * c, t, HERE);
  fence_proxy_async();
  sync(1 + wg, 128, HERE);
  if (t == 0) {
    for (int c = 0; c < D / 64; ++c) tma_store(O, sq + c * BM * 128 + wg * 8192, HERE, c * 64, m + wg * 64, head);
    tma_commit();
    tma_wait_read<0>();
  }
}
