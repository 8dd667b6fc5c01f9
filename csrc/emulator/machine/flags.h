// Order made by atomics, within a block or between blocks, and proxy fences for global memory.
//
// A fence and then an atomic release what the thread has seen. An atomic on the same address and then a fence acquire
// that, with every earlier release there. Few kernels do this, so it is kept out of the vector clocks: these lists,
// which only grow at their heads, are searched when the clocks find no order.
#pragma once
#include <deque>
#include <mutex>

#include "emulator/machine/clock.h"

namespace tile::emulator {

struct Release;

struct Acquisition {
  int agent;
  u32 time;
  const Release* release;
  const Acquisition* previous;  // in the block
};

struct GlobalProxyFence {
  Past past;
  const GlobalProxyFence* previous;  // in the block
};

// What a block has done so far. A past says how much of it lies before some point.
struct History {
  i64 block;
  const Acquisition* acquisitions = nullptr;
  const GlobalProxyFence* proxy_fences = nullptr;
};

struct MemoryFence {
  History history;
  Past past;
};

struct Release {
  const MemoryFence* fence;
  const Release* previous;  // on the address
};

// Keeps the nodes until the launch ends, since other blocks may reach them.
class Archive {
 public:
  template <class Node>
  const Node* keep(const Node& node) {
    const std::lock_guard lock(mutex_);
    return &std::get<std::deque<Node>>(nodes_).emplace_back(node);
  }

 private:
  std::mutex mutex_;
  std::tuple<std::deque<Acquisition>, std::deque<GlobalProxyFence>, std::deque<MemoryFence>, std::deque<Release>>
      nodes_;
};

}  // namespace tile::emulator
