// wgmma's ordering rules. A product is checked when it is issued, and computed when it lands.
#include <cstring>

#include "emulator/machine/product.h"

namespace tile::emulator {
namespace {

// What a product's threads must agree on beside its descriptors.
struct Flags {
  u16 columns;
  Element input;
  bool major_m, major_n, a_in_registers, accumulate;
  u8 padding = 0;
};

Warpgroup& whole_warpgroup(Block& block, const Team& team) {
  const int first = team.begin->index;
  if (team.live != 128)
    block.fail({text("%s needs all of threads %d to %d, and %d are running", team.first_arrival->instruction, first,
                     first + 127, team.live),
                report_this, team.first_arrival->site});
  return block.warpgroups[first / 128];
}

// Products in flight may share only a whole accumulator, and only if they have one shape.
void check_chaining(Block& block, const Warpgroup& warpgroup, const Product& product) {
  for (const Product& earlier : warpgroup.products) {
    if (&earlier == &product) break;
    const bool chains = earlier.accumulators[0] == product.accumulators[0] &&
                        earlier.shape.columns == product.shape.columns && earlier.shape.input == product.shape.input;
    if ((!chains && earlier.accumulator(0).overlaps(product.accumulator(0))) ||
        earlier.accumulator(0).overlaps(product.operand(0)) || earlier.operand(0).overlaps(product.accumulator(0)))
      block.fail({text("registers in flight: a wgmma of threads %d to %d uses registers of an earlier one",
                       warpgroup.team.begin->index, warpgroup.team.begin->index + 127),
                  "wait for the earlier product first", product.site, earlier.site});
  }
}

// Recognises the bytes that "emulator/device.h" has registers start with.
void check_written(Block& block, const Warpgroup& warpgroup, const Product& product) {
  if (!product.accumulate) return;
  for (const Product& earlier : warpgroup.products)
    if (&earlier != &product && earlier.accumulators[0] == product.accumulators[0]) return;
  for (const void* accumulator : product.accumulators)
    for (int i = 0; i < product.shape.columns / 2; ++i)
      if (static_cast<const u32*>(accumulator)[i] != 0xfefefefe) return;
  block.fail({text("uninitialised registers: a wgmma of threads %d to %d adds to an accumulator that was never written",
                   warpgroup.team.begin->index, warpgroup.team.begin->index + 127),
              "T.clear the accumulator first, or pass clear_accum=True", product.site});
}

void check_fence(Block& block, const Thread& thread, const Product& product) {
  const int member = thread.index % 128;
  const RegisterUse* unfenced = nullptr;
  for (const RegisterUse& use : thread.unfenced_uses)
    if (use.registers.overlaps(product.accumulator(member)) ||
        (use.writes && use.registers.overlaps(product.operand(member))))
      unfenced = &use;
  if (unfenced || !thread.wgmma_fenced)
    block.fail({text("missing wgmma fence: thread %d has executed none since %s", thread.index,
                     unfenced ? "it used the product's registers" : "it began"),
                "execute wgmma_fence before the product", product.site, unfenced ? unfenced->site : -1});
}

// Every warp reads all of B, and its own 16 rows of A.
void read_matrix(Block& block, const Warpgroup& warpgroup, const Product& product, bool is_a) {
  const u64 descriptor = is_a ? product.a : product.b;
  const int first = warpgroup.team.begin->index;
  if (descriptor & ~0xc0003fff3fff3fff)
    block.fail({text("threads %d to %d give wgmma the malformed descriptor %#llx", first, first + 127, descriptor),
                report_this, product.site});
  const Past* pasts[4];
  bool distinct[4];
  for (int warp = 0; warp < 4; ++warp) {
    pasts[warp] = &warpgroup.team.begin[32 * warp].past;
    distinct[warp] =
        !warp || pasts[warp]->clock != pasts[0]->clock || pasts[warp]->fence_clock != pasts[0]->fence_clock;
  }
  Access access{product.group, product.site, 0, u16(first), 0xffff, Kind::wgmma, !is_a};
  const Matrix matrix(descriptor, is_a ? 64 : product.shape.columns,
                      is_a ? product.shape.major_m : product.shape.major_n);
  matrix.for_each_chunk([&](u32 offset, u32 position, u32) {
    if (offset >= block.shared_bytes / 16 * 16)
      block.fail({text("out of bounds: a wgmma of threads %d to %d reads %s at byte %d of shared memory, which has %u",
                       first, first + 127, is_a ? "A" : "B", int(offset), block.shared_bytes),
                  report_this, product.site});
    Chunk& chunk = block.shadow[offset / 16];
    access.agent = warpgroup.agent + (is_a ? position / 16 : 4);
    for (u32 warp = 0; warp < 4; ++warp)
      if (is_a ? warp == position / 16 : distinct[warp])
        if (const Hazard hazard = chunk.check_read(access.bytes, *pasts[warp], Proxy::async_shared))
          fail_on(block, hazard, access, block.shared.get() + offset);
    chunk.record_read(access);
  });
}

void execute_wgmma(Block& block, Team& team) {
  Warpgroup& warpgroup = whole_warpgroup(block, team);
  const Thread& first = *team.begin;
  const Flags flags = reinterpret<Flags>(first.operands.values[2]);
  Product& product = warpgroup.products.emplace_back();
  product.shape = {flags.columns, flags.input, flags.major_m, flags.major_n};
  product.a = first.operands.values[0];
  product.b = first.operands.values[1];
  product.a_in_registers = flags.a_in_registers;
  product.accumulate = flags.accumulate;
  product.group = warpgroup.group;
  product.site = first.site;
  for (int i = 0; i < 128; ++i) {
    const Thread& thread = team.begin[i];
    product.accumulators[i] = thread.operands.output;
    product.a_registers[i] = thread.operands.input;
    if (flags.a_in_registers) std::memcpy(product.a_values[i], thread.operands.input, 16);
    check_fence(block, thread, product);
  }
  check_chaining(block, warpgroup, product);
  check_written(block, warpgroup, product);
  if (!flags.a_in_registers) read_matrix(block, warpgroup, product, true);
  read_matrix(block, warpgroup, product, false);
  block.resume(team);
}

void execute_commit(Block& block, Team& team) {
  ++whole_warpgroup(block, team).group;
  block.resume(team);
}

void execute_wait(Block& block, Team& team) {
  Warpgroup& warpgroup = whole_warpgroup(block, team);
  const i64 last_group = i64(warpgroup.group) - 1 - i64(team.begin->operands.values[0]);
  for (auto& products = warpgroup.products; !products.empty() && products[0].group <= last_group; products.pop_front())
    if (!products[0].landed) land_product(block, warpgroup);
  // The wait converges each warp, but tells it nothing of the others: not even that their parts are done.
  for (int i = 0; i < 4; ++i) {
    Team& warp = block.warps[team.begin->index / 32 + i];
    if (last_group > 0) warp.begin->past.learn(warpgroup.agent + i, last_group);
    order_warp(warp);
  }
  block.resume(team);
}

}  // namespace

// Products land in the order of their issue.
void land_product(Block& block, Warpgroup& warpgroup) {
  for (Product& product : warpgroup.products) {
    if (product.landed) continue;
    multiply(product, block.shared.get());
    product.landed = true;
    return;
  }
}

void check_not_in_flight(Block& block, const RegisterUse& use) {
  const int thread = block.current->index, member = thread % 128;
  for (const Product& product : block.warpgroup().products) {
    const bool accumulator = use.registers.overlaps(product.accumulator(member));
    if (accumulator || (use.writes && use.registers.overlaps(product.operand(member))))
      block.fail({text("registers in flight: thread %d %s the %s of a wgmma that it has not waited for", thread,
                       use.writes ? "writes" : "reads", accumulator ? "accumulator" : "A operand"),
                  "commit the product and wait for it first", use.site, product.site});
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

void wgmma(ProductShape shape, void* d, const void* a_registers, u64 a, u64 b, bool accumulate, int site) {
  Block& block = *running;
  const Flags flags{u16(shape.columns), shape.input, shape.major_m, shape.major_n, a_registers != nullptr, accumulate};
  block.current->operands = {{a, b, reinterpret<u64>(flags)}, 0, 0, d, a_registers};
  block.meet(block.warpgroup().team, "wgmma", site, execute_wgmma);
}

void wgmma_fence() {
  Thread& thread = *running->current;
  thread.wgmma_fenced = true;
  thread.unfenced_uses.clear();
}

void wgmma_commit() {
  Block& block = *running;
  block.current->operands = {};
  block.meet(block.warpgroup().team, "wgmma_commit", -1, execute_commit);
}

void wgmma_wait(int pending) {
  Block& block = *running;
  block.current->operands = {{u64(pending)}};
  block.meet(block.warpgroup().team, "wgmma_wait", -1, execute_wait);
}

}  // namespace tile::emulator
