// Estimates of time, in multiply-add instructions, for choosing among ways to do one job. The constants were fitted to
// timings of random shapes on Zen 5, with AVX-512 and with AVX2.
#pragma once

#include "core/plan.h"
#include "cpu/conv/winograd.h"

namespace rotsym::ROTSYM_TARGET {

// A choice that changes the rounding must not depend on the threads, so it assumes this many.
constexpr int kNominalThreads = 2;

// The backward pass is counted per sweep, of which it makes three.
enum class Pass { kForward, kBackward };

constexpr double by_layout(double many_lanes, double one_lane) { return kLanes > 1 ? many_lanes : one_lane; }

// One call of multiply(), where the filter has `rows` rows on average that are not padding.
inline double gemm_cost(double rows, int depth, int outputs, int pixels) {
  constexpr double kPerCall = 80, kPerPixel = by_layout(1, 6), kPerSum = 3;
  constexpr double kLeastSums = 8;  // a smaller tile waits for its own results
  constexpr double kL1Bytes = 32 << 10, kPerStreamedRegister = by_layout(1.6, 0.5);
  const DotOutputs dot_outputs(static_cast<int>(rows + 0.5), depth, outputs);
  const int registers = registers_of(outputs - dot_outputs.count), blocks = ceil_div(registers, kMaxNr);
  const int tiles = ceil_div(pixels, max_mr(blocks ? ceil_div(registers, blocks) : 1));
  const double steps = rows * depth, weights = steps * outputs;
  return kPerCall + steps * std::max(static_cast<double>(pixels) * registers, kLeastSums * tiles * blocks) +
         pixels * (kPerPixel + kPerSum * registers + dot_outputs.cost) +
         (weights * sizeof(Real) > kL1Bytes ? kPerStreamedRegister * tiles * weights / kWidth : 0);
}

// One layer of one bundle, by each method.
class LayerCost {
 public:
  // From the block `in` to the block `out`.
  LayerCost(const Layer& layer, Size in, Size out, Pass pass) {
    constexpr double kPerRow = 400, kInputTile = by_layout(30 + kRegisterBytes, 180), kOutputTile = 48;
    constexpr double kPerPackedWeight = by_layout(64, 110) / kWidth;
    const double per_weight = pass == Pass::kForward ? 0 : by_layout(1.5, 8.0 / kWidth);  // to sum its gradient
    const double padding = layer.reads({0, out.rows}).size() - in.rows;
    const double rows = std::max(1.0, layer.kernel - padding * padding / (4 * layer.stride) / out.rows);
    direct_ = out.rows * (kPerRow + gemm_cost(rows, layer.kernel * layer.inputs, layer.outputs, out.cols)) +
              per_weight * static_cast<double>(layer.weights());

    const WinogradShape shape(layer);
    const int tiles = ceil_div(out.cols, shape.tile), depth = shape.points * shape.depth();
    const double weights = static_cast<double>(depth) * layer.kernel * layer.outputs;
    const double row_in = kInputTile * (tiles + shape.chunks - 1) * registers_of(shape.channels);
    const double row_out =
        kOutputTile * tiles * registers_of(layer.outputs) + gemm_cost(rows, depth, layer.outputs, tiles);
    winograd_ = in.rows * row_in + out.rows * (kPerRow + row_out) + per_weight * weights;
    packing_ = kPerPackedWeight * weights;
  }

  double direct() const { return direct_; }
  // These two where one group's weights serve so many bundles.
  double winograd_saving(double bundles) const { return direct_ - winograd_ - packing_ / bundles; }
  double least(double bundles) const { return direct_ - std::max(0.0, winograd_saving(bundles)); }

 private:
  double direct_, winograd_, packing_;
};

// Reading one pixel of an image into one lane.
struct ReadCost {
  double planar, channels_last, copying;  // the last is for making that pixel channels last

