// The gradient source of stored maps. It is dense: every score has a gradient.
#pragma once

#include <optional>
#include <vector>

#include "cpu/backward/backprop.h"
#include "cpu/planner/saving.h"
#include "cpu/runtime/planar_tile.h"

namespace rotsym::ROTSYM_TARGET {

// Tiles that cover every score, as in the forward pass. Each of the schedule's tasks is a bundle here.
class MapsTiling {
 public:
  MapsTiling(const Plan& plan, const Arguments& arguments, const Saving* saving = nullptr)
      : plan_(plan),
        grad_(arguments.values),
        saving_(saving),
        schedule_(plan, arguments.batch, kNominalThreads, Pass::kBackward) {}

  int64_t count() const { return schedule_.tasks() / schedule_.bands() * kLanes; }
  int64_t bundles() const { return schedule_.tasks(); }
  double cost() const { return schedule_.cost(); }
  BundleShape typical() const { return schedule_.typical(); }
  bool sparse() const { return false; }
  bool selects_channels() const { return false; }
  std::vector<CostTerm> cost_terms() const { return schedule_.cost_terms(); }
  const Saving* saving() const { return saving_; }
  int64_t task(int64_t index) const { return index; }

  // Places bundle `index`, finds its scores' gradient, and returns its group.
  int place(int64_t index, Bundle& bundle, std::optional<PlanarTile>& grad) const {
    const ForwardSchedule::Task task = schedule_.task(index, bundle);
    bundle.place(plan_, task.tile);
    grad.emplace(plan_, grad_, bundle, task.group, task.owned);
    return task.group;
  }

 private:
  const Plan& plan_;
  void* const grad_;
  const Saving* const saving_;  // or null
  const ForwardSchedule schedule_;
};

// Gives the gradient of the last map, by the readout's dgrad.
class MapsGradient {
 public:
  using Tiling = MapsTiling;
  using OutputGradient = std::optional<PlanarTile>;

  MapsGradient(const Plan& plan, const Tiling&, const Bundle& bundle, const BackwardLayers& network,
               const OutputGradient& scores, Scratch& scratch)
      : top_(plan.depth()),
        readout_(plan.readout()),
        packed_(network.layers[top_]),
        sums_(network.weight_sums[top_]),
        planar_(*scores),
        tile_(bundle.tiles.back().valid),
        band_(sums_ ? std::min(panel_rows(tile_.cols.size()), tile_.rows.size()) : 1),
        scores_(scratch, tile_.rows, tile_.cols, plan.heads, band_),
        next_summed_(tile_.rows.begin) {}

  int top() const { return top_; }
  // It does not run ahead, but its wgrad reads so many rows behind.
  int lead() const { return band_ - 1; }

  void row(int y, RowPipeline& pipeline, const RowBuffer& grad) {
    const ConvColumns cols = ConvColumns::of(readout_, tile_.cols);
    // 1. The scores' gradient, and dgrad.
    const bool passes_through = packed_.direct->is_identity() && !sums_;
    const ptrdiff_t size = static_cast<ptrdiff_t>(cols.count) * readout_.outputs;
    Vec* const fetched = (passes_through ? grad : scores_).at(y, tile_.cols.begin);
    planar_.fetch(y, fetched);
    const Real squares = passes_through || sums_ ? sum_of_squares(fetched, size) : 0;
    squares_ += squares;
    grad.zero(y, {grad.cols.begin, tile_.cols.begin});
    grad.zero(y, {tile_.cols.end, grad.cols.end});
    if (passes_through) {
      if (squares < kInfinity) return;  // see identity.h
      std::copy_n(fetched, size, scores_.at(y, tile_.cols.begin));
    }
    if (packed_.dgrad)
      packed_.dgrad->row(scores_, cols, y, grad, StoreMode::kOverwrite);
    else
      grad.zero(y, tile_.cols);
    // 2. wgrad, once a band of rows is complete. With the two sides swapped, it sums as [head][channel].
    if (!sums_) return;
    pipeline.advance(top_, y + 1);
    if (y + 1 < std::min(next_summed_ + band_, tile_.rows.end)) return;
    const Span rows{std::exchange(next_summed_, y + 1), y + 1};
    wgrad(readout_.transposed(), readout_.outputs, pipeline.pixels(top_), rows, cols, scores_, sums_);
  }

  void finish() {}

  // The scores count as a single channel. Only the test of the readout's gradient reads this.
  std::vector<double> squares(int) const { return {squares_}; }

 private:
  const int top_;
  const Layer readout_;
  const PackedLayer& packed_;
  Real* const sums_;  // or null
  const PlanarTile& planar_;
  const Box tile_;
  const int band_;          // the rows in one call of wgrad
  const RowBuffer scores_;  // their gradient
  int next_summed_;
  double squares_ = 0;
};

}  // namespace rotsym::ROTSYM_TARGET
