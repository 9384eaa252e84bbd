// One head's sequence at one position, copied out of its strides into the layouts that the products read.
// Queries lie along the lanes throughout, so the softmax over keys never sums across a vector.
#pragma once

#include "lookahead.h"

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
    const float* source = row(x, rows.start);
    const int64_t step = x.stride[1];
    for_blocks(rows.size, [&](int64_t n, int64_t d, auto count)
                              INLINED { store(target + n * stride + d, load(source + n * step + d, count)); });
  }

  // The same for v + lam * embed.
  void copy_values(const Attention& job, Range rows, float* target, int64_t stride) const {
    if (!job.embed) return copy_rows(job.v, rows, target, stride);
    const float *v = row(job.v, rows.start), *embed = row(job.embed, rows.start), *lam = job.lam.at(head);
    const int64_t v_step = job.v.stride[1], embed_step = job.embed.stride[1];
    for_blocks(rows.size, [&](int64_t n, int64_t d, auto count) INLINED {
      const Vec added = load(embed + n * embed_step + d, count);
      store(target + n * stride + d, load(v + n * v_step + d, count) + load(lam + d, count) * added);
    });
  }

  // Calls body(row, offset, count) for every vector. Four at a time, since a loop over one short row is mostly
  // overhead.
  template <class Body>
  INLINE void for_blocks(int64_t rows, Body&& body) const {
    constexpr std::integral_constant<int64_t, kLanes> kWhole;
    int64_t d = 0;
    for (; d + 4 * kLanes <= dim; d += 4 * kLanes) {
      for (int64_t n = 0; n < rows; ++n) {
        UNROLL for (int v = 0; v < 4; ++v) body(n, d + v * kLanes, kWhole);
      }
    }
    for_vectors(dim - d, [&](int64_t rest, auto count) INLINED {
      for (int64_t n = 0; n < rows; ++n) body(n, d + rest, count);
    });
  }

  // Up to kPanel rows as (dim, vector of rows).
  void load_panel(const View<5>& x, Range rows, Vec* panel) const {
    for_pieces(rows, kLanes, [&](Range some, int64_t v) {
      load_columns(row(x, some.start), x.stride[1], some.size, dim, panel + v, ceil_div(rows.size, kLanes));
    });
  }
};

// Short sequences are bound by memory, so the next one's inputs are asked for during this one's products. Asking for
// the results' rows as well was slower on a Zen 3.
inline void look_at(Lookahead& ahead, const Sequence& next, const Attention& job, int64_t turns) {
  ahead.restart(next.dim);
  if (next.length > kKeys) return;
  for (const View<5>* x : {&job.k, &job.v, &job.embed, &job.q}) {
    if (*x) ahead.add(next.row(*x, 0), x->stride[1], next.length);
  }
  ahead.spread_over(turns);
}

// How many turns the products of a sequence's panels of queries take, for `rows` rows of each.
inline int64_t turns_of(int64_t length, int64_t rows) {
  return ceil_div(length, kPanel) * ceil_div(rows, block_rows(length));
}

INLINE float* floats(Vec* vectors) { return reinterpret_cast<float*>(vectors); }

// scores[key][query] = rows[key] · panel[query]
inline Product scoring(const float* rows, int64_t stride, int64_t dim, Vec* panel, int64_t queries, Vec* scores) {
  const int64_t width = round_up(queries, kLanes);
  return {rows, stride, 1, floats(panel), width, floats(scores), width, dim, false};
}

// panel[d][query] (+)= sum over keys of weights[key][query] * rows[key][d]
inline Product mixing(const float* rows, int64_t stride, int64_t keys, Vec* weights, int64_t queries, Vec* panel,
                      bool accumulates) {
  const int64_t width = round_up(queries, kLanes);
  return {rows, 1, stride, floats(weights), width, floats(panel), width, keys, accumulates};
}

// Consecutive pieces of work for one task: enough to be worth taking, and few enough to keep every thread busy.
inline Split runs_of(int64_t pieces, double work_of_each, int threads) {
  return {pieces, larger(smaller(int64_t(65536 / work_of_each), pieces / (4 * threads)), 1)};
}

}  // namespace
}  // namespace colofast
