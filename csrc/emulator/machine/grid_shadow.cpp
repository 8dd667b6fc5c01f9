#include "emulator/machine/grid_shadow.h"

#include <cstring>
#include <utility>

namespace tile::emulator {
namespace {

bool is_atomic(Use use) { return use == Use::update || use == Use::peek; }
bool only_looks(Use use) { return use == Use::read || use == Use::peek; }
bool commute(Use a, Use b) { return (only_looks(a) && only_looks(b)) || (is_atomic(a) && is_atomic(b)); }

}  // namespace

template <class Rule>
void GridPage::keep_only(u32& head, Rule remaining_bytes) {
  for (u32* link = &head; *link;) {
    Trace& trace = traces_[*link];
    if ((trace.access.bytes = remaining_bytes(trace)))
      link = &trace.next;
    else
      std::swap(*link, trace.next), std::swap(trace.next, free_);
  }
}

void GridPage::push(u32& head, const Trace& trace, bool has_fences) {
  if (Trace& last = traces_[head]; head && last.block == trace.block && last.use == trace.use &&
                                   last.access.site == trace.access.site && last.access.kind == trace.access.kind &&
                                   (!has_fences || (last.access.agent == trace.access.agent &&
                                                    last.access.time == trace.access.time))) {
    last.access.bytes |= trace.access.bytes;
    return;
  }
  u32 position = free_;
  if (position)
    free_ = traces_[position].next;
  else
    position = traces_.size(), traces_.emplace_back();
  traces_[position] = trace;
  traces_[position].next = std::exchange(head, position);
}

std::optional<Conflict> GridPage::visit(const Visit& visit) {
  const Trace& mine = visit.trace;
  const u16 bytes = mine.access.bytes;
  const int first = u64(visit.address) % 16, count = __builtin_popcount(bytes);
  Lists& chunk = chunks_[u64(visit.address) % GridPage::bytes / 16];
  const auto is_ordered = [&](const Trace& other) {
    return other.block == mine.block || is_ordered_by_atomics(other.access, other.block, visit.past);
  };

  // Several blocks may store one value, and a reader need follow only one of them. These bytes are such.
  u16 agreed = only_looks(mine.use) && !visit.has_fences ? visit.own_bytes : 0;
  const bool may_agree = mine.use != Use::update && mine.access.kind != Kind::tma_load;
  for (u32 at = may_agree ? chunk.changes : 0; at; at = traces_[at].next) {
    const Trace& other = traces_[at];
    if (other.use != Use::write || !(other.access.bytes & bytes)) continue;
    if (is_ordered(other) == only_looks(mine.use)) agreed |= other.access.bytes & bytes;
  }
  for (int i = 0; mine.use == Use::write && agreed && i < count; ++i)
    agreed &= ~((chunk.value[first + i] != visit.value[i]) << (first + i));

  for (const u32 head : {chunk.changes, only_looks(mine.use) ? 0 : chunk.reads})
    for (u32 at = head; at; at = traces_[at].next) {
      Trace other = traces_[at];
      other.access.bytes &= bytes & ~(other.use == Use::update ? 0 : agreed);
      if (!other.access.bytes || other.block == mine.block || commute(mine.use, other.use)) continue;
      if (!is_ordered(other)) return Conflict{other, Hazard::race};
      if (is_async(mine.access.kind) && !is_async(other.access.kind) &&
          !is_fenced_globally(other.access, other.block, visit.past))
        return Conflict{other, mine.use == Use::read ? Hazard::unfenced : Hazard::overtakes};
    }

  if (mine.use == Use::read) {
    // Of two blocks that have read, one is foreign to any writer.
    const Trace &last = traces_[chunk.reads], &before = traces_[last.next];
    if (visit.has_fences || last.block == before.block || bytes & ~(last.access.bytes & before.access.bytes))
      push(chunk.reads, mine, visit.has_fences);
    return {};
  }
  if (mine.use == Use::write) {
    const u16 replaced = bytes & ~agreed;
    u16 witnessed = 0;  // by another block's write of the same value, of which one will do
    keep_only(chunk.reads, [&](const Trace& other) { return other.access.bytes & ~replaced; });
    keep_only(chunk.changes, [&](const Trace& other) {
      const u16 left = other.access.bytes & ~(other.block == mine.block ? bytes : replaced | witnessed);
      if (!visit.has_fences && other.use == Use::write) witnessed |= left & bytes;
      return left;
    });
    std::memcpy(chunk.value + first, visit.value, count);
  } else {
    // An atomic sees those before it, so whatever follows this one follows them.
    keep_only(chunk.changes, [&](const Trace& other) {
      return other.access.bytes & ~(other.use == Use::peek || other.use == mine.use ? bytes : 0);
    });
  }
  push(chunk.changes, mine, visit.has_fences);
  return {};
}

}  // namespace tile::emulator
