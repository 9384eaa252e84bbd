// y for a few rows. Packing would cost more than the products, so the weights are read once, where they lie.
#pragma once

#include "basis.h"

namespace colofast {
namespace {

constexpr int kWindow = kMaxOrder + 1;  // the coefficients of an edge that are read, which hold the live ones

inline bool has_few_rows(const Layer& layer) { return layer.rows <= 4 && layer.bases >= kWindow; }

template <int ORDER>
class FewRows {
  typedef float Window __attribute__((vector_size(4 * kWindow), aligned(4), may_alias));
  static constexpr int kOutputs = 4;  // share each load of the factors

 public:
  static void compute(const Layer& layer, const Knots& knots, float* y, int threads) {
    const FewRows table(layer, knots);
    const Split outputs{layer.outputs, kOutputs * ceil_div(1 << 13, layer.inputs)};
    for_tasks(outputs.count(), threads, [&](int64_t task) {
      for_pieces(outputs[task], kOutputs, [&](Range some, int64_t) {
        for (int64_t row = 0; row < layer.rows; ++row) {
          with_constant<kOutputs>(some.size, [&](auto count) { table.template sum<count>(row, some.start, y); });
        }
      });
    });
  }

 private:
  FewRows(const Layer& layer, const Knots& knots)
      : layer_(layer),
        bases_(layer.rows * layer.inputs * kWindow),
        silu_(layer.rows * layer.inputs),
        ones_(layer.scaler ? 0 : layer.inputs),
        offsets_(layer.rows * layer.inputs) {
    std::memset(bases_, 0, layer.rows * layer.inputs * sizeof(Window));
    for (int64_t input = 0; input < layer.inputs; ++input) {
      Vec x{};
      for (int64_t row = 0; row < layer.rows; ++row) x[row] = layer.x[row * layer.inputs + input];
      const auto values = evaluate<ORDER, ORDER + 1>(x, knots.of(input), knots.intervals);
      for (int64_t row = 0, at = input; row < layer.rows; ++row, at += layer.inputs) {
        const int64_t start = smaller(larger(values.first[row], 0), layer.bases - kWindow);
        offsets_[at] = input * layer.bases + start, silu_[at] = values.base[row];
        for (int64_t n = 0, place = values.first[row] - start; n <= ORDER; ++n, ++place) {
          if (place >= 0 && place < kWindow) bases_[at * kWindow + place] = values.spline[n][row];
        }
      }
      if (!layer.scaler) ones_[input] = 1;
    }
  }

  template <int OUTPUTS>
  void sum(int64_t row, int64_t output, float* y) const {
    const int64_t inputs = layer_.inputs, spline_step = inputs * layer_.bases, scaler_step = layer_.scaler ? inputs : 0;
    const float *spline = layer_.spline + output * spline_step, *base = layer_.base + output * inputs;
    const float* scaler = layer_.scaler ? layer_.scaler + output * inputs : ones_;
    const auto* bases = reinterpret_cast<const Window*>(bases_ + row * inputs * kWindow);
    const int64_t* offsets = offsets_ + row * inputs;
    Window splines[OUTPUTS] = {};
    Vec silus[OUTPUTS] = {};
    for_vectors(inputs, [&](int64_t first, auto count) INLINED {
      const Vec silu = load(silu_ + row * inputs + first, count);
      Window some[OUTPUTS] = {};  // summed apart, which keeps the rounding of a wide layer small
      for (int64_t input = first; input < first + count; ++input) {
        UNROLL for (int n = 0; n < OUTPUTS; ++n) {
          const Window live = *reinterpret_cast<const Window*>(spline + n * spline_step + offsets[input]);
          some[n] += live * bases[input] * scaler[n * scaler_step + input];
        }
      }
      UNROLL for (int n = 0; n < OUTPUTS; ++n) {
        splines[n] += some[n], silus[n] += silu * load(base + n * inputs + first, count);
      }
    });
    UNROLL for (int n = 0; n < OUTPUTS; ++n) {
      const Window parts = splines[n];
      y[row * layer_.outputs + output + n] = sum_of_lanes(silus[n]) + (parts[0] + parts[1] + (parts[2] + parts[3]));
    }
  }

  const Layer& layer_;
  Buffer<float> bases_, silu_;  // (row, input, place in the window) and (row, input)
  Buffer<float> ones_;          // stand in for a row of scalers
  Buffer<int64_t> offsets_;     // (row, input): where the window starts in an output's coefficients
};

}  // namespace
}  // namespace colofast
