// Chooses the tiles that the backward pass recomputes, and assigns them to lanes. A tile is one winning pixel or, where
// their receptive fields would add up to more, the bounding box of a view's winners. Saved activations come with the
// tiles of the forward pass.
#pragma once

#include <cmath>
#include <numeric>
#include <tuple>
#include <vector>

#include "cpu/conv/identity.h"
#include "cpu/planner/cost.h"
#include "cpu/planner/overrides.h"
#include "cpu/planner/saving.h"
#include "cpu/planner/winners.h"
#include "cpu/runtime/bundle.h"

namespace rotsym::ROTSYM_TARGET {

// A winner within a bundle.
struct LaneWinner {
  int lane, row, col;  // in tile coordinates
  int head;
  Real grad;
  bool first_at_pixel;  // no earlier winner of its lane has this pixel
};

class BackwardTiling {
 public:
  // No choice here depends on the number of threads.
  BackwardTiling(const Plan& plan, const Arguments& arguments, const std::vector<Winner>& winners)
      : plan_(plan), winners_(winners), may_select_(reads_single_channels(arguments)) {
    const BackwardTiles forced = winners.empty() ? BackwardTiles::kByWinner : cpu_overrides.backward_tiles;
    if (forced > BackwardTiles::kByWinner) {
      best_ = boxes(forced == BackwardTiles::kSparseBands ? kMostBands : 1);
      best_.sparse = forced != BackwardTiles::kDenseBoxes;
      return;
    }
    best_ = estimate_by_winner();
    if (forced == BackwardTiles::kCheapest && cost() > kLeastCostPerWinner * static_cast<double>(winners.size()))
      if (Choice boxed = cheapest_boxes(); boxed.cost < cost()) best_ = std::move(boxed);
    if (typical().scattered) list_by_winner();
  }

  // The tasks of the forward pass that hold a winner.
  BackwardTiling(const Plan& plan, const Arguments& arguments, const std::vector<Winner>& winners, const Saving& saving)
      : plan_(plan), winners_(winners), may_select_(reads_single_channels(arguments)), saving_(&saving) {
    const ForwardSchedule& schedule = saving.schedule();
    Bundle bundle;
    double pixels = 0;
    for (int64_t index = 0; index < schedule.tasks(); ++index) {
      const double before = pixels;
      for_each_winner(schedule.task(index, bundle), bundle,
                      [&](int, const Winner& at) { pixels += at.first_at_pixel; });
      if (pixels > before) tasks_.push_back(index);
    }
    const BundleShape shape = best_.typical = schedule.typical();
    best_.cost = saving.backward_cost() * static_cast<double>(bundles()) / static_cast<double>(schedule.tasks());
    const double count = static_cast<double>(std::max<int64_t>(bundles(), 1)) / schedule.bands();
    double saved = saved_by_sparsity(shape, pixels / count, static_cast<double>(winners.size()) / count);
    if (saving.depth() == plan.depth()) saved -= shape.last_layer_cost(plan) / kBackwardConvolutions;
    const BackwardTiles forced = cpu_overrides.backward_tiles;
    best_.sparse = forced > BackwardTiles::kByWinner ? forced != BackwardTiles::kDenseBoxes : saved > 0;
    best_.cost -= count * std::max(saved, 0.0);
  }

  // What a tile for each winner costs at most, before the winners are known.
  static double cost_by_winner(const Plan& plan, int64_t batch) {
    const int64_t positions = int64_t{plan.scored().area()} * (plan.per_view ? 1 : plan.view_count());
    const int64_t pixels = batch * (plan.per_view ? plan.view_count() : 1) * std::min<int64_t>(plan.heads, positions);
    return by_winner(plan, plan.groups * ceil_div<int64_t>(pixels, kLanes)).cost;
  }

