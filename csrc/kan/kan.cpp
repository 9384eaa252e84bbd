// The KAN layer.
#include "few_rows.h"
#include "forward.h"
#include "input_gradient.h"
#include "weight_gradients.h"

namespace colofast {
namespace {

template <template <int> class Kernel, class... Arrays>
void launch(const Layer& layer, const Knots& knots, int threads, const Arrays&... arrays) {
  const double vectors = double(layer.rows + kLanes) * layer.inputs * ceil_div(layer.outputs, kLanes);
  with_constant<kMaxOrder>(layer.order, [&](auto order) {
    Kernel<order>::compute(layer, knots, arrays..., useful_threads(vectors, threads));
  });
}

}  // namespace

template <InstructionSet SET>
void Kernels<SET>::run(const KanForward& job, int threads) {
  const Knots knots(job.layer);
  if (has_few_rows(job.layer)) return launch<FewRows>(job.layer, knots, threads, job.y);
  launch<Forward>(job.layer, knots, threads, job.y);
}

template <InstructionSet SET>
void Kernels<SET>::run(const KanBackward& job, int threads) {
  const Knots knots(job.layer);
  if (job.dx) launch<InputGradient>(job.layer, knots, threads, job.dy, job.dx);
  if (job.gradients.base) launch<WeightGradient>(job.layer, knots, threads, job.dy, job.gradients);
}

template struct Kernels<InstructionSet::INSTRUCTION_SET>;

}  // namespace colofast
