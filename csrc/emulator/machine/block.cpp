#include "emulator/machine/block.h"

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <utility>

namespace tile::emulator {

thread_local Block* running;

namespace {

ThreadGroup thread_group_of(std::vector<Thread>& threads, size_t first, size_t size) {
  const size_t end = std::min(first + size, threads.size());
  return {threads.data() + first, threads.data() + end, int(end - first)};
}

// A kernel that uses setmaxnreg starts with all the registers that its launch bounds allow.
int initial_registers(const Kernel& kernel) {
  const int threads = (kernel.max_threads + 127) / 128 * 128 * std::max(kernel.blocks_per_multiprocessor, 1);
  return std::min(256, 65536 / threads / 8 * 8);
}

}  // namespace

Block::Block(Launch& launch)
    : launch(launch),
      shared_bytes(launch.host.shared_bytes),
      shared(static_cast<char*>(std::aligned_alloc(1024, (shared_bytes / 1024 + 1) * 1024)), &std::free),
      stacks(launch.host.threads),
      threads(launch.host.threads),
      warps((launch.host.threads + 31) / 32),
      warpgroups((launch.host.threads + 127) / 128),
      shadow((shared_bytes + 15) / 16) {
  if (!shared) throw std::bad_alloc();
  std::memset(shared.get(), 0xff, shared_bytes);
}

void Block::start(i64 linear_index) {
  random_state_ = launch.seed.value_or(0) * 0xd1342543de82ef95 + linear_index;
  latency_ = 4 << random(12);
  history = {linear_index};
  for (int axis = 0; axis < 3; ++axis) {
    index[axis] = linear_index % launch.host.grid[axis];
    linear_index /= launch.host.grid[axis];
  }
  live_ = agents_ = threads.size();
  steps = free_registers = 0;
  const SharedClock nothing = std::make_shared<const Clock>();
  for (int i = 0; i < live_; ++i) {
    Thread& thread = threads[i] = Thread();
    thread.index = thread.past.self = i;
    thread.past.clock = thread.peer_past.clock = nothing;
    thread.is_early = launch.kernel.facts.overlaps;
    thread.stack_pointer = stacks.prepare(i, enter);
    resume(thread);
  }
  for (size_t i = 0; i < warps.size(); ++i) warps[i] = thread_group_of(threads, 32 * i, 32);
  for (size_t i = 0; i < warpgroups.size(); ++i) {
    warpgroups[i].thread_group = thread_group_of(threads, 128 * i, 128);
    warpgroups[i].agent = std::exchange(agents_, agents_ + 5);
    warpgroups[i].group = 1;
    warpgroups[i].registers = initial_registers(launch.kernel);
  }
  for (NamedBarrier& barrier : named_barriers) barrier = {};
  for (Chunk& chunk : shadow) chunk.clear(false);
  global_shadow.clear();
  mbarriers.clear();
  remote_site.reset();
  shared_flags.clear();
  observations.clear();
  witnesses.clear();
}

Block::Outcome Block::run() {
  running = this;
  polls = 0;
  paused_.reset();
  while (!launch.has_stopped()) {
    if (!ready_.empty() && !paused_) {
      current = &take_ready();
      tile_switch_fiber(&scheduler_, current->stack_pointer);
      continue;
    }
    // A load lands only when nothing else can happen, and then only if a thread waits for it.
    if (const auto awaited = awaited_load(); awaited != loads.end())
      land_load(*this, awaited - loads.begin());
    else if (paused_)
      return *paused_;
    else if (live_ && peer && (!peer->ready_.empty() || peer->awaited_load() != peer->loads.end()))
      return Outcome::waiting_for_peer;
    else if (live_)
      report(describe_deadlock(*this));
    else
      return finish();
  }
  return Outcome::finished;
}

std::deque<TmaLoad>::iterator Block::awaited_load() {
  return std::find_if(loads.begin(), loads.end(), [](const TmaLoad& load) { return !load.barrier->waiters.empty(); });
}

Block::Outcome Block::finish() {
  if (remote_site)
    report({"the block ends while it and its peer may still use each other's shared memory",
            "execute sync_cluster before the block ends", *remote_site});
  while (!loads.empty()) land_load(*this, 0);
  for (const Mbarrier& barrier : mbarriers)
    if (barrier.load_phase > barrier.awaited_phase)
      report({text("the block ends while a TMA load from thread %d may be in flight", barrier.load_thread),
              "wait on its mbarrier before the block ends", barrier.load_site});
  if (std::all_of(threads.begin(), threads.end(), [](const Thread& thread) { return thread.is_early; }))
    report({"the block ends without waiting for the previous kernel, which the next one may then overlap",
            "execute wait_for_previous_grid"});
  return Outcome::finished;
}

void Block::enter() {
  Block& block = *running;
  try {
    block.launch.kernel.body(block.launch.host.arguments);
    block.exit();
  } catch (const std::bad_alloc&) {
    block.report({"the emulator ran out of memory", "emulate a smaller problem"});
  }
  tile_switch_fiber(&block.current->stack_pointer, block.scheduler_);
}

void Block::exit() {
  Thread& thread = *current;
  if (!warpgroup().matmuls.empty())
    fail({text("thread %d ends while its wgmma is in flight", thread.index), "commit the matmul and wait for it",
          warpgroup().matmuls.front().site});
  const u32 awaited = thread.store_agent < 0 ? 0 : (*thread.past.clock)[thread.store_agent].seen;
  if (!thread.stores.empty() && thread.stores.back().group > awaited)
    fail({text("thread %d ends while its TMA store may still be reading shared memory", thread.index),
          "commit the store and wait for it before the thread ends", thread.stores.back().site});
  while (!thread.stores.empty()) land_store(*this, thread);
  thread.exited = true;
  --live_;
  for (ThreadGroup* thread_group : {&warp(), &warpgroup().thread_group}) {
    --thread_group->live;
    execute_if_gathered(*thread_group);
  }
  suspend();
}

void Block::suspend() {
  Thread& thread = *current;
  if (ready_.empty()) return tile_switch_fiber(&thread.stack_pointer, scheduler_);
  current = &take_ready();
  if (current != &thread) tile_switch_fiber(&thread.stack_pointer, current->stack_pointer);
}

void Block::yield() {
  resume(*current);
  suspend();
}

void Block::pause(std::optional<Outcome> outcome) {
  paused_ = outcome;
  resume(*current);
  tile_switch_fiber(&current->stack_pointer, scheduler_);
}

Thread& Block::take_ready() {
  if (launch.seed) {
    // Usually the newest thread, so that one warp can run far ahead of the others.
    const size_t choices = random(4) ? std::min<size_t>(ready_.size(), 32) : ready_.size();
    std::swap(ready_[ready_.size() - 1 - random(choices)], ready_.back());
    Thread& thread = *ready_.back();
    ready_.pop_back();
    if (random(latency_) == 0) land_at_random();
    return thread;
  }
  Thread& thread = *ready_.front();
  ready_.pop_front();
  return thread;
}

void Block::land_at_random() {
  if (!loads.empty()) land_load(*this, random(loads.size()));
  land_matmul(*this, warpgroups[random(warpgroups.size())]);
  if (Thread& thread = threads[random(threads.size())]; !thread.copies.empty())
    land_copies(thread, thread.copies[random(thread.copies.size())].group);
}

// SplitMix64.
u64 Block::random(u64 bound) {
  u64 bits = random_state_ += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return (bits ^ bits >> 31) % bound;
}

void Block::meet(ThreadGroup& thread_group, const char* instruction, int site, ThreadGroup::Instruction execute) {
  Thread& thread = *current;
  thread.instruction = instruction;
  thread.site = site;
  if (thread_group.arrived++ == 0) {
    thread_group.first_arrival = &thread;
    thread_group.execute = execute;
  }
  const Thread& first = *thread_group.first_arrival;
  if (execute != thread_group.execute || site != first.site)
    fail({text("thread %d reaches %s while thread %d waits in %s elsewhere, and they must execute these together",
               thread.index, instruction, first.index, first.instruction),
          "move the statement out of control flow that differs between threads", site, first.site});
  if (std::memcmp(thread.operands.values, first.operands.values, sizeof(Operands::values)))
    fail({text("threads %d and %d give different operands to %s", first.index, thread.index, instruction),
          "make the operands the same in all threads that execute it", site});
  execute_if_gathered(thread_group);
  suspend();
}

void Block::execute_if_gathered(ThreadGroup& thread_group) {
  if (thread_group.arrived == 0 || thread_group.arrived < thread_group.live) return;
  thread_group.arrived = 0;
  thread_group.execute(*this, thread_group);
}

void Block::resume(ThreadGroup& thread_group) {
  for (Thread* thread = thread_group.begin; thread != thread_group.end; ++thread)
    if (!thread->exited) resume(*thread);
}

void Block::report(Fault fault) {
  fault.message += text(" (block %d, %d, %d)", index[0], index[1], index[2]);
  launch.report(fault);
}

// The fibers are abandoned, not unwound: kernels own nothing.
void Block::fail(const Fault& fault) {
  report(fault);
  tile_switch_fiber(&current->stack_pointer, scheduler_);
  __builtin_unreachable();
}

void Block::report_endless_wait() {
  if (ready_.empty()) return peer->report_endless_wait();
  const Thread& thread = *ready_.back();
  report({text("deadlock: thread %d keeps reading memory in a loop, as does every block that can run, and none gets "
               "further",
               thread.index),
          "check the loop's condition; blocks that wait for each other must all fit on the GPU at once",
          thread.loop_site});
}

void repeat(int site) {
  Block& block = *running;
  Thread& thread = *block.current;
  const bool polling = thread.footprint && thread.footprint == thread.last_footprint;
  thread.last_footprint = thread.footprint;
  thread.footprint = 0;
  thread.loop_site = site;
  if (polling) return ++block.polls < block.threads.size() + 64 ? block.yield() : block.pause(Block::Outcome::polling);
  if (++block.steps > block.launch.step_limit)
    block.fail({text("thread %d seems to loop for ever: its block has made %llu passes of `while` loops", thread.index,
                     block.launch.step_limit),
                "check the loop's condition; if it does end, raise TILE_EMULATOR_STEPS", site});
  if (block.steps % (1 << 20) == 0)
    block.pause(Block::Outcome::working);
  else if (block.steps % (1 << 12) == 0)
    block.pause({});
}

int thread_index() { return running->current->index; }
int block_index(int axis) { return running->index[axis]; }

void print(const char* format, ...) {
  va_list values;
  va_start(values, format);
  std::vprintf(format, values);
  va_end(values);
  std::fflush(stdout);
}

void fail_assertion(const char* message, int site) {
  running->fail({text("assertion failed in thread %d: %.900s", thread_index(), message), "", site});
}

}  // namespace tile::emulator
