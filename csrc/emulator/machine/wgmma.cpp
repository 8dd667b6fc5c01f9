// wgmma's ordering rules. A matmul is checked when it is issued, and computed when it lands.
#include <cstring>

#include "emulator/machine/matmul.h"

namespace tile::emulator {
namespace {

// What a matmul's threads must agree on beside its descriptors.
struct Flags {
  u16 columns;
  Element input;
  bool major_m, major_n, a_in_registers, accumulate;
  Element right;
};

Warpgroup& whole_warpgroup(Block& block, const ThreadGroup& thread_group) {
  const int first = thread_group.begin->index;
  if (thread_group.live != 128)
    block.fail({text("%s needs all of threads %d to %d, and %d are running", thread_group.first_arrival->instruction,
                     first,
                     first + 127, thread_group.live),
                report_this, thread_group.first_arrival->site});
  return block.warpgroups[first / 128];
}

// Matmuls in flight may share only a whole accumulator, and only if they have one shape.
void check_chaining(Block& block, const Warpgroup& warpgroup, const Matmul& matmul) {
  for (const Matmul& earlier : warpgroup.matmuls) {
    if (&earlier == &matmul) break;
    const bool chains = earlier.accumulators[0] == matmul.accumulators[0] &&
                        earlier.shape.columns == matmul.shape.columns && earlier.shape.input == matmul.shape.input;
    if ((!chains && earlier.accumulator(0).overlaps(matmul.accumulator(0))) ||
        earlier.accumulator(0).overlaps(matmul.operand(0)) || earlier.operand(0).overlaps(matmul.accumulator(0)))
      block.fail({text("registers in flight: a wgmma of threads %d to %d uses registers of an earlier one",
                       warpgroup.thread_group.begin->index, warpgroup.thread_group.begin->index + 127),
                  "wait for the earlier matmul first", matmul.site, earlier.site});
  }
}

// Recognises the bytes that "emulator/device.h" has registers start with.
void check_written(Block& block, const Warpgroup& warpgroup, const Matmul& matmul) {
  if (!matmul.accumulate) return;
  for (const Matmul& earlier : warpgroup.matmuls)
    if (&earlier != &matmul && earlier.accumulators[0] == matmul.accumulators[0]) return;
  for (const void* accumulator : matmul.accumulators)
    for (int i = 0; i < matmul.shape.columns / 2; ++i)
      if (static_cast<const u32*>(accumulator)[i] != 0xfefefefe) return;
  block.fail({text("uninitialised registers: a wgmma of threads %d to %d adds to an accumulator that was never written",
                   warpgroup.thread_group.begin->index, warpgroup.thread_group.begin->index + 127),
              "T.clear the accumulator first, or pass clear_accum=True", matmul.site});
}

void check_fence(Block& block, const Thread& thread, const Matmul& matmul) {
  const int member = thread.index % 128;
  const RegisterUse* unfenced = nullptr;
  for (const RegisterUse& use : thread.unfenced_uses)
    if (use.registers.overlaps(matmul.accumulator(member)) ||
        (use.writes && use.registers.overlaps(matmul.operand(member))))
      unfenced = &use;
  if (unfenced || !thread.wgmma_fenced)
    block.fail({text("missing wgmma fence: thread %d has executed none since %s", thread.index,
                     unfenced ? "it used the matmul's registers" : "it began"),
                "execute wgmma_fence before the matmul", matmul.site, unfenced ? unfenced->site : -1});
}

// Every warp reads all of B, and its own 16 rows of A.
void read_matrix(Block& block, const Warpgroup& warpgroup, const Matmul& matmul, bool is_a) {
  const u64 descriptor = is_a ? matmul.a : matmul.b;
  const int first = warpgroup.thread_group.begin->index;
  if (descriptor & ~0xc0003fff3fff3fff)
    block.fail({text("threads %d to %d give wgmma the malformed descriptor %#llx", first, first + 127, descriptor),
                report_this, matmul.site});
  const Past* pasts[4];
  bool distinct[4];
  for (int warp = 0; warp < 4; ++warp) {
    pasts[warp] = &warpgroup.thread_group.begin[32 * warp].past;
    distinct[warp] =
        !warp || pasts[warp]->clock != pasts[0]->clock || pasts[warp]->fence_clock != pasts[0]->fence_clock;
  }
  Access access{matmul.group, matmul.site, 0, u16(first), 0xffff, Kind::wgmma, !is_a};
  const Matrix matrix(descriptor, is_a ? 64 : matmul.shape.columns,
                      is_a ? matmul.shape.major_m : matmul.shape.major_n);
  matrix.for_each_chunk([&](u32 offset, u32 position, u32) {
    if (offset >= block.shared_bytes / 16 * 16)
      block.fail({text("out of bounds: a wgmma of threads %d to %d reads %s at byte %d of shared memory, which has %u",
                       first, first + 127, is_a ? "A" : "B", int(offset), block.shared_bytes),
                  report_this, matmul.site});
    Chunk& chunk = block.shadow[offset / 16];
    access.agent = warpgroup.agent + (is_a ? position / 16 : 4);
    for (u32 warp = 0; warp < 4; ++warp)
      if (is_a ? warp == position / 16 : distinct[warp])
        if (const Hazard hazard = chunk.check_read(access.bytes, *pasts[warp], Proxy::async_shared))
          fail_on(block, hazard, access, block.shared.get() + offset);
    chunk.record_read(access);
  });
}

void execute_wgmma(Block& block, ThreadGroup& thread_group) {
  Warpgroup& warpgroup = whole_warpgroup(block, thread_group);
  const Thread& first = *thread_group.begin;
  const Flags flags = reinterpret<Flags>(first.operands.values[2]);
  Matmul& matmul = warpgroup.matmuls.emplace_back();
  matmul.shape = {flags.columns, flags.input, flags.major_m, flags.major_n, flags.right};
  matmul.a = first.operands.values[0];
  matmul.b = first.operands.values[1];
  matmul.a_in_registers = flags.a_in_registers;
  matmul.accumulate = flags.accumulate;
  matmul.group = warpgroup.group;
  matmul.site = first.site;
  for (int i = 0; i < 128; ++i) {
    const Thread& thread = thread_group.begin[i];
    matmul.accumulators[i] = thread.operands.output;
    matmul.a_registers[i] = thread.operands.input;
    if (flags.a_in_registers) std::memcpy(matmul.a_values[i], thread.operands.input, 16);
    check_fence(block, thread, matmul);
  }
  check_chaining(block, warpgroup, matmul);
  check_written(block, warpgroup, matmul);
  if (!flags.a_in_registers) read_matrix(block, warpgroup, matmul, true);
  read_matrix(block, warpgroup, matmul, false);
  block.resume(thread_group);
}

void execute_commit(Block& block, ThreadGroup& thread_group) {
  ++whole_warpgroup(block, thread_group).group;
  block.resume(thread_group);
}

void execute_wait(Block& block, ThreadGroup& thread_group) {
  Warpgroup& warpgroup = whole_warpgroup(block, thread_group);
  const i64 last_group = i64(warpgroup.group) - 1 - i64(thread_group.begin->operands.values[0]);
  for (auto& matmuls = warpgroup.matmuls; !matmuls.empty() && matmuls[0].group <= last_group; matmuls.pop_front())
    if (!matmuls[0].landed) land_matmul(block, warpgroup);
  // The wait converges each warp, but tells it nothing of the others: not even that their parts are done.
  for (int i = 0; i < 4; ++i) {
    ThreadGroup& warp = block.warps[thread_group.begin->index / 32 + i];
    if (last_group > 0) warp.begin->past.learn(warpgroup.agent + i, last_group);
    order_warp(warp);
  }
  block.resume(thread_group);
}

}  // namespace

// Matmuls land in the order of their issue.
void land_matmul(Block& block, Warpgroup& warpgroup) {
  for (Matmul& matmul : warpgroup.matmuls) {
    if (matmul.landed) continue;
    multiply(matmul, block.shared.get());
    matmul.landed = true;
    return;
  }
}

void check_not_in_flight(Block& block, const RegisterUse& use) {
  const int thread = block.current->index, member = thread % 128;
  for (const Matmul& matmul : block.warpgroup().matmuls) {
    const bool accumulator = use.registers.overlaps(matmul.accumulator(member));
    if (accumulator || (use.writes && use.registers.overlaps(matmul.operand(member))))
      block.fail({text("registers in flight: thread %d %s the %s of a wgmma that it has not waited for", thread,
                       use.writes ? "writes" : "reads", accumulator ? "accumulator" : "A operand"),
                  "commit the matmul and wait for it first", use.site, matmul.site});
  }
}

void touch(const void* registers, int bytes, bool writes, int site) {
  Block& block = *running;
  const RegisterUse use{{registers, bytes}, writes, site};
  check_not_in_flight(block, use);
  for (RegisterUse& earlier : block.current->unfenced_uses) {
    if (earlier.registers.begin != registers || earlier.registers.bytes != bytes) continue;
    if (writes || !earlier.writes) earlier = use;
    return;
  }
  block.current->unfenced_uses.push_back(use);
}

void wgmma(MatmulShape shape, void* d, const void* a_registers, u64 a, u64 b, bool accumulate, int site) {
  Block& block = *running;
  const Flags flags{u16(shape.columns), shape.input, shape.major_m, shape.major_n,
                    a_registers != nullptr, accumulate, shape.right};
  block.current->operands = {{a, b, reinterpret<u64>(flags)}, 0, 0, d, a_registers};
  block.meet(block.warpgroup().thread_group, "wgmma", site, execute_wgmma);
}

void wgmma_fence() {
  Thread& thread = *running->current;
  thread.wgmma_fenced = true;
  thread.unfenced_uses.clear();
}

void wgmma_commit() {
  Block& block = *running;
  block.current->operands = {};
  block.meet(block.warpgroup().thread_group, "wgmma_commit", -1, execute_commit);
}

void wgmma_wait(int pending) {
  Block& block = *running;
  block.current->operands = {{u64(pending)}};
  block.meet(block.warpgroup().thread_group, "wgmma_wait", -1, execute_wait);
}

}  // namespace tile::emulator