  int64_t count() const { return saving_ ? bundles() * kLanes : static_cast<int64_t>(best_.tiles.size()); }
  int64_t bundles() const { return saving_ ? static_cast<int64_t>(tasks_.size()) : best_.bundles(); }
  double cost() const { return best_.cost; }
  const BundleShape& typical() const { return best_.typical; }
  // Whether the last layer runs only at the winners.
  bool sparse() const { return best_.sparse; }
  // Whether it also runs only for each winner's own channel.
  bool selects_channels() const { return sparse() && may_select_; }
  // If this is not null, task() gives each bundle's place in its schedule.
  const Saving* saving() const { return saving_; }
  int64_t task(int64_t index) const { return tasks_[index]; }

  std::vector<CostTerm> cost_terms() const {
    if (typical().scattered) return {{static_cast<double>(bundles()), typical()}};
    std::vector<CostTerm> terms;
    const double weight = static_cast<double>(bundles()) / sample_count(best_);
    for_each_sample(best_, [&](const BundleShape& shape, double pixels) {
      terms.push_back({weight, shape, 1, sparse() ? pixels : 0});
    });
    return terms;
  }

  // Places bundle `index`, lists its winners by row, column and lane, and returns its group.
  int place(int64_t index, Bundle& bundle, std::vector<LaneWinner>& lane_winners) const {
    if (saving_) return place_task(task(index), bundle, lane_winners);
    const WinnerTile *first = &best_.tiles[best_.starts[index]], *end = best_.tiles.data() + best_.starts[index + 1];
    const bool boxed = !typical().scattered;
    bundle.used = 0;
    for (const WinnerTile* tile = first; tile != end; ++tile) {
      const Winner& at = winners_[tile->begin];
      bundle.add({at.image, at.view, boxed ? 0 : at.row, boxed ? 0 : at.col});
    }
    const Box tile_box = boxed ? joint_box(first, end) : Box{{0, 1}, {0, 1}};
    bundle.place(plan_, tile_box);
    lane_winners.clear();
    for (int lane = 0; lane < bundle.used; ++lane)
      for (size_t i = first[lane].begin; i < first[lane].end; ++i) lane_winners.push_back(in_lane(lane, winners_[i]));
    arrange(bundle, lane_winners);
    return winners_[first->begin].group;
  }

 private:
  static constexpr int kMostBands = 4, kEnoughBundles = 6, kSamples = 11;
  static constexpr double kLeastCostPerWinner = 300;  // below this, planning boxes costs more than it could save

  struct WinnerTile {
    size_t begin, end;  // of its winners
    int band = 0, pixels = 1;
    Box box = {};
  };
  struct Choice {
    std::vector<WinnerTile> tiles;
    std::vector<size_t> starts{0};  // the first tile of each bundle, and last the number of tiles
    BundleShape typical{0, {1, 1}, Pass::kBackward};
    bool sparse = false;
    double cost = 0;

    int64_t bundles() const { return static_cast<int64_t>(starts.size()) - 1; }
  };

  // Under an identity readout, unless that needs a gradient, or its zeros would spread one that is not finite.
  bool reads_single_channels(const Arguments& arguments) const {
    if (!arguments.inputs.readout || arguments.grads.readout || plan_.heads != plan_.layers.back().outputs)
      return false;
    for (int group = 0; group < plan_.groups; ++group)
      if (!starts_with_identity(LayerTensors(plan_, arguments.inputs, group, plan_.depth()))) return false;
    return std::all_of(winners_.begin(), winners_.end(), [](const Winner& at) { return std::isfinite(at.grad); });
  }

  // The cost of `bundles` bundles, rounded up to full rounds of the threads.
  static double elapsed(double each, int64_t bundles) {
    return each * kNominalThreads * static_cast<double>(ceil_div<int64_t>(bundles, kNominalThreads));
  }

  static Box joint_box(const WinnerTile* first, const WinnerTile* end) {
    Box box;
    for (; first != end; ++first) box = box.joined(first->box);
    return box;
  }

  static LaneWinner in_lane(int lane, const Winner& at) {
    return {lane, at.row, at.col, at.head, static_cast<Real>(at.grad), at.first_at_pixel};
  }

