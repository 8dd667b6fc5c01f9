// Reductions of a row, in float32. The row has at least eight elements.
#pragma once
#include "cpu/vectors.h"

namespace tile::lanes {

// A plain maximum or minimum starts from a number and skips NaN, so `so_far` is never one.
template <Update Op, class V>
TILE_INLINE V folded(V so_far, V term) {
  if constexpr (Op == Update::add) return so_far + term;
  else if constexpr (Op == Update::max) return term > so_far ? term : so_far;
  else if constexpr (Op == Update::min) return term < so_far ? term : so_far;
  else if constexpr (Op == Update::max_nan) return (term > so_far) | (term != term) ? term : so_far;
  else return (term < so_far) | (term != term) ? term : so_far;
}

template <Update Op, bool Magnitudes, int Length, class T>
TILE_INLINE float fold(const T& first, float identity) {
  constexpr int count = detail::vector_bytes < 32 ? 4 : 8;
  using Floats = Vector<float, count>;
  using Integers = Vector<i32, count>;
  const Floats start = Floats{} + identity;
  constexpr int vectors = Length / count, chains = vectors < 4 ? vectors : 4, rest = Length % count;
  const auto term = [](Floats x) -> Floats { return Magnitudes ? Floats(Integers(x) & 0x7fffffff) : x; };
  Floats partial[chains];
#pragma GCC unroll 4
  for (int chain = 0; chain < chains; ++chain) partial[chain] = start;
#pragma GCC unroll 2
  for (int done = 0; done < vectors; done += chains) {
#pragma GCC unroll 4
    for (int chain = 0; chain < chains; ++chain) {
      if (vectors % chains && done + chain >= vectors) break;
      partial[chain] = folded<Op>(partial[chain], term(load_as<float, count>(&first + (done + chain) * count)));
    }
  }
  if constexpr (rest > 0) {  // the last vector overlaps the one before
    constexpr i32 numbers[] = {0, 1, 2, 3, 4, 5, 6, 7};
    const Floats last = term(load_as<float, count>(&first + Length - count));
    partial[0] = folded<Op>(partial[0], load_vector<Integers>(numbers) < count - rest ? start : last);
  }
  Floats all = partial[0];
#pragma GCC unroll 4
  for (int chain = 1; chain < chains; ++chain) all = folded<Op>(all, partial[chain]);
  if constexpr (count == 8) all = folded<Op>(all, shuffle<4, 5, 6, 7, 0, 1, 2, 3>(all, all));
  all = folded<Op>(all, mix_fours<2, 3, 0, 1>(all, all));
  return folded<Op>(all, mix_fours<1, 0, 3, 2>(all, all))[0];
}

}  // namespace tile::lanes
