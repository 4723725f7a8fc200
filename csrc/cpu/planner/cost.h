// The cost model: estimates of time, in vector multiply-adds, that rank layouts, tilings and algorithms.
#pragma once

#include <cmath>
#include <vector>

#include "core/plan.h"
#include "cpu/conv/winograd.h"
#include "cpu/planner/coefficients.h"
#include "cpu/planner/overrides.h"

namespace rotsym::ROTSYM_TARGET {

// A choice that changes the rounding must not depend on the number of threads, so it assumes this many.
constexpr int kNominalThreads = 2;

// A backward cost is the mean of the three convolutions that the pass runs: recomputation, dgrad and wgrad.
enum class Pass { kForward, kBackward };
constexpr int kBackwardConvolutions = 3;

constexpr double by_layout(double many_lanes, double one_lane) { return kLanes > 1 ? many_lanes : one_lane; }

// One call of gemm(). `rows` is the mean number of kernel rows that are not on zero padding.
inline double gemm_cost(const CpuCoefficients& c, double rows, int depth, int outputs, int pixels) {
  constexpr double kL1Bytes = 32 << 10;
  const DotOutputs dots(static_cast<int>(rows + 0.5), depth, outputs);
  const int registers = registers_of(outputs - dots.count), blocks_n = ceil_div(registers, kMaxNr);
  const int blocks_m = ceil_div(pixels, max_mr(blocks_n ? ceil_div(registers, blocks_n) : 1));
  const double steps = rows * depth, weights = steps * outputs;
  const double per_step =
      std::max(static_cast<double>(pixels) * registers, c.gemm_least_accumulators * blocks_m * blocks_n);
  const double per_pixel = by_layout(c.gemm_pixel_many, c.gemm_pixel_one) + c.gemm_accumulator * registers + dots.cost;
  const double streamed = by_layout(c.gemm_streamed_many, c.gemm_streamed_one) * blocks_m * weights / kWidth;
  return c.gemm_call + steps * per_step + pixels * per_pixel + (weights * sizeof(Real) > kL1Bytes ? streamed : 0);
}

// One layer of one bundle, by each algorithm.
class LayerCost {
 public:
  // `in` and `pooled` are the sizes of the layer's input and output tiles. With `recomputes_directly`, a backward pass
  // can use Winograd's method only for dgrad and wgrad.
  LayerCost(const CpuCoefficients& c, const Layer& layer, Size in, Size pooled, Pass pass,
            bool recomputes_directly = false) {
    const Size out{pooled.rows * layer.window(), pooled.cols * layer.window()};
    // A slope and a pooling are each one more pass over the row, which costs about as much as storing it did.
    const int passes = (layer.slope > 0 && layer.slope < 1) + layer.pools();
    const double per_row = c.layer_row + c.gemm_accumulator * passes * out.cols * registers_of(layer.outputs);
    const double per_weight =
        pass == Pass::kForward ? 0 : by_layout(c.wgrad_weight_many, c.wgrad_register_one / kWidth);
    const double padding = layer.reads({0, out.rows}).size() - in.rows;
    const double rows = std::max(1.0, layer.kernel - padding * padding / (4 * layer.stride) / out.rows);
    direct_ = out.rows * (per_row + gemm_cost(c, rows, layer.kernel * layer.inputs, layer.outputs, out.cols)) +
              per_weight * static_cast<double>(layer.weights());

    const WinogradShape shape(layer);
    const int tiles = ceil_div(out.cols, shape.tile), depth = shape.points * shape.depth();
    const double weights = static_cast<double>(depth) * layer.kernel * layer.outputs;
    const double input_transform =
        by_layout(c.input_transform_many + c.input_transform_byte_many * kRegisterBytes, c.input_transform_one);
    const double row_in = input_transform * (tiles + shape.chunks - 1) * registers_of(shape.channels);
    const double row_out =
        c.output_transform * tiles * registers_of(layer.outputs) + gemm_cost(c, rows, depth, layer.outputs, tiles);
    winograd_ = in.rows * row_in + out.rows * (per_row + row_out) + per_weight * weights;
    if (recomputes_directly) winograd_ += (direct_ + in.rows * row_in - winograd_) / kBackwardConvolutions;
    packing_ = by_layout(c.filter_transform_many, c.filter_transform_one) / kWidth * weights;

    // Pairs of rows serve the convolution and dgrad. A tile may start and end with half a pair.
    if (!RowPairs::fits(layer)) return;
    const int gemm_rows = RowPairs::gemm_rows(layer);
    const double registers = shape.points * tiles;
    const double pair = gemm_cost(c, gemm_rows - 1, depth, layer.outputs, tiles) +
                        gemm_cost(c, 1, depth, layer.outputs, tiles) +
                        registers * (c.row_pair_term * gemm_rows * layer.inputs + c.row_pair_carry * layer.outputs);
    const double saved = out.rows * gemm_cost(c, rows, depth, layer.outputs, tiles) - (out.rows + 1) / 2.0 * pair;
    row_pairs_ = winograd_ - saved * (pass == Pass::kForward ? 1 : (2.0 - recomputes_directly) / kBackwardConvolutions);
  }

