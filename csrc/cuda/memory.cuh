// Loads, stores and atomics on global and shared memory.
#pragma once
#include "common/scalar.h"

namespace tile {

// The block's dynamic shared memory, aligned to 1024 bytes.
TILE_INLINE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

TILE_INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// `pointer + offset` in shared memory. The compiler cannot merge the two, so a constant offset stays in the
// instruction.
template <class T>
TILE_INLINE T* offset_from(T* pointer, int offset) {
  u32 address = shared_address(pointer);
  asm("" : "+r"(address));
  return static_cast<T*>(__cvta_shared_to_generic(address)) + offset;
}

// `index`, which lies in [0, Extent). What is computed from the result cannot be moved before this call.
template <int Extent>
TILE_INLINE int afresh(int index) {
  asm volatile("" : "+r"(index));
  __builtin_assume(index >= 0 && index < Extent);
  return index;
}

// An index into an on-chip buffer that the compiler could not prove to be in range.
// It traps, since a call of the assertion handler would make ptxas run the kernel's matmuls one at a time.
TILE_INLINE int checked(int index, int extent, int site) {
  if (u32(index) >= u32(extent)) __trap();
  return index;
}

// Says that the next statement reads (or also writes) registers that some asynchronous matmul uses.
template <class T, int N>
TILE_INLINE void touch(T (&registers)[N], bool writes, int site) {}

template <class T>
TILE_INLINE T load(const T* address, int site) {
  return *address;
}

template <class T>
TILE_INLINE void store(T* address, T value, int site) {
  *address = value;
}

template <int Bytes> struct Word;
template <> struct Word<2> { using type = u16; };
template <> struct Word<4> { using type = u32; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

// N elements in one access of 2 to 16 bytes; both addresses are aligned to that size.
template <int N, class T>
TILE_INLINE void load_vector(T* registers, const T* address, int site) {
  using W = typename Word<N * sizeof(T)>::type;
  *reinterpret_cast<W*>(registers) = *reinterpret_cast<const W*>(address);
}

template <int N, class T>
TILE_INLINE void store_vector(T* address, const T* registers, int site) {
  using W = typename Word<N * sizeof(T)>::type;
  *reinterpret_cast<W*>(address) = *reinterpret_cast<const W*>(registers);
}

// Rounds two floats into adjacent 16-bit registers, which start at a multiple of 4 bytes.
TILE_INLINE void convert_pair(half* registers, float first, float second) {
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(*reinterpret_cast<u32*>(registers)) : "f"(second), "f"(first));
}

TILE_INLINE void convert_pair(bfloat16* registers, float first, float second) {
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(*reinterpret_cast<u32*>(registers)) : "f"(second), "f"(first));
}

