// cuBLAS, and cuDNN's convolutions. A call counts as one kernel and needs no workspace.
#include <cstdint>
#include <cstring>

#include "null_gpu.h"

namespace null_gpu {
namespace {

struct Handle {
  cudaStream_t stream = nullptr;
};

constexpr size_t kHeuristicBytes = 96;  // sizeof(cublasLtMatmulHeuristicResult_t)
constexpr int kInt64 = 3;               // CUDNN_TYPE_INT64
constexpr int kEngines = 202;           // CUDNN_ATTR_ENGINEHEUR_RESULTS

int create(Handle** handle) {
  *handle = new Handle;
  return 0;
}

int set_stream(Handle* handle, cudaStream_t stream) {
  handle->stream = stream;
  return 0;
}

}  // namespace

#define KERNEL(name) \
  int name(Handle* handle) { return enqueue(handle->stream, "kernel", #name); }

extern "C" {

int cublasCreate_v2(Handle** handle) { return create(handle); }
int cublasLtCreate(Handle** handle) { return create(handle); }
int cudnnCreate(Handle** handle) { return create(handle); }
int cublasSetStream_v2(Handle* handle, cudaStream_t stream) { return set_stream(handle, stream); }
int cudnnSetStream(Handle* handle, cudaStream_t stream) { return set_stream(handle, stream); }

int cublasGetPointerMode_v2(Handle*, int* mode) {
  *mode = 0;  // scalars are on the host
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(Handle*, void*, void*, void*, void*, void*, void*, int, void* best, int* count) {
  std::memset(best, 0, kHeuristicBytes);
  *count = 1;
  return 0;
}

int cublasLtMatmul(Handle*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   size_t, cudaStream_t stream) {
  return enqueue(stream, "kernel", "cublasLtMatmul");
}

KERNEL(cublasGemmEx);
KERNEL(cublasGemmStridedBatchedEx);
KERNEL(cublasSgemm_v2);
KERNEL(cublasSgemmEx);
KERNEL(cublasSgemmStridedBatched);
KERNEL(cublasSgemv_v2);
KERNEL(cublasDgemm_v2);
KERNEL(cublasDgemmStridedBatched);
KERNEL(cudnnBatchNormalizationForwardInference);
KERNEL(cudnnBackendExecute);

int cudnnBackendCreateDescriptor(int, const void** descriptor) {
  *descriptor = &kEngines;  // anything but null
  return 0;
}

int cudnnBackendSetAttribute() { return 0; }
int cudnnBackendFinalize() { return 0; }
int cudnnBackendDestroyDescriptor() { return 0; }

// There is one engine. Its numbers are zero, and its lists are empty.
int cudnnBackendGetAttribute(void*, int name, int type, int64_t room, int64_t* count, int64_t* numbers) {
  if (count) *count = name == kEngines || type == kInt64;
  if (type == kInt64 && room > 0) *numbers = 0;
  return 0;
}

}  // extern "C"
}  // namespace null_gpu
