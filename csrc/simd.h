// Vectors as wide as the instruction set being compiled for, on GCC's and Clang's vector extensions.
// This and the other kernel headers use unnamed namespaces so that the linker cannot merge an AVX-512 copy of a
// function with the portable one.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for a lambda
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

constexpr int kLine = 16;  // floats in a cache line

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

// Not memcpy: that may write anything, so the compiler would read every size and pointer again after each store.
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
INLINE Vec load(const float* source) { return *reinterpret_cast<const Unaligned*>(source); }
INLINE void store(float* target, Vec values) { *reinterpret_cast<Unaligned*>(target) = values; }

// All ones in the first `count` lanes.
INLINE Ints first_lanes(int64_t count) {
  Ints lanes;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes < int32_t(smaller(count, kLanes));
}

// The first `count` floats, then zeros. `count` is at least 1.
INLINE Vec load(const float* source, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(source);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)  // the sanitizer cannot see masked accesses
  return _mm512_maskz_loadu_ps((1 << count) - 1, source);
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  return _mm256_maskload_ps(source, (__m256i)first_lanes(count));
#else
  float values[kLanes] = {};
  std::memcpy(values, source, count * sizeof(float));
  return load(values);
#endif
}

INLINE void store(float* target, Vec values, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(target, values);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  _mm512_mask_storeu_ps(target, (1 << count) - 1, values);
#else  // AVX2's masked store is slow on AMD, and so is a call of memcpy
  float copy[kLanes];
  store(copy, values);
  const float* source = copy;
  UNROLL for (int part = kLanes / 2; part > 0; part /= 2) {
    if (count & part) std::memcpy(target, source, part * sizeof(float)), target += part, source += part;
  }
#endif
}

// Calls body(offset, count) for each vector of a row. Whole vectors get a constant count, and so no branch.
template <class Body>
INLINE void for_vectors(int64_t size, Body&& body) {
  int64_t offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(offset, std::integral_constant<int64_t, kLanes>{});
  if (offset < size) body(offset, size - offset);
}

// Asks for the cache line `offset` floats from `base`, which may lie outside the array: nothing is read.
INLINE void prefetch(const float* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset * sizeof(float)), 0, 2);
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

INLINE float sum_of_lanes(Vec values) {
  UNROLL for (int round = 1; round < kLanes; round *= 2) values = zip<0>(values, values) + zip<1>(values, values);
  return values[0];
}

INLINE void transpose(Vec (&square)[kLanes]) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // here a zip crosses a vector's halves, and takes three shuffles
  Vec pairs[kLanes], fours[kLanes];
  UNROLL for (int n = 0; n < kLanes; n += 2) {
    pairs[n] = _mm256_unpacklo_ps(square[n], square[n + 1]);
    pairs[n + 1] = _mm256_unpackhi_ps(square[n], square[n + 1]);
  }
  UNROLL for (int n = 0; n < kLanes; n += 2) {
    const int first = n / 4 * 4 + n / 2 % 2;
    fours[n] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
    fours[n + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
  }
  UNROLL for (int n = 0; n < 4; ++n) {
    square[n] = _mm256_permute2f128_ps(fours[n], fours[n + 4], 0x20);
    square[n + 4] = _mm256_permute2f128_ps(fours[n], fours[n + 4], 0x31);
  }
#else
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
    UNROLL for (int n = 0; n < kLanes / 2; ++n) {
      zipped[2 * n] = zip<0>(square[n], square[n + kLanes / 2]);
      zipped[2 * n + 1] = zip<1>(square[n], square[n + kLanes / 2]);
    }
    UNROLL for (int n = 0; n < kLanes; ++n) square[n] = zipped[n];
  }
#endif
}

// Calls body(column, count, rows) for each square of a matrix of up to kLanes rows. Whole squares get constant sizes.
template <class Body>
INLINE void for_squares(int64_t rows, int64_t columns, Body&& body) {
  constexpr std::integral_constant<int64_t, kLanes> kWhole;
  int64_t column = 0;
  for (; rows == kLanes && column + kLanes <= columns; column += kLanes) body(column, kWhole, kWhole);
  for (; column < columns; column += kLanes) body(column, columns - column, rows);
}

// Reads up to kLanes rows of a matrix into one vector per column, `step` vectors apart. Lanes past `rows` are zero.
inline void load_columns(const float* matrix, int64_t stride, int64_t rows, int64_t columns, Vec* target,
                         int64_t step = 1) {
  for_squares(rows, columns, [&](int64_t column, auto count, auto height) INLINED {
    Vec square[kLanes];
    UNROLL for (int n = 0; n < kLanes; ++n) square[n] = n < height ? load(matrix + n * stride + column, count) : Vec{};
    transpose(square);
    UNROLL for (int n = 0; n < kLanes; ++n) {
      if (n < count) target[(column + n) * step] = square[n];
    }
  });
}

// The inverse of load_columns, with each row multiplied by its lane of `factors`.
inline void store_columns(float* matrix, int64_t stride, int64_t rows, int64_t columns, const Vec* source,
                          int64_t step = 1, Vec factors = splat(1)) {
  for_squares(rows, columns, [&](int64_t column, auto count, auto height) INLINED {
    Vec square[kLanes];
    UNROLL for (int n = 0; n < kLanes; ++n) square[n] = n < count ? source[(column + n) * step] * factors : Vec{};
    transpose(square);
    UNROLL for (int n = 0; n < kLanes; ++n) {
      if (n < height) store(matrix + n * stride + column, square[n], count);
    }
  });
}

// Both give `x` where it is NaN.
#if defined(__AVX512F__)
INLINE Vec at_least(Vec bound, Vec x) { return _mm512_maskz_max_ps(-1, bound, x); }
INLINE Vec at_most(Vec bound, Vec x) { return _mm512_maskz_min_ps(-1, bound, x); }
#elif defined(__AVX2__)
INLINE Vec at_least(Vec bound, Vec x) { return _mm256_max_ps(bound, x); }
INLINE Vec at_most(Vec bound, Vec x) { return _mm256_min_ps(bound, x); }
#else
INLINE Vec at_least(Vec bound, Vec x) { return bound > x ? bound : x; }
INLINE Vec at_most(Vec bound, Vec x) { return bound < x ? bound : x; }
#endif

// 2^n exp(r) for |r| <= ln(2) / 2, with a Taylor series for exp(r). It is 0 below -87.7 and infinite above 88.4.
INLINE Vec exponential(Vec x) {
  constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;
  constexpr float kRounder = (3 << 22) + 127;  // adding it leaves n, biased as an exponent, in the lowest bits
  x = at_most(splat(89), at_least(splat(-88), x));
  const Vec rounded = x * kLog2E + kRounder, r = x - (rounded - kRounder) * kLn2;
  Vec series = splat(1.f / 720);
  for (float coefficient : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + coefficient;
  return series * (Vec)((Ints)rounded << 23);
}

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exponential(-x)); }
INLINE Vec silu(Vec x) { return x / (1.f + exponential(-x)); }

INLINE Vec silu_slope(Vec x) {
  const Vec gate = sigmoid(x);
  return gate * (1.f + x * (1.f - gate));
}

}  // namespace
}  // namespace colofast
