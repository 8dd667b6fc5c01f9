// The part of the CUDA driver's interface that launching needs. The library is opened on first use.
#pragma once
#include <dlfcn.h>

#include <cstddef>

#include "launcher/refusal.h"

namespace tile::cuda {

// Values of the driver's enumerations.
constexpr int kMultiprocessorCount = 16;             // CUdevice_attribute
constexpr int kMaxSharedMemoryPerBlockOptIn = 97;    // CUdevice_attribute
constexpr int kProcessorResource = 1;                // CUdevResourceType
constexpr int kMaxDynamicSharedSizeBytes = 8;        // CUfunction_attribute
constexpr int kCooperative = 2;                      // CUlaunchAttributeID
constexpr int kClusterDimension = 4;                 // CUlaunchAttributeID
constexpr int kProgrammaticStreamSerialization = 6;  // CUlaunchAttributeID
constexpr int kRelaxedCapture = 2;                   // CUstreamCaptureMode
constexpr int kNoInterleave = 0;                     // CUtensorMapInterleave
constexpr int kPromote128Bytes = 2;                  // CUtensorMapL2promotion
constexpr int kFillZeros = 0;                        // CUtensorMapFloatOOBfill

struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// CUdevResource, with room for what later drivers add to its end.
struct alignas(8) Resource {
  char header[96];
  unsigned processors;
  char rest[412];
};

static_assert(sizeof(LaunchAttribute) == 72 && offsetof(LaunchAttribute, value) == 8);
static_assert(sizeof(LaunchConfig) == 56 && offsetof(LaunchConfig, stream) == 32);

using EncodeTensorMap = int (*)(TensorMap* map, int dtype, uint32_t rank, void* address, const uint64_t* sizes,
                                const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,
                                int swizzle, int promotion, int fill);
using EncodeIm2colMap = int (*)(TensorMap* map, int dtype, uint32_t rank, void* address, const uint64_t* sizes,
                                const uint64_t* strides, const int* lower, const int* upper, uint32_t channels,
                                uint32_t pixels, const uint32_t* steps, int interleave, int swizzle, int promotion,
                                int fill);

struct MapEncoders {
  EncodeTensorMap tiled;
  EncodeIm2colMap im2col;
};

class Driver {
 public:
  int (*init)(unsigned flags);
  int (*get_error_name)(int status, const char** name);
  int (*get_device)(int* device, int ordinal);
  int (*get_device_attribute)(int* value, int attribute, int device);
  int (*retain_primary_context)(void** context, int device);
  int (*get_current_context)(void** context);
  int (*get_context_device)(int* device);
  int (*push_context)(void* context);
  int (*pop_context)(void** context);
  int (*exchange_capture_mode)(int* mode);
  int (*load_library)(void** library, const void* image, void* jit_options, void** jit_values, unsigned jit_count,
                      void* options, void** values, unsigned count);
  int (*get_kernel)(void** kernel, void* library, const char* name);
  int (*get_kernel_attribute)(int* value, int attribute, void* kernel, int device);
  int (*set_kernel_attribute)(int attribute, int value, void* kernel, int device);
  int (*get_function)(void** function, void* kernel);
  int (*get_occupancy)(int* blocks, void* function, int threads, size_t shared_bytes);
  int (*launch)(const LaunchConfig* config, void* kernel, void** arguments, void** extra);
  MapEncoders encoders;

  static const Driver& get() {
    static const Driver instance;
    return instance;
  }

  // A failure here is the device's or the driver's, not the program's: a RuntimeError, as torch raises.
  void check(int status, const char* action) const {
    if (status == 0) return;
    const char* name = nullptr;
    get_error_name(status, &name);
    throw std::runtime_error(text("CUDA error ", name ? name : "", " (", status, ") when ", action));
  }

  // The multiprocessors of the green context that `stream` belongs to; 0 if it has the whole device.
  int green_processors(void* stream) const {
    void* green = nullptr;
    if (!get_green_context_ || get_green_context_(stream, &green) != 0 || !green) return 0;
    Resource resource{};
    return get_green_resource_(green, &resource, kProcessorResource) == 0 ? int(resource.processors) : 0;
  }

