// How the views of a block of images are cut into tiles and dealt to lanes. No choice here depends on the threads.
#pragma once

#include <cmath>
#include <map>
#include <tuple>
#include <vector>

#include "cpu/planner/cost.h"
#include "cpu/runtime/bundle.h"

namespace rotsym::ROTSYM_TARGET {

// A piece is one tile of one view. Lanes take the pieces in turn, and each of them for every image of the block.
class ForwardTiling {
 public:
  // The cheapest way for `images` images, at most kLanes, in a batch of so many `blocks`.
  static ForwardTiling choose(const Plan& plan, int images, int64_t blocks) {
    const int rows = plan.scored_rows().size(), cols = plan.scored_cols().size();
    const Strip strip(plan);
    const int across = std::max(1, static_cast<int>(cols / strip.width + 0.5));
    ForwardTiling best(plan, images, blocks, {1, across}, true);
    const bool full = images == kLanes;
    if (full && computed_share(plan) > kThinShare) return best;

    // With few images, different tiles can fill the idle lanes. Such a bundle cannot skip corners row by row.
    double least = best.cost();
    const auto consider = [&](ForwardTiling&& other) {
      if (const double cost = other.cost(); cost < 0.95 * least) best = std::move(other), least = cost;
    };
    for (int more = 1; more <= kLanes && images * plan.view_count() % kLanes; more *= 2)
      for (int down = 1; down * more <= kLanes; ++down)
        consider(ForwardTiling(plan, images, blocks, {down, across * more}, false));

    // A large canvas has many tiles that see nothing of the image.
    const double size = blank_tile_size(plan, strip);
    if (!plan.canvas.edge && std::min(rows, cols) >= kFewestBlankTiles * size) {
      ForwardTiling sparse(plan, images, blocks,
                           {static_cast<int>(rows / size), std::max(across, static_cast<int>(cols / size))}, false);
      sparse.drop_blank_tiles();
      consider(std::move(sparse));
    }
    if (best.kept_.empty() && !full) best.sort_views();
    return best;
  }

  Size tile() const { return tile_; }
  int tiles() const { return grid_.rows * grid_.cols; }
  int64_t bundles() const { return ceil_div<int64_t>(lanes(), kLanes); }
  double cost() const {
    // A bundle of several views skips only what all of them miss.
    const double one_view = computed_share(*plan_), share = aligned_views() == 0 ? 1
                                                            : images_ == kLanes  ? one_view
                                                                                 : (1 + one_view) / 2;
    return static_cast<double>(bundles()) * typical().cost_of_one(*plan_, share);
  }
  BundleShape typical() const {
    return {static_cast<double>(blocks_ * bundles()), tile_, Pass::kForward, aligned_views() == 0 && tiles() > 1,
            kLanes > 1 && images_ == kLanes};
  }
  // The bundles whose lanes share their coordinates, in units of whole views.
  double aligned_views() const { return kept_.empty() && lanes_per_tile_ % kLanes == 0 ? lanes_per_tile_ / kLanes : 0; }

  void fill(int64_t index, int64_t first_image, Bundle& bundle) const {
    const int views = plan_->view_count();
    bundle.used = 0;
    for (int64_t lane = index * kLanes; lane < std::min(lanes(), (index + 1) * kLanes); ++lane) {
      int tile = static_cast<int>(lane / lanes_per_tile_), slot = static_cast<int>(lane % lanes_per_tile_),
          view = slot / images_;
      if (!kept_.empty()) tile = kept_[lane / images_] / views, view = kept_[lane / images_] % views;
      if (view >= views) return;
      const Box box = tile_box(tile);
      bundle.add({first_image + slot % images_, order_.empty() ? view : order_[view], box.rows.begin, box.cols.begin});
    }
  }

 private:
  static constexpr double kBlankTileOverlaps = 10, kFewestBlankTiles = 6, kMostBlankTiles = 24;  // along one side
  static constexpr double kThinShare = 0.125;  // of the canvas, that a thin image covers at most

  // Strips narrow enough for the rolling rows to stay in L2, unless their overlap would cost more than that saves.
  struct Strip {
    double overlap = 0, width;  // in columns of the last map

    explicit Strip(const Plan& plan) {
      constexpr double kCacheBytes = 700e3, kOverlaps = 6;
      double bytes = 0, scale = 1;
      for (int l = plan.depth() - 1; l >= 0; --l) {
        const Layer& layer = plan.layers[l];
        scale = std::min(scale * layer.stride, 1e6);
        bytes += scale * layer.inputs * (1.5 * layer.kernel + 1) * kBytes;
        overlap += (layer.kernel - 1) / scale;
      }
      width = std::max({kCacheBytes / bytes, kOverlaps * overlap, 48.0});
    }
  };

