// Clusters of two blocks. Each block keeps its own clocks; a thread also has the part of its peer's past that it knows.
#include "emulator/machine/block.h"

namespace tile::emulator {
namespace {

int live_warps(const Block& block) {
  return std::count_if(block.warps.begin(), block.warps.end(), [](const ThreadGroup& warp) { return warp.live; });
}

// The arrivals are relaxed: of all that came before, only fenced initialisations of mbarriers are passed on.
void execute_sync_cluster(Block& block, ThreadGroup& warp) {
  check_whole_warp(block, warp);
  block.cluster_waiters.push_back(&warp);
  Block* const both[] = {&block, block.peer};
  for (const Block* each : both)
    if (int(each->cluster_waiters.size()) < live_warps(*each)) return;
  for (Block* each : both) {
    for (Mbarrier& barrier : each->mbarriers) barrier.is_known_to_peer = barrier.is_fenced;
    for (ThreadGroup* waiter : each->cluster_waiters) each->resume(*waiter);
    each->cluster_waiters.clear();
    each->remote_site.reset();
  }
}

Block& peer_of(Block& block, int site) {
  if (!block.peer) block.fail({"the kernel reaches for its peer, but is not launched in clusters", report_this, site});
  return *block.peer;
}

}  // namespace

Mbarrier& find_peer_mbarrier(Block& block, const u64* address, int site) {
  Block& peer = peer_of(block, site);
  const u32 offset = locate(block, address, 8, 8, "an mbarrier", site);
  block.remote_site = peer.remote_site = site;
  for (Mbarrier& barrier : peer.mbarriers)
    if (barrier.offset == offset && barrier.is_known_to_peer) return barrier;
  block.fail({text("thread %d uses its peer's mbarrier at byte %u before it is known to be initialised",
                   block.current->index, offset),
              "initialise it, then execute fence_mbarrier_init, then sync_cluster", site});
}

bool has_peer() { return running->peer; }

void fence_mbarrier_init() {
  for (Mbarrier& barrier : running->mbarriers) barrier.is_fenced |= barrier.init_thread == running->current->index;
}

void sync_cluster(int site) {
  Block& block = *running;
  peer_of(block, site);
  block.current->operands = {};
  block.meet(block.warp(), "a cluster barrier", site, execute_sync_cluster);
}

Block::Outcome run_cluster(Block& block) {
  using Outcome = Block::Outcome;
  while (true) {
    const Outcome own = block.run(), other = block.peer ? block.peer->run() : Outcome::finished;
    if (block.launch.failed || (own == Outcome::finished && other == Outcome::finished)) return Outcome::finished;
    for (const Outcome outcome : {Outcome::working, Outcome::polling})
      if (own == outcome || other == outcome) return outcome;
  }
}

}  // namespace tile::emulator
