// Which views have a say on each pixel of `unrotate`'s result: those whose canvas covers it, or all where none does.
#pragma once

#include "cpu/kernels.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/simd.h"

namespace rotsym::ROTSYM_TARGET {

class Coverage {
 public:
  Coverage(const Unrotation& job, const Threads& threads, Scratch& scratch)
      : views_(static_cast<int>(job.views.size())),
        rows_(job.canvas.rows),
        cols_(job.canvas.cols),
        counts_(scratch.take<int16_t>(rows_ * cols_)),
        uncovered_(scratch.take<bool>(rows_)),
        spans_(scratch.take<Span>(job.chunk.size() * rows_)) {
    constexpr double kPerSpan = 100;
    threads.worth(rows_ * (cols_ + kPerSpan * views_)).for_each(rows_, [&](int64_t y) { count_row(job, y); });
  }

  // Calls visit(columns) for each stretch of a row's `cols` where a view, counted from the chunk's first, has a say.
  template <class Visit>
  ROTSYM_INLINE void for_each_counted(int view, int y, Span cols, Visit visit) const {
    const Span covered = spans_[view * rows_ + y];
    const int16_t* const counts = counts_ + y * cols_;
    const auto counted = [&](int x) { return covered.contains(x) || counts[x] == 0; };
    for (Span stretch{cols.begin, cols.begin}; stretch.end < cols.end;) {
      if (uncovered_[y]) {
        for (stretch.begin = stretch.end; stretch.begin < cols.end && !counted(stretch.begin);) ++stretch.begin;
        for (stretch.end = stretch.begin; stretch.end < cols.end && counted(stretch.end);) ++stretch.end;
      } else {
        stretch = covered.clipped(cols);
      }
      if (!stretch.empty()) visit(stretch);
      if (!uncovered_[y]) return;
    }
  }

  // How many of all the views have a say.
  Real count(int y, int x) const {
    const int covering = counts_[y * cols_ + x];
    return static_cast<Real>(covering ? covering : views_);
  }

 private:
  // Marks where each view's span begins and ends, and sums those steps up.
  void count_row(const Unrotation& job, int64_t y) const {
    int16_t* const counts = counts_ + y * cols_;
    std::fill_n(counts, cols_, 0);
    for (int view = 0; view < views_; ++view) {
      const Span span = job.canvas.centred_on(job.views[view], static_cast<int>(y));
      if (job.chunk.contains(view)) spans_[(view - job.chunk.begin) * rows_ + y] = span;
      if (span.empty()) continue;
      ++counts[span.begin];
      if (span.end < cols_) --counts[span.end];
    }
    int16_t running = 0, least = 1;
    for (ptrdiff_t x = 0; x < cols_; ++x) {
      counts[x] = running += counts[x];
      least = std::min(least, running);
    }
    uncovered_[y] = least == 0;
  }

  const int views_;
  const ptrdiff_t rows_, cols_;
  int16_t* const counts_;  // [row][col]: the views that cover it
  bool* const uncovered_;  // [row]: whether some count is zero
  Span* const spans_;      // [view of the chunk][row]: what it covers
};

}  // namespace rotsym::ROTSYM_TARGET
