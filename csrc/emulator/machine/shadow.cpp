#include "emulator/machine/shadow.h"

#include <unordered_set>

#include "emulator/machine/block.h"

namespace tile::emulator {
namespace {

bool ordered(const Access& access, const Past& past) {
  return access.is_before(past) || is_ordered_by_atomics(access, running->history.block, past);
}

bool fenced(const Access& access, const Past& past, Proxy proxy) {
  if (proxy == Proxy::async_global) return is_fenced_globally(access, running->history.block, past);
  return past.has_fenced(access.agent, access.time) || is_fenced_by_atomics(access, past);
}

const Access* first_unordered(const std::vector<Access>& accesses, u16 bytes, const Past& past) {
  for (const Access& access : accesses)
    if (access.bytes & bytes && !ordered(access, past)) return &access;
  return nullptr;
}

void forget(std::vector<Access>& accesses, u16 bytes) {
  size_t kept = 0;
  for (Access& access : accesses)
    if (access.bytes &= ~bytes) accesses[kept++] = access;
  accesses.resize(kept);
}

// Keeps each agent's last access to each set of bytes: whatever is ordered after that is after the earlier ones.
void drop_repeats(std::vector<Access>& accesses) {
  std::unordered_set<u32> later;
  for (auto access = accesses.rbegin(); access != accesses.rend(); ++access)
    if (!later.insert(u32(access->agent) << 16 | access->bytes).second) access->bytes = 0;
  forget(accesses, 0);
}

}  // namespace

void Chunk::clear(bool written) {
  unwritten_ = written ? 0 : 0xffff;
  writes_.clear();
  reads_.clear();
  updates_.clear();
}

void Chunk::remember(std::vector<Access>& accesses, const Access& access) {
  // A thread runs until it waits, so its earlier access is usually the last. Warpgroups take turns.
  const size_t size = accesses.size(), recent = std::min<size_t>(size, access.kind == Kind::wgmma ? 4 : 1);
  for (size_t i = size - recent; i < size; ++i) {
    Access& earlier = accesses[i];
    if (earlier.agent != access.agent) continue;
    if (!(earlier.bytes & ~access.bytes)) {
      earlier = access;
      return;
    }
    if (earlier.time == access.time && earlier.site == access.site && earlier.kind == access.kind) {
      earlier.bytes |= access.bytes;
      return;
    }
  }
  if (size >= 256 && size == accesses.capacity()) {
    drop_repeats(accesses);
    accesses.reserve(4 * accesses.size());
  }
  accesses.push_back(access);
}

Hazard Chunk::check_read(u16 bytes, const Past& past, Proxy proxy) const {
  if (bytes & unwritten_) return {Hazard::unwritten, nullptr, unwritten_};
  const auto problem = [&](const Access& write) {
    if (write.kind == Kind::mbarrier) return Hazard::on_mbarrier;
    if (!ordered(write, past)) return Hazard::race;
    if (proxy == Proxy::generic || is_async(write.kind)) return Hazard::none;
    return fenced(write, past, proxy) ? Hazard::none : Hazard::unfenced;
  };
  // Of several writes of one value, any one will do.
  u16 unsettled = bytes;
  for (auto write = writes_.rbegin(); unsettled && write != writes_.rend(); ++write)
    if (write->bytes & unsettled && problem(*write) == Hazard::none) unsettled &= ~write->bytes;
  if (unsettled)
    for (const Access& write : writes_)
      if (write.bytes & unsettled) return {problem(write), &write, unsettled};
  for (const Access& update : updates_)
    if (update.bytes & bytes && problem(update) != Hazard::none) return {problem(update), &update};
  return {};
}

Hazard Chunk::write(const Access& access, u16 changed, const Past& past) {
  u16 repeated = 0;  // bytes to which another thread has just stored the same value
  for (const Access& write : writes_) {
    const u16 common = write.bytes & access.bytes;
    if (!common) continue;
    if (write.kind == Kind::mbarrier && access.kind != Kind::mbarrier) return {Hazard::on_mbarrier, &write};
    if (ordered(write, past)) continue;
    if (write.kind != Kind::store || access.kind != Kind::store || common & changed) return {Hazard::race, &write};
    repeated |= common;
  }
  if (const Access* update = first_unordered(updates_, access.bytes, past)) return {Hazard::race, update};
  if (const u16 replaced = access.bytes & ~repeated) {
    if (const Access* read = first_unordered(reads_, replaced, past)) return {Hazard::race, read};
    forget(writes_, replaced);
    forget(reads_, replaced);
    forget(updates_, replaced);
  }
  unwritten_ &= ~access.bytes;
  remember(writes_, access);
  return {};
}

Hazard Chunk::update(const Access& access, const Past& past, bool only_stores) {
  if (only_stores) unwritten_ &= ~access.bytes;
  if (access.bytes & unwritten_) return {Hazard::unwritten, nullptr, unwritten_};
  for (const Access& write : writes_) {
    if (!(write.bytes & access.bytes)) continue;
    if (write.kind == Kind::mbarrier) return {Hazard::on_mbarrier, &write};
    if (!ordered(write, past)) return {Hazard::race, &write};
  }
  if (const Access* read = first_unordered(reads_, access.bytes, past)) return {Hazard::race, read};
  remember(updates_, access);
  return {};
}

Hazard Chunk::check_fenced(u16 bytes, const Past& past, Proxy proxy, bool adds) const {
  Hazard hazard;
  for (const std::vector<Access>* accesses : {&reads_, &updates_, &writes_})
    for (const Access& other : *accesses) {
      if (!(other.bytes & bytes) || is_async(other.kind) || (adds && accesses == &updates_)) continue;
      if (other.kind == Kind::mbarrier || !ordered(other, past)) return {};  // `write` has a better report
      if (!hazard && !fenced(other, past, proxy)) hazard = {Hazard::overtakes, &other};
    }
  return hazard;
}

u16 Chunk::written() const {
  u16 bytes = 0;
  for (const Access& write : writes_) bytes |= write.bytes;
  return bytes;
}

void Chunk::land(int agent, u32 time) {
  for (std::vector<Access>* accesses : {&writes_, &reads_})
    for (Access& access : *accesses)
      if (access.agent == agent && access.time == in_flight) access.time = time;
}

GlobalShadow::Page& GlobalShadow::page(u64 number) {
  if (const auto found = pages_.find(number); found != pages_.end()) return *found->second;
  if (pages_.size() == pool_.size()) pool_.emplace_back();
  Page& page = pool_[pages_.size()];
  for (Chunk& chunk : page) chunk.clear(true);
  pages_[number] = &page;
  return page;
}

}  // namespace tile::emulator
