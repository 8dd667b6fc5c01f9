// Each kernel has one mistake. A report must show the lines of that kernel that end in a comment, and no others.
// All take a tensor of 128 ints, a tensor map of it and a flag, and have 4096 bytes of shared memory.
#define PARAMETERS int* out, TILE_TENSOR_MAP map, int* flag
#define T thread_index()
#define S reinterpret_cast<int*>(shared_memory())
#define MBARRIER reinterpret_cast<u64*>(shared_memory() + 4088)

using Matmul = Wgmma<8, half, float, false, false>;

// Gives every matmul here something to read.
TILE_INLINE u64 zeroed_operand() {
  for (int i = T; i < 1024; i += 128) store(S + i, 0, HERE);
  fence_proxy_async();
  sync(0, 128, HERE);
  return descriptor(S, 16, 256, 32);
}

TILE_INLINE void make_mbarrier(int count) {
  if (T == 0) mbarrier_init(MBARRIER, count, HERE);
  fence_proxy_async();
  sync(0, 128, HERE);
}

TILE_KERNEL(128, 1) read_after_write(PARAMETERS) {
  if (T == 3) store(S, 1, HERE);  // write
  if (T == 70) store(out, load(S, HERE), HERE);  // read
}

TILE_KERNEL(128, 1) write_after_read(PARAMETERS) {
  store(S + T, T, HERE);
  sync(0, 128, HERE);
  store(out + T, load(S + 127 - T, HERE), HERE);  // read
  if (T == 127) store(S + T, T, HERE);  // write, even of the value that is there
}

TILE_KERNEL(128, 1) different_values(PARAMETERS) {
  store(S, T / 64, HERE);  // write
}

TILE_KERNEL(128, 1) one_of_many_readers(PARAMETERS) {
  if (T == 0) store(S, 1, HERE);
  sync(0, 128, HERE);
  for (int round = 0; round < 20; ++round) {
    if (T == 5 && round == 0) load(S, HERE);  // read
    if (T >= 32) load(S, HERE), sync(1, 96, HERE);
  }
  if (T == 127) store(S, 2, HERE);  // write
}

TILE_KERNEL(128, 1) shuffle_is_no_barrier(PARAMETERS) {
  store(S + T, T, HERE);  // write
  shuffle_xor(T, 1, HERE);
  store(out + T, load(S + (T ^ 1), HERE), HERE);  // read
}

TILE_KERNEL(128, 1) warp_barrier_across_warps(PARAMETERS) {
  store(S + T, T, HERE);  // write
  sync_warp(HERE);
  if (T >= 96) store(out + T, load(S + T - 96, HERE), HERE);  // read
}

TILE_KERNEL(128, 1) arriving_is_not_waiting(PARAMETERS) {
  if (T < 32) store(S + T, T, HERE);  // write
  if (T < 32) sync(1, 64, HERE);
  else if (T < 64) arrive(1, 64, HERE), load(S + T - 32, HERE);  // read
}

TILE_KERNEL(128, 1) read_during_atomics(PARAMETERS) {
  if (T == 0) store(S, 0, HERE);
  sync(0, 128, HERE);
  if (T == 9) atomic_add(S, 1, HERE);  // update
  if (T == 99) store(out, load(S, HERE), HERE);  // read
}

TILE_KERNEL(128, 1) atomic_before_clearing(PARAMETERS) {
  if (T == 0) store(S, 0, HERE);  // write
  atomic_add(S, 1, HERE);  // update
}

TILE_KERNEL(128, 1) atomic_on_unwritten(PARAMETERS) {
  atomic_add(S + 2, 1, HERE);  // update
}

TILE_KERNEL(128, 1) half_written(PARAMETERS) {
  store(reinterpret_cast<u16*>(S + T), u16(1), HERE);
  store(out + T, load(S + T, HERE), HERE);  // read
}

TILE_KERNEL(128, 1) written_by_an_earlier_block(PARAMETERS) {
  if (block_x() < 3) store(S + T, T, HERE);
  store(out + T, load(S + T, HERE), HERE);  // read
}

TILE_KERNEL(128, 1) global_read_after_write(PARAMETERS) {
  if (T == 3) store(out + 2, 1, HERE);  // write
  for (int round = 0; round < 2; ++round) sync_warp(HERE);
  if (T == 70) load(out + 2, HERE);  // read
}

