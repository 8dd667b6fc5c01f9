// mbarriers: a phase completes when its arrivals and its expected bytes have all come.
#include "emulator/machine/block.h"

namespace tile::emulator {
namespace {

constexpr int max_count = (1 << 20) - 1;  // of arrivals, and of bytes

Mbarrier* mbarrier_at(Block& block, u64 offset) {
  for (Mbarrier& barrier : block.mbarriers)
    if (barrier.offset == offset) return &barrier;
  return nullptr;
}

void advance_if_complete(Block& block, Mbarrier& barrier) {
  if (barrier.pending || barrier.pending_bytes) return;
  barrier.pending = barrier.count;
  barrier.arrivals.add(barrier.agent, ++barrier.phase);
  barrier.completed = barrier.arrivals.publish();
  if (barrier.peer_arrivals) barrier.peer_completed = barrier.peer_arrivals->publish();
  barrier.joins.clear();
  for (Thread* waiter : barrier.waiters) block.resume(*waiter);
  barrier.waiters.clear();
}

void acquire(Mbarrier& barrier, Past& past) {
  if (!barrier.completed) return;
  for (const auto& [before, after] : barrier.joins) {
    if (past.clock != before && past.clock != after) continue;
    past.clock = after;
    return;
  }
  auto joined = std::make_shared<Clock>(*past.clock);
  joined->join(*barrier.completed);
  if (barrier.joins.size() == 32) barrier.joins.clear();
  barrier.joins.emplace_back(past.clock, joined);
  past.clock = std::move(joined);
}

void count_arrival(Block& block, Mbarrier& barrier, int site) {
  if (barrier.pending == 0)
    block.fail({text("thread %d arrives at the mbarrier at byte %u, whose phase has all its %d arrivals and awaits %d "
                     "bytes",
                     block.current->index, barrier.offset, barrier.count, barrier.pending_bytes),
                "wait for the phase to complete before arriving for the next", site, barrier.last_site});
  barrier.last_site = site;
  --barrier.pending;
}

}  // namespace

Mbarrier& find_mbarrier(Block& block, const u64* address, int site) {
  const Thread& thread = *block.current;
  const u32 offset = locate(block, address, 8, 8, "an mbarrier", site);
  Mbarrier* barrier = mbarrier_at(block, offset);
  if (!barrier || !thread.past.has_seen(barrier->init_thread, barrier->init_time))
    block.fail(
        {text("thread %d uses the mbarrier at byte %u before it is known to be initialised", thread.index, offset),
         "initialise it in one thread, then fence, then pass a barrier of the whole block", site,
         barrier ? barrier->init_site : -1});
  return *barrier;
}

void complete_bytes(Block& block, Mbarrier& barrier, int bytes) {
  barrier.pending_bytes -= bytes;
  advance_if_complete(block, barrier);
}

void mbarrier_init(u64* address, int count, int site) {
  Block& block = *running;
  const Thread& thread = *block.current;
  const u32 offset = locate(block, address, 8, 8, "an mbarrier", site);
  if (count < 1 || count > max_count)
    block.fail({text("thread %d initialises an mbarrier for %d arrivals", thread.index, count),
                "use a count from 1 to 2**20 - 1", site});
  if (const Mbarrier* earlier = mbarrier_at(block, offset))
    block.fail({text("thread %d initialises the mbarrier at byte %u, which thread %d has initialised", thread.index,
                     offset, earlier->init_thread),
                "initialise each mbarrier once, in one thread", site, earlier->init_site});
  const u16 index = thread.index;
  const Access access{thread.past.time, site, index, index, u16(0xff << offset % 16), Kind::mbarrier};
  if (const Hazard hazard = block.shadow[offset / 16].write(access, access.bytes, thread.past))
    fail_on(block, hazard, access, address);
  Mbarrier& barrier = block.mbarriers.emplace_back();
  barrier.offset = offset;
  barrier.agent = block.new_agent();
  barrier.count = barrier.pending = count;
  barrier.init_thread = thread.index;
  barrier.init_time = thread.past.time;
  barrier.init_site = site;
}

void mbarrier_expect(u64* address, int bytes, int site) {
  Block& block = *running;
  Mbarrier& barrier = find_mbarrier(block, address, site);
  if (bytes < 0 || bytes > max_count - barrier.pending_bytes)
    block.fail({text("thread %d makes an mbarrier expect %d more bytes", block.current->index, bytes),
                "expect at most 2**20 - 1 bytes in a phase", site});
  barrier.pending_bytes += bytes;
}

// The copies land at once, but only those who wait for the phase learn of it, so an early read is still reported.
void mbarrier_hold_for_copies(u64* address, int site) {
  Thread& thread = *running->current;
  Mbarrier& barrier = find_mbarrier(*running, address, site);
  if (thread.copy_agent < 0) return;
  land_copies(thread, thread.copy_group);
  barrier.arrivals.add(thread.copy_agent, thread.copy_group++);
}

void mbarrier_arrive(u64* address, int expected_bytes, int site) {
  Block& block = *running;
  Mbarrier& barrier = find_mbarrier(block, address, site);
  count_arrival(block, barrier, site);
  mbarrier_expect(address, expected_bytes, site);
  barrier.arrivals.add(block.current->past);
  advance_if_complete(block, barrier);
}

void mbarrier_arrive_at_peer(u64* address, int site) {
  Block& block = *running;
  Mbarrier& barrier = find_peer_mbarrier(block, address, site);
  count_arrival(block, barrier, site);
  (barrier.peer_arrivals ? *barrier.peer_arrivals : barrier.peer_arrivals.emplace()).add(block.current->past);
  advance_if_complete(*block.peer, barrier);
}

void mbarrier_wait(u64* address, int parity, int site) {
  Block& block = *running;
  Thread& thread = *block.current;
  Mbarrier& barrier = find_mbarrier(block, address, site);
  if (parity != 0 && parity != 1)
    block.fail({text("thread %d waits on an mbarrier for parity %d", thread.index, parity), "use 0 or 1", site});
  thread.instruction = "an mbarrier wait";
  thread.site = site;
  // As on the GPU, a thread that sleeps through two phases misses them both.
  while (int(barrier.phase % 2) == parity) {
    barrier.waiters.push_back(&thread);
    block.suspend();
  }
  barrier.awaited_phase = barrier.phase;
  acquire(barrier, thread.past);
  if (!barrier.peer_completed) return;
  auto joined = std::make_shared<Clock>(*thread.peer_past.clock);
  joined->join(*barrier.peer_completed);
  thread.peer_past.clock = std::move(joined);
}

}  // namespace tile::emulator
