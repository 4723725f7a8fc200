// The running maximum: by vectors within a bundle, then by results across bundles.
//
// Winograd's rounding depends on the column, so it can part scores that are equal. Beside the highest score we
// therefore follow the first one that is within rounding of it. Where the two differ, direct convolution decides.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/bundle.h"

namespace rotsym::ROTSYM_TARGET {

// A generous bound on that rounding, relative to the largest magnitude among a head's scores.
constexpr Real kWinogradNoise = 128 * std::numeric_limits<Real>::epsilon();

// A score and its place, which sorts in (view, row, column) order.
struct Score {
  Real value;
  int64_t place;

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

// One result so far.
struct Standing {
  Score best{-std::numeric_limits<Real>::infinity(), std::numeric_limits<int64_t>::max()};
  Score rival = best;  // the first score within the noise of the best, which may be the best itself
  Real scale = 0;

  // The noise is taken to be at least `least_noise`.
  void merge(const Standing& other, Real least_noise) {
    if (other.best.beats(best)) best = other.best;
    scale = std::max(scale, other.scale);
    const Real floor = best.value - std::max(kWinogradNoise * scale, least_noise);
    if (!(rival.value >= floor) || best.place < rival.place) rival = best;
    for (const Score& score : {other.rival, other.best})
      if (score.value >= floor && score.place < rival.place) rival = score;
  }
};

// A Standing in each lane of a register, in window coordinates: of one head in every window or, with one lane, of
// neighbouring heads.
struct Leaders {
  Register best, rival, scale;
  RegisterInts best_row, best_col, rival_row, rival_col;

  void start(Box block) {
    best = rival = Register{} - std::numeric_limits<Real>::infinity();
    scale = Register{};
    best_row = rival_row = RegisterInts{} + block.rows.begin;
    best_col = rival_col = RegisterInts{} + block.cols.begin;
  }

  // Takes in row y, whose scores are `step` apart.
  template <bool Noisy>
  void update(const Vec* scores, ptrdiff_t step, int y, Span cols, Real least_noise) {
    const auto for_each_score = [&](auto visit) ROTSYM_INLINED {
      RegisterInts x = RegisterInts{} + cols.begin;
      for (ptrdiff_t i = 0; i < cols.size() * step; i += step, x += 1) visit(load(scores + i), x);
    };
    // Takes, in some lanes, the row's first score that passes `test`.
    const auto find = [&](RegisterInts lanes, auto test, Register& value, RegisterInts& row,
                          RegisterInts& col) ROTSYM_INLINED {
      for_each_score([&](Register score, RegisterInts x) {
        const RegisterInts found = lanes & test(score);
        value = found ? score : value, row = found ? RegisterInts{} + y : row, col = found ? x : col;
        lanes ^= found;
      });
    };

    // 1. One look at each score. A NaN shows in the total.
    Register high = best, overtaken = best, low{}, total{};
    RegisterInts col = best_col;
    for_each_score([&](Register score, RegisterInts x) {
      const RegisterInts leads = score > high;
      col = leads ? x : col;
      if (Noisy) overtaken = leads ? high : overtaken, low = larger(-score, low);
      high = larger(score, high);
      total += score;
    });
    const RegisterInts improved = high > best;
    const RegisterInts spoilt = (total != total) & (best == best);
    best = high, best_col = col;
    best_row = improved ? RegisterInts{} + y : best_row;
    // 2. Seldom, a second.
    if (any(spoilt)) find(spoilt, [](Register score) { return score != score; }, best, best_row, best_col);
    if (!Noisy) return;
    scale = larger(larger(high, low), scale);
    const Register floor = high - larger(kWinogradNoise * scale, Register{} + least_noise);
    const RegisterInts outrun = improved & (rival < floor), close = outrun & (overtaken >= floor);
    rival = outrun ? high : rival, rival_row = outrun ? best_row : rival_row, rival_col = outrun ? col : rival_col;
    if (any(close)) find(close, [=](Register score) { return score >= floor; }, rival, rival_row, rival_col);
  }

  // `origin` holds the lane's view, and what turns window coordinates into the last map's.
  Standing standing(int lane, const Lane& origin) const {
    const auto place = [&](const RegisterInts& row, const RegisterInts& col) {
      return Score::place_of(origin.view, origin.row + row[lane], origin.col + col[lane]);
    };
    return {{best[lane], place(best_row, best_col)}, {rival[lane], place(rival_row, rival_col)}, scale[lane]};
  }
};

}  // namespace rotsym::ROTSYM_TARGET
