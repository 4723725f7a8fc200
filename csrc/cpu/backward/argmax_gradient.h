// The gradient source of ArgmaxOutput. It is sparse: one pixel of the scores for each result.
#pragma once

#include <optional>
#include <vector>

#include "cpu/backward/backprop.h"
#include "cpu/backward/selected_channels.h"
#include "cpu/planner/backward_tiling.h"

namespace rotsym::ROTSYM_TARGET {

// The readout's wgrad and dgrad for the winners at one pixel of a bundle. Each lane has its own heads, so the pixel is
// transposed and each winner is an axpy.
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
      if (sums_) add_scaled(winner->grad, values + winner->lane * pitch_, channels_, sums_ + winner->head * channels_);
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

// Gives the gradient of the last map. If the tiling is sparse, it also runs the last layer, in both directions, at the
// winners alone: it copies their patches side by side (im2col), and gives the gradient of that layer's input.
class ArgmaxGradient {
 public:
  using Tiling = BackwardTiling;
  using OutputGradient = std::vector<LaneWinner>;  // of one bundle, as Tiling::place() lists it

  ArgmaxGradient(const Plan& plan, const Tiling& tiling, const Bundle& bundle, const BackwardLayers& network,
                 const OutputGradient& lane_winners, Scratch& scratch)
      : top_(plan.depth() - tiling.sparse()),
        sparse_(tiling.sparse()),
        lane_winners_(lane_winners),
        layer_(plan.layers.back()),
        area_(layer_.window() * layer_.window()),
        network_(network),
        readout_(plan, network, scratch),
        interrupt_(network.interrupt),
        next_(lane_winners.data()),
        end_(next_ + lane_winners.size()),
        zeroed_(bundle.tiles[top_].valid.rows.begin) {
    if (tiling.selects_channels()) selected_.emplace(plan, bundle, network, lane_winners, scratch);
    if (!sparse_ || selected_) return;
    const int64_t pixels = std::count_if(next_, end_, [](const LaneWinner& winner) { return winner.first_at_pixel; });
    const int rows = bundle.tiles.back().valid.rows.size();
    band_ = static_cast<int>(std::min<int64_t>(ceil_div<int64_t>(int64_t{rows} * kWantedSlots * kLanes, pixels), rows));
    const int kept = static_cast<int>(std::min<int64_t>(pixels / kLanes + ceil_div(rows, band_), kKeptSlots));
    const int batch = std::min(kept, kBatchSlots);
    patches_ = RowBuffer(scratch, layer_.reads({0, 1}), {0, kept * area_ * layer_.kernel}, layer_.inputs);
    patch_grads_ = RowBuffer(scratch, patches_.rows, {0, batch * area_ * layer_.kernel}, layer_.inputs);
    map_ = RowBuffer(scratch, {0, 1}, {0, kept * area_}, layer_.outputs);
    grad_ = RowBuffer(scratch, {0, 1}, {0, kept * area_}, layer_.outputs);
    if (layer_.pools()) pooled_ = RowBuffer(scratch, {0, 3}, {0, 1}, layer_.outputs);
    epilogue_ = EpilogueBackward(scratch, layer_);
  }

  int top() const { return top_; }
  int lead() const { return sparse_ ? layer_.input_span({0, band_}).size() - 1 : 0; }

  void row(int y, RowPipeline& pipeline, const RowBuffer& grad) {
    if (selected_) return selected_->row(y, pipeline, grad);
    reach(y + 1, pipeline, grad);
    if (sparse_) {
      while (next_ != end_ && next_->row < layer_.output_span({y, y + 1}).end) {
        run_batch(pipeline, grad);
        interrupt_.after(kBatchSlots * area_ * layer_.weights());
      }
      return;
    }
    while (next_ != end_ && next_->row == y) {
      const LaneWinner* const first = next_;
      while (next_ != end_ && next_->row == y && next_->col == first->col) ++next_;
      readout_.run(first, next_, pipeline.pixels(top_).at(y, first->col), grad.at(y, first->col));
    }
  }

  void finish() {
    if (selected_) return selected_->finish();
    if (!sparse_) return;
    flush_wgrad();
    epilogue_.add_bias_gradient(network_.bias_sums[top_]);
  }

  // The scores count as a single channel.
  std::vector<double> squares(int l) const {
    if (sparse_ && l == top_ + 1) return selected_ ? selected_->squares() : epilogue_.squares();
    double total = 0;
    for (const LaneWinner& winner : lane_winners_) total += static_cast<double>(winner.grad) * winner.grad;
    return {total};
  }

 private:
  // A slot is one pixel of the im2col row, or four for a pooling window. It holds a winning pixel in each lane, from
  // any of the bundle's tiles. A batch of slots is one GEMM.
  static constexpr int kWantedSlots = kLanes > 1 ? 3 : 8, kBatchSlots = 2 * kWantedSlots, kKeptSlots = 32;

  // Advances the pipeline to row `end`, and zeroes the gradient up to there.
  void reach(int end, RowPipeline& pipeline, const RowBuffer& grad) {
    end = std::min(end, grad.rows.end);
    pipeline.advance(top_, end);
    for (; zeroed_ < end; ++zeroed_) grad.zero(zeroed_, grad.cols);
  }

  ConvColumns slots(int first, int count) const {
    return {count * area_, first * area_, first * area_ * layer_.kernel, layer_.kernel};
  }

