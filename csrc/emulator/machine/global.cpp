// Accesses to global memory, held against the block's own, other blocks', and the previous kernel's.
#include <cstring>

#include "emulator/machine/block.h"

namespace tile::emulator {
namespace {

GridPage& page_of(Block& block, const void* address) {
  const u64 number = u64(address) / GridPage::bytes;
  auto& [cached, page] = block.pages[number % std::size(block.pages)];
  if (!page || cached != number) cached = number, page = &block.launch.grid_shadow.page(number);
  return *page;
}

// Returns the bytes of the chunk that the block had written.
u16 check_within_block(Block& block, const Access& access, Use use, const void* address, const char* value) {
  const Past& past = block.current->past;
  Chunk& chunk = block.global_shadow.find(address);
  const bool by_tma = is_async(access.kind);
  Hazard hazard;
  if (use == Use::read) {
    if (!(hazard = chunk.check_read(access.bytes, past, by_tma ? Proxy::async_global : Proxy::generic)))
      chunk.record_read(access);
  } else if (!by_tma || !(hazard = chunk.check_fenced(access.bytes, past, Proxy::async_global, use == Use::update))) {
    const bool may_repeat = !by_tma && use == Use::write && chunk.written() & access.bytes;
    const u16 changed = may_repeat ? changed_bytes(address, value, access.bytes) : access.bytes;
    hazard = use == Use::update ? chunk.update(access, past) : chunk.write(access, changed, past);
  }
  if (hazard) fail_on(block, hazard, access, address);
  return use == Use::write ? 0 : chunk.written();
}

GridPage::Visit visit_by(Block& block, const Access& access, Use use, const void* address, const char* value, u16 own) {
  const Trace trace{access, u32(block.history.block), 0, use};
  return {trace, address, value, block.current->past, own, block.launch.kernel.facts.has_fences};
}

}  // namespace

void check_previous_grid(Block& block, int site) {
  Thread& thread = *block.current;
  for (const Thread& other : block.threads)
    if (other.wait_time && thread.past.has_seen(other.index, other.wait_time)) return void(thread.is_early = false);
  block.fail({text("thread %d touches global memory while the previous kernel may still be running", thread.index),
              "execute wait_for_previous_grid first", site});
}

void wait_for_previous_grid() {
  Thread& thread = *running->current;
  thread.is_early = false;
  if (!thread.wait_time) thread.wait_time = thread.past.time;
}

void access_global(Block& block, Access access, Use use, const void* address, const void* value, u32 landing_time) {
  const char* bytes = static_cast<const char*>(value);
  const u16 own = check_within_block(block, access, use, address, bytes);
  if (access.time == in_flight) access.time = landing_time;
  GridPage& page = page_of(block, address);
  std::unique_lock lock(page);
  const std::optional<Conflict> conflict = page.visit(visit_by(block, access, use, address, bytes, own));
  lock.unlock();
  if (conflict) fail_on(block, *conflict, access, address);
}

// The page stays locked meanwhile, so that its atomics are recorded in the order in which they happen.
void update_global(Block& block, Access access, void* address, int bytes, const Operation& operation) {
  const u16 own = check_within_block(block, access, Use::update, address, nullptr);
  const Thread& thread = *block.current;
  GridPage& page = page_of(block, address);
  std::unique_lock lock(page);
  const bool changes = perform(operation, address, bytes);
  if (thread.fence || !page.flags.empty()) pass_flag(block, page.flags[address], changes);
  if (thread.fence && changes) access.time = thread.fence->past.time;  // who acquires the fence has seen this too
  const auto conflict = page.visit(visit_by(block, access, changes ? Use::update : Use::peek, address, nullptr, own));
  lock.unlock();
  if (conflict) fail_on(block, *conflict, access, address);
}

bool perform(const Operation& operation, const void* address, int bytes) {
  char before[8];
  std::memcpy(before, address, bytes);
  operation.run(operation.closure);
  return std::memcmp(before, address, bytes);
}

}  // namespace tile::emulator
