// A block of weights laid out for the kernels: for each input, one row of outputs per coefficient, then the base row.
// A tile is packed just before its use and stays in cache, so no packed copy of the whole layer is ever written.
#pragma once

#include "tasks.h"

namespace colofast {
namespace {

constexpr int kTileInputs = 16;
constexpr int kTileVectors = 4;
constexpr int kTileOutputs = kTileVectors * kLanes;
constexpr int64_t kSweepBytes = 24 * 1024;  // of weights, reread for every row: most of a 32 KB L1 cache

enum class TileOf { kCoefficients, kDifferences };

class Tile {
 public:
  Tile(const Layer& layer, TileOf kind)
      : rows_per_input(layer.bases + (kind == TileOf::kDifferences ? 2 : 1)),
        layer_(layer),
        kind_(kind),
        columns_(smaller(layer.inputs, kTileInputs) * layer.bases),
        storage_((smaller(layer.inputs, kTileInputs) * rows_per_input + 2 * kMaxOrder) * kTileVectors) {}

  void pack(Range inputs, Range outputs) {
    vectors_ = ceil_div(outputs.size, kLanes);
    // Factors reach up to kMaxOrder rows past either end, with a factor of zero.
    std::memset(storage_, 0, kMaxOrder * vectors_ * sizeof(Vec));
    std::memset(rows(inputs.size), 0, kMaxOrder * vectors_ * sizeof(Vec));
    for_pieces(outputs, kLanes, [&](Range some, int64_t vector) { pack_vector(inputs, some, rows(0) + vector); });
  }

  // The rows of one of the packed inputs, each ceil(outputs / kLanes) vectors long.
  Vec* rows(int64_t input) const { return storage_ + (kMaxOrder + input * rows_per_input) * vectors_; }

  // Cuts the packed inputs into runs whose weights fit L1.
  int64_t inputs_per_sweep(int64_t inputs) const {
    return ceil_div(inputs, ceil_div(inputs * rows_per_input * vectors_ * sizeof(Vec), kSweepBytes));
  }

  const int64_t rows_per_input;

 private:
  void pack_vector(Range inputs, Range outputs, Vec* target) {
    const int64_t bases = layer_.bases, edge = outputs.start * layer_.inputs + inputs.start, step = vectors_;
    const bool differences = kind_ == TileOf::kDifferences;
    Vec base[kTileInputs], scaler[kTileInputs];
    load_columns(layer_.spline + edge * bases, layer_.inputs * bases, outputs.size, inputs.size * bases, columns_);
    load_columns(layer_.base + edge, layer_.inputs, outputs.size, inputs.size, base);
    if (layer_.scaler) load_columns(layer_.scaler + edge, layer_.inputs, outputs.size, inputs.size, scaler);
    const Vec* source = columns_;
    for (int64_t input = 0; input < inputs.size; ++input) {
      const Vec scale = layer_.scaler ? scaler[input] : splat(1);
      Vec previous{};
      for (int64_t basis = 0; basis < bases; ++basis, ++source, target += step) {
        *target = (*source - previous) * scale;
        if (differences) previous = *source;
      }
      if (differences) *target = -previous * scale, target += step;
      *target = base[input], target += step;
    }
  }

  const Layer& layer_;
  const TileOf kind_;
  Buffer<Vec> columns_, storage_;
  int64_t vectors_ = 0;
};

// Copies a block of dy into rows of whole vectors, padded with zeros to whole groups of kLanes rows.
inline void pack_dy(const Layer& layer, const float* dy, Range rows, Range outputs, Vec* target) {
  for (int64_t row = 0; row < rows.size; ++row) {
    const float* source = dy + (rows.start + row) * layer.outputs + outputs.start;
    for (int64_t done = 0; done < outputs.size; done += kLanes) *target++ = load(source + done, outputs.size - done);
  }
  std::memset(target, 0, (round_up(rows.size, kLanes) - rows.size) * ceil_div(outputs.size, kLanes) * sizeof(Vec));
}

}  // namespace
}  // namespace colofast