  // What `wanted` comes to in this layer, for a group of so many `bundles`.
  Algorithm choose(Algorithm wanted, double bundles) const {
    if (wanted == Algorithm::kRowPairs && !std::isfinite(row_pairs_)) return Algorithm::kWinograd;
    if (wanted != Algorithm::kCheapest) return wanted;
    return std::min({Algorithm::kDirect, Algorithm::kWinograd, Algorithm::kRowPairs},
                    [&](Algorithm a, Algorithm b) { return time(a, bundles) < time(b, bundles); });
  }
  double by(Algorithm wanted, double bundles) const { return time(choose(wanted, bundles), bundles); }
  // Zero where direct convolution is the cheapest.
  double winograd_saving(double bundles) const { return direct_ - by(Algorithm::kCheapest, bundles); }

 private:
  // The filter transform is amortised over the bundles.
  double time(Algorithm algorithm, double bundles) const {
    if (algorithm == Algorithm::kDirect) return direct_;
    return algorithm == Algorithm::kWinograd ? winograd_ + packing_ / bundles : row_pairs_ + 2 * packing_ / bundles;
  }

  double direct_, winograd_, row_pairs_ = INFINITY, packing_;
};

// Reading one pixel of an image into one lane.
struct ReadCost {
  double planar, channels_last;
  double copying;  // making the pixel's channels-last copy

  explicit ReadCost(const Canvas& canvas, const CpuCoefficients& c = kCpuCoefficients) {
    constexpr int64_t kCachedValues = 1 << 16;  // in an image, past which the lanes' reads miss the cache
    const bool uncached = kLanes > 1 && canvas.plane() * canvas.channels > kCachedValues;
    const int registers = ceil_div(canvas.channels, kWidth);
    planar = (uncached ? c.read_planar_uncached : c.read_planar) * canvas.channels;
    channels_last = by_layout(c.read_channels_last_many, c.read_channels_last_one) * registers;
    copying = c.copy_channels_last * registers;
  }

  // Each pixel is read `reads` times.
  bool copy_pays(double reads) const { return reads * (planar - channels_last) > copying; }
  double least(double reads) const { return copy_pays(reads) ? channels_last + copying / reads : planar; }
};

// The size on the canvas of one score's receptive field.
inline Size receptive_field(const Plan& plan) {
  Size field{1, 1};
  for (int l = plan.depth() - 1; l >= 0; --l) field = plan.input_tile(l, field);
  return field;
}

// Roughly the share of a view that is not background: the image, widened by a receptive field.
inline double computed_share(const Plan& plan) {
  const Canvas& canvas = plan.canvas;
  const Size field = receptive_field(plan);
  const double rows = canvas.image_rows + field.rows, cols = canvas.image_cols + field.cols;
  return !canvas.constant_fill() ? 1 : std::min(1.0, rows * cols / canvas.rows / canvas.cols);
}

// Bundles of one shape, and their cost.
struct BundleShape {
  double count;  // in each group
  Size tile;     // of the last map
  Pass pass;
  bool scattered = false;    // the lanes have different origins
  bool interleaved = false;  // each bundle is one view of consecutive images
  // Only `estimate_of` changes these two.
  const CpuCoefficients* c = &kCpuCoefficients;
  Algorithm algorithm = Algorithm::kCheapest;

  // A tile is clipped to the map only where it is in every lane, so scattered tiles can exceed the map.
  Size input_tile(const Plan& plan, int l, Size out) const {
    return plan.input_tile(l, out, scattered && kLanes > 1 ? 2 : 1);
  }
  Size canvas_tile(const Plan& plan) const {
    Size size = tile;
    for (int l = plan.depth() - 1; l >= 0; --l) size = input_tile(plan, l, size);
    return size;
  }

