// Takes the winners' gradients back through one bundle's windows. The recomputed maps and their gradients roll down
// the windows together, so that only a receptive field's worth of rows is kept.
#pragma once

#include <vector>

#include "cpu/planting.h"
#include "cpu/winograd_guards.h"

namespace rotsym::ROTSYM_TARGET {

class Propagation {
 public:
  // Stages before `lowest` need no gradient. `guard` is null if every layer is direct.
  Propagation(const Plan& plan, const Bundle& bundle, const Gather& gather, const AdjointNetwork& network,
              Planting& planting, int lowest, ReluGuard* guard, Scratch& scratch)
      : plan_(plan),
        bundle_(bundle),
        network_(network),
        planting_(planting),
        guard_(guard),
        interrupt_(network.interrupt),
        top_(planting.top()),
        bottom_(std::min(lowest, top_)),
        levels_(make_levels()),
        kept_(rows_to_keep()),
        scan_(plan, bundle, gather, {network.layers, network.interrupt, true}, kept_.data(), scratch) {
    for (int l = bottom_; l <= top_; ++l) allocate(l, scratch);
  }

  // Returns the gradient of the canvas, if that is the lowest stage.
  Rows run() {
    for (int l = bottom_; levels_[bottom_].next_row < valid(bottom_).rows.end; l = std::max(l - 1, bottom_)) {
      while (waits(l)) ++l;
      produce(l, levels_[l].next_row++);
    }
    planting_.finish();
    if (guard_) guard_->update(scan_);
    for (int l = std::max(bottom_, 1); l <= top_; ++l) levels_[l].bias.add_to(network_.bias_sums[l - 1]);
    return levels_[0].pixels;
  }

  // After run(): the squares of stage l's gradient, summed by channel. Empty where that was not needed.
  std::vector<double> squares(int l) const { return (l > top_ ? planting_.bias() : levels_[l].bias).squares(); }

 private:
  // The gradient of one stage.
  struct Level {
    const WinogradAdjoint* maker = nullptr;  // of the layer that made the stage, if it has that form
    int tiles = 0;                           // of that layer
    int band = 1;                            // the rows that its weights' gradient is summed over at a time
    int next_row = 0, next_summed = 0;
    Rows pixels, result;  // `result` is what that layer's adjoint reads: the same rows, or their transform
    Rows spectrum;        // room for the adjoint of the next layer
    BiasGradient bias;
  };

  Box valid(int l) const { return bundle_.stages[l].valid; }

  std::vector<Level> make_levels() const {
    std::vector<Level> levels(top_ + 1);
    for (int l = bottom_; l <= top_; ++l) {
      Level& level = levels[l];
      const int rows = valid(l).rows.size(), cols = valid(l).cols.size();
      if (l && network_.layers[l - 1].adjoint) level.maker = &*network_.layers[l - 1].adjoint;
      if (level.maker) level.tiles = ceil_div(cols, level.maker->shape.tile);
      level.band = ceil_div(rows, ceil_div(rows, panel_rows(level.maker ? level.tiles : cols)));
      level.next_row = level.next_summed = valid(l).rows.begin;
    }
    return levels;
  }

  // A map runs `lead` rows ahead of its gradient. Its ReLU needs those rows, and the next layer's weights a band more.
  std::vector<Kept> rows_to_keep() const {
    std::vector<Kept> kept(plan_.depth() + 2);
    int lead = planting_.lead();
    kept[top_].pixels = lead + 1;
    for (int l = top_ - 1; l >= std::max(bottom_ - 1, 0); --l) {
      const auto reads = [&](int rows) {
        return std::min(plan_.layers[l].reads({0, rows}).size(), valid(l).rows.size());
      };
      const int for_weights = reads(lead + levels_[l + 1].band);
      lead = reads(lead + 1) - 1;
      kept[l] =
          levels_[l + 1].maker ? Kept{l >= std::max(bottom_, 1) ? lead + 1 : 0, for_weights} : Kept{for_weights, 0};
    }
    return kept;
  }

  void allocate(int l, Scratch& scratch) {
    Level& level = levels_[l];
    const Rows& map = scan_.pixels(l);
    const int read =
        l ? std::max(level.band, ceil_div(plan_.layers[l - 1].kernel, plan_.layers[l - 1].stride)) : map.rows.size();
    level.pixels =
        Rows(scratch, map.rows, map.cols, map.channels, (level.maker ? 1 : read) + (l == top_ ? planting_.lead() : 0));
    level.result = level.maker ? level.maker->shape.make_spectra(scratch, map.rows, level.tiles, map.channels, read)
                               : level.pixels;
    if (const WinogradAdjoint* reader = l < top_ ? levels_[l + 1].maker : nullptr)
      level.spectrum = reader->shape.make_spectra(scratch, map.rows, levels_[l + 1].tiles, reader->shape.channels, 1);
    level.bias = BiasGradient(scratch, map.channels);
  }

  // Whether stage l's next row waits for more rows of the stage after it.
  bool waits(int l) const {
    const int y = levels_[l].next_row;
    return l < top_ &&
           levels_[l + 1].next_row < std::min(plan_.layers[l].readers({y, y + 1}).end, valid(l + 1).rows.end);
  }

  void produce(int l, int y) {
    Level& level = levels_[l];
    const Rows& grad = level.pixels;
    const Span cols = valid(l).cols;
    interrupt_.after(cols.size() * plan_.layers[std::max(l - 1, 0)].weights());
    // 1. From the stage after it.
    if (l == top_) {
      planting_.row(y, scan_, grad);
    } else {
      const Level& above = levels_[l + 1];
      grad.zero(y, grad.cols);
      if (above.maker)
        above.maker->add_row(above.result, above.tiles, y, level.spectrum,
                             grad.at(y, bundle_.stages[l].padded.cols.begin));
      else
        network_.layers[l].transposed->send_row(above.result, Columns::of(plan_.layers[l], valid(l + 1).cols), y, grad,
                                                Finish::kAdd);
    }
    if (l == 0) return;
    // 2. Through the ReLU.
    scan_.advance(l, y + 1);
    level.bias.gate(scan_.pixels(l), grad, y, cols);
    if (level.maker) {
      guard_->inspect(scan_, l, y, cols);
      grad.zero(y, {cols.end, grad.cols.end});
      level.maker->transform(grad.at(y, cols.begin), level.tiles, level.result, y);
    }
    // 3. To the weights.
    Real* const sums = network_.weight_sums[l - 1];
    if (!sums || (y + 1 < level.next_summed + level.band && y + 1 < grad.rows.end)) return;
    const Span rows{std::exchange(level.next_summed, y + 1), y + 1};
    const Layer& layer = plan_.layers[l - 1];
    if (level.maker)
      level.maker->add_weight_gradient(level.result, rows, level.tiles, scan_.spectra(l - 1), sums);
    else
      add_weight_gradient(layer, layer.kernel * layer.inputs, grad, rows, Columns::of(layer, cols), scan_.pixels(l - 1),
                          sums);
  }

  const Plan& plan_;
  const Bundle& bundle_;
  const AdjointNetwork& network_;
  Planting& planting_;
  ReluGuard* const guard_;
  InterruptCheck interrupt_;
  const int top_, bottom_;
  std::vector<Level> levels_;
  const std::vector<Kept> kept_;
  Scan scan_;
};

}  // namespace rotsym::ROTSYM_TARGET
