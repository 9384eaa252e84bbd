// Huge pages for large, fresh arrays.
#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace colofast {
namespace {

// A large allocation is mapped anew each time, and touching it in 4 KiB pages can take longer than the kernel that
// fills it: 39 ms against 5 for 168 MB on a Zen 5. This is advice, as NumPy gives it; where it fails nothing changes.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (uintptr_t(bytes) < 2 * kHugePage) return;
  const uintptr_t start = (uintptr_t(data) + kHugePage - 1) & -kHugePage, end = (uintptr_t(data) + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
#endif
}

}  // namespace
}  // namespace colofast
