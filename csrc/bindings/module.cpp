// colofast._C: each function checks one job's tensors, and runs it on the chosen instruction set without the GIL.
#include <algorithm>
#include <cmath>

#include "views.h"

namespace colofast {
namespace {

// The instruction sets that this processor runs, fastest first.
std::vector<std::pair<std::string, InstructionSet>> supported_sets() {
  std::vector<std::pair<std::string, InstructionSet>> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
    sets.emplace_back("avx512", InstructionSet::avx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.emplace_back("avx2", InstructionSet::avx2);
#endif
  sets.emplace_back("portable", InstructionSet::portable);
  return sets;
}

std::vector<std::string> supported_names() {
  std::vector<std::string> names;
  for (const auto& [name, set] : supported_sets()) names.push_back(name);
  return names;
}

bool is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Every function's first argument: (the instruction set's name, threads).
using Processor = std::pair<std::string, int>;

template <class Job>
void run(const Processor& processor, const Job& job) {
  static const auto sets = supported_sets();
  const auto found = std::find_if(sets.begin(), sets.end(), [&](auto& set) { return set.first == processor.first; });
  if (found == sets.end())
    refuse("the instruction set is {!r}; this processor runs {}", processor.first, supported_names());
  const int threads = std::max(processor.second, 1);
  py::gil_scoped_release release;
#ifdef __x86_64__
  if (found->second == InstructionSet::avx512) return Kernels<InstructionSet::avx512>::run(job, threads);
  if (found->second == InstructionSet::avx2) return Kernels<InstructionSet::avx2>::run(job, threads);
#endif
  Kernels<InstructionSet::portable>::run(job, threads);
}

Layer checked_layer(View<2> x, View<2> base, View<3> spline, View<2> scaler, View<2> grid, int order) {
  expect("spline_weight", spline, spline.size, kContiguous);
  const auto [outputs, inputs, bases] = spline.size;
  if (order < 1 || order > kMaxOrder || bases <= order || bases > kMaxBases) {
    refuse("there are {} bases at order {}; pass an order of 1 to {}, and more bases than that but at most {}", bases,
           order, kMaxOrder, kMaxBases);
  }
  const Layer layer{x.size[0], inputs, outputs, bases, order, x.data, base.data, spline.data, scaler.data, grid.data};
  expect("x", x, {layer.rows, inputs}, kContiguous);
  expect("base_weight", base, {outputs, inputs}, kContiguous);
  expect_optional("spline_scaler", scaler, {outputs, inputs}, kContiguous);
  expect("grid", grid, {inputs, layer.knots()}, kContiguous);
  for (int64_t input = 0; input < inputs; ++input) {
    const float *first = grid.data + input * layer.knots(), *last = first + layer.knots();
    if (!std::all_of(first, last, [](float knot) { return std::isfinite(knot); }) || !std::is_sorted(first, last)) {
      refuse("grid[{}] is {}; pass finite knots in ascending order", input, std::vector<float>(first, last));
    }
  }
  return layer;
}

void kan_forward(const Processor& processor, View<2> x, View<2> base, View<3> spline, View<2> scaler, View<2> grid,
                 int order, View<2> y) {
  const Layer layer = checked_layer(x, base, spline, scaler, grid, order);
  expect("y", y, {layer.rows, layer.outputs}, kContiguous);
  prefer_huge_pages_for(y);
  run(processor, KanForward{layer, y.data});
}

void kan_backward(const Processor& processor, View<2> x, View<2> base, View<3> spline, View<2> scaler, View<2> grid,
                  int order, View<2> dy, View<2> dx, View<2> dbase, View<3> dspline, View<2> dscaler) {
  const Layer layer = checked_layer(x, base, spline, scaler, grid, order);
  expect("dy", dy, {layer.rows, layer.outputs}, kContiguous);
  expect_optional("dx", dx, x.size, kContiguous);
  expect_optional("dbase", dbase, base.size, kContiguous);
  expect_if(bool(dbase), "dspline", dspline, spline.size, kContiguous);
  expect_if(dbase && scaler, "dscaler", dscaler, base.size, kContiguous);
  prefer_huge_pages_for(dx), prefer_huge_pages_for(dspline);
  run(processor, KanBackward{layer, dy.data, dx.data, {dbase.data, dspline.data, dscaler.data}});
}

Norm checked_norm(bool is_wanted, View<3> statistics, View<1> weight, View<1> bias, int64_t samples, int64_t channels) {
  expect_if(is_wanted, "statistics", statistics, {samples, 2, channels});
  expect_if(is_wanted, "the norm's weight", weight, {channels});
  expect_if(is_wanted, "the norm's bias", bias, {channels});
  return {statistics, weight, bias};
}

void check_groups(const View<3>& x, int64_t groups) {
  expect("x", x, x.size);
  if (groups < 1 || x.size[2] % groups) refuse("{} groups do not divide {} channels", groups, x.size[2]);
}

void group_statistics(const Processor& processor, View<3> x, View<2> input_bias, View<3> residual, int64_t groups,
                      double eps, View<3> statistics, View<3> total) {
  check_groups(x, groups);
  expect_optional("input_bias", input_bias, {x.size[0], x.size[2]});
  expect_optional("residual", residual, x.size);
  expect_if(bool(residual), "total", total, x.size);
  expect("statistics", statistics, {x.size[0], 2, x.size[2]});
  prefer_huge_pages_for(total);
  run(processor, GroupStatistics{x, residual, total, input_bias, statistics, groups, eps});
}

void group_norm_forward(const Processor& processor, View<3> x, View<3> statistics, View<1> weight, View<1> bias,
                        bool silu, View<3> y) {
  expect("x", x, x.size), expect("y", y, x.size);
  prefer_huge_pages_for(y);
  run(processor, GroupNormForward{x, y, checked_norm(true, statistics, weight, bias, x.size[0], x.size[2]), silu});
}

void group_norm_backward(const Processor& processor, View<3> x, View<3> statistics, View<1> weight, View<1> bias,
                         int64_t groups, bool silu, View<3> dy, View<3> dtotal, View<3> dx, View<3> daffine) {
  check_groups(x, groups);
  const Norm norm = checked_norm(true, statistics, weight, bias, x.size[0], x.size[2]);
  expect("dy", dy, x.size), expect_optional("dtotal", dtotal, x.size);
  expect("dx", dx, x.size), expect("daffine", daffine, statistics.size);
  prefer_huge_pages_for(dx);
  run(processor, GroupNormBackward{x, dy, dtotal, dx, norm, daffine, groups, silu});
}

// Checks a convolution's taps, and that `y` is what it makes of `x`. The sides grow by `factor`: 1, 2 or 0.5.
Resampling checked_geometry(const View<4>& x, const View<4>& y, int64_t rows, int64_t columns, double factor) {
  const bool is_square = rows == 3 && columns == 3, is_column = (rows == 1 || rows == 3) && columns == 1;
  if (!(factor == 1 ? is_square || is_column : is_square && (factor == 2 || factor == 0.5))) {
    refuse("the kernel is {}x{} and the factor {}; pass 3x3 with 0.5, 1 or 2, or else 3x1 or 1x1 with 1", rows, columns,
           factor);
  }
  expect("x", x, x.size);
  expect("the result", y, {x.size[0], int64_t(x.size[1] * factor), int64_t(x.size[2] * factor), y.size[3]});
  return factor == 1 ? Resampling::kNone : factor == 2 ? Resampling::kUp : Resampling::kDown;
}

// `reversed` turns the kernel by half a turn, as the input's gradient needs it.
void conv_forward(const Processor& processor, View<4> x, View<3> statistics, View<1> norm_weight, View<1> norm_bias,
                  View<4> weight, bool reversed, View<2> bias, View<4> residual, double factor, View<4> y) {
  const int64_t rows = weight.size[2], columns = weight.size[3];
  const Resampling resampling = checked_geometry(x, y, rows, columns, factor);
  const Norm norm = checked_norm(bool(statistics), statistics, norm_weight, norm_bias, x.size[0], x.size[3]);
  expect("weight", weight, {y.size[3], x.size[3], rows, columns}, kAnyStrides);
  expect_optional("bias", bias, {y.size[0], y.size[3]}), expect_optional("residual", residual, y.size);
  if (reversed) weight.data = weight.at(0, 0, rows - 1, columns - 1), weight.stride[2] *= -1, weight.stride[3] *= -1;
  prefer_huge_pages_for(y);
  run(processor, ConvForward{x, norm, weight, bias, residual, y, resampling});
}

void conv_weight_gradient(const Processor& processor, View<4> x, View<3> statistics, View<1> norm_weight,
                          View<1> norm_bias, View<4> dy, bool upsamples, View<4> dweight) {
  const int64_t rows = dweight.size[1], columns = dweight.size[2];
  const Resampling resampling = checked_geometry(x, dy, rows, columns, upsamples ? 2 : 1);
  const Norm norm = checked_norm(bool(statistics), statistics, norm_weight, norm_bias, x.size[0], x.size[3]);
  expect("dweight", dweight, {dy.size[3], rows, columns, x.size[3]}, kContiguous);
  prefer_huge_pages_for(dweight);
  run(processor, ConvWeightGradient{x, norm, dy, dweight, resampling});
}

Attention checked_attention(View<5> q, View<5> k, View<5> v, View<5> embed, View<2> lam, View<5> out, View<5> softmax) {
  const auto [batch, length, positions, heads, dim] = q.size;
  expect("q", q, q.size), expect("k", k, q.size), expect("v", v, q.size), expect("out", out, q.size);
  expect_optional("embed", embed, q.size), expect_if(bool(embed), "lam", lam, {heads, dim});
  expect("softmax", softmax, {batch, positions, heads, 2, length});
  return {q, k, v, embed, lam, out, softmax};
}

void attention_forward(const Processor& processor, View<5> q, View<5> k, View<5> v, View<5> embed, View<2> lam,
                       View<5> out, View<5> softmax) {
  const Attention job = checked_attention(q, k, v, embed, lam, out, softmax);
  prefer_huge_pages_for(out);
  run(processor, job);
}

void attention_backward(const Processor& processor, View<5> q, View<5> k, View<5> v, View<5> embed, View<2> lam,
                        View<5> out, View<5> softmax, View<5> dout, View<5> dq, View<5> dk, View<5> dv, View<5> dembed,
                        View<4> dlam) {
  const Attention forward = checked_attention(q, k, v, embed, lam, out, softmax);
  expect("dout", dout, q.size), expect("dq", dq, q.size), expect("dk", dk, q.size), expect("dv", dv, q.size);
  expect_if(bool(embed), "dembed", dembed, q.size);
  expect_if(bool(embed), "dlam", dlam, {q.size[0], q.size[2], q.size[3], q.size[4]});
  for (const View<5>& gradient : {dq, dk, dv, dembed}) prefer_huge_pages_for(gradient);
  run(processor, AttentionBackward{forward, dout, dq, dk, dv, dembed, dlam});
}

void modulated_norm_forward(const Processor& processor, View<3> x, View<2> shift, View<2> scale, View<3> branch,
                            View<2> gate, View<2> code, int64_t code_repeat, float eps, View<3> out, View<3> residual) {
  expect("x", x, x.size), expect_optional("branch", branch, x.size);
  expect("shift", shift, {x.size[0], x.size[2]}), expect("scale", scale, shift.size);
  expect_if(bool(branch), "gate", gate, shift.size), expect_optional("code", code, {code.size[0], x.size[2]});
  expect("out", out, x.size), expect_if(branch || code, "residual", residual, x.size);
  if (code_repeat < 1) refuse("code_repeat is {}; pass 1 or more", code_repeat);
  prefer_huge_pages_for(out), prefer_huge_pages_for(residual);
  run(processor, ModulatedNormForward{x, branch, residual, out, shift, scale, gate, code, code_repeat, eps});
}

void modulated_norm_backward(const Processor& processor, View<3> dout, View<3> dresidual, View<3> residual,
                             View<2> scale, View<3> branch, View<2> gate, float eps, View<3> dx, View<3> sums,
                             View<3> dbranch) {
  const auto& shape = residual.size;
  const bool has_branch = bool(branch);
  expect("residual", residual, shape), expect("dout", dout, shape), expect("dx", dx, shape);
  expect("scale", scale, {shape[0], shape[2]}), expect("sums", sums, {2 + has_branch, shape[0], shape[2]});
  expect_optional("branch", branch, shape), expect_if(has_branch, "gate", gate, scale.size);
  expect_if(has_branch, "dresidual", dresidual, shape), expect_if(has_branch, "dbranch", dbranch, shape);
  prefer_huge_pages_for(dx), prefer_huge_pages_for(dbranch);
  run(processor, ModulatedNormBackward{residual, branch, dout, dresidual, dx, dbranch, scale, gate, sums, eps});
}

void check_segments(const View<3>& x, const View<3>& rates, int64_t segment, bool has_channels) {
  if (segment < 1) refuse("segment is {}; pass 1 or more", segment);
  expect("x", x, x.size), expect("rates", rates, {x.size[0], x.size[1] / segment, has_channels ? x.size[2] : 1});
}

void sat_rates(const Processor& processor, View<3> x, int64_t segment, float p_max, bool is_released, View<3> rates) {
  check_segments(x, rates, segment, is_released);
  run(processor, SatRates{x, rates, segment, p_max, is_released});
}

void sat_keep(const Processor& processor, View<3> x, View<3> rates, View<3> draws, int64_t segment, View<3> y) {
  check_segments(x, rates, segment, rates.size[2] > 1);
  expect("draws", draws, {x.size[0], x.size[1], rates.size[2]}), expect("y", y, x.size);
  prefer_huge_pages_for(y);
  run(processor, SatKeep{x, y, rates, draws, segment});
}

void transpose(const Processor& processor, View<3> x, View<3> y) {
  expect("x", x, x.size), expect("y", y, {x.size[0], x.size[2], x.size[1]});
  prefer_huge_pages_for(y);
  run(processor, Transpose{x, y});
}

}  // namespace
}  // namespace colofast

PYBIND11_MODULE(_C, module) {
  using namespace colofast;
  module.doc() = "The CPU kernels. Call them through colofast.ops.native.";
  module.attr("MAX_BASES") = kMaxBases;
  module.attr("INSTRUCTION_SETS") = py::tuple(py::cast(supported_names()));
  module.attr("IS_AMD") = is_amd();
  module.def("kan_forward", kan_forward).def("kan_backward", kan_backward);
  module.def("group_statistics", group_statistics);
  module.def("group_norm_forward", group_norm_forward).def("group_norm_backward", group_norm_backward);
  module.def("conv_forward", conv_forward).def("conv_weight_gradient", conv_weight_gradient);
  module.def("attention_forward", attention_forward).def("attention_backward", attention_backward);
  module.def("modulated_norm_forward", modulated_norm_forward).def("modulated_norm_backward", modulated_norm_backward);
  module.def("sat_rates", sat_rates).def("sat_keep", sat_keep);
  module.def("transpose", transpose);
}
