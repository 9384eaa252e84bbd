// GroupNorm and SiLU on channels-last samples. Sums are taken for each channel over spans of pixels that depend on the
// shape alone, and merged in double.
#include "normalise.h"

namespace colofast {
namespace {

constexpr int kPixels = 8;  // that a vector of channels is taken through at once

// The tasks of a pass over (N, pixels, C), and room for kSums values of each channel from each.
class Spans {
 public:
  static constexpr int kSums = 3;

  Spans(const View<3>& x, int threads)
      : samples(x.size[0]),
        channels(x.size[2]),
        pixels(Split::into(x.size[1], smaller(ceil_div(x.size[1] * channels, 1 << 15), 128), 4 * kPixels)),
        threads(useful_threads(double(samples) * pixels.total * channels / kLanes, threads)) {}

  // Calls body(sample, span's index, some of its pixels, channel, count) for every vector of channels.
  template <class Body>
  void for_each(const Body& body) const {
    for_tasks(samples * pixels.count(), threads, [&](int64_t task) {
      const int64_t sample = task / pixels.count(), span = task % pixels.count();
      for_pieces(pixels[span], kPixels, [&](Range some, int64_t) {
        for_vectors(channels, [&](int64_t channel, auto count) INLINED { body(sample, span, some, channel, count); });
      });
    });
  }

  const int64_t samples, channels;
  const Split pixels;
  const int threads;
};

// A few sums for each (sample, span, channel).
class Sums {
 public:
  explicit Sums(const Spans& spans)
      : spans_(spans.pixels.count()),
        stride_(round_up(spans.channels, kLine)),
        values_(spans.samples * spans_ * Spans::kSums * stride_) {}

  float* at(int64_t sample, int64_t span, int kind) const {
    return values_ + ((sample * spans_ + span) * Spans::kSums + kind) * stride_;
  }

