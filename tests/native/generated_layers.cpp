// Runs every kernel on generated shapes and values, for AddressSanitizer to watch. Usage: generated_layers SEED COUNT.
// With a third argument it gives the kernels an x that is one value short, which the sanitizer has to report.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <random>

#include "kan.h"

namespace {

using Floats = std::vector<float>;  // allocated at the exact size, so the first float past the end is guarded
using Limits = std::numeric_limits<float>;

std::mt19937 engine;

int64_t between(int64_t low, int64_t high) { return std::uniform_int_distribution<int64_t>(low, high)(engine); }

// Mostly small, sometimes past the kernels' largest block.
int64_t size_up_to(int64_t usual, int64_t most) { return between(1, between(0, 5) ? usual : most); }

Floats generate(int64_t size, bool extreme) {
  const float extremes[] = {Limits::quiet_NaN(), Limits::infinity(), Limits::max(), Limits::denorm_min(), 0, 1, 3e9f};
  std::normal_distribution<float> normal(0, 1.5f);
  Floats values(size);
  for (float& value : values) {
    value = extreme && !between(0, 7) ? extremes[between(0, 6)] * (between(0, 1) ? 1 : -1) : normal(engine);
  }
  return values;
}

// Even knots, sorted ones, or anything at all: the bindings refuse the last kind, but the kernels stay in bounds.
Floats generate_grid(int64_t inputs, int64_t knots) {
  const int64_t kind = between(0, 2);
  Floats grid = generate(inputs * knots, kind == 2);
  for (auto row = grid.begin(); row != grid.end(); row += knots) {
    if (kind == 1) std::sort(row, row + knots);
    for (int64_t n = 0; kind == 0 && n < knots; ++n) row[n] = 4.f * n / (knots - 1) - 2;
  }
  return grid;
}

void run_one_layer(bool shorten_x) {
  const int order = between(1, colofast::kMaxOrder), threads = between(1, 3);
  const int64_t rows = size_up_to(40, 1200), inputs = size_up_to(20, 70), outputs = size_up_to(70, 700);
  const int64_t bases = order + size_up_to(8, 70), edges = outputs * inputs, knots = bases + order + 1;
  const bool has_scaler = between(0, 1), extreme = between(0, 1);
  std::printf("rows=%ld inputs=%ld outputs=%ld bases=%ld order=%d\n", long(rows), long(inputs), long(outputs),
              long(bases), order);
  std::fflush(stdout);

  const Floats grid = generate_grid(inputs, knots), dy = generate(rows * outputs, extreme);
  const Floats base = generate(edges, extreme), spline = generate(edges * bases, extreme),
               scaler = generate(edges, false);
  Floats x = generate(rows * inputs - shorten_x, extreme);
  for (size_t n = 0; n < x.size(); n += 5) x[n] = grid[n % inputs * knots + between(0, knots - 1)];  // on a knot
  const colofast::Layer layer{rows,        inputs,        outputs,
                              bases,       order,         x.data(),
                              base.data(), spline.data(), has_scaler ? scaler.data() : nullptr,
                              grid.data()};

  Floats y(rows * outputs), dx(rows * inputs), d_base(edges), d_spline(edges * bases), d_scaler(edges);
  for (const colofast::Kernels* kernels : colofast::supported_kernels()) {
    kernels->forward(layer, y.data(), threads);
    kernels->input_gradient(layer, dy.data(), dx.data(), threads);
    kernels->weight_gradients(layer, dy.data(),
                              {d_base.data(), d_spline.data(), has_scaler ? d_scaler.data() : nullptr}, threads);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return EXIT_FAILURE;
  engine.seed(std::atoi(argv[1]));
  for (int count = std::atoi(argv[2]); count > 0; --count) run_one_layer(argc > 3);
}
