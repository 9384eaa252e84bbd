// Scratch memory, ranges and threads. The threads are OpenMP's, which on Linux are the ones that torch already runs.
#pragma once

#include <atomic>
#include <new>

#include "kernels.h"
#include "pages.h"
#include "simd.h"

namespace colofast {
namespace {

// An uninitialised array that starts on a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size) : data_(static_cast<T*>(operator new(size * sizeof(T), kAlignment))) {
    prefer_huge_pages(data_, size * sizeof(T));
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { operator delete(data_, kAlignment); }
  operator T*() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  T* data_;
};

// A stride of at least `floats` that is an odd number of cache lines, so that its rows spread over the cache's sets.
constexpr int64_t spread(int64_t floats) { return (ceil_div(floats, kLine) | 1) * kLine; }

struct Range {
  int64_t start, size;
};

// Cuts `total` items into pieces of `step`, the last perhaps shorter.
struct Split {
  int64_t total, step;

  // About `pieces` pieces of nearly equal size, a multiple of `unit`.
  static Split into(int64_t total, int64_t pieces, int64_t unit) {
    return {total, round_up(ceil_div(total, pieces), unit)};
  }
  int64_t count() const { return ceil_div(total, step); }
  Range operator[](int64_t index) const { return {index * step, smaller(step, total - index * step)}; }
};

// Calls body(piece, index) on consecutive pieces of `range`, of `step` items each but for the last.
template <class Body>
INLINE void for_pieces(Range range, int64_t step, Body&& body) {
  for (int64_t done = 0, index = 0; done < range.size; done += step, ++index) {
    body(Range{range.start + done, smaller(step, range.size - done)}, index);
  }
}

// One thread where waking the others would cost more than it saves. Never some of them: OpenMP would end the rest.
// `work` counts vectors that are loaded or multiplied.
inline int useful_threads(double work, int threads) { return work < 8192 ? 1 : threads; }

// Each thread that finds work makes one Worker, which owns its scratch memory, and runs tasks on it until none is left.
template <class Worker, class... Arguments>
void run_tasks(int64_t tasks, int threads, const Arguments&... arguments) {
  std::atomic<int64_t> next{0};
  std::atomic<bool> out_of_memory{false};
  const auto work = [&] {
    if (int64_t task = next++; task < tasks) {
      Worker worker(arguments...);
      for (; task < tasks; task = next++) worker.run(task);
    }
  };
  if (tasks <= 1 || threads == 1) return work();
#pragma omp parallel num_threads(threads)
  try {
    work();
  } catch (const std::bad_alloc&) {  // no exception may leave a parallel region
    out_of_memory = true;
  }
  if (out_of_memory) throw std::bad_alloc();
}

// Calls body(task) for tasks that need no scratch memory.
template <class Body>
void for_tasks(int64_t tasks, int threads, const Body& body) {
  struct Worker {
    const Body& run;
    explicit Worker(const Body& body) : run(body) {}
  };
  run_tasks<Worker>(tasks, threads, body);
}

}  // namespace
}  // namespace colofast
