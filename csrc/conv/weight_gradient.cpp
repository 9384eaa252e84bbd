// The gradient of a convolution's weights. For each point it is a product of the transformed dy and x over the tiles.
// A task sums one block of weights over one part of the tiles, and the parts are added up afterwards, without atomics.
#include "product.h"
#include "tiles.h"

namespace colofast {
namespace {

template <class Y, class X>
class WeightGradient {
  static constexpr int kPoints = Y::filter.rows * X::filter.rows, kTaps = Y::filter.columns * X::filter.columns;
  static constexpr int64_t kBlock = kPoints > 6 ? 128 : kPoints > 1 ? 256 : 512;  // channels, in and out
  static constexpr int64_t kTiles = kPoints > 6 ? 64 : 128, kMinTasks = 16;

  struct Plan {
    Tiling tiling;
    Split parts, inputs, outputs;
    float *first, *others;  // the first part's sums are made in place

    int64_t weights() const { return outputs.total * kTaps * inputs.total; }
    float* sums(int64_t part) const { return part ? others + (part - 1) * weights() : first; }
  };

 public:
  static void compute(const ConvWeightGradient& job, int threads) {
    const Tiling tiling = Tiling::of<Y, X>(job.dy);
    const auto blocks = [](int64_t channels) { return Split::into(channels, ceil_div(channels, kBlock), kPanel); };
    const Split inputs = blocks(job.x.size[3]), outputs = blocks(job.dy.size[3]);
    // The parts depend on the shape alone, so the order of the sums is the same for any number of threads.
    const int64_t count = inputs.count() * outputs.count();
    const Split parts = Split::into(tiling.count(), ceil_div(kMinTasks, count), 4 * kTiles);
    Plan plan{tiling, parts, inputs, outputs, job.dweight.data, nullptr};
    const Buffer<float> others((parts.count() - 1) * plan.weights());
    plan.others = others;
    threads = useful_threads(double(tiling.count()) * plan.weights() / kLanes / 8, threads);
    run_tasks<WeightGradient>(count * parts.count(), threads, job, plan);

    const Split weights{plan.weights(), 1 << 14};
    for_tasks(parts.count() > 1 ? weights.count() : 0, threads, [&](int64_t task) {
      const Range some = weights[task];
      for (int64_t part = 1; part < parts.count(); ++part) {
        const float* sums = plan.sums(part);
        for (int64_t n = some.start; n < some.start + some.size; ++n) plan.first[n] += sums[n];
      }
    });
  }

  WeightGradient(const ConvWeightGradient& job, const Plan& plan)
      : job_(job),
        plan_(plan),
        x_(kPoints, smaller(kTiles, plan.tiling.count()), plan.inputs.step),
        dy_(kPoints, smaller(kTiles, plan.tiling.count()), plan.outputs.step),
        sums_(kPoints, smaller(plan.outputs.step, plan.outputs.total), plan.inputs.step) {}

  void run(int64_t task) {
    const int64_t block = task / plan_.inputs.count(), part = block / plan_.outputs.count();
    const Range inputs = plan_.inputs[task % plan_.inputs.count()];
    const Range outputs = plan_.outputs[block % plan_.outputs.count()];
    for_pieces(plan_.parts[part], kTiles, [&](Range tiles, int64_t index) {
      x_.transform<Y::data, X::data>(job_.x, job_.norm, plan_.tiling, tiles, inputs);
      dy_.transform<Adjoint<Y>::result, Adjoint<X>::result>(job_.dy, Norm{}, plan_.tiling, tiles, outputs);
      for (int point = 0; point < kPoints; ++point) {
        for_pieces({0, inputs.size}, kPanel, [&](Range columns, int64_t) {
          multiply({dy_.at(point), 1, dy_.tile_stride, x_.at(point) + columns.start, x_.tile_stride,
                    sums_.at(point) + columns.start, sums_.tile_stride, tiles.size, index > 0},
                   outputs.size, columns.size);
        });
      }
    });
    const int64_t channels = plan_.inputs.total;
    for (int64_t output = 0; output < outputs.size; ++output) {
      float* taps = plan_.sums(part) + (outputs.start + output) * kTaps * channels + inputs.start;
      for (int64_t input = 0; input < inputs.size; input += kLanes) {
        apply<Adjoint<Y>::filter, Adjoint<X>::filter>(
            [&](int i, int j) INLINED { return load(sums_.at(i * X::filter.rows + j, output) + input); },
            [&](int i, int j, Vec value)
                INLINED { store(taps + (i * X::filter.columns + j) * channels + input, value, inputs.size - input); });
      }
    }
  }

 private:
  const ConvWeightGradient& job_;
  const Plan& plan_;
  Points x_, dy_;
  Points sums_;  // its "tiles" are the outputs
};

}  // namespace

template <InstructionSet SET>
void Kernels<SET>::run(const ConvWeightGradient& job, int threads) {
  with_axes(job.x.size[1], job.dweight.size[1], job.dweight.size[2], job.resampling,
            [&](auto y, auto x) { WeightGradient<decltype(y), decltype(x)>::compute(job, threads); });
}

template struct Kernels<InstructionSet::INSTRUCTION_SET>;

}  // namespace colofast
