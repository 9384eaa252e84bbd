// Transformed weights, laid out for the products.
#pragma once

#include "lookahead.h"
#include "winograd.h"

namespace colofast {
namespace {

constexpr int64_t kBlockOutputs = 64;

// A block of up to kBlockOutputs outputs and some inputs, as (point, panel of outputs, input, output within the panel).
template <class Y, class X>
struct Filters {
  static constexpr int kPoints = Y::filter.rows * X::filter.rows, kTaps = Y::filter.columns * X::filter.columns;

  float* values;
  Range inputs, outputs;

  // The extra line keeps the points of one weight in different sets of the cache.
  static int64_t point_stride(int64_t inputs, int64_t outputs) { return inputs * round_up(outputs, kPanel) + kLine; }
  static int64_t size(int64_t inputs, int64_t outputs) { return kPoints * point_stride(inputs, outputs); }

  float* panel(int64_t point, int64_t index) const {
    return values + point * point_stride(inputs.size, outputs.size) + index * inputs.size * kPanel;
  }

  __attribute__((noinline)) void pack(const View<4>& weight) const {
    const int64_t step = point_stride(inputs.size, outputs.size);
    for_pieces(outputs, kLanes, [&](Range lanes, int64_t vector) {
      float* target = panel(0, vector / kPanelVectors) + vector % kPanelVectors * kLanes;
      for_pieces(inputs, kInputsAtOnce, [&](Range some, int64_t) {
        Vec gathered[kInputsAtOnce * kTaps];
        gather(weight, some, lanes, gathered);
        for (const Vec* taps = gathered; taps < gathered + some.size * kTaps; taps += kTaps, target += kPanel) {
          apply<Y::filter, X::filter>([&](int i, int j) INLINED { return taps[i * X::filter.columns + j]; },
                                      [&](int i, int j, Vec value)
                                          INLINED { store(target + (i * X::filter.rows + j) * step, value); });
        }
      });
    });
  }

  // Names the weights that `pack` will read, if they are contiguous or channels-last.
  void look_at(Lookahead& ahead, const View<4>& weight) const {
    const auto& stride = weight.stride;
    const float* corner = weight.at(outputs.start, inputs.start);
    if (stride[1] == kTaps) {
      ahead.restart(inputs.size * kTaps);
      return ahead.add(corner, stride[0], outputs.size);
    }
    ahead.restart(inputs.size);
    for (int tap = 0; stride[1] == 1 && tap < kTaps; ++tap)
      ahead.add(corner + offset(weight, tap), stride[0], outputs.size);
  }

 private:
  static int64_t offset(const View<4>& weight, int tap) {
    return tap / X::filter.columns * weight.stride[2] + tap % X::filter.columns * weight.stride[3];
  }

  static constexpr int64_t kInputsAtOnce = kTaps == 1 ? 128 : 32;

  // One vector of outputs for each (input, tap).
  static void gather(const View<4>& weight, Range inputs, Range outputs, Vec* target) {
    const auto& stride = weight.stride;
    const float* corner = weight.at(outputs.start, inputs.start);
    bool is_contiguous = stride[1] == kTaps;
    for (int tap = 0; tap < kTaps; ++tap) is_contiguous &= offset(weight, tap) == tap;
    if (is_contiguous) return load_columns(corner, stride[0], outputs.size, inputs.size * kTaps, target);

    for (int tap = 0; tap < kTaps; ++tap) {
      const float* source = corner + offset(weight, tap);
      if (stride[1] == 1) {  // channels-last
        load_columns(source, stride[0], outputs.size, inputs.size, target + tap, kTaps);
        continue;
      }
      for (int64_t input = 0; input < inputs.size; ++input, source += stride[1]) {
        Vec& lanes = target[input * kTaps + tap];
        lanes = stride[0] == 1 ? load(source, outputs.size) : Vec{};
        for (int64_t lane = 0; stride[0] != 1 && lane < outputs.size; ++lane) lanes[lane] = source[lane * stride[0]];
      }
    }
  }
};

}  // namespace
}  // namespace colofast
