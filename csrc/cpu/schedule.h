// Cuts the forward pass into tasks. Only the bands depend on the number of threads, and they change no sum.
#pragma once

#include <vector>

#include "cpu/sweep.h"

namespace rotsym::ROTSYM_TARGET {

class Schedule {
 public:
  struct Task {
    int group;
    Box block;  // in window coordinates
  };

  Schedule(const Plan& plan, int64_t batch, int threads) : plan_(plan) {
    const int rest = static_cast<int>(batch % kLanes);
    if (batch >= kLanes) parts_.push_back({Sweep::choose(plan, kLanes, batch / kLanes), batch / kLanes, 0});
    if (rest) parts_.push_back({Sweep::choose(plan, rest, batch / kLanes + 1), 1, batch - rest});
    for (const Part& part : parts_) {
      bundles_ += part.blocks * part.sweep.bundles() * plan.groups;
      cost_ += static_cast<double>(part.blocks) * part.sweep.cost() * plan.groups;
      aligned_views_ += static_cast<double>(part.blocks) * part.sweep.aligned_views();
    }
    cost_ *= best_bands(kNominalThreads).second;
    bands_ = best_bands(threads).first;
  }

  int64_t tasks() const { return bundles_ * bands_; }
  // So many consecutive tasks are the bands of one bundle, from the top down.
  int bands() const { return bands_; }
  // Whether each result is that of a single window.
  bool one_window() const {
    const auto whole = [](const Part& part) { return part.sweep.tiles() == 1; };
    return (plan_.per_view || plan_.view_count() == 1) && std::all_of(parts_.begin(), parts_.end(), whole);
  }
  // These three as in Sweep; the typical bundle is that of most images.
  double cost() const { return cost_; }
  double aligned_views() const { return aligned_views_; }
  Bundles typical() const { return parts_[0].sweep.typical(); }

  // Fills in the bundle's lanes.
  Task task(int64_t index, Bundle& bundle) const {
    const int band = static_cast<int>(index % bands_), group = static_cast<int>(index / bands_ % plan_.groups);
    index /= int64_t{bands_} * plan_.groups;
    const Part* part = parts_.data();
    if (index >= part->blocks * part->sweep.bundles()) index -= part->blocks * part->sweep.bundles(), ++part;
    const Sweep& sweep = part->sweep;
    sweep.fill(index % sweep.bundles(), part->first_image + index / sweep.bundles() * kLanes, bundle);
    const int rows = sweep.tile().rows;
    return {group, {{rows * band / bands_, rows * (band + 1) / bands_}, {0, sweep.tile().cols}}};
  }

 private:
  // The whole blocks of kLanes images, or the images left over.
  struct Part {
    Sweep sweep;
    int64_t blocks, first_image;
  };

  // Bands of rows give every thread work when bundles are few, at the price of their overlap. Returns their number,
  // and by what factor the threads then take longer than an even share of the work.
  std::pair<int, double> best_bands(int threads) const {
    std::pair<int, double> best{1, 1};
    if (bundles_ % threads == 0) return best;
    Bundles band = typical();
    const int rows = band.block.rows;
    const double even_share = band.cost_of_one(plan_) * static_cast<double>(bundles_) / threads;
    for (int bands = 1; bands <= std::min({rows, parts_.back().sweep.tile().rows, threads}); ++bands) {
      band.block.rows = ceil_div(rows, bands);
      const double factor = ceil_div<int64_t>(bundles_ * bands, threads) * band.cost_of_one(plan_) / even_share;
      if (bands == 1 || factor < 0.95 * best.second) best = {bands, factor};
    }
    return best;
  }

  const Plan& plan_;
  std::vector<Part> parts_;
  int64_t bundles_ = 0;
  double cost_ = 0, aligned_views_ = 0;
  int bands_ = 1;
};

}  // namespace rotsym::ROTSYM_TARGET
