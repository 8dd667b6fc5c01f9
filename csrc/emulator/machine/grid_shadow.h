// The accesses to global memory that other blocks must be ordered after. It lasts for a launch, so it is kept small:
// what a block's own threads owe each other is left to the block's shadow.
#pragma once
#include <atomic>
#include <mutex>
#include <optional>
#include <thread>

#include "emulator/machine/flags.h"
#include "emulator/machine/shadow.h"

namespace tile::emulator {

// A peek is an atomic that changes nothing.
enum class Use : u8 { read, write, update, peek };

struct Trace {
  Access access;
  u32 block;
  u32 next;  // in its page's list; 0 ends that
  Use use;
};

struct Conflict {
  Trace other;
  Hazard::Type type;
};

// Hold a page's lock to use it. That is for a few instructions, and seldom contended, so it spins.
class GridPage {
 public:
  static constexpr u64 bytes = 4096;

  struct Visit {
    Trace trace;
    const void* address;
    const char* value;  // what a write stores at `address`
    const Past& past;
    u16 own_bytes;  // those of the chunk that this block has written
    bool has_fences;  // without any, no two blocks are ordered, and it does not matter which thread did what
  };

  GridPage() { traces_.reserve(bytes / 16 + 1), traces_.emplace_back(); }

  // Checks and records.
  std::optional<Conflict> visit(const Visit& visit);

  void lock() {
    while (is_locked_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { is_locked_.store(false, std::memory_order_release); }

  std::unordered_map<const void*, const Release*> flags;

 private:
  struct Lists {
    u32 changes, reads;  // peeks are among the changes
    char value[16];      // as last written: a TMA store reaches the tensor only later
  };

  template <class Rule>
  void keep_only(u32& head, Rule remaining_bytes);
  void push(u32& head, const Trace& trace, bool has_fences);

  std::atomic<bool> is_locked_{false};
  Lists chunks_[bytes / 16] = {};
  std::vector<Trace> traces_;
  u32 free_ = 0;
};

class GridShadow {
 public:
  GridPage& page(u64 number) {
    const std::lock_guard lock(mutex_);
    return pages_[number];
  }

 private:
  std::mutex mutex_;
  std::unordered_map<u64, GridPage> pages_;
};

}  // namespace tile::emulator
