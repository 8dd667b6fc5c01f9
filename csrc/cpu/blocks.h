// Runs a grid's blocks on torch's threads, and carries faults back to the launcher.
#pragma once
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/host_abi.h"
#include "common/interrupts.h"
#include "common/scalar.h"

#define TILE_ENTRY extern "C" __attribute__((visibility("default")))

namespace tile {

class Worker;

// What the workers of one launch share.
struct Grid {
  HostLaunch& launch;
  void (*run_block)(Worker&, void* tiles);
  size_t tile_bytes;
  i64 count;
  i64 chunk;  // blocks claimed at a time
  int spare_threads;  // how many threads may be started beside torch's
  bool repeats;       // the kernel has a `while` loop, which may never end
  Interrupts interrupts{launch};
  int failed = 0;
  alignas(64) i64 next = 0;
  int busy_workers = 0;

  bool has_failed() const { return __atomic_load_n(&failed, __ATOMIC_RELAXED); }
};

// One host thread's part in a launch. Each kernel receives the worker that runs it.
class Worker {
 public:
  i64 block[3] = {};

  template <class T> T argument(int position) const { return *static_cast<T*>(grid.launch.arguments[position]); }

  // Ends the launch. Only the first fault is reported.
  [[noreturn]] __attribute__((cold, noinline, format(printf, 4, 5))) void fault(int site, const char* remedy,
                                                                                const char* format, ...) {
    if (!__atomic_exchange_n(&grid.failed, 1, __ATOMIC_RELAXED)) {
      HostLaunch& launch = grid.launch;
      launch.fault_site = site;
      launch.other_site = -1;
      char what[sizeof launch.fault_message - 96];
      va_list values;
      va_start(values, format);
      vsnprintf(what, sizeof what, format, values);
      va_end(values);
      snprintf(launch.fault_message, sizeof launch.fault_message, "%s, in block (%lld, %lld, %lld)", what, block[0],
               block[1], block[2]);
      snprintf(launch.fault_remedy, sizeof launch.fault_remedy, "%s", remedy);
    }
    throw Stop{};
  }

  // `index`, or a fault unless `extent` elements from there lie on an axis of `size`.
  TILE_INLINE i64 checked(i64 index, i64 extent, i64 size, int axis, const char* buffer, int site) {
    if (extent > 0 && (index < 0 || index > size - extent)) {
      fault(site, "keep the index inside the tile; only global tensors are padded",
            "index %lld is out of bounds for axis %d of `%s`, which has size %lld",
            index < 0 || index >= size ? index : size, axis, buffer, size);
    }
    return index;
  }

  [[noreturn]] void failed_assertion(int site, const char* message) {
    fault(site, "", "assertion failed%s%s", *message ? ": " : "", message);
  }

  __attribute__((cold, noinline, format(printf, 2, 3))) void print(const char* format, ...) {
    flockfile(stdout);
    printf("block (%lld, %lld, %lld): ", block[0], block[1], block[2]);
    va_list values;
    va_start(values, format);
    vprintf(format, values);
    va_end(values);
    fflush(stdout);
    funlockfile(stdout);
  }

  // Called on each iteration of a `while` loop. Its side effect also keeps the compiler from assuming that the loop
  // ends.
  TILE_INLINE void repeat() {
    if (is_due()) attend();
  }

  TILE_INLINE bool is_due() { return __builtin_expect(++iterations % 256 == 0, 0); }

  // Stops the block if another has failed, or on Ctrl-C.
  __attribute__((noinline)) void attend() {
    if (has_stopped()) throw Stop{};
  }

  // Called on each iteration of a loop that may be waiting for another block. That block may not have started, so a
  // worker that has waited for long starts one more.
  __attribute__((noinline)) void pause() {
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
    if (++pauses % 4096) return;
    start_helper();
    sched_yield();
  }

  static void* work(void* grid) {
    Worker(*static_cast<Grid*>(grid)).run();
    return nullptr;
  }

