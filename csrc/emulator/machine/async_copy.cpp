// cp.async. A copy is checked when it is issued, and moves its data when it lands.
#include <cstring>

#include "emulator/machine/block.h"

namespace tile::emulator {
namespace {

void read_global(Block& block, const void* global, int alignment, int bytes, Access access) {
  const Thread& thread = *block.current;
  const bool is_watched = locate_global(block, global, bytes, "copies", access.site);
  if (const int excess = u64(global) % alignment)
    block.fail({text("misaligned access: thread %d copies from global memory, %d bytes past a multiple of %d",
                     thread.index, excess, alignment),
                report_this, access.site});
  access.bytes = byte_mask(global, bytes);
  if (is_watched) access_global(block, access, Use::read, global);
}

}  // namespace

void copy_async(void* shared, const void* global, int bytes, int source_bytes, int site, int unwanted) {
  Block& block = *running;
  Thread& thread = *block.current;
  if (source_bytes < 0 || source_bytes > bytes)
    block.fail({text("thread %d asks a cp.async of %d bytes to read %d", thread.index, bytes, source_bytes),
                report_this, site});
  const u32 offset = locate(block, shared, bytes, bytes, "a copy", site);
  if (thread.copy_agent < 0) thread.copy_agent = block.new_agent();
  const Access access{thread.copy_group,        site,            u16(thread.copy_agent), u16(thread.index),
                      byte_mask(shared, bytes), Kind::async_copy};
  global = static_cast<const char*>(global) + unwanted;
  if (source_bytes) read_global(block, global, unwanted ? 1 : bytes, source_bytes - unwanted, access);
  if (const Hazard hazard = block.shadow[offset / 16].write(access, access.bytes, thread.past))
    fail_on(block, hazard, access, shared);
  thread.copies.push_back({shared, global, bytes, source_bytes, unwanted, thread.copy_group});
}

void land_copies(Thread& thread, u32 last_group) {
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group <= last_group; ++copy) {
    std::memset(copy->shared, 0, copy->bytes);
    if (!copy->source_bytes) continue;
    std::memset(copy->shared, 0xff, copy->unwanted);
    std::memcpy(static_cast<char*>(copy->shared) + copy->unwanted, copy->global, copy->source_bytes - copy->unwanted);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

void copy_async_commit() { ++running->current->copy_group; }

void copy_async_wait(int pending) {
  Thread& thread = *running->current;
  const i64 last_group = i64(thread.copy_group) - 1 - pending;
  if (thread.copy_agent < 0 || last_group < 1) return;
  land_copies(thread, last_group);
  thread.past.learn(thread.copy_agent, last_group);
}

}  // namespace tile::emulator
