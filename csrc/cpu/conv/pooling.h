// 2 x 2 pooling of one row, and its gradient. A row of windows is two rows of twice as many pixels.
#pragma once

#include "core/layer.h"
#include "cpu/runtime/row_buffer.h"

namespace rotsym::ROTSYM_TARGET {

// A row of windows. Their corners are numbered in reading order.
struct Windows {
  Vec *top, *bottom;
  ptrdiff_t channels;

  // The windows of a layer's outputs from (y, x) on.
  static Windows of(const RowBuffer& unpooled, int y, int x) {
    return {unpooled.at(2 * y, 2 * x), unpooled.at(2 * y + 1, 2 * x), unpooled.channels};
  }

  // Calls body(corner, the output's offset, store) for each register of `count` outputs. corner(i) is an address.
  template <class Body>
  ROTSYM_INLINE void for_each(ptrdiff_t count, Body body) const {
    for_each_register(count, channels, [=, *this](ptrdiff_t x, ptrdiff_t c, auto store) ROTSYM_INLINED {
      const auto corner = [=](int i) ROTSYM_INLINED { return (i < 2 ? top : bottom) + (2 * x + i % 2) * channels + c; };
      body(corner, x * channels + c, store);
    });
  }
};

// A NaN gives a NaN. Max-pooling also writes the corner that each output came from to `corners`, unless that is null.
// As in torch, it is the first of equal values, or the last NaN.
__attribute__((noinline)) inline void pool_row(Pool pool, Windows in, int count, Vec* out, Vec* corners) {
  if (pool == Pool::kAverage) {
    in.for_each(count, [=](auto corner, ptrdiff_t at, auto store) ROTSYM_INLINED {
      store(out + at, Real{0.25} * (load(corner(0)) + load(corner(1)) + load(corner(2)) + load(corner(3))));
    });
    return;
  }
  in.for_each(count, [=](auto corner, ptrdiff_t at, auto store) ROTSYM_INLINED {
    Register best = load(corner(0)), from{};
    ROTSYM_UNROLL for (int i = 1; i < 4; ++i) {
      const Register value = load(corner(i));
      const RegisterInts leads = (value > best) | (value != value);
      best = leads ? value : best;
      from = leads ? Register{} + static_cast<Real>(i) : from;
    }
    store(out + at, best);
    if (corners) store(corners + at, from);
  });
}

// Writes the gradient of the windows. `corners` are pool_row's, for max-pooling.
inline void pool_row_backward(Pool pool, const Vec* out_grad, const Vec* corners, int count, Windows in_grad) {
  if (pool == Pool::kAverage) {
    in_grad.for_each(count, [=](auto corner, ptrdiff_t at, auto store) ROTSYM_INLINED {
      const Register share = Real{0.25} * load(out_grad + at);
      ROTSYM_UNROLL for (int i = 0; i < 4; ++i) store(corner(i), share);
    });
    return;
  }
  in_grad.for_each(count, [=](auto corner, ptrdiff_t at, auto store) ROTSYM_INLINED {
    const Register grad = load(out_grad + at), from = load(corners + at);
    ROTSYM_UNROLL for (int i = 0; i < 4; ++i) store(corner(i), from == static_cast<Real>(i) ? grad : Register{});
  });
}

}  // namespace rotsym::ROTSYM_TARGET
