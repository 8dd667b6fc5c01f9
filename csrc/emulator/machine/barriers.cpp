// Named barriers, warp-level synchronisation, shuffles and setmaxnreg.
#include "emulator/machine/block.h"

namespace tile::emulator {
namespace {

void add_arrivals(Arrivals& arrivals, ThreadGroup& warp) {
  for (Thread* thread = warp.begin; thread != warp.end; ++thread)
    if (!thread->exited) arrivals.add(thread->past);
}

void set_clocks(ThreadGroup& warp, const SharedClock& clock) {
  for (Thread* thread = warp.begin; thread != warp.end; ++thread) thread->past.clock = clock;
}

// Barriers count whole warps, however many of their threads are left.
void execute_named_barrier(Block& block, ThreadGroup& warp) {
  const Thread& first = *warp.first_arrival;
  const int id = first.operands.values[0], count = first.operands.values[1];
  const bool waits = first.operands.values[2];
  NamedBarrier& barrier = block.named_barriers[id];
  const u32 bit = 1u << first.index / 32;
  if (barrier.arrived_warps && barrier.count != count)
    block.fail({text("thread %d counts %d threads at barrier %d, where others wait for %d", first.index, count, id,
                     barrier.count),
                "give barriers among different threads different numbers", first.site, barrier.site});
  if (barrier.arrived_warps & bit)
    block.fail({text("the warp of thread %d arrives twice at barrier %d before it completes", first.index, id),
                "make each warp arrive once for each use of the barrier", first.site, barrier.site});
  barrier.count = count;
  barrier.site = first.site;
  barrier.arrived_warps |= bit;
  add_arrivals(barrier.arrivals, warp);
  if (waits)
    barrier.waiters.push_back(&warp);
  else
    block.resume(warp);
  if (32 * __builtin_popcount(barrier.arrived_warps) < count) return;
  const SharedClock clock = barrier.arrivals.publish();
  for (ThreadGroup* waiter : barrier.waiters) {
    set_clocks(*waiter, clock);
    block.resume(*waiter);
  }
  barrier = {};
}

void execute_sync_warp(Block& block, ThreadGroup& warp) {
  order_warp(warp);
  block.resume(warp);
}

void execute_shuffle(Block& block, ThreadGroup& warp) {
  u64 values[32];
  for (Thread* thread = warp.begin; thread != warp.end; ++thread) values[thread - warp.begin] = thread->operands.own;
  for (Thread* thread = warp.begin; thread != warp.end; ++thread) {
    if (thread->exited) continue;
    const int lane = thread->operands.lane;
    if (lane >= warp.end - warp.begin || warp.begin[lane].exited)
      block.fail(
          {text("thread %d shuffles from thread %d, which is not running", thread->index, warp.begin->index + lane),
           "make all 32 threads of the warp reach the statement", thread->site});
    thread->operands.own = values[lane];
  }
  block.resume(warp);
}

// The pool is counted in registers of one thread in each warpgroup.
void execute_set_registers(Block& block, ThreadGroup& thread_group) {
  const int first = thread_group.begin->index, count = thread_group.first_arrival->operands.values[0];
  const bool grows = thread_group.first_arrival->operands.values[1];
  Warpgroup& warpgroup = block.warpgroups[first / 128];
  if (thread_group.live != 128)
    block.fail({text("setmaxnreg needs all of threads %d to %d", first, first + 127), report_this});
  if (count < 24 || count > 256 || count % 8)
    block.fail({text("setmaxnreg takes a multiple of 8 from 24 to 256, not %d", count), report_this});
  if (grows ? count < warpgroup.registers : count > warpgroup.registers)
    block.fail({text("threads %d to %d have %d registers each, and cannot %s to %d", first, first + 127,
                     warpgroup.registers, grows ? "grow" : "shrink", count),
                report_this});
  warpgroup.wanted_registers = count;
  const auto grant = [&](Warpgroup& waiter) {
    const int more = waiter.wanted_registers - waiter.registers;
    if (!waiter.wanted_registers || more > block.free_registers) return;
    block.free_registers -= more;
    waiter.registers += more;
    waiter.wanted_registers = 0;
    block.resume(waiter.thread_group);
  };
  grant(warpgroup);
  for (Warpgroup& waiter : block.warpgroups) grant(waiter);
}

}  // namespace

void order_warp(ThreadGroup& warp) {
  Arrivals arrivals;
  add_arrivals(arrivals, warp);
  set_clocks(warp, arrivals.publish());
}

void named_barrier(int id, int count, bool waits, int site) {
  Block& block = *running;
  if (id < 0 || id > 15 || count < 32 || count % 32)
    block.fail({text("thread %d uses barrier %d among %d threads", block.current->index, id, count),
                "use barriers 0 to 15, among a multiple of 32 threads", site});
  block.current->operands = {{u64(id), u64(count), waits}};
  block.meet(block.warp(), "a barrier", site, execute_named_barrier);
}

void sync_warp(int site) {
  Block& block = *running;
  block.current->operands = {};
  block.meet(block.warp(), "a warp barrier", site, execute_sync_warp);
}

u64 shuffle(u64 value, int source_lane, int site) {
  Block& block = *running;
  block.current->operands = {{}, value, source_lane};
  block.meet(block.warp(), "a shuffle", site, execute_shuffle);
  return block.current->operands.own;
}

void set_registers(int count, bool grows) {
  Block& block = *running;
  block.current->operands = {{u64(count), grows}};
  block.meet(block.warpgroup().thread_group, "setmaxnreg", -1, execute_set_registers);
}

void fence_proxy_async() { running->current->past.fence(); }

}  // namespace tile::emulator