  // A thin image takes tiles as narrow as itself, or as it is quick to list.
  static double blank_tile_size(const Plan& plan, const Strip& strip) {
    constexpr double kMostTiles = 4e6, kLeastSize = 16;
    const double side = std::max(plan.scored_rows().size(), plan.scored_cols().size());
    const double thickness = side * std::min(plan.canvas.image_rows, plan.canvas.image_cols) / plan.canvas.rows;
    const double thin = std::max(thickness, side / std::sqrt(kMostTiles / plan.view_count()));
    return std::max({kBlankTileOverlaps * strip.overlap, std::min(side / kMostBlankTiles, thin), kLeastSize});
  }

  // With `aligned`, idle lanes keep two tiles from sharing a bundle.
  ForwardTiling(const Plan& plan, int images, int64_t blocks, Size grid, bool aligned)
      : plan_(&plan), images_(images), blocks_(blocks), lanes_per_tile_(images * plan.view_count()) {
    const int rows = plan.scored_rows().size(), cols = plan.scored_cols().size();
    if (aligned) lanes_per_tile_ = ceil_div(lanes_per_tile_, kLanes) * kLanes;
    tile_ = {ceil_div(rows, grid.rows), ceil_div(cols, grid.cols)};
    grid_ = {ceil_div(rows, tile_.rows), ceil_div(cols, tile_.cols)};
  }

  int64_t lanes() const {
    return kept_.empty() ? int64_t{tiles()} * lanes_per_tile_ : static_cast<int64_t>(kept_.size()) * images_;
  }

  // The last tiles overlap their neighbours, so that all have one size.
  Box tile_box(int tile) const {
    const auto span = [](Span all, int i, int size) {
      return Span{0, size}.shifted(std::min(all.begin + i * size, all.end - size));
    };
    return {span(plan_->scored_rows(), tile / grid_.cols, tile_.rows),
            span(plan_->scored_cols(), tile % grid_.cols, tile_.cols)};
  }

  // Views that cover the same part of the canvas share bundles, so that they skip the same corners.
  void sort_views() {
    std::vector<std::tuple<int, int, int>> footprints;
    for (int view = 0; view < plan_->view_count(); ++view) {
      const Span cols = plan_->canvas.covered(plan_->views[view], plan_->canvas.rows / 3);
      footprints.emplace_back(cols.begin, cols.end, view);
    }
    std::sort(footprints.begin(), footprints.end());
    for (const auto& footprint : footprints) order_.push_back(std::get<2>(footprint));
  }

  // Tiles that see nothing of the image have the same scores if they see the same padding. Of those, only a view's
  // first can win.
  void drop_blank_tiles() {
    const int views = plan_->view_count();
    std::map<std::pair<int, int>, std::vector<char>> has_blank;  // by the padding, and then by view
    for (int tile = 0; tile < tiles(); ++tile) {
      Box field = tile_box(tile);
      std::pair<int, int> padding{-1, -1};  // the tile's row and column in the grid, where that meets some
      for (int l = plan_->depth() - 1; l >= 0; --l) {
        const Size map = plan_->maps[l];
        field = {plan_->layers[l].reads(field.rows), plan_->layers[l].reads(field.cols)};
        if (field.rows.begin < 0 || field.rows.end > map.rows) padding.first = tile / grid_.cols;
        if (field.cols.begin < 0 || field.cols.end > map.cols) padding.second = tile % grid_.cols;
        field = {field.rows.clipped({0, map.rows}), field.cols.clipped({0, map.cols})};
      }
      std::vector<char>& seen = has_blank.try_emplace(padding, views).first->second;
      for (int view = 0; view < views; ++view)
        if (!plan_->canvas.misses(plan_->views[view], field.rows, field.cols) || !std::exchange(seen[view], true))
          kept_.push_back(tile * views + view);
    }
  }

  const Plan* plan_;
  int images_;
  int64_t blocks_;
  int lanes_per_tile_;  // lanes per tile
  Size grid_, tile_;
  std::vector<int> order_;  // of the views, if not their own
  std::vector<int> kept_;   // the pieces as tile * views + view, if not all
};

}  // namespace rotsym::ROTSYM_TARGET
