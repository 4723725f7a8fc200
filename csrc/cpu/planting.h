// Where a bundle's gradient starts: at the winners, through the readout and, if they are sparse, the last layer.
#pragma once

#include <vector>

#include "cpu/scan.h"
#include "cpu/windows.h"

namespace rotsym::ROTSYM_TARGET {

// One group's layers, and where its gradients are summed.
struct AdjointNetwork {
  const Forms* layers;
  const Real* readout;
  Interrupt* interrupt;  // or null
  // Per layer, and for the weights the readout too. A layer's weights are null where they are frozen.
  std::vector<Real*> weight_sums, bias_sums;
};

// Takes the winners of one pixel of a bundle back through the readout.
class ReadoutAdjoint {
 public:
  ReadoutAdjoint(const Plan& plan, const AdjointNetwork& network, Scratch& scratch)
      : channels_(plan.layers.back().outputs),
        pitch_(ceil_div<ptrdiff_t>(channels_, kWidth) * kWidth),
        weights_(network.readout),
        sums_(network.weight_sums.back()),
        by_lane_(kLanes > 1 ? scratch.take<Real>(2 * kLanes * pitch_) : nullptr) {}

  // `grad` starts as zeros.
  void run(const Seed* seed, const Seed* end, const Vec* pixel, Vec* grad) const {
    const Real* values = reinterpret_cast<const Real*>(pixel);
    Real* grads = reinterpret_cast<Real*>(grad);
    if constexpr (kLanes > 1) {
      transpose(channels_, kLanes, pitched(values, kLanes), pitched(by_lane_, pitch_));
      values = by_lane_, grads = by_lane_ + kLanes * pitch_;
      std::fill_n(grads, kLanes * pitch_, Real{0});
    }
    for (; seed != end; ++seed) {
      add_scaled(seed->grad, values + seed->lane * pitch_, channels_, sums_ + seed->head * channels_);
      add_scaled(seed->grad, weights_ + seed->head * channels_, channels_, grads + seed->lane * pitch_);
    }
    if constexpr (kLanes > 1)
      transpose(kLanes, channels_, pitched(grads, pitch_), pitched(reinterpret_cast<Real*>(grad), kLanes));
  }

 private:
  const ptrdiff_t channels_, pitch_;
  const Real* const weights_;
  Real* const sums_;
  Real* const by_lane_;  // the pixel and then its gradient, as [lane][channel]
};

// Gives the gradient of the top stage, row by row. That is the last map or, with `sparse`, the last layer's input.
class Planting {
 public:
  Planting(const Plan& plan, const Bundle& bundle, const AdjointNetwork& network, const std::vector<Seed>& seeds,
           bool sparse, Scratch& scratch)
      : top_(plan.depth() - sparse),
        sparse_(sparse),
        layer_(plan.layers.back()),
        network_(network),
        readout_(plan, network, scratch),
        interrupt_(network.interrupt),
        next_(seeds.data()),
        end_(next_ + seeds.size()),
        zeroed_(bundle.stages[top_].valid.rows.begin) {
    if (!sparse) return;
    const int64_t pixels = std::count_if(next_, end_, [](const Seed& seed) { return seed.opens_pixel; });
    const int rows = bundle.stages.back().valid.rows.size();
    band_ = static_cast<int>(std::min<int64_t>(ceil_div<int64_t>(int64_t{rows} * kWantedSlots * kLanes, pixels), rows));
    const int kept = static_cast<int>(std::min<int64_t>(pixels / kLanes + ceil_div(rows, band_), kKeptSlots));
    const int batch = std::min(kept, kBatchSlots);
    patches_ = Rows(scratch, layer_.reads({0, 1}), {0, kept * layer_.kernel}, layer_.inputs);
    patch_grads_ = Rows(scratch, patches_.rows, {0, batch * layer_.kernel}, layer_.inputs);
    map_ = Rows(scratch, {0, 1}, {0, kept}, layer_.outputs);
    grad_ = Rows(scratch, {0, 1}, {0, kept}, layer_.outputs);
    bias_ = BiasGradient(scratch, layer_.outputs);
  }

  int top() const { return top_; }
  // How many rows past the one asked for it may read and write.
  int lead() const { return sparse_ ? layer_.reads({0, band_}).size() - 1 : 0; }

  // Rows must be asked for in order.
  void row(int y, Scan& scan, const Rows& grad) {
    reach(y + 1, scan, grad);
    if (sparse_) {
      while (next_ != end_ && next_->row < layer_.readers({y, y + 1}).end) {
        run_batch(scan, grad);
        interrupt_.after(kBatchSlots * layer_.weights());
      }
      return;
    }
    while (next_ != end_ && next_->row == y) {
      const Seed* const first = next_;
      while (next_ != end_ && next_->row == y && next_->col == first->col) ++next_;
      readout_.run(first, next_, scan.pixels(top_).at(y, first->col), grad.at(y, first->col));
    }
  }

