// What happened, as lines of "KIND DETAIL" that blocks.py reads, and what went wrong.
#include <cstdio>
#include <utility>

#include "null_gpu.h"

namespace null_gpu {
namespace {

bool is_logging = false;
auto& lines = *new std::string;  // state is never destroyed, because torch still calls while the process exits
thread_local cudaError_t last_error = cudaSuccess;

}  // namespace

std::unique_lock<std::recursive_mutex> lock() {
  static auto& mutex = *new std::recursive_mutex;
  return std::unique_lock(mutex);
}

void log(const char* kind, const std::string& detail) {
  auto held = lock();
  if (is_logging) lines.append(kind).append(" ").append(detail).append("\n");
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t refuse(cudaError_t error, const std::string& why) {
  std::fprintf(stderr, "the null GPU refuses %s\n", why.c_str());
  log("violation", why);
  return fail(error);
}

extern "C" {

void null_gpu_start_log() {
  auto held = lock();
  lines.clear();
  is_logging = true;
}

const char* null_gpu_stop_log() {
  auto held = lock();
  is_logging = false;
  return lines.c_str();
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "refused by the null GPU";
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

cudaError_t cuGetErrorString(cudaError_t error, const char** text) {
  *text = cudaGetErrorString(error);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace null_gpu
