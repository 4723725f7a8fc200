// Cuts the forward pass into tasks. Only the bands depend on the number of threads, and they change no sum.
#pragma once

#include <vector>

#include "cpu/planner/forward_tiling.h"

namespace rotsym::ROTSYM_TARGET {

class ForwardSchedule {
 public:
  struct Task {
    int group;
    Box tile;  // in tile coordinates
  };

  ForwardSchedule(const Plan& plan, int64_t batch, int threads) : plan_(plan) {
    const int rest = static_cast<int>(batch % kLanes);
    if (batch >= kLanes) ranges_.push_back({ForwardTiling::choose(plan, kLanes, batch / kLanes), batch / kLanes, 0});
    if (rest) ranges_.push_back({ForwardTiling::choose(plan, rest, batch / kLanes + 1), 1, batch - rest});
    for (const ImageRange& range : ranges_) {
      bundles_ += range.blocks * range.tiling.bundles() * plan.groups;
      cost_ += static_cast<double>(range.blocks) * range.tiling.cost() * plan.groups;
      aligned_views_ += static_cast<double>(range.blocks) * range.tiling.aligned_views();
    }
    cost_ *= best_bands(kNominalThreads).second;
    bands_ = best_bands(threads).first;
  }

  int64_t tasks() const { return bundles_ * bands_; }
  // So many consecutive tasks are the bands of one bundle, from the top down.
  int bands() const { return bands_; }
  // Whether each result is that of a single tile.
  bool one_tile() const {
    const auto untiled = [](const ImageRange& range) { return range.tiling.tiles() == 1; };
    return (plan_.per_view || plan_.view_count() == 1) && std::all_of(ranges_.begin(), ranges_.end(), untiled);
  }
  // These three as in ForwardTiling; the typical bundle is that of most images.
  double cost() const { return cost_; }
  double aligned_views() const { return aligned_views_; }
  BundleShape typical() const { return ranges_[0].tiling.typical(); }

  // Fills in the bundle's lanes.
  Task task(int64_t index, Bundle& bundle) const {
    const int band = static_cast<int>(index % bands_), group = static_cast<int>(index / bands_ % plan_.groups);
    index /= int64_t{bands_} * plan_.groups;
    const ImageRange* range = ranges_.data();
    if (index >= range->blocks * range->tiling.bundles()) index -= range->blocks * range->tiling.bundles(), ++range;
    const ForwardTiling& tiling = range->tiling;
    tiling.fill(index % tiling.bundles(), range->first_image + index / tiling.bundles() * kLanes, bundle);
    const int rows = tiling.tile().rows;
    return {group, {{rows * band / bands_, rows * (band + 1) / bands_}, {0, tiling.tile().cols}}};
  }

 private:
  // The whole blocks of kLanes images, or the images left over.
  struct ImageRange {
    ForwardTiling tiling;
    int64_t blocks, first_image;
  };

  // Bands of rows give every thread work when bundles are few, at the price of their overlap. Returns their number,
  // and by what factor the threads then take longer than an even share of the work.
  std::pair<int, double> best_bands(int threads) const {
    std::pair<int, double> best{1, 1};
    if (bundles_ % threads == 0) return best;
    BundleShape band = typical();
    const int rows = band.tile.rows;
    const double even_share = band.cost_of_one(plan_) * static_cast<double>(bundles_) / threads;
    for (int bands = 1; bands <= std::min({rows, ranges_.back().tiling.tile().rows, threads}); ++bands) {
      band.tile.rows = ceil_div(rows, bands);
      const double factor = ceil_div<int64_t>(bundles_ * bands, threads) * band.cost_of_one(plan_) / even_share;
      if (bands == 1 || factor < 0.95 * best.second) best = {bands, factor};
    }
    return best;
  }

  const Plan& plan_;
  std::vector<ImageRange> ranges_;
  int64_t bundles_ = 0;
  double cost_ = 0, aligned_views_ = 0;
  int bands_ = 1;
};

}  // namespace rotsym::ROTSYM_TARGET
