// Launches: torch's through the runtime, and Triton's through the driver.
#include <dlfcn.h>

#include <unordered_map>

#include "null_gpu.h"

namespace null_gpu {
namespace {

auto& names = *new std::unordered_map<const void*, const char*>;  // of the runtime's kernels, by their host stubs
thread_local cudaLaunchConfig_t pushed;                           // between the two halves of a <<<...>>> call

struct DriverLaunch {  // the start of CUlaunchConfig
  dim3 grid, block;
  unsigned shared_bytes;
  cudaStream_t stream;
};

bool within(size_t value, cudaDeviceAttr limit) { return value <= size_t(attribute(limit)); }

cudaError_t launch(const std::string& name, dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  bool fits = grid.x && grid.y && grid.z && within(grid.x, cudaDevAttrMaxGridDimX) &&
              within(grid.y, cudaDevAttrMaxGridDimY) && within(grid.z, cudaDevAttrMaxGridDimZ) &&
              within(block.x * block.y * block.z, cudaDevAttrMaxThreadsPerBlock) &&
              within(shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  if (!fits) return refuse(cudaErrorInvalidConfiguration, "a launch of " + name + " past the card's limits");
  return enqueue(stream, "kernel", name);
}

cudaError_t succeed() { return cudaSuccess; }

}  // namespace

extern "C" {

// The runtime

void** __cudaRegisterFatBinary() {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const char* stub, char*, const char* name) {
  auto held = lock();
  names[stub] = name;
}

cudaError_t __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed = {grid, block, shared_bytes, stream};
  return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pushed.gridDim;
  *block = pushed.blockDim;
  *shared_bytes = pushed.dynamicSmemBytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void**, size_t shared_bytes,
                             cudaStream_t stream) {
  auto held = lock();
  auto found = names.find(stub);
  return launch(found == names.end() ? "unnamed" : found->second, grid, block, shared_bytes, stream);
}

cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void**, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(stub, grid, block, nullptr, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub) {
  return cudaLaunchKernel(stub, config->gridDim, config->blockDim, nullptr, config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  attributes->maxDynamicSharedSizeBytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = architecture();
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(succeed);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// The driver. A function's handle is its name.

cudaError_t cuModuleLoadData(void** module) {
  *module = &names;  // anything but null
  return cudaSuccess;
}

cudaError_t cuModuleGetFunction(std::string** function, void*, const char* name) {
  *function = new std::string(name);
  log("load", name);
  return cudaSuccess;
}

cudaError_t cuFuncGetAttribute(int* value, int which) {
  constexpr int kMaxThreadsPerBlock = 0, kRegisters = 4;  // of CUfunction_attribute
  *value = which == kMaxThreadsPerBlock ? attribute(cudaDevAttrMaxThreadsPerBlock) : which == kRegisters ? 32 : 0;
  return cudaSuccess;
}

cudaError_t cuLaunchKernelEx(const DriverLaunch* config, const std::string* function) {
  return launch("triton:" + *function, config->grid, config->block, config->shared_bytes, config->stream);
}

// For the kernels that torch compiles at run time.
cudaError_t cuLaunchKernel(const std::string* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                           unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                           cudaStream_t stream) {
  return launch(*function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream);
}

}  // extern "C"
}  // namespace null_gpu
