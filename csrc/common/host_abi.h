// How the launcher calls kernels that were built for the host: the CPU back end's and the emulator's.
#pragma once
#include <cstdint>

namespace tile {

// The bytes of one tensor, in the order of `Program.tensors`.
struct HostSpan {
  const char* begin;
  const char* end;
};

// A tensor whose span also holds bytes that are not its own. Its axes run from the largest stride to the smallest.
struct HostGaps {
  int32_t span;  // an index into `HostLaunch::spans`
  int32_t rank;
  int64_t run_bytes;  // the elements that lie side by side, within the last of these axes
  int64_t sizes[16];
  int64_t stride_bytes[16];
};

struct HostLaunch {
  void** arguments;  // as for cuLaunchKernel: the address of each argument's value
  int64_t grid[3];
  int32_t threads;
  int32_t shared_bytes;
  int32_t workers;  // host threads that blocks may be spread over
  int32_t span_count;
  const HostSpan* spans;
  // Set when the entry point returns non-zero. Sites index `Lowered.sites`, or are -1.
  int32_t fault_site;
  int32_t other_site;  // the second access of a race, say
  char fault_message[1024];
  char fault_remedy[232];
  // Runs the caller's signal handlers, and says whether one has raised: the entry point should then return non-zero.
  // It may be null. Only the launching thread calls it, on its own stack.
  bool (*is_interrupted)();
  const HostGaps* gaps;
  int64_t gap_count;
  int64_t is_paired;  // the blocks form clusters of two
};

// A library exports one of these for each kernel, named `<KernelPlan.symbol>_launch`.
using HostEntry = int (*)(HostLaunch*);

// The emulator's libraries also export `tile_encode_tensor_map` and `tile_encode_im2col_map`, with the signatures of
// cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col.

}  // namespace tile