// stmatrix.x4: the warp stores four 8x8 matrices of 16-bit elements. Each lane gives eight elements, and one row's
// address.
template <bool Transposed, class T>
TILE_INLINE void store_matrices(T* row, const T* registers, int site) {
  const u32* words = reinterpret_cast<const u32*>(registers);
  if constexpr (Transposed)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(shared_address(row)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(shared_address(row)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// Replaces *address by update(*address) with compare-and-swap on the word that holds it; returns the old value.
template <class T, class Function>
TILE_INLINE T atomic_update(T* address, Function update) {
  using W = typename Unsigned<sizeof(T) == 8 ? 8 : 4>::type;
  using Bits = typename Unsigned<sizeof(T)>::type;
  const int misalignment = (u64)address % sizeof(W), shift = 8 * misalignment;
  W* word = reinterpret_cast<W*>(reinterpret_cast<char*>(address) - misalignment);
  const W mask = (W)(Bits)~Bits(0) << shift;
  W seen = *reinterpret_cast<volatile W*>(word), expected;
  do {
    expected = seen;
    const T next = update(reinterpret<T>((Bits)(expected >> shift)));
    seen = atomicCAS(word, expected, (expected & ~mask) | (W)reinterpret<Bits>(next) << shift);
  } while (seen != expected);
  return reinterpret<T>((Bits)(seen >> shift));
}

template <class T>
TILE_INLINE T atomic_add(T* address, T value, int site) {
  if constexpr (same<T, float> || same<T, double> || same<T, i32> || same<T, u32> || same<T, u64>)
    return atomicAdd(address, value);
  else if constexpr (same<T, i64>)
    return atomicAdd(reinterpret_cast<u64*>(address), (u64)value);
  else if constexpr (same<T, half> || (same<T, bfloat16> && __CUDA_ARCH__ >= 900)) {
    u16 old;
    if constexpr (same<T, half>)
      asm volatile("atom.add.noftz.f16 %0, [%1], %2;" : "=h"(old) : "l"(address), "h"(reinterpret<u16>(value)) : "memory");
    else
      asm volatile("atom.add.noftz.bf16 %0, [%1], %2;" : "=h"(old) : "l"(address), "h"(reinterpret<u16>(value)) : "memory");
    return reinterpret<T>(old);
  } else
    return atomic_update(address, [=](T old) { return T(old + value); });
}

#if __CUDA_ARCH__ >= 900

#define TILE_ADD_WORDS(type)                                                                                        \
  if constexpr (N * sizeof(T) == 16)                                                                                \
    asm volatile("red.global.add" type ".v4 [%0], {%1, %2, %3, %4};"                                                \
                 :: "l"(global), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");            \
  else if constexpr (N * sizeof(T) == 8)                                                                            \
    asm volatile("red.global.add" type ".v2 [%0], {%1, %2};" :: "l"(global), "r"(words[0]), "r"(words[1]) : "memory"); \
  else                                                                                                              \
    asm volatile("red.global.add" type " [%0], %1;" :: "l"(global), "r"(words[0]) : "memory")

// Adds N floats of 16 or 32 bits to global memory, each atomically. Both addresses are aligned to their size.
template <int N, class T>
TILE_INLINE void atomic_add_vector(T* address, const T* registers, int site) {
  const u32* words = reinterpret_cast<const u32*>(registers);
  const u64 global = __cvta_generic_to_global(address);
  if constexpr (same<T, float>) {
    TILE_ADD_WORDS(".f32");
  } else if constexpr (same<T, half>) {
    TILE_ADD_WORDS(".noftz.f16x2");
  } else {
    TILE_ADD_WORDS(".noftz.bf16x2");
  }
}

#endif

template <class T>
TILE_INLINE T atomic_max(T* address, T value, int site) {
  if constexpr (same<T, i32> || same<T, u32> || same<T, i64> || same<T, u64>)
    return atomicMax(address, value);
  else
    return atomic_update(address, [=](T old) { return tile::max(old, value); });
}

template <class T>
TILE_INLINE T atomic_min(T* address, T value, int site) {
  if constexpr (same<T, i32> || same<T, u32> || same<T, i64> || same<T, u64>)
    return atomicMin(address, value);
  else
    return atomic_update(address, [=](T old) { return tile::min(old, value); });
}

template <Update Op, class T>
TILE_INLINE T atomic_fold(T* address, T value, int site) {
  constexpr bool is_word = same<T, i32> || same<T, u32>;
  if constexpr (is_word && Op == Update::bit_and) return atomicAnd(address, value);
  else if constexpr (is_word && Op == Update::bit_or) return atomicOr(address, value);
  else if constexpr (is_word && Op == Update::bit_xor) return atomicXor(address, value);
  else if constexpr ((is_word || same<T, float>) && Op == Update::exchange) return atomicExch(address, value);
  else return atomic_update(address, [=](T old) { return updated<Op>(old, value); });
}

template <class T>
TILE_INLINE T atomic_swap(T* address, T expected, T value, int site) {
  using W = typename Unsigned<sizeof(T)>::type;
  if constexpr (sizeof(T) >= 4)
    return reinterpret<T>(atomicCAS(reinterpret_cast<W*>(address), reinterpret<W>(expected), reinterpret<W>(value)));
  else
    return atomic_update(address, [=](T old) { return swapped(old, expected, value); });
}

}  // namespace tile
