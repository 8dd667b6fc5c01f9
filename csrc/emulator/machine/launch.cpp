// Checks a launch as the driver would, and spreads its blocks over host threads.
#include "emulator/machine/launch.h"

#include <cerrno>
#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <system_error>
#include <thread>

#include "emulator/machine/block.h"

namespace tile::emulator {
namespace {

constexpr int multiprocessors = 132;  // as on an H100

int shared_limit(int architecture) {
  if (architecture >= 90 && architecture <= 110) return 227 << 10;
  return architecture == 80 || architecture == 87 ? 163 << 10 : 99 << 10;
}

std::optional<u64> setting(Launch& launch, const char* name) {
  const char* value = std::getenv(name);
  if (!value || !*value) return {};
  char* end;
  errno = 0;
  const u64 number = std::strtoull(value, &end, 10);
  if (*end || errno || *value == '-')
    launch.report({text("%s is '%.40s'", name, value), "set it to a whole number that is not negative, or unset it"});
  return number;
}

void check_plan(Launch& launch) {
  const HostLaunch& host = launch.host;
  const int max_threads = std::min(launch.kernel.max_threads, 1024), limit = shared_limit(launch.kernel.architecture);
  if (host.threads < 1 || host.threads > max_threads)
    launch.report(
        {text("the launch has %d threads in a block, and the kernel takes 1 to %d", host.threads, max_threads),
         "use fewer threads"});
  if (host.shared_bytes > limit)
    launch.report({text("the kernel needs %d bytes of shared memory, and sm_%d has %d", host.shared_bytes,
                        launch.kernel.architecture, limit),
                   "use smaller tiles or fewer stages"});
  if (host.grid[0] % (1 + host.is_paired))
    launch.report({text("a grid of %lld blocks does not divide into clusters", i64(host.grid[0])), report_this});
  if (host.grid[0] > 0x7fffffff || host.grid[1] > 65535 || host.grid[2] > 65535)
    launch.report({text("the grid is (%lld, %lld, %lld), and CUDA allows at most (2147483647, 65535, 65535)",
                        i64(host.grid[0]), i64(host.grid[1]), i64(host.grid[2])),
                   "put the long axis first"});
}

void list_tensors(Launch& launch) {
  const HostLaunch& host = launch.host;
  for (int i = 0; i < host.span_count; ++i)
    launch.tensors.push_back({host.spans[i], nullptr, i < 64 && launch.kernel.facts.read_only >> i & 1});
  for (const HostGaps* gaps = host.gaps; gaps != host.gaps + host.gap_count; ++gaps)
    launch.tensors[gaps->span].gaps = gaps;
  std::stable_partition(launch.tensors.begin(), launch.tensors.end(), [](const Tensor& t) { return !t.is_read_only; });
}

// Runs each block to its end. Only when all of a worker's blocks spin does it start one more beside them, up to
// the number that a GPU would hold at once. A block with a peer stands for both.
class Grid {
 public:
  explicit Grid(Launch& launch)
      : launch_(launch),
        clusters_(launch.host.grid[0] * launch.host.grid[1] * launch.host.grid[2] / (1 + launch.host.is_paired)),
        idle_polls_(std::clamp<i64>(launch.host.workers, 1, clusters_)) {
    const int by_threads = 2048 / ((launch.host.threads + 31) / 32 * 32);
    const int by_memory = (shared_limit(launch.kernel.architecture) + 1024) / (launch.host.shared_bytes + 1024);
    vacancies_ = multiprocessors * std::min({32, by_threads, by_memory}) / (1 + launch.host.is_paired);
  }

  void run() {
    std::vector<std::thread> helpers;
    for (size_t worker = 1; worker < idle_polls_.size(); ++worker) {
      try {
        helpers.emplace_back([this, worker] { work(worker); });
      } catch (const std::system_error&) {
        idle_polls_[worker] = retired;  // the other workers take its share
      }
    }
    work(0);
    const auto is_working = [](const std::atomic<u64>& polls) { return polls != retired; };
    while (std::any_of(idle_polls_.begin(), idle_polls_.end(), is_working) && !launch_.has_stopped())
      launch_.interrupts.idle();
    for (std::thread& helper : helpers) helper.join();
  }

