// The epilogue: what follows a convolution's sums. The GEMM microkernels and Winograd's output transform apply this
// one.
#pragma once

#include <algorithm>
#include <vector>

#include "core/layer.h"
#include "cpu/runtime/row_buffer.h"

namespace rotsym::ROTSYM_TARGET {

// A leaky ReLU, in two steps. Kernels apply `clamp` as they store their sums, which is all that a ReLU needs. `leak`
// is a second pass over those values, so a slope costs the microkernels neither time nor instances.
//
// Winograd's guards rely on a slope in [0, 1], which enlarges no error (`ErrorBound`).
class Epilogue {
 public:
  Epilogue() = default;
  explicit Epilogue(const Layer& layer) : slope_(static_cast<Real>(layer.slope)), floor_(is_relu() ? 0 : -kInfinity) {}

  // Whether no result is negative.
  bool is_relu() const { return slope_ == 0; }

  // `sum` includes the bias. T is Real or Register. A NaN stays a NaN.
  template <class T>
  ROTSYM_INLINE T clamp(T sum) const {
    return larger(floor_ - T{}, sum);
  }

  void leak(Vec* values, ptrdiff_t count) const {
    if (is_relu() || slope_ == 1) return;
    for_each_register(1, count, [=, slope = slope_](ptrdiff_t, ptrdiff_t i, auto store) ROTSYM_INLINED {
      const Register sum = load(values + i);
      store(values + i, larger(slope * sum, sum));
    });
  }

  // Calls body(backward), where backward(activation, its gradient) is the gradient of the sum. As in torch, a NaN
  // counts as positive under a ReLU, and as negative under a slope.
  template <class Body>
  ROTSYM_INLINE void with_backward(Body body) const {
    if (is_relu())
      body([](Register value, Register grad) ROTSYM_INLINED { return value <= 0 ? Register{} : grad; });
    else if (slope_ == 1)
      body([](Register, Register grad) ROTSYM_INLINED { return grad; });
    else
      body([slope = slope_](Register value, Register grad) ROTSYM_INLINED { return value > 0 ? grad : slope * grad; });
  }

 private:
  Real slope_ = 0, floor_ = 0;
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

  // Turns row y of `grad`, in place, from the gradient of the activations `map` into that of their sums.
  void row(const RowBuffer& map, const RowBuffer& grad, int y, Span cols) const {
    const Vec* const values = map.at(y, cols.begin);
    Vec* const grads = grad.at(y, cols.begin);
    epilogue_.with_backward([&](auto backward) ROTSYM_INLINED {
      reduce(grads, cols.size(),
             [=](ptrdiff_t i) ROTSYM_INLINED { return backward(load(values + i), load(grads + i)); });
    });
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
  // Sets each grads[i] to backward(i), and adds it to its channel's sums.
  template <class Backward>
  ROTSYM_INLINE void reduce(Vec* grads, int pixels, Backward backward) const {
    const ptrdiff_t channels = channels_, end = pixels * channels;
    // 1. In the one-lane layout the elementwise part is a pass of its own, which fills registers at any channel count.
    if constexpr (kLanes == 1)
      for_each_register(1, end,
                        [=](ptrdiff_t, ptrdiff_t i, auto store) ROTSYM_INLINED { store(grads + i, backward(i)); });
    // 2. The reduction over pixels. Several registers at once hide its latency, and read memory more nearly in order.
    const auto add = [&](ptrdiff_t c, auto count) ROTSYM_INLINED {
      constexpr int kCount = count;
      // A row is summed by itself, or a large tile's rounding would grow with its area.
      Register totals[kCount] = {}, squares[kCount] = {};
      for (ptrdiff_t first = c; first < end; first += channels) {
        ROTSYM_UNROLL for (int j = 0; j < kCount; ++j) {
          const ptrdiff_t i = first + j * kPerRegister;
          const Register value = kLanes > 1 ? backward(i) : load(grads + i);
          if constexpr (kLanes > 1) StoreFull()(grads + i, value);
          totals[j] += value;
          squares[j] += value * value;
        }
      }
      ROTSYM_UNROLL for (int j = 0; j < kCount; ++j, c += kPerRegister) {
        StoreFull()(sums_ + c, load(sums_ + c) + totals[j]);
        StoreFull()(squares_ + c, load(squares_ + c) + squares[j]);
      }
    };
    constexpr int kBlock = kRegisters / 4;
    ptrdiff_t c = 0;
    for (; c + kBlock * kPerRegister <= channels; c += kBlock * kPerRegister)
      add(c, std::integral_constant<int, kBlock>());
    for (; c < channels; c += kPerRegister) add(c, std::integral_constant<int, 1>());
  }

  Epilogue epilogue_;
  int channels_ = 0;
  Vec *sums_ = nullptr, *squares_ = nullptr;  // per channel, not yet reduced over the lanes
};

}  // namespace rotsym::ROTSYM_TARGET
