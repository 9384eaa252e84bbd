// The weights' gradients, in two stages and without atomics. The first sorts each input's rows by knot interval, so
// that the gradients of the live coefficients stay in registers. The second adds up the parts and applies the scaler.
#pragma once

#include "basis.h"
#include "tile.h"

namespace colofast {
namespace {

// Gradients of the base weights and of the scaled coefficients, over each part of the rows.
class PartialGradients {
 public:
  PartialGradients(const Layer& layer, const WeightGradients& final, Split rows)
      : rows(rows),
        final_(final),
        edges_(layer.outputs * layer.inputs),
        part_size_(edges_ * (layer.bases + 1)),
        others_((rows.count() - 1) * part_size_) {}

  // The first part lives in the final gradients.
  float* base(int64_t part) const { return part ? others_ + (part - 1) * part_size_ : final_.base; }
  float* spline(int64_t part) const { return part ? base(part) + edges_ : final_.spline; }

  const Split rows;

 private:
  const WeightGradients final_;
  const int64_t edges_, part_size_;
  Buffer<float> others_;
};

// The second stage.
class SumOfParts {
 public:
  static constexpr int64_t kEdges = 2048;  // to a task

  SumOfParts(const Layer& layer, const PartialGradients& parts, float* d_scaler)
      : layer_(layer), parts_(parts), d_scaler_(d_scaler) {}

  void run(int64_t task) const {
    const Range edges = Split{layer_.outputs * layer_.inputs, kEdges}[task];
    const int64_t end = edges.start + edges.size, bases = layer_.bases;
    float *d_base = parts_.base(0), *d_spline = parts_.spline(0);
    for (int64_t part = 1; part < parts_.rows.count(); ++part) {
      const float *base = parts_.base(part), *spline = parts_.spline(part);
      for (int64_t n = edges.start; n < end; ++n) d_base[n] += base[n];
      for (int64_t n = edges.start * bases; n < end * bases; ++n) d_spline[n] += spline[n];
    }
    for (int64_t edge = edges.start; edge < end; ++edge) {
      // Where x is not finite the reference makes every basis NaN, and the first stage only the live ones.
      const float scale = (d_scaler_ ? layer_.scaler[edge] : 1) + (d_base[edge] - d_base[edge]);
      float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(4)
      for (int64_t n = edge * bases; n < (edge + 1) * bases; ++n) {
        sum += d_spline[n] * layer_.spline[n];
        d_spline[n] *= scale;
      }
      if (d_scaler_) d_scaler_[edge] = sum;
    }
  }

 private:
  const Layer& layer_;
  const PartialGradients& parts_;
  float* d_scaler_;
};

// The first stage.
template <int ORDER>
class WeightGradient {
 public:
  static void compute(const Layer& layer, const Knots& knots, const float* dy, const WeightGradients& gradients,
                      int threads) {
    const Split inputs{layer.inputs, kTileInputs};
    const Split outputs = Split::into(layer.outputs, ceil_div(layer.outputs, kMaxOutputs), kTileOutputs);
    const int64_t blocks = inputs.count() * outputs.count();
    // The parts depend on the shape alone, so the order of the sums is the same for any number of threads.
    const PartialGradients parts(layer, gradients, Split::into(layer.rows, ceil_div(kMinTasks, blocks), 2 * kRows));
    run_tasks<WeightGradient>(blocks * parts.rows.count(), threads, layer, knots, dy, parts, inputs, outputs);
    const int64_t sums = ceil_div(layer.outputs * layer.inputs, SumOfParts::kEdges);
    run_tasks<SumOfParts>(sums, threads, layer, parts, gradients.scaler);
  }

  WeightGradient(const Layer& layer, const Knots& knots, const float* dy, const PartialGradients& parts, Split inputs,
                 Split outputs)
      : layer_(layer),
        knots_(knots),
        dy_(dy),
        parts_(parts),
        inputs_(inputs),
        outputs_(outputs),
        max_inputs_(smaller(layer.inputs, kTileInputs)),
        max_rows_(round_up(smaller(layer.rows, kRows), kLanes)),
        block_size_((max_inputs_ * (layer.bases + 1) + 2 * ORDER) * kVectors),
        table_(max_rows_ / kLanes),
        sorted_(max_inputs_ * max_rows_),
        ends_(max_inputs_ * intervals()),
        packed_dy_(max_rows_ * kVectors),
        sums_(outputs.step / kOutputs * block_size_),
        columns_(max_inputs_ * layer.bases) {}

