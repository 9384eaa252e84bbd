// y: a few rows of outputs stay in registers while each input adds its live coefficients to them.
#pragma once

#include "basis.h"
#include "tile.h"

namespace colofast {
namespace {

template <int ORDER>
class Forward {
 public:
  static void compute(const Layer& layer, const Knots& knots, float* y, int threads) {
    // More tasks for idle threads come from the outputs first: a cut in the rows packs the same weights twice.
    const int64_t row_blocks = ceil_div(layer.rows, kMaxRows);
    const int64_t output_blocks = larger(ceil_div(layer.outputs, kMaxOutputs), ceil_div(threads, row_blocks));
    const Split outputs = Split::into(layer.outputs, output_blocks, kTileOutputs);
    const Split rows = Split::into(layer.rows, larger(row_blocks, ceil_div(threads, outputs.count())), kLanes);
    run_tasks<Forward>(rows.count() * outputs.count(), threads, layer, knots, y, rows, outputs);
  }

  Forward(const Layer& layer, const Knots& knots, float* y, Split rows, Split outputs)
      : layer_(layer),
        knots_(knots),
        y_(y),
        rows_(rows),
        outputs_(outputs),
        tile_(layer, TileOf::kCoefficients),
        table_(rows.step / kLanes * kTileInputs),
        sums_(rows.step * outputs.step / kLanes) {}

  void run(int64_t task) {
    const Range rows = rows_[task % rows_.count()], outputs = outputs_[task / rows_.count()];
    std::memset(sums_, 0, rows_.step * ceil_div(outputs.size, kLanes) * sizeof(Vec));
    for_pieces({0, layer_.inputs}, kTileInputs, [&](Range inputs, int64_t) {
      tabulate<ORDER, ORDER + 1>(layer_, knots_, rows, inputs, table_, kTileInputs);
      for_pieces(outputs, kTileOutputs, [&](Range block, int64_t index) {
        tile_.pack(inputs, block);
        for_pieces({0, inputs.size}, tile_.inputs_per_sweep(inputs.size), [&](Range some, int64_t) {
          with_constant<kTileVectors>(ceil_div(block.size, kLanes),
                                      [&](auto vectors) { sweep<vectors>(rows.size, some, sums_of(index)); });
        });
      });
    });
    for_pieces(outputs, kTileOutputs, [&](Range block, int64_t index) {
      const Vec* sum = sums_of(index);
      for (int64_t row = 0; row < rows.size; ++row) {
        float* y = y_ + (rows.start + row) * layer_.outputs + block.start;
        for (int64_t done = 0; done < block.size; done += kLanes) store(y + done, *sum++, block.size - done);
      }
    });
  }

 private:
  // A task's sums stay in L2. Its rows share the cost of packing weights, and its outputs that of the bases.
  static constexpr int64_t kMaxRows = 512, kMaxOutputs = 320;
  static constexpr int kRowsInRegisters = kRegisters / 2 / kTileVectors;

  Vec* sums_of(int64_t block) const { return sums_ + block * rows_.step * kTileVectors; }

  template <int VECTORS>
  __attribute__((noinline)) void sweep(int64_t rows, Range inputs, Vec* sums) const {
    const int64_t input_stride = tile_.rows_per_input * VECTORS;
    for (int64_t row = 0; row < rows; row += kRowsInRegisters, sums += kRowsInRegisters * VECTORS) {
      const Values<ORDER>* values = table_ + row / kLanes * kTileInputs + inputs.start;
      const int64_t lane = row % kLanes;
      const Vec* weights = tile_.rows(inputs.start);
      Vec sum[kRowsInRegisters][VECTORS] = {};
      for (int64_t input = 0; input < inputs.size; ++input, ++values, weights += input_stride) {
        const Vec* base = weights + input_stride - VECTORS;
        UNROLL for (int r = 0; r < kRowsInRegisters; ++r) {
          const Vec* live = weights + int64_t(values->first[lane + r]) * VECTORS;
          UNROLL for (int v = 0; v < VECTORS; ++v) sum[r][v] += values->base[lane + r] * base[v];
          UNROLL for (int n = 0; n <= ORDER; ++n) {
            UNROLL for (int v = 0; v < VECTORS; ++v) sum[r][v] += values->spline[n][lane + r] * live[n * VECTORS + v];
          }
        }
      }
      UNROLL for (int r = 0; r < kRowsInRegisters; ++r) {
        UNROLL for (int v = 0; v < VECTORS; ++v) sums[r * VECTORS + v] += sum[r][v];
      }
    }
  }

  const Layer& layer_;
  const Knots& knots_;
  float* y_;
  const Split rows_, outputs_;
  Tile tile_;
  Buffer<Values<ORDER>> table_;  // (row group, input)
  Buffer<Vec> sums_;             // (output block, row, vector)
};

}  // namespace
}  // namespace colofast