  // Takes the winners of a placed bundle from the last map's coordinates to the tile's, and sorts them.
  static void arrange(const Bundle& bundle, std::vector<LaneWinner>& lane_winners) {
    for (LaneWinner& winner : lane_winners) {
      winner.row -= bundle.lanes[winner.lane].row;
      winner.col -= bundle.lanes[winner.lane].col;
    }
    const Box tile = bundle.tiles.back().valid;
    if (bundle.used == 1 || tile.area() == 1) return;
    sort_by(&LaneWinner::col, tile.cols, lane_winners);
    sort_by(&LaneWinner::row, tile.rows, lane_winners);
  }

  // Calls visit(lane, winner) for the winners that a task owns. Its bundle is not yet placed.
  template <class Visit>
  void for_each_winner(const ForwardSchedule::Task& task, const Bundle& bundle, Visit visit) const {
    const auto key = [](const Winner& at) { return std::tuple(at.group, at.image, at.view, at.row); };
    for (int i = 0; i < bundle.used; ++i) {
      const Lane& lane = bundle.lanes[i];
      const Span rows = task.owned[i].rows.clipped(task.tile.rows.shifted(lane.row));
      const auto from_row = [&](int row) {
        const std::tuple first(task.group, lane.image, lane.view, row);
        return std::partition_point(winners_.begin(), winners_.end(), [&](auto& at) { return key(at) < first; });
      };
      for (auto at = from_row(rows.begin), end = from_row(rows.end); at < end; ++at)
        if (task.owned[i].cols.contains(at->col)) visit(i, *at);
    }
  }

  int place_task(int64_t index, Bundle& bundle, std::vector<LaneWinner>& lane_winners) const {
    const ForwardSchedule::Task task = saving_->schedule().task(index, bundle);
    lane_winners.clear();
    for_each_winner(task, bundle, [&](int lane, const Winner& at) { lane_winners.push_back(in_lane(lane, at)); });
    bundle.place(plan_, task.tile);
    arrange(bundle, lane_winners);
    return task.group;
  }

  double saved_by_sparsity(const BundleShape& shape, double pixels, double winners) const {
    return may_select_ ? shape.saved_by_selection(plan_, winners) : shape.saved_at_winners(plan_, pixels);
  }

