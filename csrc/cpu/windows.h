// What the backward pass recomputes: each winner's receptive field or, where those add up to more, the box around the
// winners of each view.
#pragma once

#include <cmath>
#include <numeric>
#include <tuple>
#include <vector>

#include "cpu/bundle.h"
#include "cpu/cost.h"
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
  // For bundles of `lanes` windows. No choice here depends on the threads.
  Windows(const Plan& plan, const std::vector<Winner>& winners, int lanes = kLanes)
      : plan_(plan), winners_(winners), lanes_(lanes) {
    const double fields = cost_of_fields();
    best_ = boxes(1);
    // Bands of rows share a few views out among threads.
    for (int bands = 2; bands <= kMostBands && best_.bundles() < kEnoughBundles && best_.cost < 3 * fields; bands *= 2)
      if (Split banded = boxes(bands); banded.cost < best_.cost) best_ = std::move(banded);
    boxed_ = best_.cost < fields;
    if (!boxed_) best_ = Split{}, best_.cost = fields;
    if (!boxed_ && lanes == kLanes) list_fields();
  }

  int64_t bundles() const { return best_.bundles(); }
  double cost() const { return best_.cost; }
  bool boxed() const { return boxed_; }
  // Whether the last layer runs only at the winners.
  bool sparse() const { return best_.sparse; }
  // A bundle's usual block of the last map.
  Size block() const { return best_.block; }

  // Places bundle `index`, lists its winners by row, column and lane, and returns its group.
  int place(int64_t index, Bundle& bundle, std::vector<Seed>& seeds) const {
    const Window *first = &best_.windows[best_.starts[index]], *end = best_.windows.data() + best_.starts[index + 1];
    bundle.used = 0;
    for (const Window* window = first; window != end; ++window) {
      const Winner& at = winners_[window->begin];
      bundle.add({at.image, at.view, boxed_ ? 0 : at.row, boxed_ ? 0 : at.col});
    }
    const Box block = boxed_ ? joint_box(first, end) : Box{{0, 1}, {0, 1}};
    bundle.place(plan_, block);
    seeds.clear();
    for (int lane = 0; lane < bundle.used; ++lane)
      for (size_t i = first[lane].begin; i < first[lane].end; ++i) {
        const Winner& winner = winners_[i];
        seeds.push_back({lane, winner.row - bundle.lanes[lane].row, winner.col - bundle.lanes[lane].col, winner.head,
                         static_cast<Real>(winner.grad), winner.opens_pixel});
      }
    if (boxed_ && bundle.used > 1) sort_by(&Seed::col, block.cols, seeds), sort_by(&Seed::row, block.rows, seeds);
    return winners_[first->begin].group;
  }

 private:
  static constexpr int kMostBands = 4, kEnoughBundles = 6;

  struct Window {
    size_t begin, end;  // of its winners
    int band = 0, pixels = 1;
    Box box = {};
  };
  struct Split {
    std::vector<Window> windows;
    std::vector<size_t> starts{0};  // of the bundles, and last their end
    Size block{1, 1};
    bool sparse = false;
    double cost = 0;

    int64_t bundles() const { return static_cast<int64_t>(starts.size()) - 1; }
  };

  // A bundle runs on one thread, so a lone one takes as long as two.
  static double elapsed(double total, int64_t bundles) { return bundles % 2 ? total + total / bundles : total; }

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
      if (i == count || i == split.starts.back() + lanes_ || kind(i) != kind(i - 1)) split.starts.push_back(i);
  }

  double cost_of_fields() const {
    std::vector<int64_t> pixels(plan_.groups);
    for (const Winner& winner : winners_) pixels[winner.group] += winner.opens_pixel;
    int64_t bundles = 0;
    for (const int64_t count : pixels) bundles += ceil_div<int64_t>(count, lanes_);
    const double each = bundle_cost(plan_, {1, 1}, lanes_ > 1 ? Lanes::kScattered : Lanes::kOne, Pass::kBackward);
    return elapsed(each * bundles, bundles);
  }

  void list_fields() {
    for (size_t i = 0; i < winners_.size(); ++i) {
      if (winners_[i].opens_pixel) best_.windows.push_back({i, i});
      ++best_.windows.back().end;
    }
    deal(best_);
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
    if (lanes_ > 1 && (bands > 1 || plan_.per_view))
      std::sort(split.windows.begin(), split.windows.end(), [&](auto& a, auto& b) { return key(a) < key(b); });
    deal(split);
    estimate(split);
    return split;
  }

  void estimate(Split& split) const {
    const Lanes lanes = lanes_ > 1 ? Lanes::kAligned : Lanes::kOne;
    double total = 0, saved = 0, rows = 0, cols = 0;
    for (int64_t i = 0; i < split.bundles(); ++i) {
      const Window *first = &split.windows[split.starts[i]], *end = split.windows.data() + split.starts[i + 1];
      const Box box = joint_box(first, end);
      const Size block{box.rows.size(), box.cols.size()};
      int64_t pixels = 0;
      for (; first != end; ++first) pixels += first->pixels;
      total += bundle_cost(plan_, block, lanes, Pass::kBackward);
      saved += saved_at_winners(plan_, block, lanes, pixels);
      rows += block.rows, cols += block.cols;
    }
    const int64_t bundles = std::max<int64_t>(split.bundles(), 1);
    split.block = {static_cast<int>(std::ceil(rows / bundles)), static_cast<int>(std::ceil(cols / bundles))};
    split.sparse = saved > 0;
    split.cost = elapsed(total - std::max(saved, 0.0), bundles);
  }

  const Plan& plan_;
  const std::vector<Winner>& winners_;
  const int lanes_;
  Split best_;
  bool boxed_;
};

}  // namespace rotsym::ROTSYM_TARGET
