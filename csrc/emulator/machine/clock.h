// Happens-before, as vector clocks.
//
// An agent is whatever touches memory in an order of its own: a thread, the reads or the writes of a thread's TMA
// stores, a thread's cp.async copies, a warp's part in matmuls, or the TMA loads that signal one mbarrier. Each
// counts its own time from 1.
#pragma once
#include <algorithm>
#include <memory>
#include <vector>

#include "common/scalar.h"

namespace tile::emulator {

// For each agent, the last time whose accesses are ordered before some point, and the last time whose accesses
// also have a proxy fence on the way there.
class Clock {
 public:
  struct Times {
    u32 seen = 0, fenced = 0;
  };

  Times operator[](size_t agent) const { return agent < times_.size() ? times_[agent] : Times{}; }

  void raise(size_t agent, Times times) {
    grow(agent + 1);
    times_[agent] = later(times_[agent], times);
  }

  void join(const Clock& other) {
    grow(other.times_.size());
    for (size_t i = 0; i < other.times_.size(); ++i) times_[i] = later(times_[i], other.times_[i]);
  }

  // Joins the clock at which a proxy fence was made.
  void join_fenced(const Clock& other) {
    grow(other.times_.size());
    for (size_t i = 0; i < other.times_.size(); ++i)
      times_[i].fenced = std::max(times_[i].fenced, other.times_[i].seen);
  }

 private:
  static Times later(Times a, Times b) { return {std::max(a.seen, b.seen), std::max(a.fenced, b.fenced)}; }

  void grow(size_t size) {
    if (times_.size() < size) times_.resize(size);
  }

  std::vector<Times> times_;
};

// Threads that leave a barrier together share one clock, so that a barrier costs O(threads), not O(threads^2).
using SharedClock = std::shared_ptr<const Clock>;

// What is ordered before a thread's next instruction.
struct Past {
  int self = -1;  // the agent whose every access is, by program order
  u32 time = 1;
  SharedClock clock;
  u32 fence_time = 0;  // `time` and `clock` at the thread's last proxy fence
  SharedClock fence_clock;

  bool has_seen(int agent, u32 at) const { return at <= (agent == self ? time : (*clock)[agent].seen); }

  bool has_fenced(int agent, u32 at) const {
    return at <= (*clock)[agent].fenced || (agent == self && at <= fence_time) ||
           (fence_clock && at <= (*fence_clock)[agent].seen);
  }

  void fence() {
    fence_time = time++;
    fence_clock = clock;
  }

  // Learns that an asynchronous agent has finished its work up to `at`.
  void learn(int agent, u32 at) {
    if (has_seen(agent, at)) return;
    auto next = std::make_shared<Clock>(*clock);
    next->raise(agent, {at, 0});
    clock = std::move(next);
  }
};

// The pasts of the threads that arrive at a barrier.
class Arrivals {
 public:
  void add(Past& past) {
    if (past.clock != last_) clock_.join(*(last_ = past.clock));
    if (past.fence_clock && past.fence_clock != last_fence_) clock_.join_fenced(*(last_fence_ = past.fence_clock));
    clock_.raise(past.self, {past.time++, past.fence_time});
  }

  void add(int agent, u32 at) { clock_.raise(agent, {at, 0}); }

  SharedClock publish() const { return std::make_shared<const Clock>(clock_); }

 private:
  Clock clock_;
  SharedClock last_, last_fence_;
};

}  // namespace tile::emulator
