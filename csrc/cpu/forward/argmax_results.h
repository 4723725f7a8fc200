// The results of the forward pass: gathered from the tiles that compete for each, judged, and written out.
#pragma once

#include <vector>

#include "cpu/forward/running_argmax.h"
#include "cpu/pipeline/winograd_guards.h"

namespace rotsym::ROTSYM_TARGET {

// A result that is one of two places, unless `first` proves lower.
struct NearTie {
  int64_t result;
  Score first, best;
};

class ArgmaxResults {
 public:
  // With `one_window`, no result has more.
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

  // Those in rows that are otherwise exact.
  std::vector<NearTie> near_ties() const {
    std::vector<NearTie> ties;
    for (const NearTie& tie : near_ties_)
      if (!inexact_[tie.result / width_]) ties.push_back(tie);
    return ties;
  }

  ROTSYM_INLINE void write(int64_t result, const Score& score) {
    int64_t* const index = indices_ + 3 * result;
    values_[result] = score.value, index[0] = score.view(), index[1] = score.row(), index[2] = score.col();
  }
  void reject(int64_t result) { inexact_[result / width_] = true; }

  // As in ForwardReport.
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
  std::vector<Candidate> candidates_;  // as the values
  std::vector<ScoreError> errors_;     // likewise
  std::vector<char> inexact_;          // per row
  std::vector<NearTie> near_ties_;
};

}  // namespace rotsym::ROTSYM_TARGET
