// Compiled once for each instruction set: CMake defines KERNELS as the symbol and INSTRUCTION_SET as the name.
#include "forward.h"
#include "input_gradient.h"
#include "weight_gradients.h"

namespace colofast {
namespace {

template <template <int> class Kernel, class... Arrays>
void launch(const Layer& layer, int threads, const Arrays&... arrays) {
  const Knots knots(layer);
  with_constant<kMaxOrder>(layer.order, [&](auto order) {
    Kernel<order>::compute(layer, knots, arrays..., useful_threads(layer, threads));
  });
}

void forward(const Layer& layer, float* y, int threads) { launch<Forward>(layer, threads, y); }

void input_gradient(const Layer& layer, const float* dy, float* dx, int threads) {
  launch<InputGradient>(layer, threads, dy, dx);
}

void weight_gradients(const Layer& layer, const float* dy, const WeightGradients& gradients, int threads) {
  launch<WeightGradient>(layer, threads, dy, gradients);
}

}  // namespace

extern const Kernels KERNELS{INSTRUCTION_SET, forward, input_gradient, weight_gradients};

}  // namespace colofast
