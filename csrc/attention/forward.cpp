// Attention with a running softmax: a group of queries meets the keys a block at a time, so memory does not grow with
// the length. A sequence of frames is a single block.
#include "sequence.h"

namespace colofast {
namespace {

class Forward {
 public:
  static void compute(const Attention& job, int threads) {
    const int64_t length = job.q.size[1], sequences = Sequence::count(job.q);
    const double work = 2. * length * ceil_div(length, kLanes) * job.q.size[4];
    threads = useful_threads(sequences * work / 4, threads);
    const int64_t groups = larger(ceil_div(length, kMaxQueries), ceil_div(threads, sequences));
    const Split queries = Split::into(length, groups, kPanel);
    const Split runs = runs_of(sequences * queries.count(), work / queries.count(), threads);
    run_tasks<Forward>(runs.count(), threads, job, queries, runs);
  }

  Forward(const Attention& job, Split queries, Split runs)
      : job_(job),
        queries_(queries),
        runs_(runs),
        dim_(job.q.size[4]),
        stride_(spread(dim_)),
        keys_(smaller(queries.total, kKeys) * stride_),
        values_(smaller(queries.total, kKeys) * stride_),
        query_panels_(queries.step / kLanes * dim_),
        out_panels_(queries.step / kLanes * dim_) {}

  void run(int64_t task) {
    for (int64_t piece = runs_[task].start, end = piece + runs_[task].size; piece < end; ++piece) {
      const int64_t index = piece / queries_.count();
      if (piece + 1 < end) {
        const Sequence next = Sequence::number(job_.q, (piece + 1) / queries_.count());
        const int64_t turns = turns_of(next.length, next.length + dim_) + next.length;
        look_at(ahead_, next, job_, turns);
      }
      attend(Sequence::number(job_.q, index), queries_[piece % queries_.count()]);
    }
  }

 private:
  static constexpr int64_t kMaxQueries = 512;  // share one copy of each block of keys

  void attend(const Sequence& sequence, Range queries) {
    for_pieces({0, sequence.length}, kKeys, [&](Range keys, int64_t block) {
      sequence.copy_rows(job_.k, keys, keys_, stride_);
      sequence.copy_values(job_, keys, values_, stride_);
      for_pieces(queries, kPanel, [&](Range some, int64_t panel) {
        const int64_t first = panel * kPanelVectors, vectors = ceil_div(some.size, kLanes);
        Vec *q = query_panels_ + first * dim_, *out = out_panels_ + first * dim_;
        if (block == 0) sequence.load_panel(job_.q, some, q);
        ahead_.multiply(scoring(keys_, stride_, dim_, q, some.size, scores_), keys.size, some.size);
        with_constant<kPanelVectors>(vectors, [&](auto constant) {
          weigh<constant>(keys.size, sequence.scale(), block == 0, largest_ + first, sums_ + first, out);
        });
        ahead_.multiply(mixing(values_, stride_, keys.size, scores_, some.size, out, block > 0), dim_, some.size);
        if (keys.start + keys.size == sequence.length) finish(sequence, some, largest_ + first, sums_ + first, out);
      });
    });
  }

  // Turns the scores into exponentials below the largest so far, and brings the earlier blocks' sums to that scale.
  template <int VECTORS>
  void weigh(int64_t keys, float scale, bool is_first, Vec* largest, Vec* sums, Vec* out) {
    Vec top[VECTORS], sum[VECTORS] = {}, shrink[VECTORS];
    // A finite start, so that a block whose scores are all -inf gets weights of zero.
    UNROLL for (int v = 0; v < VECTORS; ++v) top[v] = is_first ? splat(-__FLT_MAX__) : largest[v];
    for (int64_t key = 0; key < keys; ++key) {
      UNROLL for (int v = 0; v < VECTORS; ++v) top[v] = at_least(scores_[key * VECTORS + v], top[v]);
    }
    for (int64_t key = 0; key < keys; ++key) {
      ahead_.take_turn();
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        Vec& score = scores_[key * VECTORS + v];
        sum[v] += score = exponential((score - top[v]) * scale);
      }
    }
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      shrink[v] = is_first ? Vec{} : exponential((largest[v] - top[v]) * scale);
      sums[v] = is_first ? sum[v] : sums[v] * shrink[v] + sum[v];
      largest[v] = top[v];
    }
    for (int64_t d = 0; !is_first && d < dim_; ++d) {
      UNROLL for (int v = 0; v < VECTORS; ++v) out[d * VECTORS + v] *= shrink[v];
    }
  }

  void finish(const Sequence& sequence, Range queries, const Vec* largest, const Vec* sums, const Vec* out) const {
    const int64_t vectors = ceil_div(queries.size, kLanes);
    for_pieces(queries, kLanes, [&](Range some, int64_t v) {
      const Vec share = 1 / sums[v];
      store_columns(sequence.row(job_.out, some.start), job_.out.stride[1], some.size, dim_, out + v, vectors, share);
      float* softmax = job_.softmax.at(sequence.batch, sequence.position, sequence.head) + some.start;
      store(softmax, largest[v], some.size), store(softmax + job_.softmax.stride[3], share, some.size);
    });
  }

  const Attention& job_;
  const Split queries_, runs_;
  const int64_t dim_, stride_;
  Buffer<float> keys_, values_;            // (key, dim)
  Buffer<Vec> query_panels_, out_panels_;  // (panel, dim, vector)
  Vec scores_[kKeys * kPanelVectors];      // (key, vector)
  Vec largest_[kMaxQueries / kLanes], sums_[kMaxQueries / kLanes];
  Lookahead ahead_;
};

}  // namespace

template <InstructionSet SET>
void Kernels<SET>::run(const Attention& job, int threads) {
  Forward::compute(job, threads);
}

template struct Kernels<InstructionSet::INSTRUCTION_SET>;

}  // namespace colofast
