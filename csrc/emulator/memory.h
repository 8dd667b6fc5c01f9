// The host twin of "cuda/memory.cuh".
#pragma once
#include "emulator/machine.h"

namespace tile {

TILE_INLINE char* shared_memory() { return emulator::shared_memory(); }
TILE_INLINE u32 shared_address(const void* pointer) { return emulator::shared_address(pointer); }

template <class T>
TILE_INLINE T* offset_from(T* pointer, int offset) {
  return pointer + offset;
}

template <int Extent>
TILE_INLINE int afresh(int index) {
  return index;
}

TILE_INLINE int checked(int index, int extent, int site) {
  if (u32(index) >= u32(extent)) emulator::fail_index(index, extent, site);
  return index;
}

template <class T, int N>
TILE_INLINE void touch(T (&registers)[N], bool writes, int site) {
  emulator::touch(registers, sizeof(registers), writes, site);
}

template <class T>
TILE_INLINE T load(const T* address, int site) {
  emulator::before_load(address, sizeof(T), site);
  return *address;
}

template <class T>
TILE_INLINE void store(T* address, T value, int site) {
  emulator::before_store(address, &value, sizeof(T), site);
  *address = value;
}

template <int N, class T>
TILE_INLINE void load_vector(T* registers, const T* address, int site) {
  constexpr int bytes = N * sizeof(T);
  static_assert(bytes == 2 || bytes == 4 || bytes == 8 || bytes == 16);
  emulator::check_vector_registers(registers, bytes, true, site);
  emulator::before_load(address, bytes, site);
  __builtin_memcpy(static_cast<void*>(registers), address, bytes);
}

template <int N, class T>
TILE_INLINE void store_vector(T* address, const T* registers, int site) {
  constexpr int bytes = N * sizeof(T);
  static_assert(bytes == 2 || bytes == 4 || bytes == 8 || bytes == 16);
  emulator::check_vector_registers(registers, bytes, false, site);
  emulator::before_store(address, registers, bytes, site);
  __builtin_memcpy(static_cast<void*>(address), registers, bytes);
}

TILE_INLINE void convert_pair(half* registers, float first, float second) {
  registers[0] = half(first);
  registers[1] = half(second);
}

TILE_INLINE void convert_pair(bfloat16* registers, float first, float second) {
  registers[0] = bfloat16(first);
  registers[1] = bfloat16(second);
}

#if TILE_ARCHITECTURE >= 90
template <bool Transposed, class T>
TILE_INLINE void store_matrices(T* row, const T* registers, int site) {
  emulator::store_matrices(row, registers, Transposed, site);
}
#endif

// Blocks run on several host threads, so this is a real atomic.
template <class T, class Function>
TILE_INLINE T atomic_update(T* address, Function update) {
  using Bits = typename Unsigned<sizeof(T)>::type;
  Bits* word = reinterpret_cast<Bits*>(address);
  Bits seen = __atomic_load_n(word, __ATOMIC_RELAXED), next;
  do {
    next = reinterpret<Bits>(T(update(reinterpret<T>(seen))));
  } while (!__atomic_compare_exchange_n(word, &seen, next, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
  return reinterpret<T>(seen);
}

template <Update Op, class T>
TILE_INLINE T atomic_fold(T* address, T value, int site) {
  const auto update = [=](T old) { return updated<Op>(old, value); };
  return emulator::atomically(address, site, [=] { return atomic_update(address, update); }, Op == Update::set_nibble);
}

template <class T>
TILE_INLINE T atomic_swap(T* address, T expected, T value, int site) {
  const auto update = [=](T old) { return swapped(old, expected, value); };
  return emulator::atomically(address, site, [=] { return atomic_update(address, update); });
}

template <class T>
TILE_INLINE T atomic_add(T* address, T value, int site) {
  return atomic_fold<Update::add>(address, value, site);
}

#if TILE_ARCHITECTURE >= 90
template <int N, class T>
TILE_INLINE void atomic_add_vector(T* address, const T* registers, int site) {
  emulator::check_vector_registers(registers, N * sizeof(T), false, site);
  if (u64(address) % (N * sizeof(T))) emulator::before_load(address, N * sizeof(T), site);  // which reports it
  for (int i = 0; i < N; ++i) atomic_add(address + i, registers[i], site);
}
#endif

template <class T>
TILE_INLINE T atomic_max(T* address, T value, int site) {
  return atomic_fold<Update::max>(address, value, site);
}

template <class T>
TILE_INLINE T atomic_min(T* address, T value, int site) {
  return atomic_fold<Update::min>(address, value, site);
}

}  // namespace tile
