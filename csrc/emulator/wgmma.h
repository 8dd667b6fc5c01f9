// The host twin of "cuda/wgmma.cuh" and of the generated "wgmma_shapes.cuh".
#pragma once
#include "emulator/machine.h"

namespace tile {

#if TILE_ARCHITECTURE == 90

template <int N, class Input, class Accumulator, bool MajorM, bool MajorN, class Right = Input>
struct Wgmma {
  static constexpr bool integers = same<Input, i8> || same<Input, u8>;
  static_assert(integers || is_narrow_float<Input> || same<Input, float>);
  static_assert(integers ? same<Accumulator, i32> : same<Accumulator, float>);
  static_assert(N >= 8 && N <= 256 && N % 8 == 0, "wgmma has no such N");
  static_assert(!integers || N <= 24 || N % 16 == 0, "integer wgmma has no such N");
  static_assert(sizeof(Input) == 2 || !(MajorM || MajorN), "only 16-bit operands of wgmma may be transposed");
  static_assert(same<Input, Right> || (sizeof(Input) == 1 && sizeof(Right) == 1 && !integers && is_narrow_float<Right>));

  template <class T>
  static constexpr emulator::Element element = same<T, half>          ? emulator::Element::float16
                                               : same<T, bfloat16>    ? emulator::Element::bfloat16
                                               : same<T, float>       ? emulator::Element::tfloat32
                                               : same<T, float8_e4m3> ? emulator::Element::float8_e4m3
                                               : same<T, float8_e5m2> ? emulator::Element::float8_e5m2
                                               : same<T, i8>          ? emulator::Element::int8
                                                                      : emulator::Element::uint8;

  static TILE_INLINE void shared(Accumulator* d, u64 a, u64 b, bool accumulate, int site) {
    emulator::wgmma({N, element<Input>, MajorM, MajorN, element<Right>}, d, nullptr, a, b, accumulate, site);
  }

  static TILE_INLINE void registers(Accumulator* d, const Input* a, u64 b, bool accumulate, int site) {
    emulator::wgmma({N, element<Input>, false, MajorN, element<Right>}, d, a, 0, b, accumulate, site);
  }
};

TILE_INLINE u64 descriptor(const void* start, int leading_offset, int stride_offset, int swizzle) {
  const u64 mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : 3;
  const u32 low = (emulator::shared_address(start) & 0x3ffff) >> 4 | (leading_offset >> 4) << 16;
  return low | (u64)(stride_offset >> 4) << 32 | mode << 62;
}

TILE_INLINE void wgmma_fence() { emulator::wgmma_fence(); }
TILE_INLINE void wgmma_commit() { emulator::wgmma_commit(); }
template <int N> TILE_INLINE void wgmma_wait() { emulator::wgmma_wait(N); }

// The registers' address has escaped to the machine, so the host compiler already keeps their uses in order.
template <class T, int N>
TILE_INLINE void pin(T (&registers)[N]) {}

template <class T, int N>
TILE_INLINE void keep_alive(T (&registers)[N]) {}

#endif

}  // namespace tile
