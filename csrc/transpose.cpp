// Planar images to channels-last, several times faster than torch's strided copy.
#include "tasks.h"

namespace colofast {

template <InstructionSet SET>
void Kernels<SET>::run(const Transpose& job, int threads) {
  const View<3> x = job.x, y = job.y;
  const Split pixels{x.size[2], round_up(larger((1 << 14) / x.size[1], 64), kLine)};  // of y, about 64 KB
  threads = useful_threads(double(x.size[0]) * x.size[1] * x.size[2] / kLanes, threads);
  for_tasks(x.size[0] * pixels.count(), threads, [&](int64_t task) {
    const int64_t sample = task / pixels.count();
    const Range some = pixels[task % pixels.count()];
    for_pieces({0, x.size[1]}, kLanes, [&](Range channels, int64_t) {
      for_pieces(some, kLine, [&](Range line, int64_t) INLINED {
        Vec columns[kLine];
        load_columns(x.at(sample, channels.start, line.start), x.stride[1], channels.size, line.size, columns);
        float* target = y.at(sample, line.start, channels.start);
        for (int64_t n = 0; n < line.size; ++n) store(target + n * y.stride[1], columns[n], channels.size);
      });
    });
  });
}

template struct Kernels<InstructionSet::INSTRUCTION_SET>;

}  // namespace colofast