  void run(int64_t task) {
    const int64_t block = task / inputs_.count(), part = block / outputs_.count();
    const Range inputs = inputs_[task % inputs_.count()], outputs = outputs_[block % outputs_.count()];
    std::memset(sums_, 0, ceil_div(outputs.size, kOutputs) * block_size_ * sizeof(Vec));
    for_pieces(parts_.rows[part], kRows, [&](Range rows, int64_t) {
      for (int64_t input = 0; input < inputs.size; ++input) sort_rows(rows, inputs.start, input);
      for_pieces(outputs, kOutputs, [&](Range some, int64_t index) {
        pack_dy(layer_, dy_, rows, some, packed_dy_);
        with_constant<kVectors>(ceil_div(some.size, kLanes), [&](auto vectors) {
          for (int64_t input = 0; input < inputs.size; ++input) sweep<vectors>(input, sums_of(index, input));
        });
      });
    });
    for_pieces(outputs, kLanes, [&](Range some, int64_t vector) { unpack(part, inputs, some, vector); });
  }

 private:
  static constexpr int kVectors = kRegisters / 8, kOutputs = kVectors * kLanes;  // five rows of these fit in registers
  static constexpr int64_t kRows = 512, kMaxOutputs = 640, kMinTasks = 64;

  struct Row {
    int32_t offset;  // into packed_dy_, in rows
    float spline[ORDER + 1];
    float base;
  };

  int64_t intervals() const { return layer_.bases + ORDER; }

  Vec* sums_of(int64_t block, int64_t input) const {
    return sums_ + block * block_size_ + (ORDER + input * (layer_.bases + 1)) * kVectors;
  }

  // A counting sort, which is stable.
  void sort_rows(Range rows, int64_t first_input, int64_t input) {
    tabulate<ORDER, ORDER + 1>(layer_, knots_, rows, {first_input + input, 1}, table_, 1);
    Row* sorted = sorted_ + input * max_rows_;
    int32_t* next = ends_ + input * intervals();
    std::memset(next, 0, intervals() * sizeof *next);
    for (uint32_t row = 0; row < rows.size; ++row) ++next[table_[row / kLanes].first[row % kLanes] + ORDER];
    for (int32_t interval = 0, start = 0; interval < intervals(); ++interval)
      start += std::exchange(next[interval], start);
    for (uint32_t row = 0; row < rows.size; ++row) {
      const Values<ORDER>& values = table_[row / kLanes];
      const uint32_t lane = row % kLanes;
      Row& target = sorted[next[values.first[lane] + ORDER]++];
      target.offset = row;
      UNROLL for (int n = 0; n <= ORDER; ++n) target.spline[n] = values.spline[n][lane];
      target.base = values.base[lane];
    }
  }

  template <int VECTORS>
  __attribute__((noinline)) void sweep(int64_t input, Vec* sums) const {
    const Row *sorted = sorted_ + input * max_rows_, *row = sorted;
    Vec base[VECTORS] = {};
    for (int64_t interval = 0; interval < intervals(); ++interval) {
      const Row* end = sorted + ends_[input * intervals() + interval];
      if (row == end) continue;
      Vec live[ORDER + 1][VECTORS] = {};
      for (; row != end; ++row) {
        UNROLL for (int v = 0; v < VECTORS; ++v) {
          const Vec dy = packed_dy_[int64_t(row->offset) * VECTORS + v];
          base[v] += row->base * dy;
          UNROLL for (int n = 0; n <= ORDER; ++n) live[n][v] += row->spline[n] * dy;
        }
      }
      UNROLL for (int n = 0; n <= ORDER; ++n) {
        UNROLL for (int v = 0; v < VECTORS; ++v) sums[(interval - ORDER + n) * kVectors + v] += live[n][v];
      }
    }
    UNROLL for (int v = 0; v < VECTORS; ++v) sums[layer_.bases * kVectors + v] += base[v];
  }

  // Writes one vector of outputs back in the weights' own layout.
  void unpack(int64_t part, Range inputs, Range outputs, int64_t vector) {
    const int64_t bases = layer_.bases, edge = outputs.start * layer_.inputs + inputs.start;
    Vec base[kTileInputs];
    for (int64_t input = 0; input < inputs.size; ++input) {
      const Vec* sums = sums_of(vector / kVectors, input) + vector % kVectors;
      for (int64_t basis = 0; basis < bases; ++basis) columns_[input * bases + basis] = sums[basis * kVectors];
      base[input] = sums[bases * kVectors];
    }
    store_columns(parts_.spline(part) + edge * bases, layer_.inputs * bases, outputs.size, inputs.size * bases,
                  columns_);
    store_columns(parts_.base(part) + edge, layer_.inputs, outputs.size, inputs.size, base);
  }

  const Layer& layer_;
  const Knots& knots_;
  const float* dy_;
  const PartialGradients& parts_;
  const Split inputs_, outputs_;
  const int64_t max_inputs_, max_rows_, block_size_;
  Buffer<Values<ORDER>> table_;  // (row group)
  Buffer<Row> sorted_;           // (input, row)
  Buffer<int32_t> ends_;         // (input, interval): where each interval's rows end in sorted_
  Buffer<Vec> packed_dy_;        // (row, vector)
  Buffer<Vec> sums_;             // (output block, input, basis or base, vector); ORDER spare rows around each block
  Buffer<Vec> columns_;          // (input, basis)
};

}  // namespace
}  // namespace colofast
