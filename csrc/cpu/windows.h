// What the backward pass recomputes: each winner's receptive field or, where those add up to more, the box around the
// winners of each view.
#pragma once

#include <numeric>
#include <tuple>
#include <vector>

#include "cpu/bundle.h"
#include "cpu/cost.h"
#include "cpu/overrides.h"
#include "cpu/winners.h"

namespace rotsym::ROTSYM_TARGET {

// A winner within a bundle.
struct Seed {
  int lane, row, col;  // in window coordinates
  int head;
  Real grad;
  bool opens_pixel;  // is the first at its pixel of its lane
};

class Windows {
 public:
  // No choice here depends on the threads.
  Windows(const Plan& plan, const std::vector<Winner>& winners) : plan_(plan), winners_(winners) {
    const Windowing forced = winners.empty() ? Windowing::kFields : cpu_overrides.windowing;
    if (forced > Windowing::kFields) {
      best_ = boxes(forced == Windowing::kSparseBands ? kMostBands : 1);
      best_.sparse = forced != Windowing::kDenseBoxes;
      return;
    }
    best_ = unlisted_fields();
    if (forced == Windowing::kCheapest && cost() > kLeastCostPerWinner * static_cast<double>(winners.size()))
      if (Split boxed = cheapest_boxes(); boxed.cost < cost()) best_ = std::move(boxed);
    if (typical().scattered) list_fields();
  }

  int64_t count() const { return static_cast<int64_t>(best_.windows.size()); }
  int64_t bundles() const { return best_.bundles(); }
  double cost() const { return best_.cost; }
  const Bundles& typical() const { return best_.typical; }
  // Whether the last layer runs only at the winners.
  bool sparse() const { return best_.sparse; }

  // Places bundle `index`, lists its winners by row, column and lane, and returns its group.
  int place(int64_t index, Bundle& bundle, std::vector<Seed>& seeds) const {
    const Window *first = &best_.windows[best_.starts[index]], *end = best_.windows.data() + best_.starts[index + 1];
    const bool boxed = !typical().scattered;
    bundle.used = 0;
    for (const Window* window = first; window != end; ++window) {
      const Winner& at = winners_[window->begin];
      bundle.add({at.image, at.view, boxed ? 0 : at.row, boxed ? 0 : at.col});
    }
    const Box block = boxed ? joint_box(first, end) : Box{{0, 1}, {0, 1}};
    bundle.place(plan_, block);
    seeds.clear();
    for (int lane = 0; lane < bundle.used; ++lane)
      for (size_t i = first[lane].begin; i < first[lane].end; ++i) {
        const Winner& winner = winners_[i];
        seeds.push_back({lane, winner.row - bundle.lanes[lane].row, winner.col - bundle.lanes[lane].col, winner.head,
                         static_cast<Real>(winner.grad), winner.opens_pixel});
      }
    if (boxed && bundle.used > 1) sort_by(&Seed::col, block.cols, seeds), sort_by(&Seed::row, block.rows, seeds);
    return winners_[first->begin].group;
  }

 private:
  static constexpr int kMostBands = 4, kEnoughBundles = 6, kSamples = 11;
  static constexpr double kLeastCostPerWinner = 300;  // of fields, to repay weighing anything else

  struct Window {
    size_t begin, end;  // of its winners
    int band = 0, pixels = 1;
    Box box = {};
  };
  struct Split {
    std::vector<Window> windows;
    std::vector<size_t> starts{0};  // of the bundles, and last their end
    Bundles typical{0, {1, 1}, Pass::kBackward};
    bool sparse = false;
    double cost = 0;

    int64_t bundles() const { return static_cast<int64_t>(starts.size()) - 1; }
  };

  // A bundle runs on one thread, so the others may wait for it.
  static double elapsed(double each, int64_t bundles) {
    return each * kNominalThreads * static_cast<double>(ceil_div<int64_t>(bundles, kNominalThreads));
  }

  static Box joint_box(const Window* first, const Window* end) {
    Box box;
    for (; first != end; ++first) box = box.joined(first->box);
    return box;
  }

