// One warpgroup multiplies operands that the test has laid out in `image`, and writes out its registers as they are.
// `layouts` holds, for A and then B: the leading offset, the stride offset, the swizzle, and each step's start.
constexpr int STEPS = 8;

TILE_INLINE u64 describe(const int* layout, int step) {
  const int swizzle = load(layout + 2, HERE);
  const u64 result =
      descriptor(shared_memory() + load(layout + 3 + step, HERE), load(layout, HERE), load(layout + 1, HERE), swizzle);
  return swizzle == 16 ? result << 2 >> 2 : result;
}

template <int N, class Input, class Accumulator, bool MajorM, bool MajorN>
TILE_INLINE void multiply(const u32* image, int words, const int* layouts, const u32* fragments, int from_registers,
                          u32* result) {
  using Matmul = Wgmma<N, Input, Accumulator, MajorM, MajorN>;
  const int t = thread_index();
  for (int i = t; i < words; i += 128) store(reinterpret_cast<u32*>(shared_memory()) + i, load(image + i, HERE), HERE);
  fence_proxy_async();
  sync(0, 128, HERE);
  Accumulator d[N / 2];
  alignas(16) u32 a[4];
#pragma unroll
  for (int i = 0; i < N / 2; ++i) d[i] = 99;  // the first step must overwrite it
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step) {
    const u64 a_descriptor = describe(layouts, step), b_descriptor = describe(layouts + 3 + STEPS, step);
    load_vector<4>(a, fragments + (step * 128 + t) * 4, HERE);
    pin(a);
    pin(d);
    wgmma_fence();
    if (from_registers)
      Matmul::registers(d, reinterpret_cast<const Input*>(a), b_descriptor, step > 0, HERE);
    else
      Matmul::shared(d, a_descriptor, b_descriptor, step > 0, HERE);
    wgmma_commit();
    wgmma_wait<0>();
    pin(d);
  }
#pragma unroll
  for (int i = 0; i < N / 2; ++i) store(result + t * (N / 2) + i, reinterpret<u32>(d[i]), HERE);
}
