// The gradients of a direct convolution's input and bias, over a bundle's tiles.
#pragma once

#include <vector>

#include "cpu/conv/direct.h"

namespace rotsym::ROTSYM_TARGET {

// The gradient of a layer's input. Each output pixel adds a whole run of [kx][input] to an input row, so strides
// and the tiles' shrinking waste no multiplications.
class DirectDgrad {
 public:
  DirectDgrad(const Layer& layer, const Matrices& hwio) : layer_(layer) {
    for (int phase = 0; phase < std::min(layer.stride, layer.kernel); ++phase) {
      Scratch scratch;
      phases_.emplace_back(hwio.transposed(scratch, phase, layer.stride));
    }
  }

  // Adds to row y of `out` what `grad` sends it, or stores that where the runs do not overlap. Returns false if no
  // row of `grad` reaches it.
  bool row(const RowBuffer& grad, ConvColumns cols, int y, const RowBuffer& out, StoreMode mode) const {
    const Span from = layer_.readers({y, y + 1}).clipped(grad.rows);
    if (from.empty()) return false;
    const Vec* rows[kMaxKernel];
    grad.list(from.begin, 1, from.size(), cols.first_out, rows);
    std::reverse(rows, rows + from.size());
    const int ky = y - layer_.reads({from.end - 1, from.end}).begin;
    const ptrdiff_t out_step = static_cast<ptrdiff_t>(cols.stride) * out.channels;
    gemm(phases_[ky % layer_.stride], {rows, ky / layer_.stride, from.size(), layer_.outputs, out_step, nullptr, mode},
         cols.count, out.at(y, cols.first_in));
    return true;
  }

 private:
  Layer layer_;
  std::vector<PackedFilter> phases_;  // of the kernel's rows, modulo the stride
};

// The gradient of a layer's bias, summed in each lane.
class BiasGradient {
 public:
  BiasGradient() = default;
  BiasGradient(Scratch& scratch, int channels) : channels_(channels) {
    const int padded = registers_of(channels) * kPerRegister;
    std::fill_n(lanes_ = scratch.take<Vec>(2 * padded), 2 * padded, Vec{});
    squares_ = lanes_ + padded;
  }

  // Takes row y of `grad` back through the ReLU that made `map`, and adds it.
  void add_row(const RowBuffer& map, const RowBuffer& grad, int y, Span cols) const {
    const ptrdiff_t channels = channels_, end = cols.size() * channels;
    const Vec* const values = map.at(y, cols.begin);
    Vec* const grads = grad.at(y, cols.begin);
    const auto through_relu = [=](ptrdiff_t i)
                                  ROTSYM_INLINED { return load(values + i) <= 0 ? Register{} : load(grads + i); };
    // 1. With one lane, as one run whatever the channels.
    if constexpr (kLanes == 1)
      for_each_register(1, end,
                        [=](ptrdiff_t, ptrdiff_t i, auto store) ROTSYM_INLINED { store(grads + i, through_relu(i)); });
    // 2. The sums.
    for (ptrdiff_t c = 0; c < channels; c += kPerRegister) {
      Register total = load(lanes_ + c), squares = load(squares_ + c);
      for (ptrdiff_t i = c; i < end; i += channels) {
        const Register value = kLanes > 1 ? through_relu(i) : load(grads + i);
        if constexpr (kLanes > 1) StoreFull()(grads + i, value);
        total += value, squares += value * value;
      }
      StoreFull()(lanes_ + c, total), StoreFull()(squares_ + c, squares);
    }
  }

  void add_to(Real* sums) const {
    for (int c = 0; c < channels_; ++c) sums[c] += sum(lanes_[c]);
  }

  // The sums of the squares of what was added, by channel.
  std::vector<double> squares() const {
    std::vector<double> sums(channels_);
    for (int c = 0; c < channels_; ++c) sums[c] = sum(squares_[c]);
    return sums;
  }

 private:
  int channels_ = 0;
  Vec *lanes_ = nullptr, *squares_ = nullptr;
};

}  // namespace rotsym::ROTSYM_TARGET