  // A stable counting sort.
  static void sort_by(int LaneWinner::* field, Span range, std::vector<LaneWinner>& lane_winners) {
    std::vector<size_t> next(range.size() + 1);
    for (const LaneWinner& winner : lane_winners) ++next[winner.*field - range.begin + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (const LaneWinner& winner : std::vector<LaneWinner>(lane_winners))
      lane_winners[next[winner.*field - range.begin]++] = winner;
  }

  // Cuts the tiles into bundles, each within one group and one band.
  void assign_lanes(Choice& choice) const {
    const auto kind = [&](size_t i) { return std::pair(winners_[choice.tiles[i].begin].group, choice.tiles[i].band); };
    for (size_t i = 1, count = choice.tiles.size(); i <= count; ++i)
      if (i == count || i == choice.starts.back() + kLanes || kind(i) != kind(i - 1)) choice.starts.push_back(i);
  }

  Choice estimate_by_winner() const {
    std::vector<int64_t> pixels(plan_.groups);
    for (const Winner& winner : winners_) pixels[winner.group] += winner.first_at_pixel;
    int64_t bundles = 0;
    for (const int64_t count : pixels) bundles += ceil_div<int64_t>(count, kLanes);
    return by_winner(plan_, bundles);
  }

  static Choice by_winner(const Plan& plan, int64_t bundles) {
    Choice choice;
    choice.typical.count = static_cast<double>(bundles) / plan.groups;
    choice.typical.scattered = true;
    choice.cost = bundles ? elapsed(choice.typical.cost_of_one(plan), bundles) : 0;
    return choice;
  }

  void list_by_winner() {
    for (size_t i = 0; i < winners_.size(); ++i) {
      if (winners_[i].first_at_pixel) best_.tiles.push_back({i, i});
      ++best_.tiles.back().end;
    }
    assign_lanes(best_);
  }

  // With few views, cutting each into bands of rows gives the threads more bundles.
  Choice cheapest_boxes() const {
    Choice best = boxes(1);
    for (int bands = 2; bands <= kMostBands && best.bundles() < kEnoughBundles && best.cost < 2 * cost(); bands *= 2)
      if (Choice banded = boxes(bands); banded.cost < best.cost) best = std::move(banded);
    return best;
  }

  Choice boxes(int bands) const {
    Choice choice;
    const int band_rows = ceil_div(plan_.scored_rows().size(), bands);
    for (size_t i = 0; i < winners_.size(); ++i) {
      const Winner& winner = winners_[i];
      const int band = bands > 1 ? (winner.row - plan_.bound) / band_rows : 0;
      if (winner.first_in_view || band != choice.tiles.back().band) choice.tiles.push_back({i, i, band, 0});
      WinnerTile& tile = choice.tiles.back();
      ++tile.end;
      tile.pixels += winner.first_at_pixel;
      tile.box = tile.box.joined({{winner.row, winner.row + 1}, {winner.col, winner.col + 1}});
    }
    // If every view has winners, this order makes a bundle one view of consecutive images, which Gather interleaves.
    const auto key = [&](const WinnerTile& tile) {
      const Winner& at = winners_[tile.begin];
      return std::tuple(at.group, tile.band, at.image / kLanes, plan_.per_view ? at.view : 0, tile.begin);
    };
    if (kLanes > 1 && (bands > 1 || plan_.per_view))
      std::sort(choice.tiles.begin(), choice.tiles.end(), [&](auto& a, auto& b) { return key(a) < key(b); });
    assign_lanes(choice);
    estimate(choice);
    return choice;
  }

  static int64_t sample_count(const Choice& choice) { return std::min<int64_t>(choice.bundles(), kSamples); }

  // Calls visit(shape, number of winning pixels) for evenly spaced bundles of boxes.
  template <class Visit>
  static void for_each_sample(const Choice& choice, Visit visit) {
    BundleShape shape = choice.typical;
    for (int64_t sample = 0, samples = sample_count(choice); sample < samples; ++sample) {
      const int64_t i = sample * choice.bundles() / samples;
      const WinnerTile *first = &choice.tiles[choice.starts[i]], *end = choice.tiles.data() + choice.starts[i + 1];
      const Box box = joint_box(first, end);
      shape.tile = {box.rows.size(), box.cols.size()};
      double pixels = 0;
      for (; first != end; ++first) pixels += first->pixels;
      visit(shape, pixels);
    }
  }

  // Sets the cost of a choice of boxes, its typical bundle, and whether it is sparse.
  void estimate(Choice& choice) const {
    const int64_t bundles = choice.bundles(), samples = sample_count(choice);
    BundleShape& typical = choice.typical;
    typical.count = static_cast<double>(bundles) / plan_.groups;
    typical.interleaved = kLanes > 1 && plan_.per_view && winners_.back().image >= kLanes - 1;
    double total = 0, saved = 0;
    Size sides{0, 0};
    for_each_sample(choice, [&](const BundleShape& shape, double pixels) {
      total += shape.cost_of_one(plan_);
      const double winners = static_cast<double>(winners_.size()) / static_cast<double>(bundles);
      saved += saved_by_sparsity(shape, pixels, winners);
      sides = {sides.rows + shape.tile.rows, sides.cols + shape.tile.cols};
    });
    typical.tile = {ceil_div<int>(sides.rows, samples), ceil_div<int>(sides.cols, samples)};
    choice.sparse = saved > 0;
    choice.cost = elapsed((total - std::max(saved, 0.0)) / samples, bundles);
  }

  const Plan& plan_;
  const std::vector<Winner>& winners_;
  const bool may_select_;
  const Saving* const saving_ = nullptr;
  std::vector<int64_t> tasks_;  // of its schedule, one for each bundle
  Choice best_;
};

}  // namespace rotsym::ROTSYM_TARGET
