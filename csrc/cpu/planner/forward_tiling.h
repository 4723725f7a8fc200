// Cuts the views of a block of up to kLanes images into tiles, and assigns one (image, view, tile) to each SIMD lane.
// No choice here depends on the number of threads.
//
// The last tiles overlap their neighbours, so stored scores and their gradient count only in the tile that owns them.
// Blank tiles are dropped only in the forward pass of a maximum.
#pragma once

#include <cmath>
#include <map>
#include <tuple>
#include <vector>

#include "cpu/planner/cost.h"
#include "cpu/runtime/bundle.h"

namespace rotsym::ROTSYM_TARGET {

// Lanes are filled in (tile, view, image) order, with the image varying fastest.
class ForwardTiling {
 public:
  // The cheapest tiling for a block of `images` images, in a batch of `blocks` such blocks.
  static ForwardTiling choose(const Plan& plan, int images, int64_t blocks, Pass pass) {
    const int rows = plan.scored_rows().size(), cols = plan.scored_cols().size();
    const Strip strip(plan);
    const int across = std::max(1, static_cast<int>(cols / strip.width + 0.5));
    const int least_down = pass == Pass::kBackward ? fewest_bands(plan, across) : 1;
    ForwardTiling best(plan, images, blocks, pass, {least_down, across}, true);
    const bool full = images == kLanes, may_drop = plan.output == Output::kMaximum && pass == Pass::kForward;
    if (full && (!may_drop || computed_share(plan) > kThinShare)) return best;

    // With few images, more tiles can fill the idle lanes. A bundle of different tiles cannot use the background.
    double least = best.cost();
    const auto consider = [&](ForwardTiling&& other) {
      const double cost = other.cost();
      if (cost < 0.95 * least) {
        best = std::move(other);
        least = cost;
      }
    };
    for (int more = 1; more <= kLanes && images * plan.view_count() % kLanes; more *= 2)
      for (int down = 1; down * more <= kLanes; ++down)
        consider(ForwardTiling(plan, images, blocks, pass, {least_down * down, across * more}, false));

    // A large canvas has many blank tiles, which miss the image.
    const double size = blank_tile_size(plan, strip);
    if (may_drop && plan.canvas.constant_fill() && std::min(rows, cols) >= kFewestBlankTiles * size) {
      ForwardTiling sparse(plan, images, blocks, pass,
                           {static_cast<int>(rows / size), std::max(across, static_cast<int>(cols / size))}, false);
      sparse.drop_blank_tiles();
      consider(std::move(sparse));
    }
    if (best.kept_.empty() && !full) best.sort_views();
    return best;
  }

  int images() const { return images_; }
  Size tile() const { return tile_; }
  int tiles() const { return grid_.rows * grid_.cols; }
  int64_t bundles() const { return ceil_div<int64_t>(lanes(), kLanes); }
  double cost() const { return static_cast<double>(bundles()) * typical().cost_of_one(*plan_, share()); }
  // The share of a bundle that is not background. A bundle of several views skips only what all of them miss.
  double share() const {
    if (aligned_views() == 0 || pass_ == Pass::kBackward) return 1;
    const double one_view = computed_share(*plan_);
    return images_ == kLanes ? one_view : (1 + one_view) / 2;
  }
  BundleShape typical() const {
    return {static_cast<double>(blocks_ * bundles()), tile_, pass_, aligned_views() == 0 && tiles() > 1,
            kLanes > 1 && images_ == kLanes};
  }
  // The bundles in each tile if their lanes share one origin, and else zero.
  double aligned_views() const { return kept_.empty() && lanes_per_tile_ % kLanes == 0 ? lanes_per_tile_ / kLanes : 0; }

  // Sets the lanes of bundle `index`, and the part of each lane's tile that no earlier tile overlaps.
  void fill(int64_t index, int64_t first_image, Bundle& bundle, Box* owned) const {
    const int views = plan_->view_count();
    bundle.used = 0;
    for (int64_t lane = index * kLanes; lane < std::min(lanes(), (index + 1) * kLanes); ++lane) {
      int tile = static_cast<int>(lane / lanes_per_tile_), slot = static_cast<int>(lane % lanes_per_tile_),
          view = slot / images_;
      if (!kept_.empty()) {
        tile = kept_[lane / images_] / views;
        view = kept_[lane / images_] % views;
      }
      if (view >= views) return;
      const Box box = tile_box(tile);
      owned[bundle.used] = {{plan_->bound + tile / grid_.cols * tile_.rows, box.rows.end},
                            {plan_->bound + tile % grid_.cols * tile_.cols, box.cols.end}};
      bundle.add({first_image + slot % images_, order_.empty() ? view : order_[view], box.rows.begin, box.cols.begin});
    }
  }

 private:
  static constexpr double kBlankTileOverlaps = 10, kFewestBlankTiles = 6, kMostBlankTiles = 24;  // along one side
  static constexpr double kThinShare = 0.125;  // of the canvas, that a thin image covers at most

