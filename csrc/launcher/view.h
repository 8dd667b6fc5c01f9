// Where a tensor's elements lie in memory, and whether two of them can be the same.
#pragma once
#include <algorithm>
#include <cstdint>

#include "common/host_abi.h"

namespace tile {

constexpr int kMaxRank = 16;

struct View {
  char* data;
  int rank;
  int element_bytes;
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];

  bool empty() const { return std::find(sizes, sizes + rank, 0) != sizes + rank; }

  // Elements from the first to one past the last.
  int64_t span() const {
    if (empty()) return 0;
    int64_t last = 0;
    for (int axis = 0; axis < rank; ++axis) last += (sizes[axis] - 1) * strides[axis];
    return last + 1;
  }

  char* end() const { return data + span() * element_bytes; }

  // False is certain: each axis steps over all that the finer axes reach.
  bool may_overlap_itself() const {
    if (empty()) return false;
    for (int axis = 0; axis < rank; ++axis) {
      int64_t reach = 0;
      for (int finer = 0; finer < rank; ++finer)
        if (finer != axis && strides[finer] <= strides[axis]) reach += (sizes[finer] - 1) * strides[finer];
      if (sizes[axis] > 1 && strides[axis] <= reach) return true;
    }
    return false;
  }

  // False is certain. Slices of one tensor, such as its two halves by columns, interleave without meeting: they
  // occupy different parts of every period of some stride.
  bool may_overlap(const View& other) const {
    if (empty() || other.empty() || end() <= other.data || other.end() <= data) return false;
    for (int axis = 0; axis < rank; ++axis) {
      const int64_t period = strides[axis] * element_bytes;
      if (period == 0) continue;
      const int64_t distance = ((other.data - data) % period + period) % period;
      if (width_within(period) <= distance && distance + other.width_within(period) <= period) return false;
    }
    return true;
  }

  // Of rank 0 if there are none, or if the axes interleave. An expanded axis adds no bytes.
  HostGaps gaps(int span) const {
    HostGaps result{span, 0, element_bytes, {}, {}};
    int axes[kMaxRank], count = 0;
    for (int axis = 0; axis < rank && !empty(); ++axis)
      if (sizes[axis] > 1 && strides[axis]) axes[count++] = axis;
    std::sort(axes, axes + count, [&](int a, int b) { return strides[a] > strides[b]; });
    for (; count && strides[axes[count - 1]] * element_bytes == result.run_bytes; --count)
      result.run_bytes *= sizes[axes[count - 1]];
    for (int64_t n = count - 1, reach = result.run_bytes; n >= 0; --n) {
      result.sizes[n] = sizes[axes[n]];
      result.stride_bytes[n] = strides[axes[n]] * element_bytes;
      if (result.stride_bytes[n] < reach) return result;
      reach += (result.sizes[n] - 1) * result.stride_bytes[n];
    }
    result.rank = count;
    return result;
  }

 private:
  // The bytes covered when addresses are taken modulo `period`.
  int64_t width_within(int64_t period) const {
    int64_t width = element_bytes;
    for (int axis = 0; axis < rank; ++axis) width += (sizes[axis] - 1) * (strides[axis] * element_bytes % period);
    return width;
  }
};

}  // namespace tile
