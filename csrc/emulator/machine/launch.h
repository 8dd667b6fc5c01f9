// What the blocks of one launch share.
#pragma once
#include <atomic>
#include <optional>
#include <string>

#include "common/host_abi.h"
#include "common/interrupts.h"
#include "emulator/machine.h"

namespace tile::emulator {

struct Fault {
  std::string message;
  const char* remedy;
  int site = -1;
  int other_site = -1;
};

[[gnu::format(printf, 1, 2)]] std::string text(const char* format, ...);

struct Launch {
  HostLaunch& host;
  const Kernel& kernel;
  std::optional<u64> seed = {};  // TILE_EMULATOR_SEED
  u64 step_limit = 1 << 26;      // TILE_EMULATOR_STEPS
  std::atomic<bool> failed{false};
  Interrupts interrupts{host};

  // Whether a block has failed, or Ctrl-C was pressed. Not for a fiber's stack.
  bool has_stopped() {
    if (!failed && interrupts.poll()) failed = true;
    return failed;
  }

  // Hands the first fault to the caller, and stops every block.
  void report(const Fault& fault);

  // The index of a tensor that holds all of these bytes, or -1.
  int tensor_at(const void* address, size_t bytes) const {
    const char* begin = static_cast<const char*>(address);
    for (int i = 0; i < host.span_count; ++i)
      if (host.spans[i].begin <= begin && begin < host.spans[i].end && bytes <= size_t(host.spans[i].end - begin))
        return i;
    return -1;
  }
};

}  // namespace tile::emulator
