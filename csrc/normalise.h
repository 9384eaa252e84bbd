// A Norm's values for one vector of channels of one sample.
#pragma once

#include "tasks.h"

namespace colofast {
namespace {

struct Normaliser {
  Vec centre, rstd, weight, bias;

  static INLINE Normaliser of(const Norm& norm, int64_t sample, int64_t channel, int64_t count) {
    return {load(norm.statistics.at(sample, 0) + channel, count), load(norm.statistics.at(sample, 1) + channel, count),
            load(norm.weight.data + channel, count), load(norm.bias.data + channel, count)};
  }

  // The centre is taken off first: folded into the bias, a large one would cancel the digits that matter.
  INLINE Vec operator()(Vec x) const { return (x - centre) * (rstd * weight) + bias; }
};

}  // namespace
}  // namespace colofast
