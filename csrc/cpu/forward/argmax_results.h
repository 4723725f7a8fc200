// Merges the tiles that compete for each result, tests the winner against Winograd's error bound, and writes it out.
//
// A row is a row of `values` seen as (-1, groups * heads): an image, or with `per_view` one of its views. If one result
// fails a test, its row is rejected and later recomputed by direct convolution.
#pragma once

#include <vector>

#include "cpu/forward/running_argmax.h"
#include "cpu/pipeline/winograd_guards.h"

namespace rotsym::ROTSYM_TARGET {

// A winner on a plateau. The argmax is `first`, unless rescoring shows that to be lower than `best`.
struct NearTie {
  int64_t result;
  Score first, best;
};

class ArgmaxResults {
 public:
  // `one_tile` says that each result has a single tile, so that nothing needs merging.
  ArgmaxResults(const Plan& plan, const Arguments& arguments, bool winograd, bool one_tile)
      : values_(static_cast<Real*>(arguments.values)),
        indices_(arguments.indices),
        width_(int64_t{plan.groups} * plan.heads),
        tolerance_(score_tolerance(plan)),
        candidates_(one_tile ? 0 : arguments.batch * plan.results_per_image()),
        errors_(winograd ? candidates_.size() : 0),
        inexact_(winograd ? arguments.batch * plan.results_per_image() / width_ : 0) {}

  template <bool Winograd>
  ROTSYM_INLINE void add_tile(int64_t result, const Candidate& candidate, ScoreError error) {
    if (candidates_.empty()) return finish<Winograd>(result, candidate, error);
    candidates_[result].merge<Winograd>(candidate);
    if (Winograd) errors_[result].merge(error);
  }

  // After the last tile.
  template <bool Winograd>
  void finish() {
    for (size_t i = 0; i < candidates_.size(); ++i)
      finish<Winograd>(i, candidates_[i], Winograd ? errors_[i] : ScoreError());
  }

  // The near ties in rows that are not rejected.
  std::vector<NearTie> near_ties() const {
    std::vector<NearTie> ties;
    for (const NearTie& tie : near_ties_)
      if (!inexact_[tie.result / width_]) ties.push_back(tie);
    return ties;
  }

  ROTSYM_INLINE void write(int64_t result, const Score& score) {
    int64_t* const index = indices_ + kIndexSize * result;
    values_[result] = score.value;
    index[kIndexView] = score.view();
    index[kIndexRow] = score.row();
    index[kIndexCol] = score.col();
  }
  void reject(int64_t result) { inexact_[result / width_] = true; }

  // The rejected rows, in rising order.
  std::vector<int64_t> inexact_rows() const {
    std::vector<int64_t> rows;
    for (size_t row = 0; row < inexact_.size(); ++row)
      if (inexact_[row]) rows.push_back(row);
    return rows;
  }

 private:
  template <bool Winograd>
  ROTSYM_INLINE void finish(int64_t result, const Candidate& candidate, ScoreError error) {
    write(result, candidate.best);
    if (!Winograd) return;
    if (!error.allows(candidate.best.value, tolerance_)) return reject(result);
    if (error.separates(candidate.best.value, candidate.before_best)) return;
    // All the equals of the true maximum lie within the error of `best`, so none comes before `first`.
    if (error.separates(candidate.best.value, candidate.before_first) &&
        error.suggests_tie(candidate.best.value, candidate.first.value))
      near_ties_.push_back({result, candidate.first, candidate.best});
    else
      reject(result);
  }

  Real* const values_;
  int64_t* const indices_;
  const int64_t width_;  // of a row of results
  const Real tolerance_;
  std::vector<Candidate> candidates_;  // per result
  std::vector<ScoreError> errors_;     // per result
  std::vector<char> inexact_;          // per row
  std::vector<NearTie> near_ties_;
};

}  // namespace rotsym::ROTSYM_TARGET