  // Where torch has no OpenMP: each worker starts the next.
  static void* work_and_recruit(void* grid) {
    Worker worker(*static_cast<Grid*>(grid));
    worker.start_helper(work_and_recruit);
    worker.run();
    return nullptr;
  }

 private:
  struct Stop {};

  Grid& grid;
  u64 pauses = 0, iterations = 0;
  bool has_helper = false;
  pthread_t helper = {};

  explicit Worker(Grid& grid) : grid(grid) {}

  bool has_stopped() {
    if (!grid.has_failed() && grid.interrupts.poll()) __atomic_store_n(&grid.failed, 1, __ATOMIC_RELAXED);
    return grid.has_failed();
  }

  // The launching thread goes on looking for Ctrl-C while others loop.
  void outlast_the_others() {
    __atomic_fetch_sub(&grid.busy_workers, 1, __ATOMIC_SEQ_CST);
    if (!grid.interrupts.are_mine()) return;
    while (__atomic_load_n(&grid.busy_workers, __ATOMIC_SEQ_CST) && !has_stopped()) grid.interrupts.idle();
  }

  void start_helper(void* (*task)(void*) = work) {
    if (has_helper || __atomic_load_n(&grid.next, __ATOMIC_RELAXED) >= grid.count) return;
    if (__atomic_fetch_sub(&grid.spare_threads, 1, __ATOMIC_RELAXED) > 0) {
      has_helper = pthread_create(&helper, nullptr, task, &grid) == 0;
    }
  }

  __attribute__((noinline)) void run() {
    // On the heap, since a tile may be larger than a thread's stack.
    void* tiles = nullptr;
    const int64_t* sizes = grid.launch.grid;
    if (grid.repeats) __atomic_fetch_add(&grid.busy_workers, 1, __ATOMIC_SEQ_CST);
    try {
      for (i64 first; (first = __atomic_fetch_add(&grid.next, grid.chunk, __ATOMIC_ACQ_REL)) < grid.count;) {
        if (!tiles && posix_memalign(&tiles, 64, grid.tile_bytes)) {
          fault(-1, "use smaller tiles", "there is no memory for %zu bytes of tiles", grid.tile_bytes);
        }
        for (i64 n = first; n < min(first + grid.chunk, grid.count) && !grid.has_failed(); ++n) {
          block[0] = n % sizes[0];
          block[1] = n / sizes[0] % sizes[1];
          block[2] = n / sizes[0] / sizes[1];
          grid.run_block(*this, tiles);
        }
        if (grid.has_failed()) break;
      }
    } catch (Stop) {
    }
    free(tiles);
    if (grid.repeats) outlast_the_others();
    if (has_helper) pthread_join(helper, nullptr);
  }
};

// `waits` says that the kernel calls `Worker::pause`, and `repeats` that it has a `while` loop.
template <class Tiles, void (*Kernel)(Worker&, Tiles&)>
int run_blocks(HostLaunch& launch, bool waits, bool repeats) {
  // Looked up rather than linked: it is then torch's own OpenMP runtime, with its pool, whatever the compiler.
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  constexpr int most_waiting_blocks = 1024;

  const i64 count = launch.grid[0] * launch.grid[1] * launch.grid[2];
  const int workers = count > 1 ? max(launch.workers, 1) : 1;
  Grid grid{launch,
            [](Worker& worker, void* tiles) { Kernel(worker, *static_cast<Tiles*>(tiles)); },
            sizeof(Tiles),
            count,
            waits ? 1 : max(count / (32 * workers), 1LL),
            waits ? most_waiting_blocks : workers - 1,
            repeats};
  if (workers > 1 && parallel) {
    // Always the whole thread group: a smaller one would make the runtime end threads and start them again.
    parallel([](void* shared) { Worker::work(shared); }, &grid, workers, 0);
  } else if (workers > 1 && !waits) {
    Worker::work_and_recruit(&grid);
  } else {
    Worker::work(&grid);
  }
  return grid.failed;
}

}  // namespace tile