 private:
  static constexpr u64 retired = ~0ull;

  void work(size_t worker) {
    try {
      run_blocks(idle_polls_[worker]);
    } catch (const std::bad_alloc&) {
      launch_.report({"the emulator ran out of memory", "emulate a smaller problem"});
    }
    idle_polls_[worker] = retired;
  }

  void run_blocks(std::atomic<u64>& idle_polls) {
    std::vector<std::unique_ptr<Block>> resident, spare, peers;
    while (!launch_.failed) {
      bool progress = false;
      if (const std::optional<i64> index = admit()) {
        if (spare.empty()) spare.push_back(make_cluster(peers));
        resident.push_back(std::move(spare.back()));
        spare.pop_back();
        Block& block = *resident.back();
        block.start(*index * (1 + launch_.host.is_paired));
        if (block.peer) block.peer->start(*index * 2 + 1);
        progress = true;
      }
      if (resident.empty()) return;
      u64 polls = 0;
      for (std::unique_ptr<Block>& block : resident) {
        const Block::Outcome outcome = run_cluster(*block);
        if (launch_.failed) return;
        progress |= outcome != Block::Outcome::polling;
        polls += block->polls + (block->peer ? block->peer->polls : 0);
        if (outcome == Block::Outcome::finished) {
          spare.push_back(std::move(block));
          ++vacancies_;
        }
      }
      resident.erase(std::remove(resident.begin(), resident.end(), nullptr), resident.end());
      idle_polls = progress ? 0 : idle_polls + polls;
      if (idle_polls <= launch_.step_limit) continue;
      if (all_idle()) return resident.front()->report_endless_wait();
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  std::unique_ptr<Block> make_cluster(std::vector<std::unique_ptr<Block>>& peers) {
    auto block = std::make_unique<Block>(launch_);
    if (launch_.host.is_paired) {
      block->peer = peers.emplace_back(std::make_unique<Block>(launch_)).get();
      block->peer->peer = block.get();
    }
    return block;
  }

  std::optional<i64> admit() {
    if (vacancies_-- > 0)
      if (const i64 index = next_cluster_++; index < clusters_) return index;
    ++vacancies_;
    return {};
  }

  bool all_idle() const {
    for (const std::atomic<u64>& polls : idle_polls_)
      if (polls <= launch_.step_limit) return false;
    return true;
  }

  Launch& launch_;
  const i64 clusters_;
  std::atomic<i64> next_cluster_{0};
  std::atomic<int> vacancies_;
  std::vector<std::atomic<u64>> idle_polls_;  // for each worker, since its blocks last did anything else
};

}  // namespace

std::string text(const char* format, ...) {
  char buffer[sizeof(HostLaunch::fault_message)];
  va_list values;
  va_start(values, format);
  std::vsnprintf(buffer, sizeof(buffer), format, values);
  va_end(values);
  return buffer;
}

bool Tensor::owns(const void* address, size_t bytes) const {
  i64 offset = static_cast<const char*>(address) - span.begin;
  for (int axis = 0; axis < gaps->rank; ++axis) {
    if (offset / gaps->stride_bytes[axis] >= gaps->sizes[axis]) return false;
    offset %= gaps->stride_bytes[axis];
  }
  return offset + i64(bytes) <= gaps->run_bytes;
}

void Launch::report(const Fault& fault) {
  if (failed.exchange(true)) return;
  host.fault_site = fault.site;
  host.other_site = fault.other_site;
  std::snprintf(host.fault_message, sizeof(host.fault_message), "%s", fault.message.c_str());
  std::snprintf(host.fault_remedy, sizeof(host.fault_remedy), "%s", fault.remedy);
}

int launch(HostLaunch* host, const Kernel& kernel) {
  if (host->grid[0] < 1 || host->grid[1] < 1 || host->grid[2] < 1) return 0;
  Launch launch{*host, kernel};
  launch.seed = setting(launch, "TILE_EMULATOR_SEED");
  launch.step_limit = setting(launch, "TILE_EMULATOR_STEPS").value_or(launch.step_limit);
  check_plan(launch);
  list_tensors(launch);
  if (!launch.failed) Grid(launch).run();
  return launch.failed;
}

}  // namespace tile::emulator
