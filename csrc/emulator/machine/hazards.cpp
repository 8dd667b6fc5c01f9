// Puts hazards on memory into words.
#include "emulator/machine/block.h"

namespace tile::emulator {
namespace {

std::string describe(const Access& access) {
  switch (access.kind) {
    case Kind::load: return text("a read by thread %d", access.thread);
    case Kind::store: return text("a write by thread %d", access.thread);
    case Kind::atomic: return text("an atomic update by thread %d", access.thread);
    case Kind::async_copy: return text("a cp.async issued by thread %d", access.thread);
    case Kind::tma_load: return text("a TMA load issued by thread %d", access.thread);
    case Kind::tma_store: return text("a TMA store issued by thread %d", access.thread);
    case Kind::wgmma: return text("a wgmma of threads %d to %d", access.thread, access.thread + 127);
    default: return text("an mbarrier initialised by thread %d", access.thread);
  }
}

constexpr const char* remedy_for_blocks =
    "blocks run in any order: give each its own elements, or use atomics, or a second T.Kernel; or hand the data over "
    "with atomics that have a memory_order";

constexpr const char* remedy_for_peers = "wait on an mbarrier at which the peer arrives once its stage is free";

const char* remedy_for_race(Kind earlier) {
  switch (earlier) {
    case Kind::async_copy: return "the issuing thread must commit and wait, then pass a barrier with the others";
    case Kind::tma_load: return "wait on the load's mbarrier first, with the right parity and byte count";
    case Kind::tma_store: return "the issuing thread must wait for the store, then pass a barrier with the others";
    case Kind::wgmma: return "every warp must wait for its matmul before the memory is released or reused";
    default: return "put T.sync_threads() between the two, or give each thread its own elements, or use an atomic";
  }
}

// `whose` follows the words for the other access.
[[noreturn]] void fail_with(Block& block, const Hazard& hazard, const Access& access, const void* address,
                            const std::string& whose) {
  const u16 bytes = access.bytes & hazard.bytes & (hazard.other ? hazard.other->bytes : 0xffff);
  const bool shared = block.shared_offset(address) < block.shared_bytes;
  const char* base = shared ? block.shared.get() : block.launch.tensor_at(address, 1)->span.begin;
  const i64 byte = (u64(address) & ~15ull) + __builtin_ctz(bytes) - u64(base);
  const char* memory = shared ? "shared" : "global";
  const std::string what = describe(access);
  if (hazard.type == Hazard::unwritten)
    block.fail({text("uninitialised shared memory: %s uses byte %lld, which was never written", what.c_str(), byte),
                "write or clear the whole tile first; if another thread writes it, put T.sync_threads() between them",
                access.site});
  const std::string other = describe(*hazard.other) + whose;
  Fault fault{{}, check_indices, access.site, hazard.other->site};
  if (hazard.type == Hazard::race) {
    fault.message =
        text("race on %s memory: %s is not ordered after %s, at byte %lld", memory, what.c_str(), other.c_str(), byte);
    fault.remedy = whose.empty() ? remedy_for_race(hazard.other->kind) : shared ? remedy_for_peers : remedy_for_blocks;
  } else if (hazard.type == Hazard::on_mbarrier) {
    fault.message = text("%s overlaps %s, at byte %lld of shared memory", what.c_str(), other.c_str(), byte);
  } else {
    fault.message = text("missing proxy fence: %s may %s %s, at byte %lld of %s memory", what.c_str(),
                         hazard.type == Hazard::unfenced ? "not see" : "overtake", other.c_str(), byte, memory);
    fault.remedy = shared ? "execute fence_proxy_async after the ordinary access and before the barrier"
                          : "execute fence_proxy_async_global after the ordinary access and before the barrier";
  }
  block.fail(fault);
}

}  // namespace

void fail_on(Block& block, const Hazard& hazard, const Access& access, const void* address) {
  fail_with(block, hazard, access, address, "");
}

void fail_on_peer(Block& block, const Hazard& hazard, const Access& access, const void* address) {
  fail_with(block, hazard, access, address, " of the peer block");
}

void fail_on(Block& block, const Conflict& conflict, const Access& access, const void* address) {
  const int64_t* grid = block.launch.host.grid;
  const i64 other = conflict.other.block, row = other / grid[0];
  fail_with(block, {conflict.type, &conflict.other.access}, access, address,
            text(" of block (%lld, %lld, %lld)", other % grid[0], row % grid[1], row / grid[1]));
}

}  // namespace tile::emulator
