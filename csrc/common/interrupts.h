// Lets Ctrl-C end a kernel that runs on the host.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <time.h>

#include "common/host_abi.h"

namespace tile {

// Made by the launching thread, which alone can run Python's signal handlers.
class Interrupts {
 public:
  explicit Interrupts(const HostLaunch& launch) : is_interrupted(launch.is_interrupted) {}

  bool are_mine() const { return is_interrupted && pthread_equal(pthread_self(), launcher); }

  // Whether a handler has raised. Asking takes the GIL, so it is done only now and then. Not for a fiber's stack.
  bool poll() {
    if (!are_mine()) return false;
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1000000;
    if (due && now < due) return false;
    const bool is_first = !due;
    due = now + 50;
    return !is_first && is_interrupted();
  }

  // Gives way to the threads that the launching one waits for: at first briefly, so that a short launch stays short.
  void idle() {
    const timespec nap = {0, 200000};
    ++idle_iterations < 4096 ? sched_yield() : nanosleep(&nap, nullptr);
  }

 private:
  bool (*const is_interrupted)();
  const pthread_t launcher = pthread_self();
  int64_t due = 0;  // in milliseconds
  int64_t idle_iterations = 0;
};

}  // namespace tile
