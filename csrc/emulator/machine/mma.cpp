// mma.sync, which is computed as soon as the whole warp has reached it.
#include "emulator/machine/block.h"

namespace tile::emulator {
namespace {

template <class Input>
float widen(Input value) {
  if constexpr (same<Input, float>) return reinterpret<float>(reinterpret<u32>(value) & ~0x1fffu);
  return value;
}

// Recognises the bytes that "emulator/device.h" has registers start with.
void check_accumulator(Block& block, const ThreadGroup& warp) {
  for (const Thread* thread = warp.begin; thread != warp.end; ++thread)
    for (int i = 0; i < 4; ++i)
      if (static_cast<const u32*>(thread->operands.output)[i] != 0xfefefefe) return;
  block.fail({text("uninitialised registers: an mma of threads %d to %d adds to an accumulator that was never written",
                   warp.begin->index, warp.begin->index + 31),
              "T.clear the accumulator first, or pass clear_accum=True", warp.begin->site});
}

// "cuda/mma.cuh" says which elements each lane holds. Floats hold sums of 32 matmuls of 8-bit integers exactly.
template <class Input>
void execute_mma(Block& block, ThreadGroup& warp) {
  constexpr int per_word = 4 / sizeof(Input), depth = 8 * per_word;
  check_whole_warp(block, warp);
  check_accumulator(block, warp);
  float a[16][depth], b[depth][8], accumulator[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const Input* left = static_cast<const Input*>(warp.begin[lane].operands.input);
    const Input* right = reinterpret_cast<const Input*>(warp.begin[lane].operands.own);
    for (int part = 0; part < 2; ++part)
      for (int i = 0; i < per_word; ++i) {
        const int k = (4 * part + lane % 4) * per_word + i;
        a[lane / 4][k] = widen(left[2 * part * per_word + i]);
        a[lane / 4 + 8][k] = widen(left[(2 * part + 1) * per_word + i]);
        b[k][lane / 4] = widen(right[part * per_word + i]);
      }
  }
  for (int k = 0; k < depth; ++k)
    for (int row = 0; row < 16; ++row)
      for (int column = 0; column < 8; ++column) accumulator[row][column] += a[row][k] * b[k][column];
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 4; ++i) {
      const float sum = accumulator[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
      if constexpr (sizeof(Input) == 1)
        static_cast<u32*>(warp.begin[lane].operands.output)[i] += i32(sum);
      else
        static_cast<float*>(warp.begin[lane].operands.output)[i] += sum;
    }
  block.resume(warp);
}

}  // namespace

template <class Input>
void mma(void* d, const Input* a, const Input* b, int site) {
  Block& block = *running;
  check_words(block, {{d, 16}, true, site});
  check_words(block, {{a, 16}, false, site});
  check_words(block, {{b, 8}, false, site});
  block.current->operands = {{}, u64(b), 0, d, a};
  block.meet(block.warp(), "mma", site, execute_mma<Input>);
}

template void mma(void*, const half*, const half*, int);
template void mma(void*, const bfloat16*, const bfloat16*, int);
template void mma(void*, const float*, const float*, int);
template void mma(void*, const i8*, const i8*, int);
template void mma(void*, const u8*, const u8*, int);

}  // namespace tile::emulator
