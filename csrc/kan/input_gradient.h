// dx: the slope of each edge, from the differences of its live coefficients, against dy.
#pragma once

#include "basis.h"
#include "tile.h"

namespace colofast {
namespace {

template <int ORDER>
class InputGradient {
 public:
  static void compute(const Layer& layer, const Knots& knots, const float* dy, float* dx, int threads) {
    const Split inputs{layer.inputs, kInputs};
    const int64_t row_blocks = larger(ceil_div(layer.rows, kMaxRows), ceil_div(threads, inputs.count()));
    const Split rows = Split::into(layer.rows, row_blocks, kLanes);
    run_tasks<InputGradient>(rows.count() * inputs.count(), threads, layer, knots, dy, dx, rows, inputs);
  }

  InputGradient(const Layer& layer, const Knots& knots, const float* dy, float* dx, Split rows, Split inputs)
      : layer_(layer),
        knots_(knots),
        dy_(dy),
        dx_(dx),
        rows_(rows),
        inputs_(inputs),
        tile_(layer, TileOf::kDifferences),
        table_(rows.step / kLanes * kInputs),
        sums_(rows.step / kLanes * kInputs),
        packed_dy_(rows.step * kTileVectors) {}

  void run(int64_t task) {
    const Range rows = rows_[task / inputs_.count()], inputs = inputs_[task % inputs_.count()];
    const int64_t groups = ceil_div(rows.size, kLanes);
    tabulate<ORDER, ORDER>(layer_, knots_, rows, inputs, table_, kInputs);
    std::memset(sums_, 0, groups * kInputs * sizeof(Vec));
    for_pieces({0, layer_.outputs}, kTileOutputs, [&](Range block, int64_t) {
      pack_dy(layer_, dy_, rows, block, packed_dy_);
      for_pieces(inputs, kTileInputs, [&](Range packed, int64_t) {
        tile_.pack(packed, block);
        for_pieces({0, packed.size}, tile_.inputs_per_sweep(packed.size), [&](Range some, int64_t) {
          with_constant<kTileVectors>(ceil_div(block.size, kLanes),
                                      [&](auto vectors) { sweep<vectors>(groups, some, packed.start - inputs.start); });
        });
      });
    });
    for_pieces(rows, kLanes, [&](Range group, int64_t index) {
      float* dx = dx_ + group.start * layer_.inputs + inputs.start;
      store_columns(dx, layer_.inputs, group.size, inputs.size, sums_ + index * kInputs);
    });
  }

 private:
  // A task's slopes stay in L2. Its rows share the cost of packing weights, and its inputs that of packing dy.
  static constexpr int64_t kMaxRows = 512, kInputs = 2 * kTileInputs;

  // `inputs` count from the tile's first input, which is input `offset` of the task.
  template <int VECTORS>
  __attribute__((noinline)) void sweep(int64_t groups, Range inputs, int64_t offset) const {
    for (int64_t group = 0; group < groups; ++group) {
      for (int64_t input = inputs.start; input < inputs.start + inputs.size; ++input) {
        const int64_t cell = group * kInputs + offset + input;
        const Slopes<ORDER>& slopes = table_[cell];
        const Vec *weights = tile_.rows(input), *base = tile_.rows(input + 1) - VECTORS;
        const Vec* dy = packed_dy_ + group * kLanes * VECTORS;
        asm volatile("" : "+r"(dy));  // or the compiler hoists the whole group of dy out of this loop, onto the stack
        sums_[cell] += lane_sums([&](int lane) __attribute__((always_inline)) {
          const Vec* live = weights + int64_t(slopes.first[lane]) * VECTORS;
          Vec sum{};
          UNROLL for (int v = 0; v < VECTORS; ++v) {
            Vec slope = slopes.base[lane] * base[v];
            UNROLL for (int n = 0; n < ORDER; ++n) slope += slopes.spline[n][lane] * live[n * VECTORS + v];
            sum = v ? sum + slope * dy[lane * VECTORS + v] : slope * dy[lane * VECTORS];
          }
          return sum;
        });
      }
    }
  }

  const Layer& layer_;
  const Knots& knots_;
  const float* dy_;
  float* dx_;
  const Split rows_, inputs_;
  Tile tile_;
  Buffer<Slopes<ORDER>> table_;  // (row group, input)
  Buffer<Vec> sums_;             // (row group, input)
  Buffer<Vec> packed_dy_;        // (row, vector)
};

}  // namespace
}  // namespace colofast
