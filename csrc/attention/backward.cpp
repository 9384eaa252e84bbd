// Attention's gradients. One thread takes a whole sequence, so the sums over its queries need no atomics.
#include "sequence.h"

namespace colofast {
namespace {

class Backward {
 public:
  static void compute(const AttentionBackward& job, int threads) {
    const int64_t length = job.dq.size[1], sequences = Sequence::count(job.dq);
    const double work = 5. * length * ceil_div(length, kLanes) * job.dq.size[4];
    threads = useful_threads(sequences * work / 4, threads);
    const Split runs = runs_of(sequences, work, threads);
    run_tasks<Backward>(runs.count(), threads, job, runs);
  }

  Backward(const AttentionBackward& job, Split runs)
      : job_(job),
        given_(job.forward),
        runs_(runs),
        length_(job.dq.size[1]),
        dim_(job.dq.size[4]),
        stride_(spread(dim_)),
        keys_(length_ * stride_),
        values_(length_ * stride_),
        dkeys_(length_ * stride_),
        dvalues_(length_ * stride_),
        query_rows_(smaller(length_, kPanel) * stride_),
        dout_rows_(smaller(length_, kPanel) * stride_),
        query_panel_(dim_ * kPanelVectors),
        dout_panel_(dim_ * kPanelVectors),
        dquery_panel_(dim_ * kPanelVectors) {}

  void run(int64_t task) {
    for (int64_t index = runs_[task].start, end = index + runs_[task].size; index < end; ++index) {
      if (index + 1 < end) {
        look_at(ahead_, Sequence::number(job_.dq, index + 1), given_,
                turns_of(length_, 2 * length_ * (1 + ceil_div(dim_, kPanel)) + dim_));
      }
      const Sequence sequence = Sequence::number(job_.dq, index);
      sequence.copy_rows(given_.k, {0, length_}, keys_, stride_);
      sequence.copy_values(given_, {0, length_}, values_, stride_);
      for_pieces({0, length_}, kPanel, [&](Range queries, int64_t) { add_queries(sequence, queries); });
      store_keys_and_values(sequence);
    }
  }

 private:
  void add_queries(const Sequence& sequence, Range queries) {
    const int64_t vectors = ceil_div(queries.size, kLanes);
    const float scale = sequence.scale();
    sequence.copy_rows(given_.q, queries, query_rows_, stride_);
    sequence.copy_rows(job_.dout, queries, dout_rows_, stride_);
    sequence.load_panel(given_.q, queries, query_panel_);
    sequence.load_panel(job_.dout, queries, dout_panel_);
    sequence.load_panel(given_.out, queries, dquery_panel_);  // until the first block of keys replaces it

    Vec largest[kPanelVectors], share[kPanelVectors], expected[kPanelVectors] = {};  // the last is dout · out
    for_pieces(queries, kLanes, [&](Range some, int64_t v) {
      const float* softmax = given_.softmax.at(sequence.batch, sequence.position, sequence.head) + some.start;
      largest[v] = load(softmax, some.size), share[v] = load(softmax + given_.softmax.stride[3], some.size);
      for (int64_t d = 0; d < dim_; ++d) expected[v] += dout_panel_[d * vectors + v] * dquery_panel_[d * vectors + v];
    });

    for_pieces({0, length_}, kKeys, [&](Range keys, int64_t block) {
      const int64_t offset = keys.start * stride_;
      ahead_.multiply(scoring(keys_ + offset, stride_, dim_, query_panel_, queries.size, weights_), keys.size,
                      queries.size);
      ahead_.multiply(scoring(values_ + offset, stride_, dim_, dout_panel_, queries.size, dscores_), keys.size,
                      queries.size);
      for (int64_t v = 0; v < vectors; ++v) {
        for (int64_t n = v; n < keys.size * vectors; n += vectors) {
          weights_[n] = exponential((weights_[n] - largest[v]) * scale) * share[v];
          dscores_[n] = weights_[n] * (dscores_[n] - expected[v]) * scale;
        }
      }
      ahead_.multiply(mixing(keys_ + offset, stride_, keys.size, dscores_, queries.size, dquery_panel_, block > 0),
                      dim_, queries.size);
      add_to_keys(weights_, keys.size, queries, dout_rows_, dvalues_ + offset);
      add_to_keys(dscores_, keys.size, queries, query_rows_, dkeys_ + offset);
    });
    for_pieces(queries, kLanes, [&](Range some, int64_t v) {
      store_columns(sequence.row(job_.dq, some.start), job_.dq.stride[1], some.size, dim_, dquery_panel_ + v, vectors);
    });
  }

  // sums[key] += sum over queries of factors[key][query] * rows[query]
  void add_to_keys(Vec* factors, int64_t keys, Range queries, const float* rows, float* sums) {
    for_pieces({0, dim_}, kPanel, [&](Range some, int64_t) {
      ahead_.multiply({floats(factors), round_up(queries.size, kLanes), 1, rows + some.start, stride_,
                       sums + some.start, stride_, queries.size, queries.start > 0},
                      keys, some.size);
    });
  }

  void store_keys_and_values(const Sequence& sequence) const {
    const float* lam = given_.embed ? given_.lam.at(sequence.head) : nullptr;
    float* dlam = lam ? job_.dlam.at(sequence.batch, sequence.position, sequence.head) : nullptr;
    if (lam) std::memset(dlam, 0, dim_ * sizeof(float));
    for (int64_t key = 0; key < length_; ++key) {
      const float *dkey = dkeys_ + key * stride_, *dvalue = dvalues_ + key * stride_;
      float *dk = sequence.row(job_.dk, key), *dv = sequence.row(job_.dv, key);
      const float* embed = lam ? sequence.row(given_.embed, key) : nullptr;
      float* dembed = lam ? sequence.row(job_.dembed, key) : nullptr;
      for_vectors(dim_, [&](int64_t d, auto count) INLINED {
        const Vec value = load(dvalue + d);
        store(dk + d, load(dkey + d), count), store(dv + d, value, count);
        if (!lam) return;
        store(dembed + d, value * load(lam + d, count), count);
        store(dlam + d, load(dlam + d, count) + value * load(embed + d, count), count);
      });
    }
  }

  const AttentionBackward& job_;
  const Attention& given_;
  const Split runs_;
  const int64_t length_, dim_, stride_;
  Buffer<float> keys_, values_, dkeys_, dvalues_;                        // (key, dim)
  Buffer<float> query_rows_, dout_rows_;                                 // (query, dim)
  Buffer<Vec> query_panel_, dout_panel_, dquery_panel_;                  // (dim, vector)
  Vec weights_[kKeys * kPanelVectors], dscores_[kKeys * kPanelVectors];  // (key, vector)
  Lookahead ahead_;
};

}  // namespace

template <InstructionSet SET>
void Kernels<SET>::run(const AttentionBackward& job, int threads) {
  Backward::compute(job, threads);
}

template struct Kernels<InstructionSet::INSTRUCTION_SET>;

}  // namespace colofast
