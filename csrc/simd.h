// Vectors as wide as the instruction set being compiled for, on GCC's and Clang's vector extensions.
// This and the other kernel headers use unnamed namespaces so that the linker cannot merge an AVX-512 copy of a
// function with the portable one.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace colofast {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

// Calls body(std::integral_constant<int, n>) for an n in 1..MAX that is known only at run time.
template <int MAX, class Body>
INLINE void with_constant(int64_t n, Body&& body) {
  if constexpr (MAX > 1) {
    if (n < MAX) return with_constant<MAX - 1>(n, body);
  }
  body(std::integral_constant<int, MAX>{});
}

INLINE Vec splat(float value) { return value - Vec{}; }
INLINE Vec to_floats(Ints values) { return __builtin_convertvector(values, Vec); }
INLINE Ints truncate(Vec values) { return __builtin_convertvector(values, Ints); }

// The first `count` floats, then zeros.
INLINE Vec load(const float* source, int64_t count) {
  Vec values{};
  if (count >= kLanes) {
    std::memcpy(&values, source, sizeof values);
  } else {
    for (int lane = 0; lane < count; ++lane) values[lane] = source[lane];
  }
  return values;
}

INLINE void store(float* target, Vec values, int64_t count) {
  if (count >= kLanes) {
    std::memcpy(target, &values, sizeof values);
  } else {
    for (int lane = 0; lane < count; ++lane) target[lane] = values[lane];
  }
}

// Lane n of the result is table[index[n] % kLanes].
INLINE Vec pick(Vec table, Ints index) {
#ifdef __clang__
  Vec picked;
  UNROLL for (int n = 0; n < kLanes; ++n) picked[n] = table[index[n] & (kLanes - 1)];
  return picked;
#else
  return __builtin_shuffle(table, index);
#endif
}

template <int HALF, int... LANE>
INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (HALF * kLanes / 2 + LANE / 2 + LANE % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(HALF * kLanes / 2 + LANE / 2 + LANE % 2 * kLanes)...});
#endif
}

// Alternate lanes of a and b, from their lower (0) or upper (1) halves.
template <int HALF>
INLINE Vec zip(Vec a, Vec b) {
  return zip<HALF>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Lane n of the result is the sum of the lanes of term(n).
template <int STEP = 1, class Term>
INLINE Vec lane_sums(const Term& term, int first = 0) {
  if constexpr (STEP == kLanes) {
    return term(first);
  } else {
    const Vec even = lane_sums<2 * STEP>(term, first), odd = lane_sums<2 * STEP>(term, first + STEP);
    return zip<0>(even, odd) + zip<1>(even, odd);
  }
}

INLINE void transpose(Vec (&square)[kLanes]) {
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
    UNROLL for (int n = 0; n < kLanes / 2; ++n) {
      zipped[2 * n] = zip<0>(square[n], square[n + kLanes / 2]);
      zipped[2 * n + 1] = zip<1>(square[n], square[n + kLanes / 2]);
    }
    UNROLL for (int n = 0; n < kLanes; ++n) square[n] = zipped[n];
  }
}

// Reads up to kLanes rows of a matrix into one vector per column; the lanes past `rows` are zero.
inline void load_columns(const float* matrix, int64_t stride, int64_t rows, int64_t columns, Vec* target) {
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) {
    Vec square[kLanes];
    UNROLL for (int n = 0; n < kLanes; ++n) square[n] = n < rows ? load(matrix + n * stride + column, kLanes) : Vec{};
    transpose(square);
    UNROLL for (int n = 0; n < kLanes; ++n) target[column + n] = square[n];
  }
  for (; column < columns; ++column) {
    target[column] = Vec{};
    for (int n = 0; n < smaller(rows, kLanes); ++n) target[column][n] = matrix[n * stride + column];
  }
}

// The inverse of load_columns.
inline void store_columns(float* matrix, int64_t stride, int64_t rows, int64_t columns, const Vec* source) {
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) {
    Vec square[kLanes];
    UNROLL for (int n = 0; n < kLanes; ++n) square[n] = source[column + n];
    transpose(square);
    UNROLL for (int n = 0; n < kLanes; ++n) {
      if (n < rows) store(matrix + n * stride + column, square[n], kLanes);
    }
  }
  for (; column < columns; ++column) {
    for (int n = 0; n < smaller(rows, kLanes); ++n) matrix[n * stride + column] = source[column][n];
  }
}

// 1 / (1 + exp(-x)), with exp(-x) = 2^n exp(r) for |r| <= ln(2) / 2 and a Taylor series for exp(r). NaN gives 0.
INLINE Vec sigmoid(Vec x) {
  constexpr float kLimit = 87, kLog2E = 1.44269504f;                   // exp(kLimit) is still finite
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // n * kLn2High is exact
  const Ints positive = x > -kLimit;
  const Vec power = (positive & (x < kLimit)) ? -x : splat(-kLimit);
  const Ints biased = truncate(power * kLog2E + 127.5f);
  const Vec n = to_floats(biased - 127), r = power - n * kLn2High - n * kLn2Low;
  Vec series = splat(1.f / 5040);
  for (float coefficient : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    series = series * r + coefficient;
  }
  return positive ? 1.f / (1.f + series * (Vec)(biased << 23)) : Vec{};
}

}  // namespace
}  // namespace colofast
