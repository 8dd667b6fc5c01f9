// What the blocks of one launch share.
#pragma once
#include <atomic>
#include <optional>
#include <string>

#include "common/host_abi.h"
#include "common/interrupts.h"
#include "emulator/machine.h"
#include "emulator/machine/grid_shadow.h"

namespace tile::emulator {

struct Fault {
  std::string message;
  const char* remedy;
  int site = -1;
  int other_site = -1;
};

[[gnu::format(printf, 1, 2)]] std::string text(const char* format, ...);

struct Tensor {
  HostSpan span;
  const HostGaps* gaps;
  bool is_read_only;

  bool spans(const void* address, size_t bytes) const {
    const char* begin = static_cast<const char*>(address);
    return span.begin <= begin && begin < span.end && bytes <= size_t(span.end - begin);
  }

  bool owns(const void* address, size_t bytes) const;
};

struct Launch {
  HostLaunch& host;
  const Kernel& kernel;
  std::optional<u64> seed = {};  // TILE_EMULATOR_SEED
  u64 step_limit = 1 << 26;      // TILE_EMULATOR_STEPS
  std::atomic<bool> failed{false};
  Interrupts interrupts{host};
  std::vector<Tensor> tensors = {};  // those that may be written come first, since tensors may overlap
  GridShadow grid_shadow = {};
  Archive archive = {};

  // Whether a block has failed, or Ctrl-C was pressed. Not for a fiber's stack.
  bool has_stopped() {
    if (!failed && interrupts.poll()) failed = true;
    return failed;
  }

  // Hands the first fault to the caller, and stops every block.
  void report(const Fault& fault);

  // The tensor that owns all of these bytes, if one does.
  const Tensor* tensor_at(const void* address, size_t bytes) const {
    for (const Tensor& tensor : tensors)
      if (tensor.spans(address, bytes) && (!tensor.gaps || tensor.owns(address, bytes))) return &tensor;
    return nullptr;
  }
};

}  // namespace tile::emulator