  // Cache blocking: vertical strips narrow enough for the line buffers to fit in L2, unless their halos would cost more
  // than that saves.
  struct Strip {
    double overlap = 0, width;  // in columns of the last map

    explicit Strip(const Plan& plan) {
      constexpr double kCacheBytes = 700e3, kOverlaps = 6;
      double bytes = 0, scale = 1;
      for (int l = plan.depth() - 1; l >= 0; --l) {
        const Layer& layer = plan.layers[l];
        scale = std::min(scale * layer.step(), 1e6);
        bytes += scale * layer.inputs * (1.5 * layer.kernel + 1) * kBytes;
        overlap += (layer.kernel - 1) / scale;
      }
      width = std::max({kCacheBytes / bytes, kOverlaps * overlap, 48.0});
    }
  };

  // The side of a tile when blank ones are dropped. For a thin image it is the image's thickness, as far as the number
  // of tiles allows.
  static double blank_tile_size(const Plan& plan, const Strip& strip) {
    constexpr double kMostTiles = 4e6, kLeastSize = 16;
    const double side = std::max(plan.scored_rows().size(), plan.scored_cols().size());
    const double thickness = side * std::min(plan.canvas.image_rows, plan.canvas.image_cols) / plan.canvas.rows;
    const double thin = std::max(thickness, side / std::sqrt(kMostTiles / plan.view_count()));
    return std::max({kBlankTileOverlaps * strip.overlap, std::min(side / kMostBlankTiles, thin), kLeastSize});
  }

  // The backward pass keeps the gradient of a tile's whole canvas, so a tall one is cut into so many.
  static int fewest_bands(const Plan& plan, int across) {
    constexpr double kMostBytes = 4 << 20;
    const double bytes =
        static_cast<double>(plan.canvas.rows) * plan.canvas.cols / across * plan.canvas.channels * kBytes;
    const int with_small_halos = plan.canvas.rows / (4 * receptive_field(plan).rows);
    return std::max(1, std::min(static_cast<int>(bytes / kMostBytes), with_small_halos));
  }

  // `aligned` pads each tile to full bundles with idle lanes, so that no bundle mixes tiles.
  ForwardTiling(const Plan& plan, int images, int64_t blocks, Pass pass, Size grid, bool aligned)
      : plan_(&plan), images_(images), blocks_(blocks), pass_(pass), lanes_per_tile_(images * plan.view_count()) {
    const int rows = plan.scored_rows().size(), cols = plan.scored_cols().size();
    if (aligned) lanes_per_tile_ = ceil_div(lanes_per_tile_, kLanes) * kLanes;
    tile_ = {ceil_div(rows, grid.rows), ceil_div(cols, grid.cols)};
    // Stored tiles that share no cache line are written faster.
    const int whole = ceil_div(tile_.cols, kLanes) * kLanes;
    if (plan.output == Output::kMaps && cols % whole == 0) tile_.cols = whole;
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

  // Puts views that cover the same part of the canvas into one bundle, so that its lanes share their background.
  void sort_views() {
    std::vector<std::tuple<int, int, int>> footprints;
    for (int view = 0; view < plan_->view_count(); ++view) {
      const Span cols = plan_->canvas.covered(plan_->views[view], plan_->canvas.rows / 3);
      footprints.emplace_back(cols.begin, cols.end, view);
    }
    std::sort(footprints.begin(), footprints.end());
    for (const auto& footprint : footprints) order_.push_back(std::get<2>(footprint));
  }

  // Blank tiles that meet the same zero padding have the same scores. Of those, only a view's first can win.
  void drop_blank_tiles() {
    const int views = plan_->view_count();
    const Halo halo = plan_->halo(0);
    std::map<std::pair<int, int>, std::vector<char>> has_blank;  // by the padding, and then by view
    for (int tile = 0; tile < tiles(); ++tile) {
      const ReceptiveField field(plan_->canvas, plan_->layers[0], halo, tile_box(tile));
      // Tiles in one row or column of the grid meet the same padding along that axis.
      const std::pair padding{field.pads_rows ? tile / grid_.cols : -1, field.pads_cols ? tile % grid_.cols : -1};
      std::vector<char>& seen = has_blank.try_emplace(padding, views).first->second;
      for (int view = 0; view < views; ++view)
        if (!field.misses_image(plan_->canvas, plan_->views[view]) || !std::exchange(seen[view], true))
          kept_.push_back(tile * views + view);
    }
  }

  const Plan* plan_;
  int images_;
  int64_t blocks_;
  Pass pass_;
  int lanes_per_tile_;
  Size grid_, tile_;
  std::vector<int> order_;  // of the views; empty for their own order
  std::vector<int> kept_;   // tile * views + view of the tiles that are not dropped; empty for all
};

}  // namespace rotsym::ROTSYM_TARGET
