// The running argmax: in SIMD lanes within a bundle, and then in scalars across bundles.
//
// The first of equal scores must win, but Winograd's rounding can make equal scores differ. So under that method a
// result also tracks its plateau, the chain of nearly equal running maxima that ends at the best score. It keeps the
// plateau's first score, and the highest scores before that and before the best. argmax_results.h judges them.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/runtime/bundle.h"

namespace rotsym::ROTSYM_TARGET {

// Whether a new maximum starts a new plateau. A wrong guess costs only time.
template <class T>
ROTSYM_INLINE auto starts_plateau(T score, T previous) {
  constexpr Real kSmallStep = Real{1} / 1024;
  return score - kSmallStep * larger(score, -score) > previous;
}

// A score and its position, packed so that positions compare in (view, row, column) order.
struct Score {
  Real value = -kInfinity;
  int64_t position = std::numeric_limits<int64_t>::max();

  static int64_t position_of(int64_t view, int64_t row, int64_t col) { return view << 40 | row << 20 | col; }
  int view() const { return static_cast<int>(position >> 40); }
  int row() const { return static_cast<int>(position >> 20 & 0xfffff); }
  int col() const { return static_cast<int>(position & 0xfffff); }

  // NaN beats any number, and the first of equals wins.
  bool beats(const Score& other) const {
    const bool nan = std::isnan(value);
    if (nan != std::isnan(other.value)) return nan;
    return nan || value == other.value ? position < other.position : value > other.value;
  }
};

// The state of one result's argmax. Direct convolution needs only `best`.
struct Candidate {
  Score best, first;                                         // the end and the start of the plateau
  Real before_best = -kInfinity, before_first = -kInfinity;  // upper bounds on the scores at earlier positions
  int64_t start = Score().position;                          // the earliest position seen

  bool empty() const { return start == Score().position; }

  // If all of `other` comes later, the result equals that of one pass over both.
  template <bool Winograd>
  ROTSYM_INLINE void merge(const Candidate& other) {
    if (!Winograd) {
      if (other.best.beats(best)) best = other.best;
      return;
    }
    if (empty()) {
      *this = other;
      return;
    }
    const bool loses = other.best.beats(best);
    const Candidate &winner = loses ? other : *this, &loser = loses ? *this : other;
    const bool joins =
        loser.first.position < winner.first.position && !starts_plateau(winner.first.value, loser.best.value);
    const Score from = joins ? loser.first : winner.first;
    const auto highest = [&](int64_t position) {
      return std::max(highest_before(position), other.highest_before(position));
    };
    *this = {winner.best, from, highest(winner.best.position), highest(from.position), std::min(start, other.start)};
  }

 private:
  Real highest_before(int64_t position) const {
    if (position <= start) return -kInfinity;
    if (position <= first.position) return before_first;
    return position <= best.position ? before_best : best.value;
  }
};

// A Candidate in each lane of a register, in tile coordinates. The lanes are one head of kLanes tiles or, in the one-
// lane layout, kWidth heads of one tile.
struct RunningArgmax {
  Register best, first, before_best, before_first;
  RegisterInts best_row, best_col, first_row, first_col;

  void start(Box tile) {
    best = first = before_best = before_first = Register{} - kInfinity;
    best_row = first_row = RegisterInts{} + tile.rows.begin;
    best_col = first_col = RegisterInts{} + tile.cols.begin;
  }

  // Consumes row y, whose scores are `step` apart.
  template <bool Winograd>
  void update(const Vec* scores, ptrdiff_t step, int y, Span cols) {
    const auto for_each_score = [&](auto visit) ROTSYM_INLINED {
      RegisterInts x = RegisterInts{} + cols.begin;
      for (ptrdiff_t i = 0; i < cols.size() * step; i += step, x += 1) visit(load(scores + i), x);
    };
    const RegisterInts row = RegisterInts{} + y;
    const auto restart = [&](RegisterInts lanes, Register score, RegisterInts x, Register previous) ROTSYM_INLINED {
      first = lanes ? score : first;
      before_first = lanes ? previous : before_first;
      first_row = lanes ? row : first_row;
      first_col = lanes ? x : first_col;
    };

    // 1. The maximum of the row and its column, without branches. A NaN shows in the total.
    Register previous = best, high = best, previous_high = before_best, total{};
    RegisterInts col = best_col;
    for_each_score([&](Register score, RegisterInts x) {
      const RegisterInts higher = score > high;
      col = higher ? x : col;
      if (Winograd) previous_high = higher ? high : previous_high;
      high = larger(score, high);
      total += score;
    });
    const RegisterInts improved = high > best;
    RegisterInts new_nan = (total != total) & (best == best);
    best = high;
    best_col = col;
    best_row = improved ? row : best_row;
    // 2. Rare second passes: to find the first NaN, or the start of a plateau.
    if (any(new_nan))
      for_each_score([&](Register score, RegisterInts x) {
        const RegisterInts found = new_nan & (score != score);
        best = found ? score : best;
        best_row = found ? row : best_row;
        best_col = found ? x : best_col;
        new_nan ^= found;
      });
    if (!Winograd) return;
    before_best = previous_high;
    const RegisterInts alone = starts_plateau(high, previous_high);
    if (!any(improved & ~alone)) return restart(improved, high, col, previous_high);
    for_each_score([&](Register score, RegisterInts x) {
      restart(starts_plateau(score, previous), score, x, previous);
      previous = larger(score, previous);
    });
  }

  // Extracts one lane. `origin` gives its view, and takes `tile` and the positions to the last map's coordinates.
  ROTSYM_INLINE Candidate candidate(int lane, const Lane& origin, Box tile) const {
    const auto position = [&](int64_t row, int64_t col) {
      return Score::position_of(origin.view, origin.row + row, origin.col + col);
    };
    return {{best[lane], position(best_row[lane], best_col[lane])},
            {first[lane], position(first_row[lane], first_col[lane])},
            before_best[lane],
            before_first[lane],
            position(tile.rows.begin, tile.cols.begin)};
  }
};

}  // namespace rotsym::ROTSYM_TARGET