  // Stable, by counting.
  static void sort_by(int Seed::* field, Span range, std::vector<Seed>& seeds) {
    std::vector<size_t> next(range.size() + 1);
    for (const Seed& seed : seeds) ++next[seed.*field - range.begin + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (const Seed& seed : std::vector<Seed>(seeds)) seeds[next[seed.*field - range.begin]++] = seed;
  }

  // A bundle's windows share their group's weights, and their band.
  void deal(Split& split) const {
    const auto kind = [&](size_t i) {
      return std::pair(winners_[split.windows[i].begin].group, split.windows[i].band);
    };
    for (size_t i = 1, count = split.windows.size(); i <= count; ++i)
      if (i == count || i == split.starts.back() + kLanes || kind(i) != kind(i - 1)) split.starts.push_back(i);
  }

  Split unlisted_fields() const {
    std::vector<int64_t> pixels(plan_.groups);
    for (const Winner& winner : winners_) pixels[winner.group] += winner.opens_pixel;
    int64_t bundles = 0;
    for (const int64_t count : pixels) bundles += ceil_div<int64_t>(count, kLanes);
    Split split;
    split.typical.count = static_cast<double>(bundles) / plan_.groups, split.typical.scattered = true;
    split.cost = bundles ? elapsed(split.typical.cost_of_one(plan_), bundles) : 0;
    return split;
  }

  void list_fields() {
    for (size_t i = 0; i < winners_.size(); ++i) {
      if (winners_[i].opens_pixel) best_.windows.push_back({i, i});
      ++best_.windows.back().end;
    }
    deal(best_);
  }

  // Bands of rows share a few views out among threads.
  Split cheapest_boxes() const {
    Split best = boxes(1);
    for (int bands = 2; bands <= kMostBands && best.bundles() < kEnoughBundles && best.cost < 2 * cost(); bands *= 2)
      if (Split banded = boxes(bands); banded.cost < best.cost) best = std::move(banded);
    return best;
  }

  Split boxes(int bands) const {
    Split split;
    const int band_rows = ceil_div(plan_.scored_rows().size(), bands);
    for (size_t i = 0; i < winners_.size(); ++i) {
      const Winner& winner = winners_[i];
      const int band = bands > 1 ? (winner.row - plan_.bound) / band_rows : 0;
      if (winner.opens_view || band != split.windows.back().band) split.windows.push_back({i, i, band, 0});
      Window& window = split.windows.back();
      ++window.end, window.pixels += winner.opens_pixel;
      window.box = window.box.joined({{winner.row, winner.row + 1}, {winner.col, winner.col + 1}});
    }
    // Where every view has winners, a bundle is then one view of consecutive images, which is read fastest.
    const auto key = [&](const Window& window) {
      const Winner& at = winners_[window.begin];
      return std::tuple(at.group, window.band, at.image / kLanes, plan_.per_view ? at.view : 0, window.begin);
    };
    if (kLanes > 1 && (bands > 1 || plan_.per_view))
      std::sort(split.windows.begin(), split.windows.end(), [&](auto& a, auto& b) { return key(a) < key(b); });
    deal(split);
    estimate(split);
    return split;
  }

  // From a sample of the bundles.
  void estimate(Split& split) const {
    const int64_t bundles = split.bundles(), samples = std::min<int64_t>(bundles, kSamples);
    Bundles& typical = split.typical;
    typical.count = static_cast<double>(bundles) / plan_.groups;
    typical.interleaved = kLanes > 1 && plan_.per_view && winners_.back().image >= kLanes - 1;
    double total = 0, saved = 0;
    Size sides{0, 0};
    for (int64_t sample = 0; sample < samples; ++sample) {
      const int64_t i = sample * bundles / samples;
      const Window *first = &split.windows[split.starts[i]], *end = split.windows.data() + split.starts[i + 1];
      const Box box = joint_box(first, end);
      typical.block = {box.rows.size(), box.cols.size()};
      double pixels = 0;
      for (; first != end; ++first) pixels += first->pixels;
      total += typical.cost_of_one(plan_), saved += typical.saved_at_winners(plan_, pixels);
      sides = {sides.rows + box.rows.size(), sides.cols + box.cols.size()};
    }
    typical.block = {ceil_div<int>(sides.rows, samples), ceil_div<int>(sides.cols, samples)};
    split.sparse = saved > 0;
    split.cost = elapsed((total - std::max(saved, 0.0)) / samples, bundles);
  }

  const Plan& plan_;
  const std::vector<Winner>& winners_;
  Split best_;
};

}  // namespace rotsym::ROTSYM_TARGET