  // Calls visit(l, its LayerCost) from the last layer to the first.
  template <class Visit>
  void for_each_layer(const Plan& plan, Visit visit) const {
    const int direct_depth = pass == Pass::kBackward ? plan.max_pooled_depth() : 0;
    Size out = tile;
    for (int l = plan.depth() - 1; l >= 0; --l) {
      const Size in = input_tile(plan, l, out);
      visit(l, LayerCost(*c, plan.layers[l], in, out, pass, l < direct_depth));
      out = in;
    }
  }

  // One bundle, with `share` of its pixels computed and the rest copied from the background.
  double cost_of_one(const Plan& plan, double share = 1) const {
    const double overhead = by_layout(c->bundle_many, c->bundle_one);
    const double reads = pass == Pass::kForward ? plan.view_count() * plan.groups : 1;
    const double read =
        interleaved ? c->read_interleaved * plan.canvas.channels : kLanes * ReadCost(plan.canvas, *c).least(reads);
    const Size canvas = canvas_tile(plan);
    const double gather = (by_layout(c->gather_pixel_many, c->gather_pixel_one) + read) * canvas.rows * canvas.cols;
    double layers = 0;
    for_each_layer(plan, [&](int, const LayerCost& layer) { layers += layer.by(algorithm, count); });
    if (pass == Pass::kBackward) return overhead + layers + gather / kBackwardConvolutions;
    const double readout = tile.rows * gemm_cost(*c, 1, plan.layers.back().outputs, plan.heads, tile.cols);
    const double per_score = by_layout(c->argmax_score_many, c->argmax_score_one);
    const double argmax = per_score * tile.rows * (tile.cols + c->argmax_row) * registers_of(plan.heads);
    return overhead + share * (gather + layers + readout) + argmax;
  }

  // What winograd_guards.h adds to a bundle.
  double guard_cost(const Plan& plan) const {
    return c->guard_bundle + (c->guard_score + registers_of(plan.layers.back().outputs)) * tile.rows * tile.cols;
  }

  // What a backward bundle saves by running the last layer only at its winning `pixels`, whose patches it must copy.
  double saved_at_winners(const Plan& plan, double pixels) const {
    const Layer& last = plan.layers.back();
    const Size slots{1, static_cast<int>(by_layout(c->patch_idle_lanes * pixels / kLanes + 1, pixels))};
    const double per_value = by_layout(c->patch_value_many, c->patch_register_one / kWidth);
    const double copies = per_value * pixels * last.inputs * last.kernel * last.kernel * last.window() * last.window();
    return last_layer_cost(plan) -
           LayerCost(*c, last, {last.input_span({0, 1}).size(), 0}, slots, pass).by(Algorithm::kDirect, count) - copies;
  }

  // The same, where it runs for the channel of each of so many `winners` alone. Each multiply-add then loads its
  // operands.
  double saved_by_selection(const Plan& plan, double winners) const {
    const Layer& last = plan.layers.back();
    const double registers = last.kernel * ceil_div(last.kernel * last.inputs, kWidth);
    const double per_winner = (last.window() * last.window() + 2) * (c->gemm_call + c->gemm_accumulator * registers);
    const double sums = c->wgrad_register_one * static_cast<double>(last.weights()) / kWidth;
    return last_layer_cost(plan) - sums - winners * per_winner / kBackwardConvolutions;
  }

  double last_layer_cost(const Plan& plan) const {
    const Layer& last = plan.layers.back();
    const Size in = plan.input_tile(plan.depth() - 1, tile);
    return LayerCost(*c, last, in, tile, pass, last.pool == Pool::kMax).by(algorithm, count);
  }
};

// One term of a schedule's cost: so many bundles of one shape.
struct CostTerm {
  double bundles;
  BundleShape shape;
  double share = 1;          // for cost_of_one()
  double winner_pixels = 0;  // for saved_at_winners(), if the tiling is sparse
};

// The time of a whole pass on one thread, under the overridden algorithm. For refitting the coefficients.
inline CpuEstimate estimate_of(const Plan& plan, const std::vector<CostTerm>& terms) {
  return [plan, terms, algorithm = cpu_overrides.algorithm](const CpuCoefficients& c) {
    double total = 0;
    for (auto [bundles, shape, share, winner_pixels] : terms) {
      shape.c = &c;
      shape.algorithm = algorithm;
      double each = shape.cost_of_one(plan, share);
      if (winner_pixels > 0) each -= shape.saved_at_winners(plan, winner_pixels);
      if (algorithm >= Algorithm::kWinograd) each += shape.guard_cost(plan);
      total += bundles * each * (shape.pass == Pass::kBackward ? kBackwardConvolutions : 1);
    }
    return total;
  };
}

}  // namespace rotsym::ROTSYM_TARGET
