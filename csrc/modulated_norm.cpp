// Gate, residual add, LayerNorm and modulation, a row at a time: each row is read from memory once.
#include "tasks.h"

namespace colofast {
namespace {

// The sum of term(offset, count) over a row. Lanes past the row's end are left out.
template <class Term>
INLINE float row_sum(int64_t width, const Term& term) {
  constexpr std::integral_constant<int64_t, kLanes> kWhole;
  Vec sums[4] = {};  // apart, so that an addition need not wait for the one before
  int64_t done = 0;
  for (; done + 4 * kLanes <= width; done += 4 * kLanes) {
    UNROLL for (int n = 0; n < 4; ++n) sums[n] += term(done + n * kLanes, kWhole);
  }
  for (; done < width; done += kLanes) sums[0] += first_lanes(width - done) ? term(done, width - done) : Vec{};
  return sum_of_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
}

// A row as LayerNorm leaves it.
struct Standardised {
  const float* row;
  float mean, rstd;

  static INLINE Standardised of(const float* row, int64_t width, float eps) {
    const float first = row[0];  // measured from it, a large mean keeps its digits
    const float mean =
        first + row_sum(width, [&](int64_t n, auto count) INLINED { return load(row + n, count) - first; }) / width;
    const float squares = row_sum(width, [&](int64_t n, auto count) INLINED {
      const Vec deviation = load(row + n, count) - mean;
      return deviation * deviation;
    });
    // A variance past float's range must not scale the values to a finite zero.
    return {row, mean, 1 / __builtin_sqrtf(squares / width + eps) + (squares - squares)};
  }

  INLINE Vec operator()(int64_t n, int64_t count) const { return (load(row + n, count) - mean) * rstd; }
};

void forward_row(const ModulatedNormForward& job, int64_t group, int64_t row) {
  const int64_t width = job.x.size[2];
  const float *x = job.x.at(group, row), *shift = job.shift.at(group), *scale = job.scale.at(group);
  if (job.residual) {
    const float *branch = job.branch ? job.branch.at(group, row) : nullptr,
                *gate = branch ? job.gate.at(group) : nullptr;
    const float* code =
        job.code ? job.code.at((group * job.x.size[1] + row) / job.code_repeat % job.code.size[0]) : nullptr;
    float* residual = job.residual.at(group, row);
    for_vectors(width, [&](int64_t n, auto count) INLINED {
      const Vec value = code ? load(x + n, count) + load(code + n, count) : load(x + n, count);
      store(residual + n, branch ? value + load(gate + n, count) * load(branch + n, count) : value, count);
    });
    x = residual;
  }
  const Standardised normed = Standardised::of(x, width, job.eps);
  float* out = job.out.at(group, row);
  for_vectors(width, [&](int64_t n, auto count) INLINED {
    store(out + n, normed(n, count) * (1 + load(scale + n, count)) + load(shift + n, count), count);
  });
}

// Adds the row's terms to `sums`: those of dshift, dscale and dgate, `stride` apart.
void backward_row(const ModulatedNormBackward& job, int64_t group, int64_t row, float* sums, int64_t stride) {
  const int64_t width = job.dx.size[2];
  const float *dout = job.dout.at(group, row), *scale = job.scale.at(group);
  const Standardised normed = Standardised::of(job.residual.at(group, row), width, job.eps);
  const auto dnormed = [&](int64_t n, auto count)
                           INLINED { return load(dout + n, count) * (1 + load(scale + n, count)); };
  const float mean = row_sum(width, dnormed) / width;
  const float slope =
      row_sum(width, [&](int64_t n, auto count) INLINED { return dnormed(n, count) * normed(n, count); }) / width;

  const bool has_branch = bool(job.branch);
  const float* branch = has_branch ? job.branch.at(group, row) : nullptr;
  const float *gate = has_branch ? job.gate.at(group) : nullptr,
              *dresidual = has_branch ? job.dresidual.at(group, row) : nullptr;
  float *dx = job.dx.at(group, row), *dbranch = has_branch ? job.dbranch.at(group, row) : nullptr;
  for_vectors(width, [&](int64_t n, auto count) INLINED {
    const auto add = [&](int kind, Vec term)
                         INLINED { store(sums + kind * stride + n, load(sums + kind * stride + n) + term); };
    const Vec value = normed(n, count), incoming = load(dout + n, count);
    Vec gradient = (dnormed(n, count) - mean - value * slope) * normed.rstd;
    add(0, incoming), add(1, incoming * value);
    if (has_branch) {
      gradient += load(dresidual + n, count);
      add(2, gradient * load(branch + n, count));
      store(dbranch + n, gradient * load(gate + n, count), count);
    }
    store(dx + n, gradient, count);
  });
}

double vectors_in(const View<3>& x) { return double(x.size[0]) * x.size[1] * ceil_div(x.size[2], kLanes); }

}  // namespace

template <InstructionSet SET>
void Kernels<SET>::run(const ModulatedNormForward& job, int threads) {
  const int64_t rows = job.x.size[1];
  const Split all{job.x.size[0] * rows, ceil_div(1 << 15, job.x.size[2])};
  for_tasks(all.count(), useful_threads(2 * vectors_in(job.x), threads), [&](int64_t task) {
    for (int64_t n = all[task].start, end = n + all[task].size; n < end; ++n) forward_row(job, n / rows, n % rows);
  });
}

template <InstructionSet SET>
void Kernels<SET>::run(const ModulatedNormBackward& job, int threads) {
  const int64_t groups = job.dx.size[0], width = job.dx.size[2], kinds = job.sums.size[0];
  // The spans depend on the shape alone, so the order of the sums is the same for any number of threads.
  const Split spans{job.dx.size[1], 64};
  const int64_t stride = round_up(width, kLine), size = kinds * stride;
  const Buffer<float> parts(groups * spans.count() * size);
  threads = useful_threads(4 * vectors_in(job.dx), threads);
  for_tasks(groups * spans.count(), threads, [&](int64_t task) {
    const Range rows = spans[task % spans.count()];
    std::memset(parts + task * size, 0, size * sizeof(float));
    for (int64_t row = rows.start; row < rows.start + rows.size; ++row)
      backward_row(job, task / spans.count(), row, parts + task * size, stride);
  });
  for_tasks(groups * kinds, threads, [&](int64_t task) {
    const int64_t group = task / kinds, kind = task % kinds;
    for_vectors(width, [&](int64_t n, auto count) {
      Vec sum{};
      for (int64_t span = 0; span < spans.count(); ++span)
        sum += load(parts + (group * spans.count() + span) * size + kind * stride + n);
      store(job.sums.at(kind, group) + n, sum, count);
    });
  });
}

template struct Kernels<InstructionSet::INSTRUCTION_SET>;

}  // namespace colofast
