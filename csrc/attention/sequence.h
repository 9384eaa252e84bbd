// One head's sequence at one position, copied out of its strides into the layouts that the products read.
// Queries lie along the lanes throughout, so the softmax over keys never sums across a vector.
#pragma once

#include "product.h"

namespace colofast {
namespace {

constexpr int64_t kKeys = 96;  // at a time: their scores for a panel of queries stay in L1

struct Sequence {
  int64_t batch, position, head;
  int64_t length, dim;

  static int64_t count(const View<5>& x) { return x.size[0] * x.size[2] * x.size[3]; }

  // Heads come first, since they lie side by side in memory.
  static Sequence number(const View<5>& x, int64_t index) {
    return {index / x.size[3] / x.size[2], index / x.size[3] % x.size[2], index % x.size[3], x.size[1], x.size[4]};
  }

  float scale() const { return 1 / __builtin_sqrtf(dim); }
  float* row(const View<5>& x, int64_t index) const { return x.at(batch, index, position, head); }

  // Copies rows, padded with zeros to whole vectors.
  void copy_rows(const View<5>& x, Range rows, float* target, int64_t stride) const {
    for (int64_t n = 0; n < rows.size; ++n, target += stride) {
      const float* source = row(x, rows.start + n);
      for_vectors(dim, [&](int64_t d, auto count) INLINED { store(target + d, load(source + d, count)); });
    }
  }

  // The same for v + lam * embed.
  void copy_values(const Attention& job, Range rows, float* target, int64_t stride) const {
    if (!job.embed) return copy_rows(job.v, rows, target, stride);
    const float* lam = job.lam.at(head);
    for (int64_t n = 0; n < rows.size; ++n, target += stride) {
      const float *v = row(job.v, rows.start + n), *embed = row(job.embed, rows.start + n);
      for_vectors(dim, [&](int64_t d, auto count) INLINED {
        store(target + d, load(v + d, count) + load(lam + d, count) * load(embed + d, count));
      });
    }
  }

  // Up to kPanel rows as (dim, vector of rows).
  void load_panel(const View<5>& x, Range rows, Vec* panel) const {
    for_pieces(rows, kLanes, [&](Range some, int64_t v) {
      load_columns(row(x, some.start), x.stride[1], some.size, dim, panel + v, ceil_div(rows.size, kLanes));
    });
  }

  void store_panel(const View<5>& x, Range rows, const Vec* panel) const {
    for_pieces(rows, kLanes, [&](Range some, int64_t v) {
      store_columns(row(x, some.start), x.stride[1], some.size, dim, panel + v, ceil_div(rows.size, kLanes));
    });
  }

  // Short sequences are bound by memory, and their rows lie too far apart for the processor to foresee them.
  void prefetch_rows(std::initializer_list<const View<5>*> tensors) const {
    if (length > kKeys) return;
    for (const View<5>* x : tensors) {
      for (int64_t n = 0; *x && n < length; ++n) {
        for (int64_t d = 0; d < dim; d += kLine) prefetch(row(*x, n), d);
      }
    }
  }
};

INLINE float* floats(Vec* vectors) { return reinterpret_cast<float*>(vectors); }

// scores[key][query] = rows[key] · panel[query]
inline void score(const float* rows, int64_t stride, int64_t keys, int64_t dim, Vec* panel, int64_t queries, Vec* scores) {
  const int64_t width = round_up(queries, kLanes);
  multiply({rows, stride, 1, floats(panel), width, floats(scores), width, dim, false}, keys, queries);
}

// panel[query] (+)= sum over keys of weights[key][query] * rows[key]
inline void mix(const float* rows, int64_t stride, int64_t keys, int64_t dim, Vec* weights, int64_t queries, Vec* panel,
                bool accumulates) {
  const int64_t width = round_up(queries, kLanes);
  multiply({rows, 1, stride, floats(weights), width, floats(panel), width, keys, accumulates}, dim, queries);
}

// Consecutive pieces of work for one task: enough to be worth taking, and few enough to keep every thread busy.
inline Split runs_of(int64_t pieces, double work_of_each, int threads) {
  return {pieces, larger(smaller(int64_t(65536 / work_of_each), pieces / (4 * threads)), 1)};
}

}  // namespace
}  // namespace colofast
