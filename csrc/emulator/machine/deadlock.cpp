// Says who waits for what when no thread can run.
#include "emulator/machine/block.h"

namespace tile::emulator {
namespace {

std::string describe_wait(const Block& block, const Thread& thread) {
  for (const Mbarrier& barrier : block.mbarriers)
    if (std::count(barrier.waiters.begin(), barrier.waiters.end(), &thread))
      return text("for phase %u of the mbarrier at byte %u, which lacks %d of %d arrivals and %d bytes", barrier.phase,
                  barrier.offset, barrier.pending, barrier.count, barrier.pending_bytes);
  const ThreadGroup* warp = &block.warps[thread.index / 32];
  for (const NamedBarrier& barrier : block.named_barriers)
    if (std::count(barrier.waiters.begin(), barrier.waiters.end(), warp))
      return text("at barrier %d, which %d of %d threads have reached", int(&barrier - block.named_barriers),
                  32 * __builtin_popcount(barrier.arrived_warps), barrier.count);
  if (const int wanted = block.warpgroups[thread.index / 128].wanted_registers)
    return text("in setmaxnreg for %d registers, which other warpgroups have not given back", wanted);
  return text("in %s for the other threads that must execute it", thread.instruction);
}

}  // namespace

Fault describe_deadlock(const Block& block) {
  Fault fault{"deadlock", "make every thread that a barrier counts reach it, the same number of times"};
  const auto state = [&](const Thread& thread) { return thread.exited ? "" : describe_wait(block, thread); };
  const std::vector<Thread>& threads = block.threads;
  int groups = 0;
  for (size_t first = 0, end; first < threads.size(); first = end) {
    const Thread& thread = threads[first];
    const std::string description = state(thread);
    for (end = first + 1; end < threads.size() && state(threads[end]) == description; ++end) {
    }
    if (++groups <= 6) {
      fault.message += groups == 1 ? ": " : "; ";
      if (end == first + 1)
        fault.message += text("thread %zu %s", first, thread.exited ? "has ended" : "waits ");
      else
        fault.message += text("threads %zu to %zu %s", first, end - 1, thread.exited ? "have ended" : "wait ");
      fault.message += description;
    } else if (groups == 7) {
      fault.message += "; and so on";
    }
    if (thread.exited || thread.site == fault.site) continue;
    if (fault.site < 0)
      fault.site = thread.site;
    else if (fault.other_site < 0)
      fault.other_site = thread.site;
  }
  return fault;
}

}  // namespace tile::emulator
