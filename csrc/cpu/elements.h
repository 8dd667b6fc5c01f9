// Checked accesses to single elements, and atomics. A null address stands for an element outside its tensor.
#pragma once
#include "cpu/copy.h"

namespace tile {

template <class T, int Rank>
TILE_INLINE T* address(T* origin, const Axis (&axes)[Rank]) {
  bool inside = true;
  i64 offset = 0;
#pragma GCC unroll 16
  for (const Axis& axis : axes) {
    inside &= u64(axis.start) < u64(axis.end);
    offset += axis.start * axis.stride;
  }
  return inside ? origin + offset : nullptr;
}

template <class T> TILE_INLINE T load(const T* address) { return address ? *address : T{}; }

template <class T> TILE_INLINE void store(T* address, T value) {
  if (address) *address = value;
}

// Returns the previous value. It serves as an atomic on shared memory, which only one host thread sees.
template <Update Op, class T>
TILE_INLINE T update(T* address, T value) {
  const T previous = *address;
  *address = updated<Op>(previous, value);
  return previous;
}

// Stronger than relaxed, so that what a block wrote before raising a flag is there for the block that sees the flag.
template <Update Op, class T>
TILE_INLINE T atomic_update(T* address, T value) {
  if (!address) return T{};
  if constexpr (Op == Update::add && (same<T, i32> || same<T, u32> || same<T, i64> || same<T, u64>)) {
    return __atomic_fetch_add(address, value, __ATOMIC_ACQ_REL);
  } else {
    using Bits = typename Unsigned<sizeof(T)>::type;
    Bits* const word = reinterpret_cast<Bits*>(address);
    Bits seen = __atomic_load_n(word, __ATOMIC_RELAXED);
    while (true) {
      T next = reinterpret<T>(seen);
      const T previous = update<Op>(&next, value);
      if (__atomic_compare_exchange_n(word, &seen, reinterpret<Bits>(next), true, __ATOMIC_ACQ_REL,
                                      __ATOMIC_RELAXED)) {
        return previous;
      }
    }
  }
}

// Compare-and-swap, on either kind of memory.
template <class T>
TILE_INLINE T atomic_swap(T* address, T expected, T value) {
  if (!address) return T{};
  using Bits = typename Unsigned<sizeof(T)>::type;
  Bits seen = reinterpret<Bits>(expected);
  __atomic_compare_exchange(reinterpret_cast<Bits*>(address), &seen, reinterpret_cast<Bits*>(&value), false,
                            __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
  return reinterpret<T>(seen);
}

}  // namespace tile
