// An image cut into tiles, and their transform.
#pragma once

#include "normalise.h"
#include "winograd.h"

namespace colofast {
namespace {

struct Place {
  int64_t sample, row, column;  // in tiles
};

// The tiles that cover a convolution's (N, H, W, K) result, in reading order.
struct Tiling {
  int64_t samples, rows, columns;

  template <class Y, class X>
  static Tiling of(const View<4>& y) {
    return {y.size[0], ceil_div(y.size[1], Y::result.rows), ceil_div(y.size[2], X::result.rows)};
  }

  int64_t count() const { return samples * rows * columns; }

  // Calls body(place, index within the range).
  template <class Body>
  INLINE void for_each(Range tiles, Body&& body) const {
    Place place{tiles.start / columns / rows, tiles.start / columns % rows, tiles.start % columns};
    for (int64_t index = 0; index < tiles.size; ++index) {
      body(place, index);
      if (++place.column < columns) continue;
      place.column = 0;
      if (++place.row == rows) place.row = 0, ++place.sample;
    }
  }
};

// Transformed tiles, as (point, tile, channel). Channels are padded with finite values to whole vectors.
class Points {
 public:
  Points(int64_t points, int64_t tiles, int64_t channels)
      : tile_stride(spread(channels)), point_stride(spread(tiles * tile_stride)), values_(points * point_stride) {}

  float* at(int64_t point, int64_t tile = 0) const { return values_ + point * point_stride + tile * tile_stride; }

  // Fills these with Y window Xᵀ for each tile's window of `image`, after the norm and SiLU if there is a norm.
  template <const Window& Y, const Window& X>
  void transform(const View<4>& image, const Norm& norm, const Tiling& tiling, Range tiles, Range channels) const {
    for_pieces(channels, kChannelsAtOnce, [&](Range some, int64_t) {
      float* target = values_ + (some.start - channels.start);
      norm.statistics ? transform_some<Y, X, true>(image, norm, tiling, tiles, some, target)
                      : transform_some<Y, X, false>(image, norm, tiling, tiles, some, target);
    });
  }

  const int64_t tile_stride, point_stride;

 private:
  static constexpr int64_t kChannelsAtOnce = 128, kRing = 8;

  // Columns are transformed into a ring first, where the next tile finds the two that it shares with this one.
  template <const Window& Y, const Window& X, bool NORMALISES>
  __attribute__((noinline)) void transform_some(const View<4> image, const Norm norm, const Tiling& tiling, Range tiles,
                                                Range channels, float* target) const {
    Vec ring[kRing][Y.matrix.rows][kChannelsAtOnce / kLanes];
    const int64_t row_stride = image.stride[1], ahead = (X.step == 1 ? 4 : X.step) * image.stride[2];
    const int64_t point_step = point_stride, vectors = ceil_div(channels.size, kLanes);
    tiling.for_each(tiles, [&](Place place, int64_t index) INLINED {
      const int64_t top = place.row * Y.step - Y.padding, left = place.column * X.step - X.padding;
      const int64_t first_row = larger(-top, 0), end_row = smaller(image.size[1] - top, Y.matrix.columns);
      const int64_t shared = index && place.column ? X.matrix.columns - X.step : 0;
      for (int64_t column = left + shared; column < left + X.matrix.columns; ++column) {
        auto& slot = ring[column & (kRing - 1)];
        if (column < 0 || column >= image.size[2]) {
          for (auto& row : slot) std::memset(row, 0, vectors * sizeof(Vec));
          continue;
        }
        const float* pixel = image.at(place.sample, top + first_row, column) + channels.start;
        const auto transform_column = [&](auto is_whole) INLINED {
          for_vectors(channels.size, [&](int64_t channel, auto count) INLINED {
            Normaliser normalise{};
            if constexpr (NORMALISES) normalise = Normaliser::of(norm, place.sample, channels.start + channel, count);
            const auto read = [&](int row) INLINED {
              if (!is_whole && (row < first_row || row >= end_row)) return Vec{};
              const float* source = pixel + (is_whole ? row : row - first_row) * row_stride + channel;
              prefetch(source, ahead);
              return NORMALISES ? silu(normalise(load(source, count))) : load(source, count);
            };
            apply<kMatrixOf<Y>>(read, [&](int row, Vec value) INLINED { slot[row][channel / kLanes] = value; });
          });
        };
        end_row - first_row == Y.matrix.columns ? transform_column(std::true_type{})
                                                : transform_column(std::false_type{});
      }
      for (int row = 0; row < Y.matrix.rows; ++row) {
        float* points = target + row * X.matrix.rows * point_step + index * tile_stride;
        for (int64_t v = 0; v < vectors; ++v) {
          apply<kMatrixOf<X>>([&](int j) INLINED { return ring[(left + j) & (kRing - 1)][row][v]; },
                              [&](int j, Vec value) INLINED { store(points + j * point_step + v * kLanes, value); });
        }
      }
    });
  }

  Buffer<float> values_;
};

// Calls body(Y{}, X{}) with the axes of a convolution.
template <class Body>
void with_axes(int64_t height, int64_t row_taps, int64_t column_taps, Resampling resampling, Body&& body) {
  if (resampling == Resampling::kUp) return body(ThreeTapsAfterDoubling{}, ThreeTapsAfterDoubling{});
  if (column_taps == 3) return body(ThreeTaps{}, ThreeTaps{});
  if (row_taps == 1) return body(OneTap{}, OneTap{});
  height <= 2 ? body(ThreeTapsOnTwoRows{}, OneTap{}) : body(ThreeTaps{}, OneTap{});
}

}  // namespace
}  // namespace colofast
