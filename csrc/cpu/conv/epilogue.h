// The epilogue: what follows a convolution's sums. The GEMM microkernels and Winograd's output transform apply this
// one.
#pragma once

#include <algorithm>
#include <vector>

#include "core/layer.h"
#include "cpu/runtime/row_buffer.h"

namespace rotsym::ROTSYM_TARGET {

// Winograd's guards rely on two properties of ReLU: its result is not negative (`input_transform<false>`), and it
// enlarges no error (`ErrorBound`).
class Epilogue {
 public:
  Epilogue() = default;
  // Every layer ends in a ReLU, so there is no option to read.
  explicit Epilogue(const Layer&) {}

  // `sum` includes the bias. T is Real or Register. A NaN stays a NaN.
  template <class T>
  ROTSYM_INLINE T forward(T sum) const {
    return larger(T{}, sum);
  }

  // The gradient of `sum`, from the result of `forward` and its gradient. As in torch, a NaN passes the gradient.
  ROTSYM_INLINE Register backward(Register activation, Register grad) const {
    return activation <= 0 ? Register{} : grad;
  }
};

// One layer's epilogue backward over a bundle, fused with the reduction for the bias gradient.
class EpilogueBackward {
 public:
  EpilogueBackward() = default;
  EpilogueBackward(Scratch& scratch, const Layer& layer) : epilogue_(layer), channels_(layer.outputs) {
    const int padded = registers_of(channels_) * kPerRegister;
    sums_ = scratch.take<Vec>(2 * padded);
    squares_ = sums_ + padded;
    std::fill_n(sums_, 2 * padded, Vec{});
  }

  // Turns row y of `grad`, in place, from the gradient of the layer's output `map` into that of its sums.
  void row(const RowBuffer& map, const RowBuffer& grad, int y, Span cols) const {
    const ptrdiff_t channels = channels_, end = cols.size() * channels;
    const Vec* const values = map.at(y, cols.begin);
    Vec* const grads = grad.at(y, cols.begin);
    const auto backward = [=, epilogue = epilogue_](ptrdiff_t i)
                              ROTSYM_INLINED { return epilogue.backward(load(values + i), load(grads + i)); };
    // 1. In the one-lane layout the elementwise part is a pass of its own, which fills registers at any channel count.
    if constexpr (kLanes == 1)
      for_each_register(1, end,
                        [=](ptrdiff_t, ptrdiff_t i, auto store) ROTSYM_INLINED { store(grads + i, backward(i)); });
    // 2. The reduction over pixels.
    for (ptrdiff_t c = 0; c < channels; c += kPerRegister) {
      Register total = load(sums_ + c), squares = load(squares_ + c);
      for (ptrdiff_t i = c; i < end; i += channels) {
        const Register value = kLanes > 1 ? backward(i) : load(grads + i);
        if constexpr (kLanes > 1) StoreFull()(grads + i, value);
        total += value;
        squares += value * value;
      }
      StoreFull()(sums_ + c, total);
      StoreFull()(squares_ + c, squares);
    }
  }

  void add_bias_gradient(Real* bias_grad) const {
    for (int c = 0; c < channels_; ++c) bias_grad[c] += sum(sums_[c]);
  }

  // The squared norm of each channel's gradient so far, for winograd_guards.h.
  std::vector<double> squares() const {
    std::vector<double> norms(channels_);
    for (int c = 0; c < channels_; ++c) norms[c] = sum(squares_[c]);
    return norms;
  }

 private:
  Epilogue epilogue_;
  int channels_ = 0;
  Vec *sums_ = nullptr, *squares_ = nullptr;  // per channel, not yet reduced over the lanes
};

}  // namespace rotsym::ROTSYM_TARGET
