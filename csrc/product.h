// The matrix product under convolutions and attention. A few rows of the result stay in registers, and each step adds
// one row of b to them, times one value of a for each. Every sum runs in the order of its terms however it is cut up.
#pragma once

#include "tasks.h"

namespace colofast {
namespace {

constexpr int kPanelVectors = kRegisters / 8;  // six rows of these leave room for a row of b and a value of a
constexpr int kPanel = kPanelVectors * kLanes;
constexpr int kBlockRows = 6;

// c[row][column] = sum over step of a[row][step] * b[step][column]. Strides are in floats.
struct Product {
  const float* a;
  int64_t a_row, a_step;
  const float* b;
  int64_t b_step;
  float* c;
  int64_t c_row;
  int64_t steps;
  bool accumulates;              // adds to c
  const float* ahead = nullptr;  // the next product's b, if it is a contiguous panel that is not yet in cache
};

template <int ROWS, int VECTORS>
__attribute__((noinline)) void multiply_rows(const Product& p, int64_t first, int64_t blocks) {
  const int64_t a_row = p.a_row, a_step = p.a_step, b_step = p.b_step, c_row = p.c_row, steps = p.steps;
  // The next panel's lines are asked for evenly over this product's steps.
  const int64_t lines = p.ahead ? ceil_div(b_step, blocks) : 0;
  int64_t asked = 0;
  for (int64_t row = first; row < first + blocks * ROWS; row += ROWS) {
    const float *a = p.a + row * a_row, *b = p.b;
    float* c = p.c + row * c_row;
    Vec sums[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; ++r) {
      UNROLL for (int v = 0; v < VECTORS; ++v) sums[r][v] = p.accumulates ? load(c + r * c_row + v * kLanes) : Vec{};
    }
    for (int64_t done = 0; done < steps; done += kLine) {
      UNROLL for (int r = 0; r < ROWS; ++r) prefetch(a, (ROWS + r) * a_row);
      for (int64_t line = 0; line < lines; ++line, asked += kLine) prefetch(p.ahead, asked);
      _Pragma("GCC unroll 2") for (int64_t step = smaller(kLine, steps - done); step > 0; --step) {
        Vec factors[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; ++v) factors[v] = load(b + v * kLanes);
        UNROLL for (int r = 0; r < ROWS; ++r) {
          UNROLL for (int v = 0; v < VECTORS; ++v) sums[r][v] += a[r * a_row] * factors[v];
        }
        a += a_step, b += b_step;
      }
    }
    UNROLL for (int r = 0; r < ROWS; ++r) {
      UNROLL for (int v = 0; v < VECTORS; ++v) store(c + r * c_row + v * kLanes, sums[r][v]);
    }
  }
}

// Eight sums in flight keep both multipliers busy.
constexpr int block_rows(int64_t columns) { return columns <= kLanes ? 8 : kBlockRows; }

// `rows` rows of up to kPanel columns. The rows of b and c are whole vectors.
inline void multiply(const Product& product, int64_t rows, int64_t columns) {
  with_constant<kPanelVectors>(ceil_div(columns, kLanes), [&](auto vectors) {
    constexpr int kRows = block_rows(vectors * kLanes);
    const int64_t blocks = rows / kRows;
    if (blocks) multiply_rows<kRows, vectors>(product, 0, blocks);
    if (rows % kRows == 0) return;
    Product last = product;
    if (blocks) last.ahead = nullptr;
    with_constant<kRows - 1>(rows % kRows, [&](auto rest) { multiply_rows<rest, vectors>(last, blocks * kRows, 1); });
  });
}

}  // namespace
}  // namespace colofast