  // Of the last layer, where that is sparse.
  const BiasGradient& bias() const { return bias_; }

  void finish() {
    if (sparse_) add_weight_sums(), bias_.add_to(network_.bias_sums[top_]);
  }

 private:
  // A slot holds one winning pixel in each lane, from whichever windows. A batch of slots is multiplied at once.
  static constexpr int kWantedSlots = kLanes > 1 ? 3 : 8, kBatchSlots = 2 * kWantedSlots, kKeptSlots = 32;

  void reach(int end, Scan& scan, const Rows& grad) {
    end = std::min(end, grad.rows.end);
    scan.advance(top_, end);
    for (; zeroed_ < end; ++zeroed_) grad.zero(zeroed_, grad.cols);
  }

  Columns slots(int first, int count) const { return {count, first, first * layer_.kernel, layer_.kernel}; }

  // Lays the next winners' patches of the last layer's input side by side, and runs the layer on that one row.
  void run_batch(Scan& scan, const Rows& grad) {
    // 1. The batch.
    const Seed* const first = next_;
    const int most = patch_grads_.cols.size() / layer_.kernel * kLanes;
    int pixels = 0;
    for (; next_ != end_ && next_->row < first->row + band_ && pixels + next_->opens_pixel <= most; ++next_)
      pixels += next_->opens_pixel;
    const int count = ceil_div(pixels, kLanes);
    if (used_ + count > map_.cols.size()) add_weight_sums();
    const Columns columns = slots(std::exchange(used_, used_ + count), count);
    reach(layer_.reads({first->row, next_[-1].row + 1}).end, scan, grad);

    // 2. Forward.
    for (int y = patches_.rows.begin; y < patches_.rows.end; ++y)
      patches_.zero(y, {columns.first_in, used_ * layer_.kernel});
    for_each_value(first, scan.pixels(top_), patches_, columns.first_out,
                   [](Real& whole, Real& patch) { patch = whole; });
    network_.layers[top_].direct->row(patches_, 0, columns, map_.at(0, columns.first_out));

    // 3. The readout and the ReLU.
    grad_.zero(0, {columns.first_out, used_});
    const Seed* seed = first;
    for (int slot = columns.first_out; slot < used_; ++slot) {
      in_slot_.clear();
      for (int lane = -1; seed != next_ && (lane += seed->opens_pixel) < kLanes; ++seed)
        in_slot_.emplace_back(*seed).lane = lane;
      readout_.run(in_slot_.data(), in_slot_.data() + in_slot_.size(), map_.at(0, slot), grad_.at(0, slot));
    }
    bias_.gate(map_, grad_, 0, {columns.first_out, used_});

    // 4. Back through the layer.
    if (!network_.layers[top_].transposed) return;
    for (int y = patches_.rows.begin; y < patches_.rows.end; ++y)
      network_.layers[top_].transposed->send_row(grad_, {count, columns.first_out, 0, layer_.kernel}, y, patch_grads_,
                                                 Finish::kStore);
    for_each_value(first, grad, patch_grads_, 0, [](Real& whole, Real& patch) { whole += patch; });
  }

  // Visits each value of the batch's patches, in `whole` and in its slot.
  template <class Visit>
  void for_each_value(const Seed* seed, const Rows& whole, const Rows& patches, int first_slot, Visit visit) const {
    const int run = layer_.kernel * layer_.inputs;
    for (int pixel = first_slot * kLanes; seed != next_; ++seed) {
      if (!seed->opens_pixel) continue;
      const int top = seed->row * layer_.stride, left = layer_.reads({seed->col, seed->col + 1}).begin;
      const Span rows = patches.rows.clipped(whole.rows.shifted(-top));
      for (int y = rows.begin; y < rows.end; ++y) {
        Real* __restrict from = &lane_of(whole.at(top + y, left), seed->lane);
        Real* __restrict patch = &lane_of(patches.at(y, pixel / kLanes * layer_.kernel), pixel % kLanes);
        for (int i = 0; i < run; ++i) visit(from[i * kLanes], patch[i * kLanes]);
      }
      ++pixel;
    }
  }

  void add_weight_sums() {
    const Columns columns = slots(0, std::exchange(used_, 0));
    if (Real* sums = network_.weight_sums[top_])
      add_weight_gradient(layer_, layer_.kernel * layer_.inputs, grad_, grad_.rows, columns, patches_, sums);
  }

  const int top_;
  const bool sparse_;
  const Layer layer_;
  const AdjointNetwork& network_;
  const ReadoutAdjoint readout_;
  InterruptCheck interrupt_;
  const Seed *next_, *const end_;
  int zeroed_;  // the first row of the top stage's gradient that is not begun

  int band_ = 1;  // the most rows of the last map in a batch
  int used_ = 0;  // the slots that wait to be added to the weights' gradient
  Rows patches_, patch_grads_, map_, grad_;
  BiasGradient bias_;
  std::vector<Seed> in_slot_;
};

}  // namespace rotsym::ROTSYM_TARGET