  // Runs the last layer, forward and backward, on the next batch of winners.
  void run_batch(RowPipeline& pipeline, const RowBuffer& grad) {
    // 1. Choose the batch.
    const LaneWinner* const first = next_;
    const int most = patch_grads_.cols.size() / (area_ * layer_.kernel) * kLanes;
    int pixels = 0;
    for (; next_ != end_ && next_->row < first->row + band_ && pixels + next_->first_at_pixel <= most; ++next_)
      pixels += next_->first_at_pixel;
    const int count = ceil_div(pixels, kLanes);
    if ((used_ + count) * area_ > map_.cols.size()) flush_wgrad();
    const ConvColumns columns = slots(std::exchange(used_, used_ + count), count);
    const Span outputs{columns.first_out, used_ * area_};
    reach(layer_.input_span({first->row, next_[-1].row + 1}).end, pipeline, grad);

    // 2. im2col, and the forward GEMM.
    for (int y = patches_.rows.begin; y < patches_.rows.end; ++y)
      patches_.zero(y, {columns.first_in, outputs.end * layer_.kernel});
    for_each_value(first, pipeline.pixels(top_), patches_, columns.first_out,
                   [](Real& map, Real& patch) { patch = map; });
    network_.layers[top_].direct->row(patches_, 0, columns, map_.at(0, columns.first_out));

    // 3. Backward through the readout, the pooling and the epilogue.
    grad_.zero(0, outputs);
    const LaneWinner* winner = first;
    for (int x = outputs.begin; x < outputs.end; x += area_) {
      in_slot_.clear();
      for (int lane = -1; winner != next_ && lane + winner->first_at_pixel < kLanes; ++winner) {
        lane += winner->first_at_pixel;
        in_slot_.emplace_back(*winner).lane = lane;
      }
      read_out_slot(x);
    }
    epilogue_.row(map_, grad_, 0, outputs);

    // 4. dgrad, and col2im.
    if (!network_.layers[top_].dgrad) return;
    for (int y = patches_.rows.begin; y < patches_.rows.end; ++y)
      network_.layers[top_].dgrad->row(grad_, {columns.count, columns.first_out, 0, layer_.kernel}, y, patch_grads_,
                                       StoreMode::kOverwrite);
    for_each_value(first, grad, patch_grads_, 0, [](Real& map, Real& patch) { map += patch; });
  }

  // Gives the gradient of the slot that starts at pixel x, whose winners are `in_slot_`.
  void read_out_slot(int x) {
    const LaneWinner *const first = in_slot_.data(), *const end = first + in_slot_.size();
    if (!layer_.pools()) return readout_.run(first, end, map_.at(0, x), grad_.at(0, x));
    const auto window = [=](const RowBuffer& row) { return Windows{row.at(0, x), row.at(0, x + 2), row.channels}; };
    Vec *const value = pooled_.at(0, 0), *const grad = pooled_.at(1, 0), *const corners = pooled_.at(2, 0);
    pool_row(layer_.pool, window(map_), 1, value, corners);
    pooled_.zero(1, {0, 1});
    readout_.run(first, end, value, grad);
    pool_row_backward(layer_.pool, grad, corners, 1, window(grad_));
  }

  // Calls visit(value in `map`, value in its slot of `patches`) for each value of the batch's patches. They
  // start at pixel x of the im2col row.
  template <class Visit>
  void for_each_value(const LaneWinner* winner, const RowBuffer& map, const RowBuffer& patches, int x,
                      Visit visit) const {
    const int run = layer_.kernel * layer_.inputs;
    for (int pixel = 0; winner != next_; ++winner) {
      if (!winner->first_at_pixel) continue;
      for (int corner = 0; corner < area_; ++corner) {
        const int top = winner->row * layer_.step() + corner / 2 * layer_.stride;
        const int left = winner->col * layer_.step() + corner % 2 * layer_.stride - layer_.before();
        const int column = (x + pixel / kLanes * area_ + corner) * layer_.kernel;
        const Span rows = patches.rows.clipped(map.rows.shifted(-top));
        for (int y = rows.begin; y < rows.end; ++y) {
          Real* __restrict from = &lane_of(map.at(top + y, left), winner->lane);
          Real* __restrict patch = &lane_of(patches.at(y, column), pixel % kLanes);
          for (int i = 0; i < run; ++i) visit(from[i * kLanes], patch[i * kLanes]);
        }
      }
      ++pixel;
    }
  }

  void flush_wgrad() {
    const ConvColumns columns = slots(0, std::exchange(used_, 0));
    if (Real* sums = network_.weight_sums[top_]; sums && columns.count > 0)
      wgrad(layer_, layer_.kernel * layer_.inputs, grad_, grad_.rows, columns, patches_, sums);
  }

  const int top_;
  const bool sparse_;
  const OutputGradient& lane_winners_;
  const Layer layer_;
  const int area_;  // of its pooling window
  const BackwardLayers& network_;
  const ReadoutBackward readout_;
  InterruptCheck interrupt_;
  const LaneWinner *next_, *const end_;
  int zeroed_;  // the end of the rows that reach() has zeroed

  int band_ = 1;  // the most rows of the last map in a batch
  int used_ = 0;  // the slots that wait for wgrad
  RowBuffer patches_, patch_grads_, map_, grad_;
  RowBuffer pooled_;  // a row each for one slot's pooled pixel, its gradient and its corners
  EpilogueBackward epilogue_;
  std::vector<LaneWinner> in_slot_;
  std::optional<SelectedChannels> selected_;  // which then does all the work
};

}  // namespace rotsym::ROTSYM_TARGET
