// Ordinary loads, stores and atomics, and stmatrix and ldmatrix.
#include <cstring>

#include "emulator/machine/block.h"

namespace tile::emulator {
namespace {

Access access_by(const Thread& thread, Kind kind, const void* address, int bytes, int site) {
  return {thread.past.time, site, u16(thread.index), u16(thread.index), byte_mask(address, bytes), kind};
}

[[noreturn, gnu::cold]] void fail_outside(Block& block, const void* address, int bytes, const char* verb, int site) {
  const int thread = block.current->index;
  // The nearest memory is the likeliest to have been meant.
  i64 offset = block.shared_offset(address), size = block.shared_bytes;
  const auto distance = [](i64 offset, i64 size) { return offset < 0 ? -offset : offset - size; };
  const char* memory = "shared memory";
  for (const Tensor& tensor : block.launch.tensors) {
    const i64 into = i64(address) - i64(tensor.span.begin), extent = tensor.span.end - tensor.span.begin;
    if (tensor.spans(address, bytes))
      block.fail({text("out of bounds: thread %d %s %d bytes at byte %lld of a strided tensor, between its elements",
                       thread, verb, bytes, into),
                  check_indices, site});
    if (distance(into, extent) < distance(offset, size)) offset = into, size = extent, memory = "the nearest tensor";
  }
  block.fail({text("out of bounds: thread %d %s %d bytes at byte %lld of %s, which has %lld", thread, verb, bytes,
                   offset, memory, size),
              check_indices, site});
}

// Nothing can race on a thread's own memory, or on a tensor that the launch only reads.
enum class Memory { shared, global, unwatched };

// Checks bounds and alignment.
TILE_INLINE Memory begin_access(Block& block, const void* address, int bytes, bool writes, int site) {
  if (block.launch.seed && block.random(256) == 0) block.yield();
  Thread& thread = *block.current;
  thread.footprint = thread.footprint * 31 + u64(address);
  const u64 offset = block.shared_offset(address);
  const bool shared = offset < block.shared_bytes && offset + bytes <= block.shared_bytes;
  const char* verb = writes ? "writes" : "reads";
  const bool global = !shared && !block.stacks.holds(thread.index, address) &&
                      (locate_global(block, address, bytes, verb, site) || writes);
  if (u64(address) & (bytes - 1))
    block.fail({text("misaligned access: thread %d %s %d bytes of %s memory, %d past a multiple of %d", thread.index,
                     verb, bytes, shared ? "shared" : "global", int(u64(address) % bytes), bytes),
                report_this, site});
  return shared ? Memory::shared : global ? Memory::global : Memory::unwatched;
}

Chunk& shared_chunk(Block& block, const void* address) { return block.shadow[block.shared_offset(address) / 16]; }

TILE_INLINE void record_load(Block& block, const Thread& thread, const void* address, int bytes, int site) {
  const Access access = access_by(thread, Kind::load, address, bytes, site);
  Chunk& chunk = shared_chunk(block, address);
  if (const Hazard hazard = chunk.check_read(access.bytes, thread.past, Proxy::generic))
    fail_on(block, hazard, access, address);
  chunk.record_read(access);
}

void record_store(Block& block, const Thread& thread, const void* address, const void* value, int bytes, int site) {
  const Access access = access_by(thread, Kind::store, address, bytes, site);
  const u16 changed = changed_bytes(address, value, access.bytes);
  if (const Hazard hazard = shared_chunk(block, address).write(access, changed, thread.past))
    fail_on(block, hazard, access, address);
}

// Lane i gives the address of row i % 8 of matrix i / 8. Register m of lane l holds two neighbours in matrix m:
// row l / 4 from column l % 4 * 2, or that column and those rows if the matrix is transposed.
void execute_store_matrices(Block& block, ThreadGroup& warp) {
  const Thread& first = *warp.first_arrival;
  check_whole_warp(block, warp);
  const bool transposed = first.operands.values[0];
  for (int lane = 0; lane < 32; ++lane) {
    u16 values[8];
    for (int i = 0; i < 8; ++i) {
      const int row = transposed ? i : lane % 8, column = transposed ? lane % 8 : i;
      values[i] = static_cast<const u16*>(warp.begin[4 * row + column / 2].operands.input)[lane / 8 * 2 + column % 2];
    }
    void* address = warp.begin[lane].operands.output;
    record_store(block, warp.begin[lane], address, values, 16, first.site);
    std::memcpy(address, values, 16);
  }
  block.resume(warp);
}

// The inverse of stmatrix. A row counts as read by the lane that gives its address.
void execute_load_matrices(Block& block, ThreadGroup& warp) {
  const Thread& first = *warp.first_arrival;
  check_whole_warp(block, warp);
  const bool transposed = first.operands.values[0];
  for (u32 lane = 0; lane < 8 * first.operands.values[1]; ++lane) {
    const u16* values = static_cast<const u16*>(warp.begin[lane].operands.input);
    record_load(block, warp.begin[lane], values, 16, first.site);
    for (int i = 0; i < 8; ++i) {
      const int row = transposed ? i : lane % 8, column = transposed ? lane % 8 : i;
      static_cast<u16*>(warp.begin[4 * row + column / 2].operands.output)[lane / 8 * 2 + column % 2] = values[i];
    }
  }
  block.resume(warp);
}

}  // namespace

bool locate_global(Block& block, const void* address, int bytes, const char* verb, int site) {
  const Tensor* tensor = block.launch.tensor_at(address, bytes);
  if (!tensor) fail_outside(block, address, bytes, verb, site);
  if (block.current->is_early) check_previous_grid(block, site);
  return !tensor->is_read_only;
}

void check_words(Block& block, const RegisterUse& use) {
  if (const int excess = u64(use.registers.begin) % 4)
    block.fail({text("misaligned access: thread %d names registers that start %d bytes into one", block.current->index,
                     excess),
                report_this, use.site});
  check_not_in_flight(block, use);
}

void check_whole_warp(Block& block, const ThreadGroup& warp) {
  const Thread& first = *warp.first_arrival;
  if (warp.live != 32)
    block.fail({text("%s needs all 32 threads of the warp of thread %d", first.instruction, first.index), report_this,
                first.site});
}

u32 locate(Block& block, const void* address, u32 bytes, u32 alignment, const char* what, int site) {
  const u64 offset = block.shared_offset(address);
  if (offset >= block.shared_bytes || offset + bytes > block.shared_bytes)
    block.fail({text("out of bounds: thread %d puts %s of %u bytes at byte %lld of shared memory, which has %u",
                     block.current->index, what, bytes, i64(offset), block.shared_bytes),
                check_indices, site});
  if (offset % alignment)
    block.fail({text("misaligned access: thread %d puts %s at byte %llu of shared memory, not a multiple of %u",
                     block.current->index, what, offset, alignment),
                report_this, site});
  return offset;
}

void before_load(const void* address, int bytes, int site) {
  Block& block = *running;
  const Memory memory = begin_access(block, address, bytes, false, site);
  if (memory == Memory::shared) record_load(block, *block.current, address, bytes, site);
  if (memory == Memory::global)
    access_global(block, access_by(*block.current, Kind::load, address, bytes, site), Use::read, address);
}

void before_store(void* address, const void* value, int bytes, int site) {
  Block& block = *running;
  const Memory memory = begin_access(block, address, bytes, true, site);
  if (memory == Memory::shared) record_store(block, *block.current, address, value, bytes, site);
  if (memory == Memory::global)
    access_global(block, access_by(*block.current, Kind::store, address, bytes, site), Use::write, address, value);
}

void atomic(void* address, int bytes, const Operation& operation, int site) {
  Block& block = *running;
  const Memory memory = begin_access(block, address, bytes, true, site);
  const Thread& thread = *block.current;
  const Access access = access_by(thread, Kind::atomic, address, bytes, site);
  if (memory == Memory::global) return update_global(block, access, address, bytes, operation);
  if (memory == Memory::shared)
    if (const Hazard hazard = shared_chunk(block, address).update(access, thread.past, operation.only_stores))
      fail_on(block, hazard, access, address);
  if (thread.fence || !block.shared_flags.empty())
    pass_flag(block, block.shared_flags[address], perform(operation, address, bytes));
  else
    operation.run(operation.closure);
}

void check_vector_registers(const void* registers, int bytes, bool writes, int site) {
  Block& block = *running;
  if (u64(registers) & (bytes - 1))
    block.fail({text("misaligned access: thread %d moves a vector of %d bytes whose registers start %d bytes into one",
                     block.current->index, bytes, int(u64(registers) % bytes)),
                report_this, site});
  check_not_in_flight(block, {{registers, bytes}, writes, site});
}

void load_chunks(void* registers, const void* address, int first, int end, int element_bytes, int site) {
  const char* bytes = static_cast<const char*>(address);
  std::memset(registers, 0xff, 32);
  for (int at = first; at < end; at += element_bytes) before_load(bytes + at, element_bytes, site);
  if (first < end) std::memcpy(static_cast<char*>(registers) + u64(address) % 16 + first, bytes + first, end - first);
}

void store_matrices(void* row, const void* registers, bool transposed, int site) {
  Block& block = *running;
  locate(block, row, 16, 16, "a matrix row", site);
  check_not_in_flight(block, {{registers, 16}, false, site});
  block.current->operands = {{transposed}, 0, 0, row, registers};
  block.meet(block.warp(), "stmatrix", site, execute_store_matrices);
}

void load_matrices(void* registers, const void* row, int count, bool transposed, int site) {
  Block& block = *running;
  if (block.current->index % 32 < 8 * count) locate(block, row, 16, 16, "a matrix row", site);
  check_words(block, {{registers, 4 * count}, true, site});
  block.current->operands = {{transposed, u64(count)}, 0, 0, registers, row};
  block.meet(block.warp(), "ldmatrix", site, execute_load_matrices);
}

char* shared_memory() { return running->shared.get(); }
u32 shared_address(const void* pointer) { return shared_base + running->shared_offset(pointer); }

void fail_index(int index, int extent, int site) {
  running->fail(
      {text("out of bounds: thread %d uses index %d on an axis of %d elements", thread_index(), index, extent),
       check_indices, site});
}

}  // namespace tile::emulator
