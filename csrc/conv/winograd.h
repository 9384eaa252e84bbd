// Winograd's minimal filtering along one axis: outputs = result (filter taps ⊙ data inputs). A convolution applies one
// such axis down its rows and one across its columns, so each "point" is one matrix product over channels.
#pragma once

#include "simd.h"

namespace colofast {
namespace {

constexpr int kMaxPoints = 6;

struct Matrix {
  int rows, columns;
  float at[kMaxPoints][kMaxPoints];

  constexpr Matrix transposed() const {
    Matrix result{columns, rows, {}};
    for (int i = 0; i < rows; ++i)
      for (int j = 0; j < columns; ++j) result.at[j][i] = at[i][j];
    return result;
  }

  constexpr Matrix without_row(int row) const {
    Matrix result{rows - 1, columns, {}};
    for (int i = 0; i < rows - 1; ++i)
      for (int j = 0; j < columns; ++j) result.at[i][j] = at[i + (i >= row)][j];
    return result;
  }

  constexpr Matrix without_column(int column) const { return transposed().without_row(column).transposed(); }

  // Adds up neighbouring rows in twos. With an offset of 1 the first row stays alone.
  constexpr Matrix paired_rows(int offset) const {
    Matrix result{(rows + offset + 1) / 2, columns, {}};
    for (int i = 0; i < rows; ++i)
      for (int j = 0; j < columns; ++j) result.at[(i + offset) / 2][j] += at[i][j];
    return result;
  }
};

// A matrix applied to runs of pixels that start `step` apart, the first of them `padding` before the image.
struct Window {
  Matrix matrix;
  int step, padding;
};

struct Transforms {
  Matrix data, filter, result;
};

// Four outputs of three taps from six products, by interpolation at these five points and at infinity.
constexpr Transforms interpolating(const double (&points)[5]) {
  Transforms t{{6, 6, {}}, {6, 3, {}}, {4, 6, {}}};
  for (int point = 0; point < 6; ++point) {
    double polynomial[6] = {1}, scale = 1;  // it has a root at each of the other finite points
    for (int other = 0; other < 5; ++other) {
      if (other == point) continue;
      for (int n = 5; n >= 0; --n) polynomial[n] = (n ? polynomial[n - 1] : 0) - points[other] * polynomial[n];
      if (point < 5) scale *= points[point] - points[other];
    }
    for (int n = 0; n < 6; ++n) t.data.at[point][n] = polynomial[n];
    double power = 1;
    for (int n = 0; n < 4 && point < 5; power *= points[point], ++n) {
      t.result.at[n][point] = power;
      if (n < 3) t.filter.at[point][n] = power / scale;
    }
  }
  t.filter.at[5][2] = t.result.at[3][5] = 1;
  return t;
}

// These points give under half the rounding error of the usual 0, ±1, ±2, for as many operations.
constexpr Transforms kAccurate = interpolating({0, 0.625, -0.625, 1.5, -1.5});
// With these, doubled pixels are zero at -1, and a sum of two outputs does not depend on it, so resampling drops it.
constexpr Transforms kWithMinusOne = interpolating({-1, 0, 1, 2, -2});

struct OneTap {
  static constexpr Matrix filter{1, 1, {{1}}}, result = filter;
  static constexpr Window data{filter, 1, 0};
};

struct ThreeTaps {
  static constexpr Matrix filter = kAccurate.filter, result = kAccurate.result;
  static constexpr Window data{kAccurate.data, 4, 1};
};

// The whole of an axis of two, such as a pair of frames, from three products.
struct ThreeTapsOnTwoRows {
  static constexpr Matrix filter{3, 3, {{0, 1, 0}, {0, -1, 1}, {1, -1, 0}}}, result{2, 3, {{1, 1, 0}, {1, 0, 1}}};
  static constexpr Window data{{3, 2, {{1, 1}, {0, 1}, {1, 0}}}, 2, 0};
};

struct ThreeTapsAfterDoubling {
  static constexpr Matrix filter = kWithMinusOne.filter.without_row(0), result = kWithMinusOne.result.without_column(0);
  static constexpr Window data{kWithMinusOne.data.without_row(0).transposed().paired_rows(1).transposed(), 2, 1};
};

struct ThreeTapsBeforeHalving {
  static constexpr Matrix filter = ThreeTapsAfterDoubling::filter,
                          result = ThreeTapsAfterDoubling::result.paired_rows(0);
  static constexpr Window data{kWithMinusOne.data.without_row(0), 4, 1};
};

// What the weights' gradient uses: dtaps = filterᵀ (resultᵀ doutputs ⊙ data inputs).
template <class Axis>
struct Adjoint {
  static constexpr Matrix filter = Axis::filter.transposed();
  static constexpr Window result{Axis::result.transposed(), Axis::result.rows, 0};
};

template <const Window& WINDOW>
constexpr Matrix kMatrixOf = WINDOW.matrix;

// Calls write(i, row i of M times the vectors read(j)). The loops unroll, so zeros cost nothing.
template <const Matrix& M, class Read, class Write>
INLINE void apply(Read&& read, Write&& write) {
  Vec inputs[M.columns];
  UNROLL for (int j = 0; j < M.columns; ++j) inputs[j] = read(j);
  UNROLL for (int i = 0; i < M.rows; ++i) {
    Vec sum{};
    bool is_first = true;
    UNROLL for (int j = M.columns - 1; j >= 0; --j) {
      if (M.at[i][j] == 0) continue;
      sum = is_first ? M.at[i][j] * inputs[j] : sum + M.at[i][j] * inputs[j];
      is_first = false;
    }
    write(i, sum);
  }
}

// Y read Xᵀ, where read and write take (row, column).
template <const Matrix& Y, const Matrix& X, class Read, class Write>
INLINE void apply(Read&& read, Write&& write) {
  Vec half[Y.rows][X.columns];
  UNROLL for (int j = 0; j < X.columns; ++j) {
    apply<Y>([&](int i) INLINED { return read(i, j); }, [&](int i, Vec value) INLINED { half[i][j] = value; });
  }
  UNROLL for (int i = 0; i < Y.rows; ++i) {
    apply<X>([&](int j) INLINED { return half[i][j]; }, [&](int j, Vec value) INLINED { write(i, j, value); });
  }
}

}  // namespace
}  // namespace colofast
