// One thread block: a fiber for each thread, and the scheduler that runs them on one host thread.
#pragma once
#include <cstdlib>
#include <set>

#include "emulator/machine/fiber.h"
#include "emulator/machine/launch.h"
#include "emulator/machine/shadow.h"
#include "emulator/machine/state.h"

namespace tile::emulator {

// The shared-memory address of `shared_memory()`. Hopper reserves the kilobyte before it.
constexpr u32 shared_base = 1024;

// Remedies. The first is for faults that only the compiler's own code can have.
constexpr const char* report_this = "this is a fault of the compiler: report it with the kernel's source";
constexpr const char* check_indices = "check the indices against the buffer's shape";

struct Block {
  enum class Outcome { finished, working, polling, waiting_for_peer };

  explicit Block(Launch& launch);

  void start(i64 linear_index);
  // Runs until the block ends, fails, or should let other blocks run.
  Outcome run();
  void report_endless_wait();

  // These are called on the running thread's fiber.
  void suspend();
  void yield();
  // Goes to the scheduler, and with an outcome out of `run` too.
  void pause(std::optional<Outcome> outcome);
  // Waits for the rest of the thread group, whose last thread calls `execute`.
  void meet(ThreadGroup& thread_group, const char* instruction, int site, ThreadGroup::Instruction execute);
  [[noreturn]] void fail(const Fault& fault);

  void resume(Thread& thread) { ready_.push_back(&thread); }
  void resume(ThreadGroup& thread_group);
  void report(Fault fault);
  int new_agent() { return agents_++; }
  u64 random(u64 bound);

  ThreadGroup& warp() { return warps[current->index / 32]; }
  Warpgroup& warpgroup() { return warpgroups[current->index / 128]; }
  u64 shared_offset(const void* address) const { return u64(address) - u64(shared.get()); }

  Launch& launch;
  const u32 shared_bytes;
  const std::unique_ptr<char, decltype(&std::free)> shared;
  Stacks stacks;
  int index[3];
  Block* peer = nullptr;
  std::vector<ThreadGroup*> cluster_waiters;
  std::optional<int> remote_site;  // of an access between the two blocks that no cluster barrier has followed
  Thread* current = nullptr;
  std::vector<Thread> threads;
  std::vector<ThreadGroup> warps;
  std::vector<Warpgroup> warpgroups;
  std::vector<Chunk> shadow;
  GlobalShadow global_shadow;
  std::pair<u64, GridPage*> pages[251] = {};  // a cache of the launch's, by number
  History history;
  std::unordered_map<const void*, const Release*> shared_flags;
  std::set<std::pair<int, const Release*>> observations;  // by thread
  // For each block, the acquisition and the fence that last showed one of its accesses to be ordered.
  std::unordered_map<i64, std::pair<const Acquisition*, const MemoryFence*>> witnesses;
  NamedBarrier named_barriers[16];
  std::deque<Mbarrier> mbarriers;
  std::deque<TmaLoad> loads;  // in flight
  int free_registers;
  u64 steps;  // passes of `while` loops that did something new
  u64 polls;  // and those that did not, in this call of `run`

 private:
  static void enter();
  void exit();
  Outcome finish();
  void execute_if_gathered(ThreadGroup& thread_group);
  Thread& take_ready();
  void land_at_random();
  std::deque<TmaLoad>::iterator awaited_load();

  std::deque<Thread*> ready_;
  void* scheduler_ = nullptr;
  std::optional<Outcome> paused_;
  int live_, agents_;
  u64 random_state_;
  u64 latency_;  // with a seed, the mean number of switches between two landings
};

// The block that this host thread runs.
extern thread_local Block* running;

// access.cpp
// The offset in shared memory of something that must lie there.
u32 locate(Block& block, const void* address, u32 bytes, u32 alignment, const char* what, int site);
// Checks that the bytes are some tensor's, and says whether the launch may write that.
bool locate_global(Block& block, const void* address, int bytes, const char* verb, int site);
// For an instruction that takes whole 32-bit registers.
void check_words(Block& block, const RegisterUse& use);
void check_whole_warp(Block& block, const ThreadGroup& warp);

// async_copy.cpp
void land_copies(Thread& thread, u32 last_group);

// cluster.cpp
// Runs the block and its peer, if it has one, in turn.
Block::Outcome run_cluster(Block& block);
Mbarrier& find_peer_mbarrier(Block& block, const u64* address, int site);

// flags.cpp
// For an atomic of the running thread. `latest` is the last release on its address.
void pass_flag(Block& block, const Release*& latest, bool changes);

// global.cpp
// These check and record an access by the running thread, to a tensor that may be written.
void access_global(Block& block, Access access, Use use, const void* address, const void* value = nullptr,
                   u32 landing_time = 0);
void update_global(Block& block, Access access, void* address, int bytes, const Operation& operation);
// Whether it changes those bytes.
bool perform(const Operation& operation, const void* address, int bytes);
// For a thread that `is_early`.
void check_previous_grid(Block& block, int site);

// hazards.cpp
// `address` lies in the chunk that has the hazard.
[[noreturn]] void fail_on(Block& block, const Hazard& hazard, const Access& access, const void* address);
[[noreturn]] void fail_on_peer(Block& block, const Hazard& hazard, const Access& access, const void* address);
[[noreturn]] void fail_on(Block& block, const Conflict& conflict, const Access& access, const void* address);

// barriers.cpp
void order_warp(ThreadGroup& warp);

// mbarrier.cpp
Mbarrier& find_mbarrier(Block& block, const u64* address, int site);
void complete_bytes(Block& block, Mbarrier& barrier, int bytes);

// tma.cpp
void land_load(Block& block, size_t position);
void land_store(Block& block, Thread& thread);

// wgmma.cpp
void land_matmul(Block& block, Warpgroup& warpgroup);
void check_not_in_flight(Block& block, const RegisterUse& use);

// deadlock.cpp
Fault describe_deadlock(const Block& block);

}  // namespace tile::emulator
