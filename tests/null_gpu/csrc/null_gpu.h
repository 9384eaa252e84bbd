// A GPU that runs nothing. Preloaded in place of the CUDA driver, the runtime, cuBLAS and cuDNN, it lets torch's and
// Triton's real host code run. Work is checked, logged and dropped.
//
// An entry point declares its arguments only as far as the last one that it reads, so CUDA's prototypes are left out.
// The driver's error codes and attribute numbers are the runtime's.
#pragma once

#include <driver_types.h>

#include <mutex>
#include <string>

namespace null_gpu {

// One lock guards all state: autograd calls from threads of its own.
std::unique_lock<std::recursive_mutex> lock();

// card.cpp
int current_device();
int architecture();  // 86 for sm_86
size_t memory_size();
int attribute(cudaDeviceAttr which);

// log.cpp
void log(const char* kind, const std::string& detail);
cudaError_t fail(cudaError_t error);
cudaError_t refuse(cudaError_t error, const std::string& why);  // for what a correct program never does

// streams.cpp
cudaError_t enqueue(cudaStream_t stream, const char* kind, const std::string& name);
cudaError_t synchronize(cudaStream_t stream, const char* name);
cudaError_t forbid_during_capture(const char* name);
cudaError_t forbid_on_captured(cudaStream_t stream, const char* name);

}  // namespace null_gpu
