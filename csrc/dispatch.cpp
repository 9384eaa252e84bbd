#include "kan.h"

namespace colofast {

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels;

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) supported.push_back(&avx512_kernels);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) supported.push_back(&avx2_kernels);
#endif
  supported.push_back(&portable_kernels);
  return supported;
}

}  // namespace colofast