 private:
  const int64_t spans_, stride_;
  Buffer<float> values_;
};

enum { kPivot, kMean, kSquares };

// Each span's mean, from its first pixel, and its squared deviations from that mean. They are merged block by block
// (Chan's rule), because E[x²] - E[x]² loses a small spread around a large mean.
void take_moments(const GroupStatistics job, const Spans& spans, const Sums& sums) {
  spans.for_each([&](int64_t sample, int64_t span, Range pixels, int64_t channel, auto count) INLINED {
    const Vec bias = job.residual && job.input_bias ? load(job.input_bias.at(sample) + channel, count) : Vec{};
    Vec values[kPixels] = {};
    UNROLL for (int n = 0; n < kPixels; ++n) {
      if (n >= pixels.size) continue;
      const float* x = job.x.at(sample, pixels.start + n) + channel;
      prefetch(x, kPixels * job.x.stride[1]);
      values[n] = load(x, count);
      if (!job.residual) continue;
      values[n] = values[n] + load(job.residual.at(sample, pixels.start + n) + channel, count) + bias;
      store(job.total.at(sample, pixels.start + n) + channel, values[n], count);
    }
    float *pivots = sums.at(sample, span, kPivot) + channel, *means = sums.at(sample, span, kMean) + channel;
    float* all_squares = sums.at(sample, span, kSquares) + channel;
    const float before = pixels.start - span * spans.pixels.step, size = pixels.size, share = size / (before + size);
    if (before == 0) store(pivots, values[0]), store(means, Vec{}), store(all_squares, Vec{});

    Vec mean{}, squares{};
    UNROLL for (int n = 0; n < kPixels; ++n) mean += n < pixels.size ? values[n] -= load(pivots) : Vec{};
    mean *= 1 / size;
    UNROLL for (int n = 0; n < kPixels; ++n) squares +=
        n < pixels.size ? (values[n] - mean) * (values[n] - mean) : Vec{};
    const Vec gap = mean - load(means);
    store(means, load(means) + gap * share);
    store(all_squares, load(all_squares) + squares + gap * gap * (before * share));
  });
}

void merge_moments(const GroupStatistics& job, const Spans& spans, const Sums& sums, int64_t sample) {
  const int64_t width = spans.channels / job.groups;
  const auto bias = [&](int64_t channel) {
    return !job.residual && job.input_bias ? job.input_bias.at(sample)[channel] : 0;
  };
  for_pieces({0, spans.channels}, width, [&](Range group, int64_t) {
    const auto mean_of = [&](auto term) {
      double sum = 0;
      for (int64_t span = 0; span < spans.pixels.count(); ++span) {
        for (int64_t c = group.start; c < group.start + width; ++c) {
          const double mean = double(sums.at(sample, span, kPivot)[c]) + sums.at(sample, span, kMean)[c] + bias(c);
          sum += term(mean, spans.pixels[span].size, sums.at(sample, span, kSquares)[c]);
        }
      }
      return sum / width / spans.pixels.total;
    };
    const double centre = mean_of([](double mean, double pixels, double) { return mean * pixels; });
    const double variance = mean_of([&](double mean, double pixels, double squares) {
      return squares + pixels * (mean - centre) * (mean - centre);
    });
    // A variance past float's range must not scale the values to a finite zero.
    const double rstd = 1 / __builtin_sqrt(variance + job.eps) + (variance - variance);
    for (int64_t c = group.start; c < group.start + width; ++c) {
      job.statistics.at(sample, 0)[c] = centre - bias(c);
      job.statistics.at(sample, 1)[c] = rstd;
    }
  });
}

enum { kWeightSum, kBiasSum };

// Leaves the gradient before SiLU in dx, and sums it with and without the standardised x.
void sum_gradients(const GroupNormBackward job, const Spans& spans, const Sums& sums) {
  spans.for_each([&](int64_t sample, int64_t span, Range pixels, int64_t channel, auto count) INLINED {
    const Normaliser normalise = Normaliser::of(job.norm, sample, channel, count);
    Vec found[2] = {};
    for (int64_t pixel = pixels.start; pixel < pixels.start + pixels.size; ++pixel) {
      const float *source = job.x.at(sample, pixel) + channel, *dy = job.dy.at(sample, pixel) + channel;
      prefetch(source, kPixels * job.x.stride[1]), prefetch(dy, kPixels * job.dy.stride[1]);
      const Vec x = load(source, count),
                gradient = job.silu ? load(dy, count) * silu_slope(normalise(x)) : load(dy, count);
      store(job.dx.at(sample, pixel) + channel, gradient, count);
      found[kWeightSum] += gradient * (x - normalise.centre) * normalise.rstd, found[kBiasSum] += gradient;
    }
    for (int kind : {kWeightSum, kBiasSum}) {
      float* sum = sums.at(sample, span, kind) + channel;
      store(sum, pixels.start == span * spans.pixels.step ? found[kind] : load(sum) + found[kind]);
    }
  });
}

// Writes daffine. The first span's sums become their group's means, weighted as the channels are.
void merge_gradients(const GroupNormBackward& job, const Spans& spans, const Sums& sums, int64_t sample) {
  const int64_t width = spans.channels / job.groups;
  for (int kind : {kWeightSum, kBiasSum}) {
    for_pieces({0, spans.channels}, width, [&](Range group, int64_t) {
      double weighted = 0;
      for (int64_t c = group.start; c < group.start + width; ++c) {
        double sum = 0;
        for (int64_t span = 0; span < spans.pixels.count(); ++span) sum += sums.at(sample, span, kind)[c];
        job.daffine.at(sample, kind)[c] = sum;
        weighted += sum * job.norm.weight.data[c];
      }
      for (int64_t c = group.start; c < group.start + width; ++c)
        sums.at(sample, 0, kind)[c] = weighted / width / spans.pixels.total;
    });
  }
}

}  // namespace

template <InstructionSet SET>
void Kernels<SET>::run(const GroupStatistics& job, int threads) {
  const Spans spans(job.x, threads);
  const Sums sums(spans);
  take_moments(job, spans, sums);
  for_tasks(spans.samples, spans.threads, [&](int64_t sample) { merge_moments(job, spans, sums, sample); });
}

template <InstructionSet SET>
void Kernels<SET>::run(const GroupNormForward& job, int threads) {
  Spans(job.x, threads).for_each([job](int64_t sample, int64_t, Range pixels, int64_t channel, auto count) INLINED {
    const Normaliser normalise = Normaliser::of(job.norm, sample, channel, count);
    const int64_t x_step = job.x.stride[1], y_step = job.y.stride[1];
    const float* x = job.x.at(sample, pixels.start) + channel;
    float* y = job.y.at(sample, pixels.start) + channel;
    for (int64_t n = 0; n < pixels.size; ++n, x += x_step, y += y_step) {
      prefetch(x, kPixels * x_step), prefetch(y, kPixels * y_step);
      const Vec value = normalise(load(x, count));
      store(y, job.silu ? silu(value) : value, count);
    }
  });
}

template <InstructionSet SET>
void Kernels<SET>::run(const GroupNormBackward& job, int threads) {
  const Spans spans(job.x, threads);
  const Sums sums(spans);
  sum_gradients(job, spans, sums);
  for_tasks(spans.samples, spans.threads, [&](int64_t sample) { merge_gradients(job, spans, sums, sample); });
  spans.for_each([job, &sums](int64_t sample, int64_t, Range pixels, int64_t channel, auto count) INLINED {
    const Normaliser norm = Normaliser::of(job.norm, sample, channel, count);
    const Vec slope = load(sums.at(sample, 0, kWeightSum) + channel) * norm.rstd;
    const Vec mean = load(sums.at(sample, 0, kBiasSum) + channel);
    for (int64_t pixel = pixels.start; pixel < pixels.start + pixels.size; ++pixel) {
      const float* x = job.x.at(sample, pixel) + channel;
      float* dx = job.dx.at(sample, pixel) + channel;
      prefetch(x, kPixels * job.x.stride[1]), prefetch(dx, kPixels * job.dx.stride[1]);
      const Vec value = (load(dx, count) * norm.weight - mean - (load(x, count) - norm.centre) * slope) * norm.rstd;
      store(dx, job.dtotal ? value + load(job.dtotal.at(sample, pixel) + channel, count) : value, count);
    }
  });
}

template struct Kernels<InstructionSet::INSTRUCTION_SET>;

}  // namespace colofast
