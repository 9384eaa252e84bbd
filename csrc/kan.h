// The KAN layer on a CPU: what the bindings and the kernels share. Arrays are contiguous float32.
#pragma once

#include <cstdint>
#include <vector>

namespace colofast {

constexpr int kMaxOrder = 3;
constexpr int64_t kMaxBases = 1 << 20;  // offsets into a tile of weights are 32-bit

// Every size is at least 1, and bases > order.
struct Layer {
  int64_t rows, inputs, outputs, bases;
  int order;
  const float* x;       // (rows, inputs)
  const float* base;    // (outputs, inputs)
  const float* spline;  // (outputs, inputs, bases)
  const float* scaler;  // (outputs, inputs), or null
  const float* grid;    // (inputs, knots()), each row in ascending order

  int64_t knots() const { return bases + order + 1; }
};

// Shaped like the weights; scaler is null where the layer's is.
struct WeightGradients {
  float *base, *spline, *scaler;
};

// One build of kernels.cpp. No result depends on `threads`.
struct Kernels {
  const char* instruction_set;
  void (*forward)(const Layer& layer, float* y, int threads);
  void (*input_gradient)(const Layer& layer, const float* dy, float* dx, int threads);
  void (*weight_gradients)(const Layer& layer, const float* dy, const WeightGradients& gradients, int threads);
};

// The builds that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace colofast
