// Where a bundle's gradient starts: at the winners, through the readout and, if they are sparse, the last layer.
#pragma once

#include <vector>

#include "cpu/pipeline/row_pipeline.h"
#include "cpu/planner/backward_tiling.h"

namespace rotsym::ROTSYM_TARGET {

// One group's layers, and where its gradients are summed.
struct BackwardLayers {
  const PackedLayer* layers;
  const Real* readout;
  Interrupt* interrupt;  // or null
  // Per layer, and for the weights the readout too. A layer's weights are null where they are frozen.
  std::vector<Real*> weight_sums, bias_sums;
};

// Takes the winners of one pixel of a bundle back through the readout.
class ReadoutBackward {
 public:
  ReadoutBackward(const Plan& plan, const BackwardLayers& network, Scratch& scratch)
      : channels_(plan.layers.back().outputs),
        pitch_(ceil_div<ptrdiff_t>(channels_, kWidth) * kWidth),
        weights_(network.readout),
        sums_(network.weight_sums.back()),
        by_lane_(kLanes > 1 ? scratch.take<Real>(2 * kLanes * pitch_) : nullptr) {}

  // `grad` starts as zeros.
  void run(const LaneWinner* winner, const LaneWinner* end, const Vec* pixel, Vec* grad) const {
    const Real* values = reinterpret_cast<const Real*>(pixel);
    Real* grads = reinterpret_cast<Real*>(grad);
    if constexpr (kLanes > 1) {
      transpose(channels_, kLanes, pitched(values, kLanes), pitched(by_lane_, pitch_));
      values = by_lane_, grads = by_lane_ + kLanes * pitch_;
      std::fill_n(grads, kLanes * pitch_, Real{0});
    }
    for (; winner != end; ++winner) {
      add_scaled(winner->grad, values + winner->lane * pitch_, channels_, sums_ + winner->head * channels_);
      add_scaled(winner->grad, weights_ + winner->head * channels_, channels_, grads + winner->lane * pitch_);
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

// Gives the gradient of the top map, row by row. That is the last map or, with `sparse`, the last layer's input.
class ArgmaxGradient {
 public:
  ArgmaxGradient(const Plan& plan, const Bundle& bundle, const BackwardLayers& network,
                 const std::vector<LaneWinner>& lane_winners, bool sparse, Scratch& scratch)
      : top_(plan.depth() - sparse),
        sparse_(sparse),
        layer_(plan.layers.back()),
        network_(network),
        readout_(plan, network, scratch),
        interrupt_(network.interrupt),
        next_(lane_winners.data()),
        end_(next_ + lane_winners.size()),
        zeroed_(bundle.tiles[top_].valid.rows.begin) {
    if (!sparse) return;
    const int64_t pixels = std::count_if(next_, end_, [](const LaneWinner& winner) { return winner.first_at_pixel; });
    const int rows = bundle.tiles.back().valid.rows.size();
    band_ = static_cast<int>(std::min<int64_t>(ceil_div<int64_t>(int64_t{rows} * kWantedSlots * kLanes, pixels), rows));
    const int kept = static_cast<int>(std::min<int64_t>(pixels / kLanes + ceil_div(rows, band_), kKeptSlots));
    const int batch = std::min(kept, kBatchSlots);
    patches_ = RowBuffer(scratch, layer_.reads({0, 1}), {0, kept * layer_.kernel}, layer_.inputs);
    patch_grads_ = RowBuffer(scratch, patches_.rows, {0, batch * layer_.kernel}, layer_.inputs);
    map_ = RowBuffer(scratch, {0, 1}, {0, kept}, layer_.outputs);
    grad_ = RowBuffer(scratch, {0, 1}, {0, kept}, layer_.outputs);
    bias_ = BiasGradient(scratch, layer_.outputs);
  }

  int top() const { return top_; }
  // How many rows past the one asked for it may read and write.
  int lead() const { return sparse_ ? layer_.reads({0, band_}).size() - 1 : 0; }

  // Rows must be asked for in order.
  void row(int y, RowPipeline& pipeline, const RowBuffer& grad) {
    reach(y + 1, pipeline, grad);
    if (sparse_) {
      while (next_ != end_ && next_->row < layer_.readers({y, y + 1}).end) {
        run_batch(pipeline, grad);
        interrupt_.after(kBatchSlots * layer_.weights());
      }
      return;
    }
    while (next_ != end_ && next_->row == y) {
      const LaneWinner* const first = next_;
      while (next_ != end_ && next_->row == y && next_->col == first->col) ++next_;
      readout_.run(first, next_, pipeline.pixels(top_).at(y, first->col), grad.at(y, first->col));
    }
  }

  // Of the last layer, where that is sparse.
  const BiasGradient& bias() const { return bias_; }

  void finish() {
    if (sparse_) flush_wgrad(), bias_.add_to(network_.bias_sums[top_]);
  }

 private:
  // A slot holds one winning pixel in each lane, from whichever tiles. A batch of slots is multiplied at once.
  static constexpr int kWantedSlots = kLanes > 1 ? 3 : 8, kBatchSlots = 2 * kWantedSlots, kKeptSlots = 32;

  void reach(int end, RowPipeline& pipeline, const RowBuffer& grad) {
    end = std::min(end, grad.rows.end);
    pipeline.advance(top_, end);
    for (; zeroed_ < end; ++zeroed_) grad.zero(zeroed_, grad.cols);
  }

  ConvColumns slots(int first, int count) const { return {count, first, first * layer_.kernel, layer_.kernel}; }

  // Lays the next winners' patches of the last layer's input side by side, and runs the layer on that one row.
  void run_batch(RowPipeline& pipeline, const RowBuffer& grad) {
    // 1. The batch.
    const LaneWinner* const first = next_;
    const int most = patch_grads_.cols.size() / layer_.kernel * kLanes;
    int pixels = 0;
    for (; next_ != end_ && next_->row < first->row + band_ && pixels + next_->first_at_pixel <= most; ++next_)
      pixels += next_->first_at_pixel;
    const int count = ceil_div(pixels, kLanes);
    if (used_ + count > map_.cols.size()) flush_wgrad();
    const ConvColumns columns = slots(std::exchange(used_, used_ + count), count);
    reach(layer_.reads({first->row, next_[-1].row + 1}).end, pipeline, grad);

    // 2. Forward.
    for (int y = patches_.rows.begin; y < patches_.rows.end; ++y)
      patches_.zero(y, {columns.first_in, used_ * layer_.kernel});
    for_each_value(first, pipeline.pixels(top_), patches_, columns.first_out,
                   [](Real& map, Real& patch) { patch = map; });
    network_.layers[top_].direct->row(patches_, 0, columns, map_.at(0, columns.first_out));

    // 3. The readout and the ReLU.
    grad_.zero(0, {columns.first_out, used_});
    const LaneWinner* winner = first;
    for (int slot = columns.first_out; slot < used_; ++slot) {
      in_slot_.clear();
      for (int lane = -1; winner != next_ && (lane += winner->first_at_pixel) < kLanes; ++winner)
        in_slot_.emplace_back(*winner).lane = lane;
      readout_.run(in_slot_.data(), in_slot_.data() + in_slot_.size(), map_.at(0, slot), grad_.at(0, slot));
    }
    bias_.add_row(map_, grad_, 0, {columns.first_out, used_});

    // 4. Back through the layer.
    if (!network_.layers[top_].dgrad) return;
    for (int y = patches_.rows.begin; y < patches_.rows.end; ++y)
      network_.layers[top_].dgrad->row(grad_, {count, columns.first_out, 0, layer_.kernel}, y, patch_grads_,
                                       StoreMode::kOverwrite);
    for_each_value(first, grad, patch_grads_, 0, [](Real& map, Real& patch) { map += patch; });
  }

  // Visits each value of the batch's patches, in `whole` and in its slot.
  template <class Visit>
  void for_each_value(const LaneWinner* winner, const RowBuffer& map, const RowBuffer& patches, int first_slot,
                      Visit visit) const {
    const int run = layer_.kernel * layer_.inputs;
    for (int pixel = first_slot * kLanes; winner != next_; ++winner) {
      if (!winner->first_at_pixel) continue;
      const int top = winner->row * layer_.stride, left = layer_.reads({winner->col, winner->col + 1}).begin;
      const Span rows = patches.rows.clipped(map.rows.shifted(-top));
      for (int y = rows.begin; y < rows.end; ++y) {
        Real* __restrict from = &lane_of(map.at(top + y, left), winner->lane);
        Real* __restrict patch = &lane_of(patches.at(y, pixel / kLanes * layer_.kernel), pixel % kLanes);
        for (int i = 0; i < run; ++i) visit(from[i * kLanes], patch[i * kLanes]);
      }
      ++pixel;
    }
  }

  void flush_wgrad() {
    const ConvColumns columns = slots(0, std::exchange(used_, 0));
    if (Real* sums = network_.weight_sums[top_])
      wgrad(layer_, layer_.kernel * layer_.inputs, grad_, grad_.rows, columns, patches_, sums);
  }

  const int top_;
  const bool sparse_;
  const Layer layer_;
  const BackwardLayers& network_;
  const ReadoutBackward readout_;
  InterruptCheck interrupt_;
  const LaneWinner *next_, *const end_;
  int zeroed_;  // the first row of the top map's gradient that is not begun

  int band_ = 1;  // the most rows of the last map in a batch
  int used_ = 0;  // the slots that wait to be added to the weights' gradient
  RowBuffer patches_, patch_grads_, map_, grad_;
  BiasGradient bias_;
  std::vector<LaneWinner> in_slot_;
};

}  // namespace rotsym::ROTSYM_TARGET
