#include <unordered_set>

#include "emulator/machine/block.h"

namespace tile::emulator {
namespace {

// Whether `past` has acquired, directly or through other threads, a fence of block `owner` that passes `test`.
template <class Test>
bool has_acquired(Block& block, const Past& past, i64 owner, Test test) {
  if (!block.history.acquisitions) return false;
  auto& [last_way, last_found] = block.witnesses[owner];
  if (last_way && past.has_seen(last_way->agent, last_way->time) && test(*last_found)) return true;
  std::unordered_set<const Release*> visited;
  std::vector<const Release*> chains;
  for (const Acquisition* way = block.history.acquisitions; way; way = way->previous) {
    if (past.has_seen(way->agent, way->time)) chains = {way->release};
    while (!chains.empty()) {
      const Release* release = chains.back();
      chains.pop_back();
      for (; release && visited.insert(release).second; release = release->previous) {
        const MemoryFence& fence = *release->fence;
        if (fence.history.block == owner && test(fence)) return last_way = way, last_found = &fence, true;
        for (const Acquisition* earlier = fence.history.acquisitions; earlier; earlier = earlier->previous)
          if (fence.past.has_seen(earlier->agent, earlier->time)) chains.push_back(earlier->release);
      }
    }
  }
  return false;
}

// Whether a proxy fence for global memory lies before `past`, and passes `test`.
template <class Test>
bool has_proxy_fence(const History& history, const Past& past, Test test) {
  for (const GlobalProxyFence* fence = history.proxy_fences; fence; fence = fence->previous)
    if (past.has_seen(fence->past.self, fence->past.time) && test(fence->past)) return true;
  return false;
}

}  // namespace

bool is_ordered_by_atomics(const Access& access, i64 owner, const Past& past) {
  return has_acquired(*running, past, owner, [&](const MemoryFence& fence) { return access.is_before(fence.past); });
}

bool is_fenced_by_atomics(const Access& access, const Past& past) {
  return has_acquired(*running, past, running->history.block,
                      [&](const MemoryFence& fence) { return fence.past.has_fenced(access.agent, access.time); });
}

bool is_fenced_globally(const Access& access, i64 owner, const Past& past) {
  Block& block = *running;
  const auto follows = [&](const Past& fence) { return access.is_before(fence); };
  const auto follows_here = [&](const Past& fence) {
    return (owner == block.history.block && follows(fence)) || is_ordered_by_atomics(access, owner, fence);
  };
  return has_proxy_fence(block.history, past, follows_here) ||
         has_acquired(block, past, owner,
                      [&](const MemoryFence& fence) { return has_proxy_fence(fence.history, fence.past, follows); });
}

// An atomic that changes nothing releases nothing, since no thread could tell that it has happened.
void pass_flag(Block& block, const Release*& latest, bool changes) {
  Thread& thread = *block.current;
  if (latest && block.observations.emplace(thread.index, latest).second) thread.observed.push_back(latest);
  if (!changes || !thread.fence) return;
  if (!thread.kept_fence) thread.kept_fence = block.launch.archive.keep(*thread.fence);
  if (!latest || latest->fence != thread.kept_fence)
    latest = block.launch.archive.keep(Release{thread.kept_fence, latest});
}

void fence_memory() {
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
  Block& block = *running;
  Thread& thread = *block.current;
  const Acquisition*& newest = block.history.acquisitions;
  for (const Release* release : thread.observed)
    newest = block.launch.archive.keep(Acquisition{thread.index, thread.past.time, release, newest});
  thread.observed.clear();
  thread.fence = {block.history, thread.past};
  thread.kept_fence = nullptr;
  ++thread.past.time;
}

void fence_proxy_async_global() {
  Block& block = *running;
  Past& past = block.current->past;
  block.history.proxy_fences = block.launch.archive.keep(GlobalProxyFence{past, block.history.proxy_fences});
  ++past.time;
}

}  // namespace tile::emulator