TILE_KERNEL(128, 1) global_write_after_read(PARAMETERS) {
  store(out + T, T, HERE);
  sync(0, 128, HERE);
  load(out + 127 - T, HERE);  // read
  if (T == 127) store(out + T, T, HERE);  // write
}

TILE_KERNEL(128, 1) global_write_after_the_first_read(PARAMETERS) {
  if (T == 0) load(out + 127, HERE);  // read
  sync_warp(HERE);
  if (T == 127) store(out + T, T, HERE);  // write
}

TILE_KERNEL(128, 1) tma_store_over_unfenced_writes(PARAMETERS) {
  store(out + T, 0, HERE);  // write
  zeroed_operand();
  if (T == 0) tma_store(map, S, HERE, 0);  // store
}

TILE_KERNEL(128, 1) release_before_the_store_lands(PARAMETERS) {
  zeroed_operand();
  if (T != 0) return;
  if (block_x() == 0) {
    tma_store(map, S, HERE, 0);  // store
    tma_commit();
    tma_wait_read<0>();
    fence_memory();
    atomic_add(flag, 1, HERE);
  } else {
    while (atomic_add(flag, 0, HERE) == 0) repeat(HERE);
    fence_memory();
    load(out, HERE);  // read
  }
}

TILE_KERNEL(128, 1) release_by_a_thread_that_has_not_seen_the_write(PARAMETERS) {
  if (block_x() == 0 && T == 5) store(out, 1, HERE);  // write
  if (block_x() == 0 && T == 64) fence_memory(), atomic_add(flag, 1, HERE);
  if (block_x() != 1 || T != 0) return;
  while (atomic_add(flag, 0, HERE) == 0) repeat(HERE);
  fence_memory();
  load(out, HERE);  // read
}

TILE_KERNEL(128, 1) acquire_by_another_thread(PARAMETERS) {
  if (block_x() == 0 && T == 0) store(out, 1, HERE), fence_memory(), atomic_add(flag, 1, HERE);  // write
  if (block_x() != 1) return;
  while (atomic_add(flag, 0, HERE) == 0) repeat(HERE);
  if (T == 0) fence_memory();
  if (T == 1) load(out, HERE);  // read
}

TILE_KERNEL(128, 1) tma_load_of_ordinary_writes(PARAMETERS) {
  store(out + T, T, HERE);  // write
  make_mbarrier(1);
  if (T == 0) tma_load(S, map, MBARRIER, HERE, 0);  // load
}

TILE_KERNEL(128, 1) read_before_the_store_lands(PARAMETERS) {
  zeroed_operand();
  if (T == 0) tma_store(map, S, HERE, 0);  // store
  tma_commit();
  tma_wait_read<0>();
  sync(0, 128, HERE);
  load(out + T, HERE);  // read
}

TILE_KERNEL(128, 1) past_shared(PARAMETERS) {
  store(S + 897 + T, T, HERE);  // write
}

TILE_KERNEL(128, 1) past_global(PARAMETERS) {
  store(out + T + 1, T, HERE);  // write
}

TILE_KERNEL(128, 1) before_global(PARAMETERS) {
  load(out + T - 1, HERE);  // read
}

TILE_KERNEL(128, 1) past_axis(PARAMETERS) {
  store(S + checked(T, 100, HERE), T, HERE);  // index
}

TILE_KERNEL(128, 1) misaligned_vector(PARAMETERS) {
  alignas(16) int values[4];
  load_vector<4>(values, out + 2, HERE);  // read
}

TILE_KERNEL(128, 1) misaligned_registers(PARAMETERS) {
  alignas(16) int values[8];
  load_vector<4>(values + 1, out, HERE);  // read
}

TILE_KERNEL(128, 1) failed_assertion(PARAMETERS) {
  require(T != 77, "no 77", "", 0, HERE);  // assertion
}

TILE_KERNEL(128, 1) barrier_that_a_warp_skips(PARAMETERS) {
  if (T < 96) sync(0, 128, HERE);  // barrier
}

TILE_KERNEL(128, 1) barrier_that_splits_a_warp(PARAMETERS) {
  if (T < 48) sync(0, 128, HERE);  // one barrier
  else sync(0, 128, HERE);  // the other
}

