// colofast._C. It takes NumPy views of tensors, so it needs no libtorch and works with any version of torch.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>

#include "kan.h"

namespace py = pybind11;
using namespace py::literals;

namespace colofast {
namespace {

// Not a converting caster: results written to a converted copy would be lost.
using Array = py::array;
using Shape = std::vector<py::ssize_t>;

template <class... Arguments>
[[noreturn]] void refuse(const char* message, const Arguments&... arguments) {
  throw py::value_error(py::str(message).format(arguments...).template cast<std::string>());
}

const float* readable(const char* name, const Array& array, const Shape& shape) {
  if (!py::array_t<float, py::array::c_style>::check_(array) ||
      Shape(array.shape(), array.shape() + array.ndim()) != shape) {
    refuse("{} is {} of shape {}; pass contiguous float32 of shape {}", name, array.dtype(), array.attr("shape"),
           shape);
  }
  return static_cast<const float*>(array.data());
}

float* writable(const char* name, Array array, const Shape& shape) {
  readable(name, array, shape);
  return static_cast<float*>(array.mutable_data());
}

void check_knots(const Layer& layer) {
  for (int64_t input = 0; input < layer.inputs; ++input) {
    const float *first = layer.grid + input * layer.knots(), *last = first + layer.knots();
    if (!std::all_of(first, last, [](float knot) { return std::isfinite(knot); }) || !std::is_sorted(first, last)) {
      refuse("grid[{}] is {}; pass finite knots in ascending order", input, std::vector<float>(first, last));
    }
  }
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->instruction_set);
  return names;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const Kernels* kernels : supported_kernels()) {
    if (instruction_set == kernels->instruction_set) return *kernels;
  }
  refuse("the instruction set is {!r}; this processor runs {}", instruction_set, instruction_sets());
}

// One call's checked arguments. It borrows the arrays, which the binding keeps alive.
class Call {
 public:
  Call(const Array& x, const Array& base, const Array& spline, const std::optional<Array>& scaler, const Array& grid,
       int order, int threads, const std::string& instruction_set)
      : kernels_(kernels_for(instruction_set)), threads_(std::max(threads, 1)) {
    Layer& l = layer_;
    l.rows = x.shape(0), l.outputs = spline.shape(0), l.inputs = spline.shape(1), l.bases = spline.shape(2);
    l.order = order;
    if (order < 1 || order > kMaxOrder || l.bases <= order || l.bases > kMaxBases || !x.size() || !spline.size()) {
      refuse(
          "x has shape {} and spline_weight {}, at order {}; pass no empty array, an order of 1 to {}, and more "
          "bases than that but at most {}",
          x.attr("shape"), spline.attr("shape"), order, kMaxOrder, kMaxBases);
    }
    l.x = readable("x", x, {l.rows, l.inputs});
    l.base = readable("base_weight", base, edges());
    l.spline = readable("spline_weight", spline, coefficients());
    l.scaler = scaler ? readable("spline_scaler", *scaler, edges()) : nullptr;
    l.grid = readable("grid", grid, {l.inputs, l.knots()});
    check_knots(l);
  }

  void forward(const Array& y) const { run(kernels_.forward, writable("y", y, results())); }

  void input_gradient(const Array& dy, const Array& dx) const {
    run(kernels_.input_gradient, readable("dy", dy, results()), writable("dx", dx, {layer_.rows, layer_.inputs}));
  }

  void weight_gradients(const Array& dy, const Array& base, const Array& spline, const Array& scaler) const {
    const WeightGradients gradients{writable("d_base", base, edges()), writable("d_spline", spline, coefficients()),
                                    layer_.scaler ? writable("d_scaler", scaler, edges()) : nullptr};
    run(kernels_.weight_gradients, readable("dy", dy, results()), gradients);
  }

 private:
  Shape edges() const { return {layer_.outputs, layer_.inputs}; }
  Shape coefficients() const { return {layer_.outputs, layer_.inputs, layer_.bases}; }
  Shape results() const { return {layer_.rows, layer_.outputs}; }

  template <class Kernel, class... Arrays>
  void run(Kernel kernel, const Arrays&... arrays) const {
    py::gil_scoped_release release;
    kernel(layer_, arrays..., threads_);
  }

  const Kernels& kernels_;
  const int threads_;
  Layer layer_;
};

}  // namespace
}  // namespace colofast

PYBIND11_MODULE(_C, module) {
  using namespace colofast;
  using py::keep_alive;
  module.doc() = "The KAN layer's CPU kernels.";
  module.attr("MAX_BASES") = kMaxBases;
  module.attr("INSTRUCTION_SETS") = py::tuple(py::cast(instruction_sets()));
  module.attr("INSTRUCTION_SET") = instruction_sets().front();
  py::class_<Call>(module, "KANCall")
      .def(py::init<const Array&, const Array&, const Array&, const std::optional<Array>&, const Array&, int, int,
                    const std::string&>(),
           "x"_a, "base_weight"_a, "spline_weight"_a, "spline_scaler"_a, "grid"_a, "spline_order"_a, "threads"_a,
           "instruction_set"_a, keep_alive<1, 2>(), keep_alive<1, 3>(), keep_alive<1, 4>(), keep_alive<1, 5>(),
           keep_alive<1, 6>())
      .def("forward", &Call::forward, "y"_a)
      .def("input_gradient", &Call::input_gradient, "dy"_a, "dx"_a)
      .def("weight_gradients", &Call::weight_gradients, "dy"_a, "d_base"_a, "d_spline"_a, "d_scaler"_a);
}
