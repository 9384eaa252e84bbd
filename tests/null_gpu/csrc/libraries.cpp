// cuBLAS, and cuDNN's convolutions through its older interface. A call counts as one kernel and needs no workspace.
#include <cstring>

#include "null_gpu.h"

namespace null_gpu {
namespace {

struct Handle {
  cudaStream_t stream = nullptr;
};

struct Algorithm {  // cudnnConvolutionFwdAlgoPerf_t, and the two backward ones
  int algorithm = 1, status = 0;
  float milliseconds = 1;
  size_t workspace = 0;
  int is_deterministic = 1, math_type = 1, reserved[3] = {};
};

constexpr size_t kHeuristicBytes = 96;  // sizeof(cublasLtMatmulHeuristicResult_t)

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

#define CONVOLUTION(pass)                                                                                              \
  KERNEL(cudnnConvolution##pass)                                                                                       \
  int cudnnGetConvolution##pass##Algorithm_v7(Handle*, void*, void*, void*, void*, int, int* count, Algorithm* best) { \
    *count = 1;                                                                                                        \
    *best = {};                                                                                                        \
    return 0;                                                                                                          \
  }                                                                                                                    \
  int cudnnGetConvolution##pass##WorkspaceSize(Handle*, void*, void*, void*, void*, int, size_t* workspace) {          \
    *workspace = 0;                                                                                                    \
    return 0;                                                                                                          \
  }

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
CONVOLUTION(Forward);
CONVOLUTION(BackwardData);
CONVOLUTION(BackwardFilter);

}  // extern "C"
}  // namespace null_gpu