TILE_KERNEL(128, 1) barrier_with_two_counts(PARAMETERS) {
  if (T < 32) sync(1, 64, HERE);  // one barrier
  else sync(1, 96, HERE);  // the other
}

TILE_KERNEL(128, 1) arrives_twice(PARAMETERS) {
  if (T < 32) arrive(1, 64, HERE), arrive(1, 64, HERE);  // arrivals
}

TILE_KERNEL(128, 1) barrier_sixteen(PARAMETERS) {
  sync(16, 128, HERE);  // barrier
}

TILE_KERNEL(128, 1) shuffle_with_a_lane_missing(PARAMETERS) {
  if (T != 4) shuffle_xor(T, 1, HERE);  // shuffle
}

TILE_KERNEL(128, 1) endless_loop(PARAMETERS) {
  for (u32 i = T; i % 2 == T % 2; i += 2) repeat(HERE);  // loop
}

TILE_KERNEL(128, 1) endless_spin(PARAMETERS) {
  while (atomic_add(out, 0, HERE) == 0) repeat(HERE);  // loop
}

TILE_KERNEL(128, 1) mbarrier_never_signalled(PARAMETERS) {
  make_mbarrier(2);
  if (T == 0) mbarrier_arrive(MBARRIER, HERE);
  mbarrier_wait(MBARRIER, 0, HERE);  // wait
}

TILE_KERNEL(128, 1) mbarrier_signalled_too_often(PARAMETERS) {
  make_mbarrier(1);
  if (T < 2) mbarrier_arrive_expect(MBARRIER, 512, HERE);  // arrival
}

TILE_KERNEL(128, 1) mbarrier_overwritten(PARAMETERS) {
  if (T == 0) mbarrier_init(MBARRIER, 1, HERE);  // init
  if (T == 0) store(S + 1023, 0, HERE);  // write
}

TILE_KERNEL(128, 1) read_before_the_load_lands(PARAMETERS) {
  make_mbarrier(1);
  if (T == 0) mbarrier_arrive_expect(MBARRIER, 512, HERE);
  if (T == 0) tma_load(S, map, MBARRIER, HERE, 0);  // load
  sync(0, 128, HERE);
  load(S + T, HERE);  // read
}

TILE_KERNEL(128, 1) lane_zero_releases_for_the_warp(PARAMETERS) {
  make_mbarrier(1);
  store(S + T, T, HERE);
  sync(0, 128, HERE);
  if (T < 32) load(S + T, HERE);  // read
  if (T == 0) mbarrier_arrive(MBARRIER, HERE);
  if (T == 64) mbarrier_wait(MBARRIER, 0, HERE), tma_load(S, map, MBARRIER, HERE, 0);  // load
}

TILE_KERNEL(128, 1) refill_of_unfenced_reads(PARAMETERS) {
  store(S + T, T, HERE);
  make_mbarrier(1);
  int word;
  if (T < 32) load_matrices<1, false>(&word, S + 4 * T, HERE);  // read
  sync(0, 128, HERE);
  if (T == 64) tma_load(S, map, MBARRIER, HERE, 0);  // load
}

TILE_KERNEL(128, 1) refill_of_unfenced_writes(PARAMETERS) {
  make_mbarrier(1);
  store(S + T, T, HERE);  // write
  sync(0, 128, HERE);
  if (T == 64) tma_load(S, map, MBARRIER, HERE, 0);  // load
}

TILE_KERNEL(128, 1) exit_before_the_load_lands(PARAMETERS) {
  make_mbarrier(1);
  if (T == 0) mbarrier_arrive_expect(MBARRIER, 512, HERE);
  if (T == 0) tma_load(S, map, MBARRIER, HERE, 0);  // load
}

TILE_KERNEL(128, 1) fence_before_the_write(PARAMETERS) {
  fence_proxy_async();
  store(S + T, T, HERE);  // write
  sync(0, 128, HERE);
  if (T == 0) tma_store(map, S, HERE, 0);  // store
}

TILE_KERNEL(128, 1) store_never_committed(PARAMETERS) {
  zeroed_operand();
  if (T == 0) tma_store(map, S, HERE, 0);  // store
  tma_wait<0>();
}

