// TMA copies. Each is checked when it is issued, and moves its data when it lands.
#include <cstring>

#include "emulator/machine/block.h"
#include "emulator/memory.h"

namespace tile::emulator {
namespace {

Box make_box(Block& block, const void* shared, const TensorMap& map, int rank, const int* coordinates, int site) {
  const int thread = block.current->index;
  Box box{};
  std::memcpy(&box.map, &map, sizeof(box.map));
  if (box.map.tag != MapFields::valid || box.map.rank + (box.map.window_stride ? 2 : 0) != rank)
    block.fail({text("thread %d issues a TMA copy of rank %d with no tensor map of that rank", thread, rank),
                report_this, site});
  if (i64(coordinates[0]) * box.map.element_bytes % 16)
    block.fail(
        {text("misaligned access: thread %d starts a TMA copy at element %d of a row, not a multiple of 16 bytes",
              thread, coordinates[0]),
         report_this, site});
  std::copy_n(coordinates, rank, box.origin);
  const u32 bytes = std::min<u64>(box.pitch() * box.rows(), 1 << 30);
  box.offset = locate(block, shared, bytes, 128, "a TMA box", site);
  u64 span = box.map.element_bytes;
  for (int axis = 0; axis < box.map.rank; ++axis) span += (box.map.sizes[axis] - 1) * box.map.strides[axis];
  bool is_inside = false;
  for (const Tensor& tensor : block.launch.tensors)
    if (tensor.spans(box.map.base, span)) is_inside = true, box.is_watched |= !tensor.is_read_only || tensor.gaps;
  if (block.current->is_early) check_previous_grid(block, site);
  if (!is_inside)
    block.fail({text("out of bounds: the tensor map of thread %d's TMA copy reaches outside its tensor", thread),
                report_this, site});
  return box;
}

void copy_chunk(char* global, const char* chunk) { std::memcpy(global, chunk, 16); }

template <class T>
void add_chunk(char* global, const char* chunk) {
  for (size_t i = 0; i < 16 / sizeof(T); ++i) {
    const T value = reinterpret_cast<const T*>(chunk)[i];
    atomic_update(reinterpret_cast<T*>(global) + i, [=](T old) { return T(old + value); });
  }
}

// By CUtensorMapDataType; null where TMA cannot add.
decltype(&copy_chunk) adder(int type) {
  switch (type) {
    case 2:
    case 3: return add_chunk<u32>;
    case 4: return add_chunk<u64>;
    case 6: return add_chunk<half>;
    case 7: return add_chunk<float>;
    case 9: return add_chunk<bfloat16>;
    default: return nullptr;
  }
}

void read_source(Block& block, TmaStore& store) {
  if (!store.data.empty()) return;
  store.data.resize(store.box.bytes());
  char* next = store.data.data();
  store.box.for_each_chunk([&](u32 offset, char*, int count) {
    std::memcpy(next, block.shared.get() + offset, count);
    next += 16;
  });
}

}  // namespace

void tma_load(void* destination, const TensorMap& map, u64* address, int rank, const int* coordinates, int site) {
  Block& block = *running;
  const Thread& thread = *block.current;
  Mbarrier& barrier = find_mbarrier(block, address, site);
  if (!thread.past.has_fenced(barrier.init_thread, barrier.init_time))
    block.fail(
        {text("missing proxy fence: the TMA load of thread %d may not see that thread %d initialised its mbarrier",
              thread.index, barrier.init_thread),
         "execute fence_proxy_async after initialising the mbarrier", site, barrier.init_site});
  const Box box = make_box(block, destination, map, rank, coordinates, site);
  const Access access{in_flight, site, u16(barrier.agent), u16(thread.index), 0xffff, Kind::tma_load};
  box.for_each_chunk([&](u32 offset, const char* global, int count) {
    Chunk& target = block.shadow[offset / 16];
    Hazard hazard = target.check_fenced(access.bytes, thread.past, Proxy::async_shared);
    if (hazard || (hazard = target.write(access, access.bytes, thread.past)))
      fail_on(block, hazard, access, block.shared.get() + offset);
    if (!count || !box.is_watched || !locate_global(block, global, count, "copies", site)) return;
    Access read = access;
    read.bytes = (1 << count) - 1;
    access_global(block, read, Use::read, global, nullptr, barrier.phase + 1);
  });
  block.loads.push_back({box, &barrier, thread.index, site});
}

// The peer's memory is held against what the issuing thread knows of the peer's past.
void tma_multicast(void* destination, const TensorMap& map, u64* address, int rank, const int* coordinates, int site) {
  Block& block = *running;
  const Thread& thread = *block.current;
  Mbarrier& barrier = find_peer_mbarrier(block, address, site);
  tma_load(destination, map, address, rank, coordinates, site);
  Box box = block.loads.back().box;
  box.is_watched = false;  // the tensor is read once, by this block
  const Access access{in_flight, site, u16(barrier.agent), u16(thread.index), 0xffff, Kind::tma_load};
  box.for_each_chunk([&](u32 offset, const char*, int) {
    Chunk& target = block.peer->shadow[offset / 16];
    Hazard hazard = target.check_fenced(access.bytes, thread.peer_past, Proxy::async_shared);
    if (hazard || (hazard = target.write(access, access.bytes, thread.peer_past)))
      fail_on_peer(block, hazard, access, block.shared.get() + offset);
  });
  block.peer->loads.push_back({box, &barrier, thread.index, site});
}

void land_load(Block& block, size_t position) {
  const TmaLoad load = block.loads[position];
  block.loads.erase(block.loads.begin() + position);
  Mbarrier& barrier = *load.barrier;
  barrier.load_phase = barrier.phase + 1;
  barrier.load_thread = load.thread;
  barrier.load_site = load.site;
  load.box.for_each_chunk([&](u32 offset, const char* global, int count) {
    char* chunk = block.shared.get() + offset;
    std::memset(chunk, 0, 16);
    if (count) std::memcpy(chunk, global, count);
    block.shadow[offset / 16].land(barrier.agent, barrier.load_phase);
    if (count && load.box.is_watched && !block.launch.tensor_at(global, count)->is_read_only)
      block.global_shadow.find(global).land(barrier.agent, barrier.load_phase);
  });
  complete_bytes(block, barrier, load.box.bytes());
}

void tma_store(const TensorMap& map, const void* source, int rank, const int* coordinates, bool adds, int site) {
  Block& block = *running;
  Thread& thread = *block.current;
  if (const int least = *std::min_element(coordinates, coordinates + rank); least < 0)
    block.fail(
        {text("out of bounds: thread %d starts a TMA store at coordinate %d", thread.index, least), report_this, site});
  const Box box = make_box(block, source, map, rank, coordinates, site);
  const auto deliver = adds ? adder(box.map.type) : copy_chunk;
  if (!deliver)
    block.fail({text("thread %d asks TMA to add in a type that it cannot", thread.index), report_this, site});
  if (thread.store_agent < 0) {
    thread.store_agent = block.new_agent();
    thread.store_write_agent = block.new_agent();
  }
  const Access access{thread.store_group, site, u16(thread.store_agent), u16(thread.index), 0xffff, Kind::tma_store};
  Access write = access;
  write.agent = thread.store_write_agent;
  box.for_each_chunk([&](u32 offset, const char* global, int count) {
    if (!count) return;
    // Unlike loads, stores are clipped only to whole chunks.
    if (count < 16)
      block.fail({text("out of bounds: the TMA store of thread %d writes %d bytes past the end of a row, whose length "
                       "is not a multiple of 16",
                       thread.index, 16 - count),
                  report_this, site});
    Chunk& chunk = block.shadow[offset / 16];
    if (const Hazard hazard = chunk.check_read(access.bytes, thread.past, Proxy::async_shared))
      fail_on(block, hazard, access, block.shared.get() + offset);
    chunk.record_read(access);
    locate_global(block, global, 16, "writes", site);
    access_global(block, write, adds ? Use::update : Use::write, global, block.shared.get() + offset);
  });
  thread.stores.push_back({box, thread.store_group, site, deliver});
  if (block.launch.seed && block.random(2)) read_source(block, thread.stores.back());
}

void land_store(Block& block, Thread& thread) {
  TmaStore& store = thread.stores.front();
  read_source(block, store);
  const char* next = store.data.data();
  store.box.for_each_chunk([&](u32, char* global, int count) {
    if (count) store.deliver(global, next);
    next += 16;
  });
  thread.stores.erase(thread.stores.begin());
}

void tma_commit() { ++running->current->store_group; }

void tma_wait(int pending, bool for_writes) {
  constexpr size_t most_buffered = 64;
  Block& block = *running;
  Thread& thread = *block.current;
  const i64 last_group = i64(thread.store_group) - 1 - pending;
  if (thread.store_agent < 0 || last_group < 1) return;
  for (TmaStore& store : thread.stores)
    if (store.group <= last_group) read_source(block, store);
  thread.past.learn(thread.store_agent, last_group);
  if (for_writes) thread.past.learn(thread.store_write_agent, last_group);
  while (!thread.stores.empty() && thread.stores.front().group <= last_group &&
         (for_writes || thread.stores.size() > most_buffered || (block.launch.seed && block.random(2))))
    land_store(block, thread);
}

}  // namespace tile::emulator
