// Cuts a pass over every score into tasks: one band of rows of one bundle of one group. Only the number of bands
// depends on the threads, and only in the forward pass of a maximum, where it changes no result.
#pragma once

#include <vector>

#include "cpu/planner/forward_tiling.h"

namespace rotsym::ROTSYM_TARGET {

class ForwardSchedule {
 public:
  struct Task {
    int group;
    Box tile;                      // in tile coordinates
    Box owned[kLanes];             // see ForwardTiling::fill
    bool fills_lanes_with_images;  // so that they share one view and one tile
  };

  ForwardSchedule(const Plan& plan, int64_t batch, int threads, Pass pass = Pass::kForward) : plan_(plan) {
    const int rest = static_cast<int>(batch % kLanes);
    if (batch >= kLanes)
      ranges_.push_back({ForwardTiling::choose(plan, kLanes, batch / kLanes, pass), batch / kLanes, 0});
    if (rest) ranges_.push_back({ForwardTiling::choose(plan, rest, batch / kLanes + 1, pass), 1, batch - rest});
    for (const ImageRange& range : ranges_) {
      bundles_ += range.blocks * range.tiling.bundles() * plan.groups;
      cost_ += static_cast<double>(range.blocks) * range.tiling.cost() * plan.groups;
      aligned_views_ += static_cast<double>(range.blocks) * range.tiling.aligned_views();
    }
    const auto [nominal_bands, imbalance] = best_bands(kNominalThreads);
    cost_ *= imbalance;
    const bool any_bands = plan.output == Output::kMaximum && pass == Pass::kForward;
    bands_ = any_bands ? best_bands(threads).first : with_cheap_bands(nominal_bands);
  }

  int64_t tasks() const { return bundles_ * bands_; }
  // The bands of a bundle are consecutive tasks, from the top down.
  int bands() const { return bands_; }
  // Whether each result comes from a single tile.
  bool one_tile() const {
    const auto untiled = [](const ImageRange& range) { return range.tiling.tiles() == 1; };
    return (plan_.per_view || plan_.view_count() == 1) && std::all_of(ranges_.begin(), ranges_.end(), untiled);
  }
  // As in ForwardTiling, for the whole batch. The typical bundle is that of most images.
  double cost() const { return cost_; }
  double aligned_views() const { return aligned_views_; }
  BundleShape typical() const { return ranges_[0].tiling.typical(); }

  std::vector<CostTerm> cost_terms() const {
    std::vector<CostTerm> terms;
    for (const auto& [tiling, blocks, first_image] : ranges_)
      terms.push_back(
          {static_cast<double>(blocks * tiling.bundles() * plan_.groups), tiling.typical(), tiling.share()});
    return terms;
  }

  // Also sets the bundle's lanes.
  Task task(int64_t index, Bundle& bundle) const {
    const int band = static_cast<int>(index % bands_), group = static_cast<int>(index / bands_ % plan_.groups);
    index /= int64_t{bands_} * plan_.groups;
    const ImageRange* range = ranges_.data();
    if (const int64_t in_first = range->blocks * range->tiling.bundles(); index >= in_first) {
      index -= in_first;
      ++range;
    }
    const ForwardTiling& tiling = range->tiling;
    const int rows = tiling.tile().rows;
    Task task{group,
              {{rows * band / bands_, rows * (band + 1) / bands_}, {0, tiling.tile().cols}},
              {},
              tiling.images() == kLanes};
    tiling.fill(index % tiling.bundles(), range->first_image + index / tiling.bundles() * kLanes, bundle, task.owned);
    return task;
  }

 private:
  // The full blocks of kLanes images, or the remainder of the batch.
  struct ImageRange {
    ForwardTiling tiling;
    int64_t blocks, first_image;
  };

  // Bands give every thread work when bundles are few, at the price of recomputing their halos. Returns the best number
  // of bands, and the time that they take relative to a perfect split.
  std::pair<int, double> best_bands(int threads) const {
    std::pair<int, double> best{1, 1};
    if (bundles_ % threads == 0) return best;
    BundleShape band = typical();
    const int rows = band.tile.rows;
    const double even_share = band.cost_of_one(plan_) * static_cast<double>(bundles_) / threads;
    for (int bands = 1; bands <= std::min(most_bands(), threads); ++bands) {
      band.tile.rows = ceil_div(rows, bands);
      const double factor = ceil_div<int64_t>(bundles_ * bands, threads) * band.cost_of_one(plan_) / even_share;
      if (bands == 1 || factor < 0.95 * best.second) best = {bands, factor};
    }
    return best;
  }

  // Doubles `bands` while that costs next to nothing, and may give more threads work.
  int with_cheap_bands(int bands) const {
    constexpr int kEnoughTasks = 32;
    BundleShape band = typical();
    const auto cost_of = [&](int count) {
      band.tile.rows = ceil_div(typical().tile.rows, count);
      return count * band.cost_of_one(plan_);
    };
    const double most = 1.05 * cost_of(bands);
    while (bundles_ * bands < kEnoughTasks && 2 * bands <= most_bands() && cost_of(2 * bands) < most) bands *= 2;
    return bands;
  }

  int most_bands() const { return std::min(typical().tile.rows, ranges_.back().tiling.tile().rows); }

  const Plan& plan_;
  std::vector<ImageRange> ranges_;
  int64_t bundles_ = 0;
  double cost_ = 0, aligned_views_ = 0;
  int bands_ = 1;
};

}  // namespace rotsym::ROTSYM_TARGET