TILE_KERNEL(128, 1) matmul_of_unfenced_writes(PARAMETERS) {
  float d[4];
  const u64 operand = zeroed_operand();
  store(S + T, 1, HERE);  // write
  sync(0, 128, HERE);
  wgmma_fence();
  Matmul::shared(d, operand, operand, false, HERE);  // matmul
}

TILE_KERNEL(128, 1) matmul_of_unwritten_memory(PARAMETERS) {
  float d[4];
  wgmma_fence();
  Matmul::shared(d, descriptor(S, 16, 256, 32), descriptor(S, 16, 256, 32), false, HERE);  // matmul
}

TILE_KERNEL(128, 1) matmul_past_shared(PARAMETERS) {
  float d[4];
  const u64 operand = zeroed_operand();
  wgmma_fence();
  Matmul::shared(d, operand + 192, operand, false, HERE);  // matmul
}

TILE_KERNEL(128, 1) matmul_with_differing_descriptors(PARAMETERS) {
  float d[4];
  const u64 operand = zeroed_operand();
  wgmma_fence();
  Matmul::shared(d, operand, operand + T / 64 * 16, false, HERE);  // matmul
}

TILE_KERNEL(128, 1) matmul_by_three_warps(PARAMETERS) {
  float d[4];
  const u64 operand = zeroed_operand();
  wgmma_fence();
  if (T < 96) Matmul::shared(d, operand, operand, false, HERE);  // matmul
}

TILE_KERNEL(128, 1) no_first_wgmma_fence(PARAMETERS) {
  float d[4];
  const u64 operand = zeroed_operand();
  Matmul::shared(d, operand, operand, false, HERE);  // matmul
}

TILE_KERNEL(128, 1) no_wgmma_fence_after_use(PARAMETERS) {
  float d[4];
  const u64 operand = zeroed_operand();
  wgmma_fence();
  touch(d, true, HERE);  // use
  Matmul::shared(d, operand, operand, true, HERE);  // matmul
}

TILE_KERNEL(128, 1) operand_written_in_flight(PARAMETERS) {
  float d[4];
  alignas(16) half a[8] = {};
  const u64 operand = zeroed_operand();
  wgmma_fence();
  Matmul::registers(d, a, operand, false, HERE);  // matmul
  wgmma_commit();
  touch(a, false, HERE);
  touch(a, true, HERE);  // use
}

TILE_KERNEL(128, 1) matmul_never_committed(PARAMETERS) {
  float d[4];
  const u64 operand = zeroed_operand();
  wgmma_fence();
  Matmul::shared(d, operand, operand, false, HERE);  // matmul
  wgmma_wait<0>();
  touch(d, false, HERE);  // use
}

TILE_KERNEL(128, 1) accumulator_as_operand(PARAMETERS) {
  alignas(16) float first[4], second[4];
  const u64 operand = zeroed_operand();
  wgmma_fence();
  Matmul::shared(first, operand, operand, false, HERE);  // one matmul
  Matmul::registers(second, reinterpret_cast<half*>(first), operand, false, HERE);  // the other
}

TILE_KERNEL(128, 1) tile_written_under_its_matmul(PARAMETERS) {
  float d[4];
  const u64 operand = zeroed_operand();
  wgmma_fence();
  Matmul::shared(d, operand, operand, false, HERE);  // matmul
  wgmma_commit();
  sync(0, 128, HERE);
  store(S + T, 1, HERE);  // write
}

TILE_KERNEL(128, 1) one_warp_waits_for_all_four(PARAMETERS) {
  float d[4];
  const u64 operand = zeroed_operand();
  wgmma_fence();
  Matmul::shared(d, operand, operand, false, HERE);  // matmul
  wgmma_commit();
  wgmma_wait<0>();
  if (T == 0) store(S, 1, HERE);  // write
}

TILE_KERNEL(128, 1) accumulator_never_cleared(PARAMETERS) {
  float d[4];
  const u64 operand = zeroed_operand();
  wgmma_fence();
  Matmul::shared(d, operand, operand, true, HERE);  // matmul
}

TILE_KERNEL(128, 1) exit_before_the_matmul_lands(PARAMETERS) {
  float d[4];
  const u64 operand = zeroed_operand();
  wgmma_fence();
  Matmul::shared(d, operand, operand, false, HERE);  // matmul
  wgmma_commit();
}

TILE_KERNEL(128, 4) registers_that_nobody_gave_back(PARAMETERS) {
  grow_registers<136>();
}

