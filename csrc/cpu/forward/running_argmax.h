// The running maximum: by vectors within a bundle, then by results across bundles.
//
// Winograd's rounding can part scores that are equal. Beside the highest score we therefore follow the first of the run
// of small steps that led up to it, and the highest score before each of the two. winograd_guards.h judges them.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/runtime/bundle.h"

namespace rotsym::ROTSYM_TARGET {

// Whether a new maximum starts a new run. A wrong guess here costs time, and no exactness.
template <class T>
ROTSYM_INLINE auto starts_run(T score, T previous) {
  constexpr Real kSmallStep = Real{1} / 1024;
  return score - kSmallStep * larger(score, -score) > previous;
}

// A score and its place, which sorts in (view, row, column) order.
struct Score {
  Real value = -kInfinity;
  int64_t place = std::numeric_limits<int64_t>::max();

  static int64_t place_of(int64_t view, int64_t row, int64_t col) { return view << 40 | row << 20 | col; }
  int view() const { return static_cast<int>(place >> 40); }
  int row() const { return static_cast<int>(place >> 20 & 0xfffff); }
  int col() const { return static_cast<int>(place & 0xfffff); }

  // NaN beats any number, and the first of equals wins.
  bool beats(const Score& other) const {
    const bool nan = std::isnan(value);
    if (nan != std::isnan(other.value)) return nan;
    return nan || value == other.value ? place < other.place : value > other.value;
  }
};

// One result, from the scores seen so far. Direct convolution needs only `best`.
struct Candidate {
  Score best, first;                                         // the end and the start of the last run
  Real before_best = -kInfinity, before_first = -kInfinity;  // no score at an earlier place is higher
  int64_t start = Score().place;                             // the earliest place seen

  bool empty() const { return start == Score().place; }

  // Where all of `other` comes later, this gives just what one pass over both would have.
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
    const bool joins = loser.first.place < winner.first.place && !starts_run(winner.first.value, loser.best.value);
    const Score from = joins ? loser.first : winner.first;
    const auto highest = [&](int64_t place) { return std::max(highest_before(place), other.highest_before(place)); };
    *this = {winner.best, from, highest(winner.best.place), highest(from.place), std::min(start, other.start)};
  }

 private:
  Real highest_before(int64_t place) const {
    if (place <= start) return -kInfinity;
    if (place <= first.place) return before_first;
    return place <= best.place ? before_best : best.value;
  }
};

// A Candidate in each lane of a register, in tile coordinates: of one head in every tile or, with one lane, of
// neighbouring heads.
struct RunningArgmax {
  Register best, first, before_best, before_first;
  RegisterInts best_row, best_col, first_row, first_col;

  void start(Box tile) {
    best = first = before_best = before_first = Register{} - kInfinity;
    best_row = first_row = RegisterInts{} + tile.rows.begin;
    best_col = first_col = RegisterInts{} + tile.cols.begin;
  }

  // Takes in row y, whose scores are `step` apart.
  template <bool Winograd>
  void update(const Vec* scores, ptrdiff_t step, int y, Span cols) {
    const auto for_each_score = [&](auto visit) ROTSYM_INLINED {
      RegisterInts x = RegisterInts{} + cols.begin;
      for (ptrdiff_t i = 0; i < cols.size() * step; i += step, x += 1) visit(load(scores + i), x);
    };
    const RegisterInts row = RegisterInts{} + y;
    const auto restart = [&](RegisterInts lanes, Register score, RegisterInts x, Register previous) ROTSYM_INLINED {
      first = lanes ? score : first, before_first = lanes ? previous : before_first;
      first_row = lanes ? row : first_row, first_col = lanes ? x : first_col;
    };

    // 1. One look at each score.
    Register previous = best, high = best, previous_high = before_best, nans{};
    RegisterInts col = best_col;
    for_each_score([&](Register score, RegisterInts x) {
      const RegisterInts higher = score > high;
      col = higher ? x : col;
      if (Winograd) previous_high = higher ? high : previous_high;
      high = larger(score, high);
      nans = score != score ? score : nans;
    });
    const RegisterInts improved = high > best;
    RegisterInts new_nan = (nans != nans) & (best == best);
    best = high, best_col = col;
    best_row = improved ? row : best_row;
    // 2. Seldom, a second: for the first NaN, or for the start of a run.
    if (any(new_nan))
      for_each_score([&](Register score, RegisterInts x) {
        const RegisterInts found = new_nan & (score != score);
        best = found ? score : best, best_row = found ? row : best_row, best_col = found ? x : best_col;
        new_nan ^= found;
      });
    if (!Winograd) return;
    before_best = previous_high;
    const RegisterInts alone = starts_run(high, previous_high);
    if (!any(improved & ~alone)) return restart(improved, high, col, previous_high);
    for_each_score([&](Register score, RegisterInts x) {
      restart(starts_run(score, previous), score, x, previous);
      previous = larger(score, previous);
    });
  }

  // `origin` holds the lane's view, and what turns tile coordinates, as those of `block`, into the last map's.
  ROTSYM_INLINE Candidate candidate(int lane, const Lane& origin, Box tile) const {
    const auto place = [&](int64_t row, int64_t col) {
      return Score::place_of(origin.view, origin.row + row, origin.col + col);
    };
    return {{best[lane], place(best_row[lane], best_col[lane])},
            {first[lane], place(first_row[lane], first_col[lane])},
            before_best[lane],
            before_first[lane],
            place(tile.rows.begin, tile.cols.begin)};
  }
};

}  // namespace rotsym::ROTSYM_TARGET
