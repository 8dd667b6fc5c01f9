// A CUDA driver that prints what it is asked. It is built against NVIDIA's cuda.h, so that the launcher's own copies
// of the symbol names, structures and enumerations are held to the real ones.
#include <cuda.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <string>
#include <vector>

namespace {

thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
int launch_status = CUDA_SUCCESS;

// Device d has the primary context 100 + d, and the green context 200 + d with 8 multiprocessors and the stream 240.
std::map<std::string, int> shared_allowances;

const char* name_of(void* kernel) { return static_cast<const char*>(kernel); }
int& allowance(void* kernel) { return shared_allowances.try_emplace(name_of(kernel), 48 << 10).first->second; }

long context() { return contexts.empty() ? 0 : reinterpret_cast<long>(contexts.back()); }

template <class T>
void print_list(const char* name, const T* values, unsigned count) {
  printf(" %s=", name);
  for (unsigned i = 0; i < count; ++i) printf("%s%llu", i ? "," : "", (unsigned long long)values[i]);
}

}  // namespace

extern "C" {

long mock_context() { return context(); }
void mock_fail_launches() { launch_status = CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** name) { return *name = "OUT_OF_RESOURCES", CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* current) { return *current = CUcontext(context()), CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = context() % 100, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext pushed) { return contexts.push_back(pushed), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* popped) { return *popped = contexts.back(), contexts.pop_back(), CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* made, CUdevice device) {
  return *made = CUcontext(100L + device), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return *value = 132, CUDA_SUCCESS;
  *value = 101376;
  return attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned, CUlibraryOption*,
                           void**, unsigned) {
  printf("load %s context=%ld relaxed=%d\n", static_cast<const char*>(image), context(),
         capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
  return *library = CUlibrary(1), CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary, const char* name) {
  return *kernel = reinterpret_cast<CUkernel>(strdup(name)), CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel) {
  if (!context() || capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_INVALID_CONTEXT;
  return *function = CUfunction(1), CUDA_SUCCESS;
}

CUresult cuKernelGetAttribute(int* value, CUfunction_attribute attribute, CUkernel kernel, CUdevice device) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || device != 1) return CUDA_ERROR_INVALID_VALUE;
  return *value = allowance(kernel), CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice device) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || device != 1) return CUDA_ERROR_INVALID_VALUE;
  printf("reserve %d\n", value);
  return allowance(kernel) = value, CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t shared_bytes) {
  return *blocks = 150000 / shared_bytes, CUDA_SUCCESS;
}

CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx* green) {
  const bool is_green = stream ? stream == CUstream(240) : context() >= 200;
  return *green = CUgreenCtx(long(is_green)), CUDA_SUCCESS;
}

CUresult cuGreenCtxGetDevResource(CUgreenCtx, CUdevResource* resource, CUdevResourceType type) {
  *resource = {};
  resource->sm.smCount = 8;
  return type == CU_DEV_RESOURCE_TYPE_SM ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType dtype, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!context()) return CUDA_ERROR_INVALID_CONTEXT;
  if (reinterpret_cast<uintptr_t>(map) % alignof(CUtensorMap) || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      promotion != CU_TENSOR_MAP_L2_PROMOTION_L2_128B || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE ||
      dtype != CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 || swizzle != CU_TENSOR_MAP_SWIZZLE_128B)
    return CUDA_ERROR_INVALID_VALUE;
  printf("encode");
  print_list("sizes", sizes, rank);
  print_list("strides", strides, rank - 1);
  print_list("box", box, rank);
  print_list("steps", steps, rank);
  printf("\n");
  map->opaque[15] = *static_cast<uint16_t*>(address);
  return CUDA_SUCCESS;
}

// The arguments are a tensor map, a pointer to an int, an int and a float.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  if (launch_status || extra) return CUresult(launch_status);
  if (int(config->sharedMemBytes) > allowance(function)) return CUDA_ERROR_INVALID_VALUE;
  const bool overlaps = config->numAttrs == 1 &&
                        config->attrs[0].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                        config->attrs[0].value.programmaticStreamSerializationAllowed == 1;
  printf("launch %s grid=%u,%u,%u block=%u,%u,%u shared=%u stream=%ld context=%ld overlaps=%d map=%#llx scale=%g\n",
         name_of(function), config->gridDimX, config->gridDimY, config->gridDimZ,
         config->blockDimX, config->blockDimY, config->blockDimZ, config->sharedMemBytes,
         reinterpret_cast<long>(config->hStream), context(), overlaps,
         (unsigned long long)static_cast<CUtensorMap*>(arguments[0])->opaque[15], *static_cast<float*>(arguments[3]));
  **static_cast<int**>(arguments[1]) = *static_cast<int*>(arguments[2]);
  return CUDA_SUCCESS;
}
}