TILE_KERNEL(128, 4) registers_shrunk_upwards(PARAMETERS) {
  shrink_registers<136>();
}

// These two read results early without the `touch` or the check that would report it, to show when work lands.
TILE_KERNEL(128, 1) peek_at_matmul(PARAMETERS) {
  float d[4] = {1};
  const u64 operand = zeroed_operand();
  wgmma_fence();
  Matmul::shared(d, operand, operand, false, HERE);
  wgmma_commit();
  sync(0, 128, HERE);
  const float early = d[0];
  wgmma_wait<0>();
  store(out + T, int(early), HERE);
}

TILE_KERNEL(128, 1) peek_at_store(PARAMETERS) {
  store(S + T, 1, HERE);
  fence_proxy_async();
  sync(0, 128, HERE);
  if (T != 0) return;
  tma_store(map, S, HERE, 0);
  tma_commit();
  tma_wait_read<0>();
  const int early = out[1];
  tma_wait<0>();
  store(out, 10 * early + load(out + 1, HERE), HERE);
}

TILE_KERNEL(128, 1) copy_never_committed(PARAMETERS) {
  copy_async<4>(S + T, out + T, 4, HERE);  // copy
  copy_async_wait<0>();
  load(S + T, HERE);  // read
}

TILE_KERNEL(128, 1) copy_one_group_too_young(PARAMETERS) {
  copy_async<4>(S + T, out + T, 4, HERE);
  copy_async_commit();
  copy_async<4>(S + 128 + T, out + T, 4, HERE);  // copy
  copy_async_commit();
  copy_async_wait<1>();
  sync(0, 128, HERE);
  load(S + 127 - T, HERE);
  load(S + 128 + T, HERE);  // read
}

TILE_KERNEL(128, 1) copy_of_another_thread(PARAMETERS) {
  if (T < 8) copy_async<16>(S + 4 * T, out, 16, HERE);  // copy
  copy_async_commit();
  sync(0, 128, HERE);
  copy_async_wait<0>();
  int word;
  if (T >= 96) load_matrices<1, false>(&word, S + 4 * (T - 96), HERE);  // read
}

TILE_KERNEL(128, 1) copy_over_a_matrix_being_read(PARAMETERS) {
  zeroed_operand();
  int word;
  if (T < 32) load_matrices<1, false>(&word, S + 4 * T, HERE);  // read
  if (T == 127) copy_async<16>(S + 28, out, 16, HERE);  // copy
}

TILE_KERNEL(128, 1) matmul_of_unfenced_copies(PARAMETERS) {
  const u64 operand = zeroed_operand();
  copy_async<4>(S + T, out + T, 4, HERE);  // copy
  copy_async_commit();
  copy_async_wait<0>();
  sync(0, 128, HERE);
  float d[4];
  wgmma_fence();
  Matmul::shared(d, operand, operand, false, HERE);  // matmul
}

TILE_KERNEL(128, 1) copy_past_global(PARAMETERS) {
  copy_async<4>(S + T, out + T + 1, 1, HERE);  // copy
}

TILE_KERNEL(128, 1) misaligned_copy(PARAMETERS) {
  if (T == 0) copy_async<16>(S, out + 1, 4, HERE);  // copy
}

TILE_KERNEL(128, 1) copy_of_too_many_bytes(PARAMETERS) {
  copy_async<4>(S + T, out, 8, HERE);  // copy
}

TILE_KERNEL(128, 1) mma_by_half_a_warp(PARAMETERS) {
  float d[4] = {}, a[4] = {};
  if (T < 16) mma(d, a, a, HERE);  // matmul
}

// These run with the fact that they overlap the previous kernel.
TILE_KERNEL(128, 1) read_before_the_previous_kernel_ends(PARAMETERS) {
  if (T == 0) wait_for_previous_grid();
  sync_warp(HERE);
  load(out + T, HERE);  // read
}

TILE_KERNEL(128, 1) tma_load_before_the_previous_kernel_ends(PARAMETERS) {
  make_mbarrier(1);
  if (T == 0) tma_load(S, map, MBARRIER, HERE, 0);  // load
  wait_for_previous_grid();
}

TILE_KERNEL(128, 1) exit_before_the_previous_kernel_ends(PARAMETERS) {
  allow_next_grid();
}
