// The two passes of SAT masking over the embeddings. torch draws the random numbers.
#include "tasks.h"

namespace colofast {
namespace {

// Calls body(clip, run) for `runs` runs of `tokens` tokens in each clip.
template <class Body>
void for_runs(const View<3>& x, int64_t runs, int64_t tokens, int threads, const Body& body) {
  const Split all{x.size[0] * runs, ceil_div(1 << 15, tokens * x.size[2])};
  for_tasks(all.count(), useful_threads(double(all.total) * tokens * x.size[2] / kLanes, threads), [&](int64_t task) {
    for (int64_t n = all[task].start, end = n + all[task].size; n < end; ++n) body(n / runs, n % runs);
  });
}

// Replaces scores by their rates, which are all zero where the largest is zero or not finite.
void to_rates(const View<2> scores, float p_max) {
  const auto for_each = [&](auto body) INLINED {
    for (int64_t row = 0; row < scores.size[0]; ++row) {
      for_vectors(scores.size[1], [&](int64_t n, auto count) INLINED { body(scores.at(row) + n, count); });
    }
  };
  Vec top{}, faults{};
  for_each([&](const float* some, auto count) INLINED {
    const Vec values = load(some, count);
    top = at_least(values, top), faults += values - values;
  });
  float largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = top[lane] > largest ? top[lane] : largest;
  const bool is_usable = largest > 0 && sum_of_lanes(faults) == 0;
  for_each([&](float* some, auto count)
               INLINED { store(some, is_usable ? (1 - load(some, count) / largest) * p_max : Vec{}, count); });
}

}  // namespace

template <InstructionSet SET>
void Kernels<SET>::run(const SatRates& job, int threads) {
  const int64_t tokens = job.segment, step = job.x.stride[1];
  for_runs(job.x, job.rates.size[1], tokens, threads, [&](int64_t clip, int64_t segment) {
    const float* x = job.x.at(clip, segment * tokens);
    float* scores = job.rates.at(clip, segment);
    Vec all{};
    for_vectors(job.x.size[2], [&](int64_t channel, auto count) INLINED {
      // Measured from the first token, a constant channel scores exactly zero; a rounded mean would leave noise.
      const Vec first = load(x + channel, count);
      const auto shifted = [&](int64_t token) INLINED { return load(x + token * step + channel, count) - first; };
      Vec mean{}, squares{};
      for (int64_t token = 0; token < tokens; ++token) {
        prefetch(x + channel, (tokens + token) * step);
        mean += shifted(token);
      }
      mean /= float(tokens);
      for (int64_t token = 0; token < tokens; ++token) squares += (shifted(token) - mean) * (shifted(token) - mean);
      all += squares;
      if (job.is_released) store(scores + channel, squares, count);
    });
    if (!job.is_released) *scores = sum_of_lanes(all);
  });
  // The largest score is a segment's by the released rule, and else a clip's.
  const int shared = job.is_released ? 1 : 0, other = 1 - shared;
  for (int64_t n = 0; n < job.rates.size[shared]; ++n) {
    to_rates({job.rates.data + n * job.rates.stride[shared],
              {job.rates.size[other], job.rates.size[2]},
              {job.rates.stride[other], 1}},
             job.p_max);
  }
}

template <InstructionSet SET>
void Kernels<SET>::run(const SatKeep& job, int threads) {
  const int64_t channels = job.x.size[2];
  for_runs(job.x, job.x.size[1], 1, threads, [&](int64_t clip, int64_t token) {
    const float* x = job.x.at(clip, token);
    float* y = job.y.at(clip, token);
    if (token / job.segment >= job.rates.size[1]) return void(std::memcpy(y, x, channels * sizeof(float)));
    const float *rates = job.rates.at(clip, token / job.segment), *draws = job.draws.at(clip, token);
    if (job.rates.size[2] == 1) {
      *draws > *rates ? std::memcpy(y, x, channels * sizeof(float)) : std::memset(y, 0, channels * sizeof(float));
      return;
    }
    for_vectors(channels, [&](int64_t n, auto count) INLINED {
      store(y + n, load(draws + n, count) > load(rates + n, count) ? load(x + n, count) : Vec{}, count);
    });
  });
}

template struct Kernels<InstructionSet::INSTRUCTION_SET>;

}  // namespace colofast
