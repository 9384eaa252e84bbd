// What the bindings and the kernels share: one struct for each job. The bindings check every size that is given here.
#pragma once

#include <cstdint>

namespace colofast {

// float32 with strides in elements. `data` is null for an optional tensor that is absent. Unless a job says otherwise,
// no size is zero and values are adjacent along the last axis.
template <int RANK>
struct View {
  float* data;
  int64_t size[RANK], stride[RANK];

  __attribute__((always_inline)) explicit operator bool() const { return data != nullptr; }

  // The address of the slice at these leading indices.
  template <class... Index>
  __attribute__((always_inline)) float* at(Index... index) const {
    int64_t offset = 0, axis = 0;
    ((offset += index * stride[axis++]), ...);
    return data + offset;
  }
};

constexpr int kMaxOrder = 3;
constexpr int64_t kMaxBases = 1 << 20;  // offsets into a tile of weights are 32-bit

// A KAN layer, with contiguous arrays and bases > order.
struct Layer {
  int64_t rows, inputs, outputs, bases;
  int order;
  const float* x;       // (rows, inputs)
  const float* base;    // (outputs, inputs)
  const float* spline;  // (outputs, inputs, bases)
  const float* scaler;  // (outputs, inputs), or null
  const float* grid;    // (inputs, knots()), each row in ascending order

  __attribute__((always_inline)) int64_t knots() const { return bases + order + 1; }
};

// Shaped like the weights; scaler is null where the layer's is.
struct WeightGradients {
  float *base, *spline, *scaler;
};

struct KanForward {
  Layer layer;
  float* y;
};

struct KanBackward {
  Layer layer;
  const float* dy;
  float* dx;                  // or null
  WeightGradients gradients;  // or all null
};

// A GroupNorm whose statistics are known: (x - centre) * rstd * weight + bias.
struct Norm {
  View<3> statistics;    // (N, centre or rstd, C)
  View<1> weight, bias;  // (C)
};

// Of x + input_bias + residual. With a residual that sum goes to `total`; without one the bias moves the centre.
struct GroupStatistics {
  View<3> x, residual, total;  // (N, pixels, C)
  View<2> input_bias;          // (N, C), optional
  View<3> statistics;
  int64_t groups;
  double eps;
};

struct GroupNormForward {
  View<3> x, y;
  Norm norm;
  bool silu;
};

struct GroupNormBackward {
  View<3> x, dy, dtotal, dx;  // dtotal is optional, and is added to dx
  Norm norm;
  View<3> daffine;  // (N, weight or bias, C)
  int64_t groups;
  bool silu;
};

// kUp repeats each pixel of x 2x2 times before the convolution. kDown, its adjoint, sums 2x2 squares after it.
enum class Resampling { kNone, kUp, kDown };

// A convolution padded with zeros to keep its size: 3x3, or without resampling 3x1 or 1x1.
struct ConvForward {
  View<4> x;            // (N, H, W, C)
  Norm norm;            // optional; it and SiLU are applied to x
  View<4> weight;       // (K, C, rows, columns), with any strides
  View<2> bias;         // (N, K), optional
  View<4> residual, y;  // (N, H', W', K); the residual is optional
  Resampling resampling;
};

struct ConvWeightGradient {
  View<4> x;
  Norm norm;
  View<4> dy;
  View<4> dweight;  // (K, rows, columns, C), contiguous
  Resampling resampling;
};

// softmax(q kᵀ / sqrt(dim)) (v + lam * embed) along the second axis of (batch, length, position, head, dim).
struct Attention {
  View<5> q, k, v, embed;  // embed and lam are optional, together
  View<2> lam;             // (head, dim)
  View<5> out;
  View<5> softmax;  // (batch, position, head, 2, length): each query's largest product, and 1 / its sum of weights
};

struct AttentionBackward {
  Attention forward;
  View<5> dout, dq, dk, dv, dembed;
  View<4> dlam;  // (batch, position, head, dim)
};

// residual = x + code + gate * branch, and out = LayerNorm(residual) * (1 + scale) + shift.
struct ModulatedNormForward {
  View<3> x, branch, residual, out;  // (groups, rows, width); there is a residual if there is a branch or a code
  View<2> shift, scale, gate;        // (groups, width)
  View<2> code;                      // (any, width): row n of x takes row n / code_repeat, going round
  int64_t code_repeat;
  float eps;
};

struct ModulatedNormBackward {
  View<3> residual, branch, dout, dresidual, dx, dbranch;
  View<2> scale, gate;
  View<3> sums;  // (dshift, dscale or dgate, groups, width)
  float eps;
};

// p_max * (1 - score / largest) for each whole segment, whose score is its sum of squared deviations from its mean.
struct SatRates {
  View<3> x;      // (B, L, C)
  View<3> rates;  // (B, L / segment, C) by the released rule, and else (B, L / segment, 1)
  int64_t segment;
  float p_max;
  bool is_released;
};

// x where the draw exceeds the segment's rate, and after the last whole segment; zero elsewhere.
struct SatKeep {
  View<3> x, y;
  View<3> rates;  // as SatRates gives them
  View<3> draws;  // (B, L, as many as the rates)
  int64_t segment;
};

struct Transpose {
  View<3> x, y;  // (N, C, pixels) and (N, pixels, C)
};

enum class InstructionSet { portable, avx2, avx512 };

// Each kernel's source is compiled once for each instruction set. No result depends on `threads`.
template <InstructionSet>
struct Kernels {
  static void run(const KanForward&, int threads);
  static void run(const KanBackward&, int threads);
  static void run(const GroupStatistics&, int threads);
  static void run(const GroupNormForward&, int threads);
  static void run(const GroupNormBackward&, int threads);
  static void run(const ConvForward&, int threads);
  static void run(const ConvWeightGradient&, int threads);
  static void run(const Attention&, int threads);
  static void run(const AttentionBackward&, int threads);
  static void run(const ModulatedNormForward&, int threads);
  static void run(const ModulatedNormBackward&, int threads);
  static void run(const SatRates&, int threads);
  static void run(const SatKeep&, int threads);
  static void run(const Transpose&, int threads);
};

}  // namespace colofast
