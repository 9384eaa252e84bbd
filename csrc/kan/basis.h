// The few B-splines that are not zero at x, and SiLU, for one input on kLanes rows at a time.
#pragma once

#include "tasks.h"

namespace colofast {
namespace {

// Each input's knots, with the outer ones repeated so that whole vectors can be read around any interval.
class Knots {
 public:
  explicit Knots(const Layer& layer)
      : intervals(layer.knots() - 1),
        stride_(round_up(intervals, kLanes) + 2 * kMaxOrder),
        padded_(layer.inputs * stride_) {
    for (int64_t input = 0; input < layer.inputs; ++input) {
      const float* knots = layer.grid + input * layer.knots();
      for (int64_t n = 0; n < stride_; ++n) {
        padded_[input * stride_ + n] = knots[smaller(larger(n - kMaxOrder, 0), intervals)];
      }
    }
  }

  const float* of(int64_t input) const { return padded_ + input * stride_ + kMaxOrder; }

  const int intervals;

 private:
  const int64_t stride_;
  Buffer<float> padded_;
};

// The factors of TERMS consecutive rows of weights, from row `first` on, and of the base weight. Near the outer
// knots some of those rows do not exist; their factors are zero.
template <int TERMS>
struct Factors {
  Ints first;
  Vec spline[TERMS];
  Vec base;
};

// What an input adds to y: the bases, and SiLU.
template <int ORDER>
using Values = Factors<ORDER + 1>;

// What it adds to dy/dx. A spline's slope is a spline of one order less on the differences of its coefficients,
// which saves a term.
template <int ORDER>
using Slopes = Factors<ORDER>;

// Values (TERMS = ORDER + 1) or Slopes (TERMS = ORDER). `first` is in range whatever x and the knots hold.
// Even knots get no path of their own: in float32 they are uneven enough to cost a digit.
template <int ORDER, int TERMS>
INLINE Factors<TERMS> evaluate(Vec x, const float* knots, int intervals) {
  constexpr bool kSlopes = TERMS == ORDER;
  const Ints inside = (x >= knots[0]) & (x < knots[intervals]);
  Ints interval{};
  for (int knot = 1; knot < intervals; ++knot) interval = x >= knots[knot] ? interval + 1 : interval;

  Vec left[ORDER] = {}, right[ORDER] = {};  // the knots on either side of x, nearest first
  for (int start = 0; start < intervals; start += kLanes) {
    const Ints reached = interval >= start;
    UNROLL for (int n = 0; n < ORDER; ++n) {
      left[n] = reached ? pick(load(knots + start - n, kLanes), interval) : left[n];
      right[n] = reached ? pick(load(knots + start + n + 1, kLanes), interval) : right[n];
    }
  }

  // De Boor's recursion: each basis of one order is shared out between two of the next.
  Factors<TERMS> factors;
  Vec* terms = factors.spline;
  terms[0] = splat(1);
  UNROLL for (int order = 1; order < TERMS; ++order) {
    Vec carried{};
    UNROLL for (int n = 0; n < order; ++n) {
      const Vec low = left[order - 1 - n], high = right[n], share = terms[n] / (high - low);
      terms[n] = carried + (high - x) * share;
      carried = (x - low) * share;
    }
    terms[order] = carried;
  }
  if constexpr (kSlopes) {
    UNROLL for (int n = 0; n < ORDER; ++n) terms[n] = terms[n] * float(ORDER) / (right[n] - left[ORDER - 1 - n]);
  }

  const int rows = intervals + 1 - TERMS;  // the bases, or their differences
  const Vec outside = x - x;               // 0, or NaN where x is not finite
  factors.first = inside ? interval - (TERMS - 1) : Ints{};
  UNROLL for (int n = 0; n < TERMS; ++n) {
    const Ints row = factors.first + n;
    terms[n] = (inside & (row >= 0) & (row < rows)) ? terms[n] : outside;
  }
  factors.base = kSlopes ? silu_slope(x) : silu(x);
  return factors;
}

// Evaluates a block of x: table[group * group_stride + input] covers one group of kLanes rows.
template <int ORDER, int TERMS>
void tabulate(const Layer& layer, const Knots& knots, Range rows, Range inputs, Factors<TERMS>* table,
              int64_t group_stride) {
  for_pieces(rows, kLanes, [&](Range group, int64_t group_index) {
    for_pieces(inputs, kLanes, [&](Range some, int64_t) {
      Vec x[kLanes];
      load_columns(layer.x + group.start * layer.inputs + some.start, layer.inputs, group.size, some.size, x);
      Factors<TERMS>* target = table + group_index * group_stride + (some.start - inputs.start);
      for (int n = 0; n < some.size; ++n)
        target[n] = evaluate<ORDER, TERMS>(x[n], knots.of(some.start + n), knots.intervals);
    });
  });
}

}  // namespace
}  // namespace colofast
