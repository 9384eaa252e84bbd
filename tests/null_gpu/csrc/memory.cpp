// Device memory is address space that nothing touches, so 80 GiB of it costs nothing.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "null_gpu.h"

namespace null_gpu {
namespace {

constexpr int kPinned = -1;

struct Allocation {
  size_t size;
  int device;  // or kPinned
};

auto& allocations = *new std::map<const char*, Allocation>;

const Allocation* find(const void* address) {
  auto after = allocations.upper_bound(static_cast<const char*>(address));
  if (after == allocations.begin()) return nullptr;
  auto& [start, allocation] = *std::prev(after);
  return address < start + allocation.size ? &allocation : nullptr;
}

cudaMemoryType memory_type(const void* address) {
  auto held = lock();
  auto* allocation = find(address);
  if (!allocation) return cudaMemoryTypeUnregistered;
  return allocation->device == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
}

size_t free_memory() {
  auto held = lock();
  size_t free = memory_size();
  for (auto& [start, allocation] : allocations) {
    if (allocation.device == current_device()) free -= allocation.size;
  }
  return free;
}

cudaError_t allocate(void** address, size_t size, int device) {
  auto held = lock();
  if (auto error = forbid_during_capture("an allocation")) return error;
  if (device != kPinned && size > free_memory()) return fail(cudaErrorMemoryAllocation);
  *address = nullptr;
  if (size == 0) return cudaSuccess;
  *address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  allocations[static_cast<char*>(*address)] = {size, device};
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) { return allocate(address, size, current_device()); }
cudaError_t cudaHostAlloc(void** address, size_t size) { return allocate(address, size, kPinned); }

cudaError_t cudaFree(char* address) {
  auto held = lock();
  if (!address) return cudaSuccess;
  if (auto error = forbid_during_capture("freeing memory")) return error;
  munmap(address, allocations.at(address).size);
  allocations.erase(address);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(char* address) { return cudaFree(address); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = free_memory();
  *total = memory_size();
  return cudaSuccess;
}

cudaError_t cudaGetSymbolAddress(void** address) {
  static char every_symbol[1 << 20];
  *address = every_symbol;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, void* address) {
  *attributes = {};
  attributes->type = memory_type(address);
  attributes->devicePointer = attributes->hostPointer = address;
  return cudaSuccess;
}

// Triton asks this of every tensor, and so refuses those on the CPU.
cudaError_t cuPointerGetAttribute(void** device_pointer, int, void* address) {
  *device_pointer = address;
  return memory_type(address) == cudaMemoryTypeUnregistered ? cudaErrorInvalidValue : cudaSuccess;
}

// Reads give zeros. A single byte is a flag and reads as true, so that checks such as `isfinite().all()` pass.
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  auto from = memory_type(source), to = memory_type(target);
  if (from == cudaMemoryTypeUnregistered || to == cudaMemoryTypeUnregistered) {
    if (auto error = forbid_on_captured(stream, "a copy of pageable memory")) return error;
  }
  if (from != cudaMemoryTypeDevice) return enqueue(stream, "copy", "to_device");
  if (to == cudaMemoryTypeDevice) return enqueue(stream, "kernel", "memcpy");
  std::memset(target, size == 1, size);
  return enqueue(stream, "copy", "to_host");
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  if (auto error = synchronize(nullptr, "cudaMemcpy")) return error;
  return cudaMemcpyAsync(target, source, size, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) { return enqueue(stream, "kernel", "memset"); }

}  // extern "C"
}  // namespace null_gpu
