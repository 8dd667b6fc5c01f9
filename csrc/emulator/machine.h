// What the twins ask of the emulated machine, which is built once from `machine/` and linked into every kernel.
// Every kernel includes this file, so it includes next to nothing.
#pragma once
#include "common/scalar.h"

namespace tile {

struct HostLaunch;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

}  // namespace tile

namespace tile::emulator {

// What the compiler knows of a kernel. The defaults suit any that is launched the ordinary way.
struct Facts {
  u64 read_only = 0;       // a mask of the launch's tensors
  bool overlaps = false;   // it may start before the previous kernel has ended
  bool has_fences = true;  // it calls `fence_memory`
};

struct Kernel {
  void (*body)(void** arguments);
  int architecture;  // such as 90
  int max_threads;
  int blocks_per_multiprocessor;
  Facts facts;
};

int launch(HostLaunch* host, const Kernel& kernel);

// Converts to whichever type the kernel's parameter has.
struct Argument {
  void* value;
  template <class T> TILE_INLINE operator T&() const { return *static_cast<T*>(value); }
};

template <class... Parameters, class... Taken>
TILE_INLINE void call(void (*kernel)(Parameters...), void** arguments, Taken... taken) {
  if constexpr (sizeof...(Taken) == sizeof...(Parameters))
    kernel(taken...);
  else
    call(kernel, arguments + 1, taken..., Argument{*arguments});
}

int thread_index();
int block_index(int axis);
char* shared_memory();
u32 shared_address(const void* pointer);
void print(const char* format, ...);
void repeat(int site);
[[noreturn]] void fail_assertion(const char* message, int site);
[[noreturn]] void fail_index(int index, int extent, int site);

// Each checks and records one access, which the twin then makes.
void before_load(const void* address, int bytes, int site);
void before_store(void* address, const void* value, int bytes, int site);
void check_vector_registers(const void* registers, int bytes, bool writes, int site);
void load_chunks(void* registers, const void* address, int first, int end, int element_bytes, int site);
void store_matrices(void* row, const void* registers, bool transposed, int site);
void load_matrices(void* registers, const void* row, int count, bool transposed, int site);

struct Operation {
  void (*run)(void* closure);
  void* closure;
  bool only_stores;  // part of a byte, so it needs no old value
};

// Checks and records an atomic, and has `operation` make it.
void atomic(void* address, int bytes, const Operation& operation, int site);

template <class T, class Function>
TILE_INLINE T atomically(T* address, int site, Function function, bool only_stores = false) {
  T old;
  auto step = [&] { old = function(); };
  const auto run = [](void* closure) { (*static_cast<decltype(step)*>(closure))(); };
  atomic(address, sizeof(T), {run, &step, only_stores}, site);
  return old;
}

// The first `unwanted` bytes may be anyone's.
void copy_async(void* shared, const void* global, int bytes, int source_bytes, int site, int unwanted = 0);
void copy_async_commit();
void copy_async_wait(int pending);
template <class Input> void mma(void* d, const Input* a, const Input* b, int site);

void named_barrier(int id, int count, bool waits, int site);
void sync_warp(int site);
bool has_peer();
void sync_cluster(int site);
void fence_mbarrier_init();
u64 shuffle(u64 value, int source_lane, int site);
void set_registers(int count, bool grows);
void fence_memory();
void fence_proxy_async();
void fence_proxy_async_global();
void wait_for_previous_grid();
void mbarrier_init(u64* barrier, int count, int site);
void mbarrier_arrive(u64* barrier, int expected_bytes, int site);
void mbarrier_arrive_at_peer(u64* barrier, int site);
void mbarrier_expect(u64* barrier, int bytes, int site);
void mbarrier_hold_for_copies(u64* barrier, int site);
void mbarrier_wait(u64* barrier, int parity, int site);

void tma_load(void* destination, const TensorMap& map, u64* barrier, int rank, const int* coordinates, int site);
void tma_store(const TensorMap& map, const void* source, int rank, const int* coordinates, bool adds, int site);
void tma_multicast(void* destination, const TensorMap& map, u64* barrier, int rank, const int* coordinates, int site);
void tma_commit();
void tma_wait(int pending, bool for_writes);

enum class Element : u8 { float16, bfloat16, tfloat32, int8, uint8, float8_e4m3, float8_e5m2 };

struct MatmulShape {
  int columns;
  Element input;
  bool major_m, major_n;
  Element right;  // B's, which may be the other FP8
};

// A is described by `a` when `a_registers` is null.
void wgmma(MatmulShape shape, void* d, const void* a_registers, u64 a, u64 b, bool accumulate, int site);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);
void touch(const void* registers, int bytes, bool writes, int site);

}  // namespace tile::emulator
