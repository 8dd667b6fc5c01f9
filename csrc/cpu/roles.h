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

class Roles {
 public:
  // Each role stands for the threads from one of `edges` to the next.
  Roles(Worker& worker, std::initializer_list<int> edges, size_t local_bytes)
      : worker(worker), roles(edges.size() - 1), stack_bytes(local_bytes + (256 << 10)) {
    for (size_t n = 0; n < roles.size(); ++n) roles[n].first = edges.begin()[n], roles[n].end = edges.begin()[n + 1];
  }

  // Calls `body(first, end)` for each role, and returns when all have.
  template <class Body>
  void run(Body body) {
    closure = &body;
    invoke = [](void* closure, int first, int end) { (*static_cast<Body*>(closure))(first, end); };
    for (Role& role : roles) {
      role.stack.reset(new char[stack_bytes]);
      getcontext(&role.context);
      role.context.uc_stack = {role.stack.get(), 0, stack_bytes};
      role.context.uc_link = &scheduler;
      makecontext(&role.context, start, 0);
    }
    for (size_t left = roles.size(); left;) {
      has_moved = false;
      for (Role& role : roles) {
        if (role.is_done) continue;
        current = &role, starting = this;
        swapcontext(&scheduler, &role.context);
        while (std::exchange(must_attend, false)) worker.attend(), swapcontext(&scheduler, &role.context);
        if (failure) std::rethrow_exception(failure);
        if (role.is_done) --left, has_moved = true;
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

  // As `Worker::repeat`, but on the scheduler's stack. The same role then goes on.
  TILE_INLINE void repeat() {
    if (worker.is_due()) must_attend = true, suspend(-1);
  }

  // Lets the others run, in a loop that may be waiting for them.
  void pause() {
    has_moved = true;
    suspend(-1);
  }

 private:
  struct Role {
    int first, end, site = -1;
    bool is_done = false;
    ucontext_t context;
    std::unique_ptr<char[]> stack;
  };

  static inline thread_local Roles* starting;

  Worker& worker;
  std::vector<Role> roles;
  size_t stack_bytes;
  ucontext_t scheduler;
  Role* current = nullptr;
  void* closure = nullptr;
  void (*invoke)(void*, int, int) = nullptr;
  bool has_moved = false, must_attend = false;
  std::exception_ptr failure;

  static void start() {
    Roles& self = *starting;
    Role& role = *self.current;
    try {
      self.invoke(self.closure, role.first, role.end);
    } catch (...) {  // an exception cannot leave a coroutine
      self.failure = std::current_exception();
    }
    role.is_done = true;
  }

  void suspend(int site) {
    current->site = site;
    swapcontext(&current->context, &scheduler);
  }

  void report_deadlock() {
    for (const Role& role : roles) {
      if (role.is_done) continue;
      worker.fault(role.site,
                   "check the barrier's count and parity; TILE_TARGET=emulator shows where each thread waits",
                   "deadlock: threads %d to %d wait here, and no others can go on", role.first, role.end - 1);
    }
  }
};

}  // namespace tile
