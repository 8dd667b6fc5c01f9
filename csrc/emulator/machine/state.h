// The state of a block's threads, barriers and asynchronous work.
#pragma once
#include <deque>
#include <optional>

#include "emulator/machine.h"
#include "emulator/machine/flags.h"
#include "emulator/machine/tensor_map.h"

namespace tile::emulator {

struct Block;
struct Thread;

// A range of one thread's local memory that stands for registers.
struct Registers {
  const void* begin = nullptr;
  int bytes = 0;

  bool overlaps(const Registers& other) const {
    const size_t mine = size_t(begin), theirs = size_t(other.begin);
    return bytes && other.bytes && mine < theirs + other.bytes && theirs < mine + bytes;
  }
};

struct RegisterUse {
  Registers registers;
  bool writes;
  int site;
};

// What one thread brings to an instruction that a warp or warpgroup executes together.
struct Operands {
  u64 values[3];  // must agree among the threads
  u64 own;
  int lane;
  void* output;
  const void* input;
};

struct Mbarrier {
  u32 offset;
  int agent;
  int count, pending, pending_bytes = 0;
  u32 phase = 0;  // the number of completed phases
  int init_thread, init_site, last_site = -1;
  u32 init_time;
  u32 awaited_phase = 0;  // the most completed phases that a wait has seen
  u32 load_phase = 0;     // and how many it must see to know of the last TMA load that landed
  int load_thread, load_site;
  Arrivals arrivals;
  SharedClock completed;
  std::vector<std::pair<SharedClock, SharedClock>> joins;  // waiters' clocks before and after they join `completed`
  std::vector<Thread*> waiters;
  bool is_fenced = false, is_known_to_peer = false;  // its initialisation
  std::optional<Arrivals> peer_arrivals;
  SharedClock peer_completed;
};

struct TmaLoad {
  Box box;
  Mbarrier* barrier;
  int thread, site;
};

struct TmaStore {
  Box box;
  u32 group;
  int site;
  void (*deliver)(char* global, const char* chunk);
  std::vector<char> data = {};  // the box, once it has been read
};

struct AsyncCopy {
  void* shared;
  const void* global;
  int bytes, source_bytes, unwanted;
  u32 group;
};

struct Thread {
  int index = 0;
  void* stack_pointer = nullptr;
  Past past;
  Past peer_past;  // in the other block of its cluster
  bool exited = false;
  Operands operands = {};

  // What the thread waits in, for reports.
  const char* instruction = nullptr;
  int site = -1;

  // Hashes of the addresses that this and the previous pass of a `while` loop accessed.
  u64 footprint = 0, last_footprint = 0;
  int loop_site = -1;

  int store_agent = -1, store_write_agent = -1;  // for its TMA stores' reads, and for their writes
  u32 store_group = 1;                           // the open one
  std::vector<TmaStore> stores;

  int copy_agent = -1;
  u32 copy_group = 1;             // the open one
  std::vector<AsyncCopy> copies;  // those that have not landed

  bool is_early = false;  // the previous kernel may still be running
  u32 wait_time = 0;      // when the thread itself waited for that

  std::optional<MemoryFence> fence;         // its last
  const MemoryFence* kept_fence = nullptr;  // the same, once an atomic has released it
  std::vector<const Release*> observed;     // by its atomics since then

  bool wgmma_fenced = false;
  std::vector<RegisterUse> unfenced_uses;
};

// A warp or a warpgroup, while its threads gather for one instruction.
struct ThreadGroup {
  using Instruction = void (*)(Block&, ThreadGroup&);

  Thread *begin = nullptr, *end = nullptr;
  int live = 0, arrived = 0;
  Thread* first_arrival = nullptr;
  Instruction execute = nullptr;  // resumes the threads, at once or later
};

struct NamedBarrier {
  int count = 0, site = -1;
  u32 arrived_warps = 0;  // a mask
  Arrivals arrivals;
  std::vector<ThreadGroup*> waiters;
};

struct Matmul {
  MatmulShape shape;
  u64 a, b;
  bool a_in_registers, accumulate, landed;
  u32 group;
  int site;
  void* accumulators[128];
  const void* a_registers[128];
  char a_values[128][16];

  Registers accumulator(int thread) const { return {accumulators[thread], 2 * shape.columns}; }
  Registers operand(int thread) const { return {a_registers[thread], a_in_registers ? 16 : 0}; }
};

struct Warpgroup {
  ThreadGroup thread_group;
  int agent = -1;                // that of its first warp. The others' follow, and then one for all four.
  u32 group = 1;                 // the open one
  std::deque<Matmul> matmuls;  // issued, and not yet waited for
  int registers = 0, wanted_registers = 0;
};

}  // namespace tile::emulator
