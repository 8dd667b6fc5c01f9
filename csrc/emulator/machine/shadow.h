// The accesses to memory that later ones must be ordered after, kept for each 16-byte chunk.
#pragma once
#include <array>
#include <deque>
#include <unordered_map>
#include <vector>

#include "emulator/machine/clock.h"

namespace tile::emulator {

enum class Kind : u8 { load, store, atomic, async_copy, tma_load, tma_store, wgmma, mbarrier };

struct Access {
  u32 time;
  int site;
  u16 agent;
  u16 thread;  // who issued it, for reports
  u16 bytes;   // a mask within the chunk
  Kind kind;
  bool is_joint = false;  // made by all of the four agents before `agent`: the warps of a matmul

  bool is_before(const Past& past) const {
    if (!is_joint) return past.has_seen(agent, time);
    for (int warp = agent - 4; warp < agent; ++warp)
      if (!past.has_seen(warp, time)) return false;
    return true;
  }
};

inline bool is_async(Kind kind) { return kind == Kind::tma_load || kind == Kind::tma_store || kind == Kind::wgmma; }

// flags.cpp. `owner` is the block that made the access, and `past` one of the running block's.
bool is_ordered_by_atomics(const Access& access, i64 owner, const Past& past);
bool is_fenced_by_atomics(const Access& access, const Past& past);
bool is_fenced_globally(const Access& access, i64 owner, const Past& past);

inline u16 byte_mask(const void* address, int bytes) { return ((1u << bytes) - 1) << u64(address) % 16; }

// Those of the bytes from `address` on, which `mask` covers, that `value` would change.
inline u16 changed_bytes(const void* address, const void* value, u16 mask) {
  const char *before = static_cast<const char*>(address), *after = static_cast<const char*>(value);
  u16 changed = 0;
  for (int i = 0, count = __builtin_popcount(mask); i < count; ++i) changed |= (before[i] != after[i]) << i;
  return changed << u64(address) % 16;
}

// The time of a copy that has not landed, which nothing can be ordered after.
constexpr u32 in_flight = ~0u;

// TMA and wgmma follow an ordinary access only if a proxy fence for that kind of memory lies between them.
enum class Proxy { generic, async_shared, async_global };

struct Hazard {
  enum Type { none, race, unwritten, unfenced, overtakes, on_mbarrier } type = none;
  const Access* other = nullptr;
  u16 bytes = 0xffff;  // those at fault, where not all are

  explicit operator bool() const { return type != none; }
};

class Chunk {
 public:
  void clear(bool written);

  Hazard check_read(u16 bytes, const Past& past, Proxy proxy) const;
  void record_read(const Access& access) { remember(reads_, access); }

  // These check and record. `changed` masks the bytes whose value the write changes.
  Hazard write(const Access& access, u16 changed, const Past& past);
  Hazard update(const Access& access, const Past& past, bool only_stores = false);

  // For a write by TMA, which may overtake the ordinary accesses that no proxy fence has followed.
  Hazard check_fenced(u16 bytes, const Past& past, Proxy proxy, bool adds = false) const;

  u16 written() const;

  // Gives a time to the agent's copy in flight, to or from this chunk.
  void land(int agent, u32 time);

 private:
  static void remember(std::vector<Access>& accesses, const Access& access);

  // Several writes hold one byte only if they stored the same value.
  std::vector<Access> writes_, reads_, updates_;
  u16 unwritten_ = 0;
};

// The chunks of global memory that one block has touched.
class GlobalShadow {
 public:
  void clear() { pages_.clear(), recent_ = {}; }

  Chunk& find(const void* address) {
    const u64 number = u64(address) / page_bytes;
    auto& [cached, found] = recent_[number % recent_.size()];
    if (!found || cached != number) cached = number, found = &page(number);
    return (*found)[u64(address) % page_bytes / 16];
  }

 private:
  static constexpr size_t page_bytes = 128;
  using Page = std::array<Chunk, page_bytes / 16>;

  Page& page(u64 number);

  std::unordered_map<u64, Page*> pages_;
  std::array<std::pair<u64, Page*>, 61> recent_ = {};  // a prime, since the rows of a tile are often 2^n bytes apart
  std::deque<Page> pool_;
};

}  // namespace tile::emulator
