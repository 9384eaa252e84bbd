// The convolution. A task transforms a run of tiles once. Then, for each block of outputs, it multiplies each point by
// its filters and transforms the products back, so that nothing but x and y is as large as the image.
#include "filters.h"
#include "tiles.h"

namespace colofast {
namespace {

template <class Y, class X>
class Convolution {
  using Block = Filters<Y, X>;
  static constexpr int kPoints = Block::kPoints;

  struct Plan {
    Tiling tiling;
    Split tiles, inputs, outputs;
    float* packed;  // every block of filters, or null where each task packs a block just before it uses it

    int64_t block_size() const { return Block::size(inputs.step, smaller(outputs.total, kBlockOutputs)); }
    int64_t blocks() const { return ceil_div(outputs.total, kBlockOutputs) * inputs.count(); }

    Block block(float* values, int64_t index) const {
      return {values, inputs[index % inputs.count()], Split{outputs.total, kBlockOutputs}[index / inputs.count()]};
    }
  };

 public:
  static void compute(const ConvForward& job, int threads) {
    const Tiling tiling = Tiling::of<Y, X>(job.y);
    const int64_t tiles = tiling.count(), inputs = job.x.size[3], outputs = job.y.size[3];
    threads = useful_threads(double(tiles + kLanes) * kPoints * inputs * ceil_div(outputs, kLanes) / 8, threads);

    // Transformed filters are four times the weights. With few tiles they never leave the cache.
    const int64_t most_tiles = kPoints > 6 ? 48 : kPoints > 1 ? 96 : 192;
    const bool packs_ahead = tiles > 4 * most_tiles;
    const int64_t depth = packs_ahead ? 512 : kPoints > 6 ? 64 : kPoints > 1 ? 128 : 256;
    const int64_t output_blocks = ceil_div(outputs, kBlockOutputs);
    int64_t tile_runs = ceil_div(tiles, packs_ahead ? most_tiles : 2 * most_tiles);
    // More tasks for idle threads come from the outputs first: a cut in the tiles packs the same filters twice.
    const int64_t wanted = threads == 1 ? 1 : tile_runs % threads == 0 ? tile_runs : 4 * threads;
    const int64_t output_runs = smaller(tile_runs >= wanted ? 1 : threads, output_blocks);
    tile_runs = larger(tile_runs, ceil_div(threads, output_runs));
    Plan plan{tiling, Split::into(tiles, tile_runs, kBlockRows), Split::into(inputs, ceil_div(inputs, depth), kLanes),
              Split::into(outputs, output_runs, kBlockOutputs), nullptr};

    const Buffer<float> packed(packs_ahead ? plan.blocks() * plan.block_size() : 0);
    if (packs_ahead) {
      plan.packed = packed;
      for_tasks(plan.blocks(), threads,
                [&](int64_t index) { plan.block(packed + index * plan.block_size(), index).pack(job.weight); });
    }
    run_tasks<Convolution>(plan.tiles.count() * plan.outputs.count(), threads, job, plan);
  }

  Convolution(const ConvForward& job, const Plan& plan)
      : job_(job),
        plan_(plan),
        points_(kPoints, plan.tiles.step, plan.inputs.total),
        filters_(plan.packed ? 0 : plan.block_size()),
        products_(plan.tiles.step * kProductStride) {}

  void run(int64_t task) {
    const Range tiles = plan_.tiles[task / plan_.outputs.count()];
    points_.transform<Y::data, X::data>(job_.x, job_.norm, plan_.tiling, tiles, {0, plan_.inputs.total});
    for_pieces(plan_.outputs[task % plan_.outputs.count()], kBlockOutputs, [&](Range outputs, int64_t) {
      const int64_t first = outputs.start / kBlockOutputs * plan_.inputs.count();
      for (int64_t index = first; index < first + plan_.inputs.count(); ++index) {
        const Block block = plan_.block(plan_.packed ? plan_.packed + index * plan_.block_size() : filters_, index);
        if (!plan_.packed) {
          block.pack(job_.weight);
          if (index + 1 < plan_.blocks()) {
            plan_.block(nullptr, index + 1).look_at(ahead_, job_.weight);
            ahead_.spread_over(kPoints * ceil_div(outputs.size, kPanel) * ceil_div(tiles.size, kBlockRows));
          }
        }
        multiply_points(block, tiles.size);
      }
      finish(tiles, outputs);
    });
  }

 private:
  static constexpr int64_t kProductStride = spread(kPoints * kBlockOutputs);

  void multiply_points(const Block& block, int64_t tiles) {
    for (int point = 0; point < kPoints; ++point) {
      for_pieces({0, block.outputs.size}, kPanel, [&](Range columns, int64_t index) {
        const float* panel = block.panel(point, index);
        ahead_.multiply({points_.at(point) + block.inputs.start, points_.tile_stride, 1, panel, kPanel,
                         products_ + point * kBlockOutputs + columns.start, kProductStride, block.inputs.size,
                         block.inputs.start > 0, plan_.packed ? panel + block.inputs.size * kPanel : nullptr},
                        tiles, columns.size);
      });
    }
  }

  // Transforms the products back, and adds the bias and the residual.
  __attribute__((noinline)) void finish(Range tiles, Range outputs) const {
    constexpr int kHeight = Y::result.rows, kWidth = X::result.rows, kAhead = kWidth == 1 ? 8 : 2 * kWidth;
    const View<4> y = job_.y, residual = job_.residual;
    const View<2> biases = job_.bias;
    plan_.tiling.for_each(tiles, [&](Place place, int64_t index) INLINED {
      const int64_t top = place.row * kHeight, left = place.column * kWidth;
      const int64_t height = y.size[1] - top, width = y.size[2] - left;
      const float* products = products_ + index * kProductStride;
      float* target = y.at(place.sample, top, left) + outputs.start;
      const float* added = residual ? residual.at(place.sample, top, left) + outputs.start : nullptr;
      for_vectors(outputs.size, [&](int64_t output, auto count) INLINED {
        const Vec bias = biases ? load(biases.at(place.sample) + outputs.start + output, count) : Vec{};
        const auto read = [&](int i, int j)
                              INLINED { return load(products + (i * X::result.columns + j) * kBlockOutputs + output); };
        apply<Y::result, X::result>(read, [&](int i, int j, Vec value) INLINED {
          if (i >= height || j >= width) return;
          value += bias;
          if (added) {
            const float* source = added + i * residual.stride[1] + j * residual.stride[2] + output;
            prefetch(source, kAhead * residual.stride[2]);
            value += load(source, count);
          }
          float* pixel = target + i * y.stride[1] + j * y.stride[2] + output;
          prefetch(pixel, kAhead * y.stride[2]);
          store(pixel, value, count);
        });
      });
    });
  }

  const ConvForward& job_;
  const Plan& plan_;
  Points points_;
  Buffer<float> filters_;
  Buffer<float> products_;  // (tile, point, output)
  Lookahead ahead_;
};

}  // namespace

template <InstructionSet SET>
void Kernels<SET>::run(const ConvForward& job, int threads) {
  const auto compute = [&](auto y, auto x) { Convolution<decltype(y), decltype(x)>::compute(job, threads); };
  if (job.resampling == Resampling::kDown) return compute(ThreeTapsBeforeHalving{}, ThreeTapsBeforeHalving{});
  with_axes(job.x.size[1], job.weight.size[2], job.weight.size[3], job.resampling, compute);
}

template struct Kernels<InstructionSet::INSTRUCTION_SET>;

}  // namespace colofast