 private:
  Driver() : library_(dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL)) {
    if (!library_) refuse(text("cannot load the CUDA driver: ", dlerror()), py::none(), "install NVIDIA's driver");
    find(init, "cuInit");
    find(get_error_name, "cuGetErrorName");
    find(get_device, "cuDeviceGet");
    find(get_device_attribute, "cuDeviceGetAttribute");
    find(retain_primary_context, "cuDevicePrimaryCtxRetain");
    find(get_current_context, "cuCtxGetCurrent");
    find(get_context_device, "cuCtxGetDevice");
    find(push_context, "cuCtxPushCurrent_v2");
    find(pop_context, "cuCtxPopCurrent_v2");
    find(exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
    find(load_library, "cuLibraryLoadData");
    find(get_kernel, "cuLibraryGetKernel");
    find(get_kernel_attribute, "cuKernelGetAttribute");
    find(set_kernel_attribute, "cuKernelSetAttribute");
    find(get_function, "cuKernelGetFunction");
    find(get_occupancy, "cuOccupancyMaxActiveBlocksPerMultiprocessor");
    find(launch, "cuLaunchKernelEx");
    find(encoders.tiled, "cuTensorMapEncodeTiled");
    find_if_present(encoders.im2col, "cuTensorMapEncodeIm2col");
    find_if_present(get_green_context_, "cuStreamGetGreenCtx");
    find_if_present(get_green_resource_, "cuGreenCtxGetDevResource");
    check(init(0), "starting the driver");
  }

  template <class Function>
  void find_if_present(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library_, name));
  }

  template <class Function>
  void find(Function& function, const char* name) {
    find_if_present(function, name);
    if (!function) refuse(text("the CUDA driver has no ", name), py::none(), "install a driver for CUDA 12 or later");
  }

  void* library_;
  int (*get_green_context_)(void* stream, void** green);
  int (*get_green_resource_)(void* green, Resource* resource, int type);
};

struct Gpu {
  int device = 0, processors = 0, shared_limit = 0;
  void* primary_context = nullptr;

  explicit Gpu(int ordinal) {
    const Driver& driver = Driver::get();
    driver.check(driver.get_device(&device, ordinal), "finding the device");
    driver.check(driver.get_device_attribute(&processors, kMultiprocessorCount, device), "reading the device's size");
    driver.check(driver.get_device_attribute(&shared_limit, kMaxSharedMemoryPerBlockOptIn, device),
                 "reading the device's limits");
    driver.check(driver.retain_primary_context(&primary_context, device), "opening the device's context");
  }
};

// Keeps the thread's context if it is on `gpu`, as torch's own launches do: the default stream of a green context is
// not that of the primary one. Another device's may be current instead, or none at all, as on autograd's threads.
class ContextScope {
 public:
  explicit ContextScope(const Gpu& gpu) {
    const Driver& driver = Driver::get();
    void* current = nullptr;
    driver.check(driver.get_current_context(&current), "reading the current context");
    int device = current == gpu.primary_context ? gpu.device : -1;
    if (current && device < 0) driver.check(driver.get_context_device(&device), "reading the context's device");
    pushed_ = device != gpu.device;
    if (pushed_) driver.check(driver.push_context(gpu.primary_context), "entering the device's context");
  }
  ContextScope(const ContextScope&) = delete;

  ~ContextScope() {
    void* popped = nullptr;
    if (pushed_) Driver::get().pop_context(&popped);
  }

 private:
  bool pushed_;
};

// Keeps the loading of code from invalidating a graph capture that is under way.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { Driver::get().check(Driver::get().exchange_capture_mode(&mode_), "relaxing graph capture"); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope() { Driver::get().exchange_capture_mode(&mode_); }

 private:
  int mode_ = kRelaxedCapture;
};

}  // namespace tile::cuda
