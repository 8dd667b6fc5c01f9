// The arithmetic of wgmma, and where its operands lie.
#pragma once
#include "emulator/machine/block.h"

namespace tile::emulator {

// A matrix descriptor: 32 bytes of K for each of `extent` rows of A or columns of B.
class Matrix {
 public:
  Matrix(u64 descriptor, int extent, bool major_mn)
      : start_(field(descriptor, 0)),
        leading_(field(descriptor, 16)),
        stride_(field(descriptor, 32)),
        span_(descriptor >> 62 ? 256 >> (descriptor >> 62) : 16),
        extent_(extent),
        major_mn_(major_mn) {}

  // Calls visit(offset in shared memory, position on M or N, part of K) for each 16-byte chunk. A K-major chunk is
  // the first or second half of one position's K. An MN-major chunk is eight positions at one of K's 16 elements.
  template <class Visit>
  void for_each_chunk(Visit visit) const {
    const bool swizzles = span_ > 16;
    const auto at = [&](u32 offset) { return swizzled(start_ + offset, span_) - shared_base; };
    if (major_mn_) {
      const u32 per_span = span_ / 16, mn_step = swizzles ? leading_ : stride_, k_step = swizzles ? stride_ : leading_;
      for (u32 chunk = 0; chunk < extent_ / 8; ++chunk) {
        const u32 column = chunk % per_span * 16 + chunk / per_span * mn_step;
        for (u32 k = 0; k < 16; ++k) visit(at(column + k % 8 * span_ + k / 8 * k_step), 8 * chunk, k);
      }
    } else {
      for (u32 row = 0; row < extent_; ++row)
        for (u32 part = 0; part < 2; ++part)
          visit(at(row % 8 * span_ + row / 8 * stride_ + part * (swizzles ? 16 : leading_)), row, part);
    }
  }

  bool major_mn() const { return major_mn_; }

 private:
  static u32 field(u64 descriptor, int bit) { return (descriptor >> bit & 0x3fff) << 4; }

  u32 start_, leading_, stride_, span_, extent_;
  bool major_mn_;
};

// Reads the operands from `shared` and updates the threads' accumulators.
void multiply(const Matmul& matmul, const char* shared);

}  // namespace tile::emulator
