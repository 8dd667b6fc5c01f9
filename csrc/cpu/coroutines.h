// Runs the parts of a block that wait for each other as coroutines of one host thread.
#pragma once
#include <ucontext.h>

#include <exception>
#include <initializer_list>
#include <memory>
#include <utility>
#include <vector>

#include "cpu/blocks.h"

namespace tile {

// An mbarrier, or a named barrier.
struct Phases {
  int count, pending, over;
};

class Coroutines {
 public:
  // Each coroutine stands for the threads from one of `edges` to the next.
  Coroutines(Worker& worker, std::initializer_list<int> edges, size_t local_bytes)
      : worker(worker), coroutines(edges.size() - 1), stack_bytes(local_bytes + (256 << 10)) {
    for (size_t n = 0; n < coroutines.size(); ++n)
      coroutines[n].first = edges.begin()[n], coroutines[n].end = edges.begin()[n + 1];
  }

  // Calls `body(first, end)` for each coroutine, and returns when all have.
  template <class Body>
  void run(Body body) {
    closure = &body;
    invoke = [](void* closure, int first, int end) { (*static_cast<Body*>(closure))(first, end); };
    for (Coroutine& coroutine : coroutines) {
      coroutine.stack.reset(new char[stack_bytes]);
      getcontext(&coroutine.context);
      coroutine.context.uc_stack = {coroutine.stack.get(), 0, stack_bytes};
      coroutine.context.uc_link = &scheduler;
      makecontext(&coroutine.context, start, 0);
    }
    for (size_t left = coroutines.size(); left;) {
      has_moved = false;
      for (Coroutine& coroutine : coroutines) {
        if (coroutine.is_done) continue;
        current = &coroutine, starting = this;
        swapcontext(&scheduler, &coroutine.context);
        while (std::exchange(must_attend, false)) worker.attend(), swapcontext(&scheduler, &coroutine.context);
        if (failure) std::rethrow_exception(failure);
        if (coroutine.is_done) --left, has_moved = true;
      }
      if (!has_moved) report_deadlock();
    }
  }

  void arrive(Phases& barrier, int threads = 1) {
    has_moved = true;
    if ((barrier.pending -= threads) <= 0) barrier.pending += barrier.count, ++barrier.over;
  }

  void await(const Phases& barrier, int parity, int site) {
    while (barrier.over % 2 == parity) suspend(site);
    has_moved = true;
  }

  // `threads` of the `count` that meet at this named barrier.
  void meet(Phases& barrier, int count, int threads, bool waits, int site) {
    if (barrier.pending == barrier.count) barrier.pending = barrier.count = count;
    const int before = barrier.over;
    arrive(barrier, threads);
    while (waits && barrier.over == before) suspend(site);
    has_moved = true;
  }

  // As `Worker::repeat`, but on the scheduler's stack. The same coroutine then goes on.
  TILE_INLINE void repeat() {
    if (worker.is_due()) must_attend = true, suspend(-1);
  }

  // Lets the others run, in a loop that may be waiting for them.
  void pause() {
    has_moved = true;
    suspend(-1);
  }

 private:
  struct Coroutine {
    int first, end, site = -1;
    bool is_done = false;
    ucontext_t context;
    std::unique_ptr<char[]> stack;
  };

  static inline thread_local Coroutines* starting;

  Worker& worker;
  std::vector<Coroutine> coroutines;
  size_t stack_bytes;
  ucontext_t scheduler;
  Coroutine* current = nullptr;
  void* closure = nullptr;
  void (*invoke)(void*, int, int) = nullptr;
  bool has_moved = false, must_attend = false;
  std::exception_ptr failure;

  static void start() {
    Coroutines& self = *starting;
    Coroutine& coroutine = *self.current;
    try {
      self.invoke(self.closure, coroutine.first, coroutine.end);
    } catch (...) {  // an exception cannot leave a coroutine
      self.failure = std::current_exception();
    }
    coroutine.is_done = true;
  }

  void suspend(int site) {
    current->site = site;
    swapcontext(&current->context, &scheduler);
  }

  void report_deadlock() {
    for (const Coroutine& coroutine : coroutines) {
      if (coroutine.is_done) continue;
      worker.fault(coroutine.site,
                   "check the barrier's count and parity; TILE_TARGET=emulator shows where each thread waits",
                   "deadlock: threads %d to %d wait here, and no others can go on", coroutine.first, coroutine.end - 1);
    }
  }
};

}  // namespace tile
