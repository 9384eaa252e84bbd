// Which card this is. library.py passes the settings in the environment.
#include <cstdio>
#include <cstdlib>

#include "null_gpu.h"

namespace null_gpu {
namespace {

constexpr int kCudaVersion = 13000;
thread_local int selected_device = 0;

double setting(const char* name) { return std::atof(std::getenv(name)); }

struct Traits {
  int multiprocessors, shared_kib, threads_per_multiprocessor;
};

Traits traits() {
  switch (architecture()) {
    case 75:
      return {40, 64, 1024};  // T4
    case 80:
      return {108, 163, 2048};  // A100
    case 86:
      return {82, 99, 1536};  // RTX 3090
    case 89:
      return {128, 99, 1536};  // RTX 4090
    case 90:
      return {132, 227, 2048};  // H100
    case 100:
      return {148, 227, 2048};  // B200
    case 120:
      return {170, 99, 1536};  // RTX 5090
    default:
      return {32, 48, 1024};
  }
}

cudaError_t answer(int* target, int value) {
  *target = value;
  return cudaSuccess;
}

}  // namespace

int current_device() { return selected_device; }

int architecture() {
  static const int sm = setting("NULL_GPU_SM");
  return sm;
}

size_t memory_size() { return setting("NULL_GPU_GIB") * (1 << 30); }

int attribute(cudaDeviceAttr which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
      return architecture() / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return architecture() % 10;
    case cudaDevAttrMultiProcessorCount:
      return traits().multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return traits().threads_per_multiprocessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor:
      return 16;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return traits().shared_kib << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return (traits().shared_kib + (architecture() >= 80)) << 10;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
      return 65536;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY:
      return 1024;
    case cudaDevAttrMaxBlockDimZ:
      return 64;
    case cudaDevAttrMaxGridDimX:
      return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      return 65535;
    case cudaDevAttrL2CacheSize:
      return 50 << 20;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate:
      return 1'700'000;
    case cudaDevAttrGlobalMemoryBusWidth:
      return 5120;
    default:
      return 1;  // the rest are mostly features
  }
}

extern "C" {

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card) {
  *card = {};
  std::snprintf(card->name, sizeof card->name, "Null GPU sm_%d", architecture());
  card->totalGlobalMem = memory_size();
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  for (int axis = 0; axis < 3; ++axis) {
    card->maxThreadsDim[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxBlockDimX + axis));
    card->maxGridSize[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxGridDimX + axis));
  }
  card->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  card->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which) { return answer(value, attribute(which)); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, setting("NULL_GPU_COUNT")); }
cudaError_t cudaGetDevice(int* device) { return answer(device, selected_device); }
cudaError_t cudaSetDevice(int device) { return answer(&selected_device, device); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, kCudaVersion); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, kCudaVersion); }

cudaError_t cuDeviceGetAttribute(int* value, cudaDeviceAttr which) { return answer(value, attribute(which)); }
cudaError_t cuDeviceGetCount(int* count) { return cudaGetDeviceCount(count); }
cudaError_t cuDeviceGet(int* device, int ordinal) { return answer(device, ordinal); }
cudaError_t cuCtxGetDevice(int* device) { return answer(device, selected_device); }
cudaError_t cuDriverGetVersion(int* version) { return answer(version, kCudaVersion); }

cudaError_t cuCtxGetCurrent(void** context) {
  *context = &selected_device;  // anything but null
  return cudaSuccess;
}

cudaError_t cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, true);
}

}  // extern "C"
}  // namespace null_gpu
