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
};

inline u16 byte_mask(const void* address, int bytes) { return ((1u << bytes) - 1) << u64(address) % 16; }

// The time of a copy that has not landed, which nothing can be ordered after.
constexpr u32 in_flight = ~0u;

// TMA and wgmma see an ordinary write only after a proxy fence, and the machine tracks those only for shared memory.
enum class Reader { ordinary, async_shared, async_global };

struct Hazard {
  enum Type { none, race, unwritten, unfenced, overtakes, on_mbarrier } type = none;
  const Access* other = nullptr;
  u16 bytes = 0xffff;  // those at fault, where not all are

  explicit operator bool() const { return type != none; }
};

class Chunk {
 public:
  void clear(bool written);

  Hazard check_read(u16 bytes, const Past& past, Reader reader) const;
  void record_read(const Access& access) { remember(reads_, access); }

  // These check and record. `changed` masks the bytes whose value the write changes.
  Hazard write(const Access& access, u16 changed, const Past& past);
  Hazard update(const Access& access, const Past& past);

  // For a write by TMA to shared memory, which may overtake the ordinary accesses that no proxy fence has followed.
  Hazard check_fenced(u16 bytes, const Past& past) const;

  // Gives a time to the agent's copy in flight, to or from this chunk.
  void land(int agent, u32 time);

 private:
  static void remember(std::vector<Access>& accesses, const Access& access);

  // Several writes hold one byte only if they stored the same value.
  std::vector<Access> writes_, reads_, updates_;
  u16 unwritten_ = 0;
};

// The chunks of global memory that one block has touched. Most tensors are only ever read, so reads are kept only
// from the block's first write to their tensor on.
class GlobalShadow {
 public:
  void clear();

  // Null when the access need not be kept. The chunk is valid until the next call.
  Chunk* find(int tensor, const void* address, bool writes) {
    const u64 bit = 1ull << tensor % 64;
    if (writes) written_tensors_ |= bit;
    return written_tensors_ & bit ? &page(u64(address) / page_bytes)[u64(address) % page_bytes / 16] : nullptr;
  }

 private:
  // When the pages run out, the past is forgotten. That can hide a race, but cannot invent one.
  static constexpr size_t page_bytes = 128, max_pages = 1 << 16;
  using Page = std::array<Chunk, page_bytes / 16>;

  Page& page(u64 number);

  u64 written_tensors_ = 0;
  std::unordered_map<u64, Page*> pages_;
  std::deque<Page> pool_;
};

}  // namespace tile::emulator