  explicit ReadCost(const Canvas& canvas) {
    constexpr int64_t kCachedValues = 1 << 16;  // in an image, past which the lanes' walks miss the cache
    const bool missing = kLanes > 1 && canvas.plane() * canvas.channels > kCachedValues;
    const int registers = ceil_div(canvas.channels, kWidth);
    planar = (missing ? 5.0 : 3.0) * canvas.channels;
    channels_last = by_layout(6, 4) * registers, copying = 20.0 * registers;
  }

  // Where each pixel is read so many times.
  bool copy_pays(double reads) const { return reads * (planar - channels_last) > copying; }
  double least(double reads) const { return copy_pays(reads) ? channels_last + copying / reads : planar; }
};

// Roughly what is left of a view once its corners are skipped: the image, widened by a receptive field.
inline double computed_share(const Plan& plan) {
  const Canvas& canvas = plan.canvas;
  Size field{1, 1};
  for (int l = plan.depth() - 1; l >= 0; --l) field = plan.input_block(l, field);
  const double rows = canvas.image_rows + field.rows, cols = canvas.image_cols + field.cols;
  return canvas.edge ? 1 : std::min(1.0, rows * cols / canvas.rows / canvas.cols);
}

// Bundles of one shape.
struct BundleShape {
  double count;  // in each group
  Size tile;     // of the last map
  Pass pass;
  bool scattered = false;    // their tiles lie at different places
  bool interleaved = false;  // each is one view of consecutive images

  // Calls visit(l, its LayerCost) from the last layer to the first, and returns the block of the canvas.
  template <class Visit>
  Size for_each_layer(const Plan& plan, Visit visit) const {
    Size out = tile;
    for (int l = plan.depth() - 1; l >= 0; --l) {
      // A tile is cut off at the map's border only where that of every lane is.
      const Size in = plan.input_block(l, out, scattered && kLanes > 1 ? 2 : 1);
      visit(l, LayerCost(plan.layers[l], in, out, pass));
      out = in;
    }
    return out;
  }

  // With `share` of its pixels computed, and the rest copied from the background.
  double cost_of_one(const Plan& plan, double share = 1) const {
    constexpr double kPerBundle = by_layout(12000, 5000), kPerScore = by_layout(9, 15), kScoresPerRow = 6;
    const double reads = pass == Pass::kForward ? plan.view_count() * plan.groups : 1;
    const double per_pixel =
        by_layout(10, 5) + (interleaved ? 4 * plan.canvas.channels : kLanes * ReadCost(plan.canvas).least(reads));
    double layers = 0;
    const Size canvas = for_each_layer(plan, [&](int, const LayerCost& layer) { layers += layer.least(count); });
    const double gather = per_pixel * canvas.rows * canvas.cols;
    if (pass == Pass::kBackward) return kPerBundle + layers + gather / 3;
    const double readout = tile.rows * gemm_cost(1, plan.layers.back().outputs, plan.heads, tile.cols);
    const double argmax = kPerScore * tile.rows * (tile.cols + kScoresPerRow) * registers_of(plan.heads);
    return kPerBundle + share * (gather + layers + readout) + argmax;
  }

  // What winograd_guards.h adds to a bundle.
  double guard_cost(const Plan& plan) const {
    constexpr double kPerBundle = 500, kPerScore = 4;
    const Layer& last = plan.layers.back();
    return kPerBundle + (kPerScore + registers_of(last.outputs)) * tile.rows * tile.cols;
  }

  // What a backward sweep saves by running the last layer at some winning `pixels` alone, whose patches it must copy.
  double saved_at_winners(const Plan& plan, double pixels) const {
    constexpr double kPerCopied = by_layout(3, 4.0 / kWidth), kIdleLanes = 1.15;
    const Layer& last = plan.layers.back();
    const Size slots{1, static_cast<int>(by_layout(kIdleLanes * pixels / kLanes + 1, pixels))};
    const double copies = kPerCopied * pixels * last.inputs * last.kernel * last.kernel;
    return LayerCost(last, plan.input_block(plan.depth() - 1, tile), tile, pass).least(count) -
           LayerCost(last, {last.kernel, 0}, slots, pass).direct() - copies;
  }
};

}  // namespace rotsym::ROTSYM_TARGET
