// The last layer's backward pass under an identity readout. A winner then depends on one output channel alone, so its
// sum is a dot product with that channel's kernel, and its wgrad and dgrad are an axpy each.
//
// Each lane has its own winners, so the layer's input and its gradient are kept transposed, as
// [row][lane][col][channel].
#pragma once

#include <cmath>
#include <vector>

#include "cpu/backward/backprop.h"
#include "cpu/planner/backward_tiling.h"

namespace rotsym::ROTSYM_TARGET {

// Does ArgmaxGradient's work, one row of winners at a time.
class SelectedChannels {
 public:
  SelectedChannels(const Plan& plan, const Bundle& bundle, const BackwardLayers& network,
                   const std::vector<LaneWinner>& winners, Scratch& scratch)
      : top_(plan.depth() - 1),
        layer_(plan.layers.back()),
        network_(network),
        needs_dgrad_(network.layers[top_].dgrad.has_value()),
        rows_(bundle.tiles[top_].valid.rows),
        cols_(bundle.tiles[top_].padded.cols),
        kept_(std::min(layer_.input_span({0, 1}).size(), rows_.size())),
        run_(static_cast<ptrdiff_t>(layer_.kernel) * layer_.inputs),
        row_size_(static_cast<ptrdiff_t>(cols_.size()) * layer_.inputs),
        values_(scratch.take<Real>(2 * ring_size())),
        grads_(values_ + ring_size()),
        sums_(scratch, 1, layer_.outputs, static_cast<int>(layer_.kernel * run_)),
        squares_(layer_.outputs),
        interrupt_(network.interrupt),
        next_(winners.data()),
        end_(next_ + winners.size()),
        copied_(rows_.begin) {
    std::fill_n(values_, 2 * ring_size(), Real{0});
    std::fill_n(sums_.data, sums_.size(), Real{0});
  }

  void row(int y, RowPipeline& pipeline, const RowBuffer& grad) {
    for (; copied_ < std::min(y + kept_, rows_.end); ++copied_) {
      pipeline.advance(top_, copied_ + 1);
      const Real* const row = reinterpret_cast<const Real*>(pipeline.pixels(top_).at(copied_, cols_.begin));
      if constexpr (kLanes > 1)
        transpose(row_size_, kLanes, pitched(row, kLanes), pitched(values_ + offset(copied_), pitch()));
      else
        std::copy_n(row, row_size_, values_ + offset(copied_));
    }
    for (; next_ != end_ && next_->row < layer_.output_span({y, y + 1}).end; ++next_) {
      add(*next_);
      interrupt_.after(layer_.kernel * run_);
    }
    grad.zero(y, grad.cols);
    if (!needs_dgrad_) return;
    Real *const done = grads_ + offset(y), *const out = reinterpret_cast<Real*>(grad.at(y, cols_.begin));
    if constexpr (kLanes > 1)
      transpose(kLanes, row_size_, pitched(done, pitch()), pitched(out, kLanes));
    else
      std::copy_n(done, row_size_, out);
    std::fill_n(done, kLanes * pitch(), Real{0});
  }

  void finish() const {
    Real* const sums = network_.weight_sums[top_];
    if (!sums) return;
    Scratch scratch;
    add_scaled(1, sums_.transposed(scratch, 0, 1).data, sums_.size(), sums);
  }

  const std::vector<double>& squares() const { return squares_; }

 private:
  ptrdiff_t pitch() const { return row_size_ + kWidth; }
  ptrdiff_t ring_size() const { return pitch() * kLanes * kept_; }
  ptrdiff_t offset(int y) const { return (y - rows_.begin) % kept_ * pitch() * kLanes; }

  // Calls visit(offset in the rings, offset in the kernels) for each kernel row at one corner of a winner's window.
  template <class Visit>
  ROTSYM_INLINE void for_each_run(const LaneWinner& winner, int corner, Visit visit) const {
    const int y = winner.row * layer_.window() + corner / 2, x = winner.col * layer_.window() + corner % 2;
    const Span all = layer_.reads({y, y + 1}), rows = all.clipped(rows_);
    const ptrdiff_t col = layer_.reads({x, x + 1}).begin - cols_.begin;
    for (int row = rows.begin; row < rows.end; ++row)
      visit(offset(row) + winner.lane * pitch() + col * layer_.inputs,
            (static_cast<ptrdiff_t>(winner.head) * layer_.kernel + row - all.begin) * run_);
  }

  // Before the activation. Equal patches give equal sums.
  Real sum_at(const LaneWinner& winner, int corner) const {
    const ptrdiff_t whole = run_ / kWidth * kWidth;
    const RegisterInts rest = first_lanes(static_cast<int>(run_ - whole));
    Register total{};
    for_each_run(winner, corner, [&](ptrdiff_t at, ptrdiff_t tap) ROTSYM_INLINED {
      const Real *const values = values_ + at, *const weights = network_.kernels + tap;
      Register part = rest ? load(values + whole) * load(weights + whole) : Register{};
      for (ptrdiff_t i = 0; i < whole; i += kWidth) part += load(values + i) * load(weights + i);
      total += part;
    });
    return sum(total) + network_.last_bias[winner.head];
  }

  void add(const LaneWinner& winner) {
    const int corners = layer_.window() * layer_.window();
    Real sums[4];
    for (int corner = 0; corner < corners; ++corner) sums[corner] = sum_at(winner, corner);
    if (layer_.pool != Pool::kMax) {
      for (int corner = 0; corner < corners; ++corner) add_corner(winner, corner, sums[corner], winner.grad / corners);
      return;
    }
    int best = 0;
    for (int corner = 1; corner < corners; ++corner)
      if (sums[corner] > sums[best] || std::isnan(sums[corner])) best = corner;
    add_corner(winner, best, sums[best], winner.grad);
  }

  // A sum has the sign of its activation, which is all that the epilogue's backward reads.
  void add_corner(const LaneWinner& winner, int corner, Real sum, Real grad) {
    Epilogue(layer_).with_backward([&](auto backward) { grad = backward(sum - Register{}, grad - Register{})[0]; });
    if (grad == 0) return;
    network_.bias_sums[top_][winner.head] += grad;
    squares_[winner.head] += static_cast<double>(grad) * grad;
    for_each_run(winner, corner, [&](ptrdiff_t at, ptrdiff_t tap) {
      if (network_.weight_sums[top_]) add_scaled(grad, values_ + at, run_, sums_.data + tap);
      if (needs_dgrad_) add_scaled(grad, network_.kernels + tap, run_, grads_ + at);
    });
  }

  const int top_;
  const Layer layer_;
  const BackwardLayers& network_;
  const bool needs_dgrad_;
  const Span rows_, cols_;  // of the layer's input, with its zero padding at the sides
  const int kept_;          // rows in each ring
  const ptrdiff_t run_;     // the values under one kernel row
  const ptrdiff_t row_size_;
  Real *const values_, *const grads_;
  const Matrices sums_;  // of wgrad, laid out as BackwardLayers::kernels
  std::vector<double> squares_;
  InterruptCheck interrupt_;
  const LaneWinner *next_, *const end_;
  int copied_;  // the end of the rows in `values_`
};

}  // namespace rotsym::ROTSYM_TARGET
