// 2 x 2 pooling of one row, and its gradient. A row of windows is two rows of twice as many pixels.
#pragma once

#include "core/layer.h"
#include "cpu/runtime/row_buffer.h"

namespace rotsym::ROTSYM_TARGET {

// The first pixel of a row of windows, and the one below it.
struct Windows {
  Vec *top, *bottom;

  // The windows of a layer's outputs from (y, x) on.
  static Windows of(const RowBuffer& unpooled, int y, int x) {
    return {unpooled.at(2 * y, 2 * x), unpooled.at(2 * y + 1, 2 * x)};
  }

  // Calls body(the window's four addresses in reading order, the output's offset, store) for each register of outputs.
  // The addresses are a function of the Windows, so that values and their gradients can share a loop.
  template <class Body>
  static ROTSYM_INLINE void for_each(ptrdiff_t count, ptrdiff_t channels, Body body) {
    for_each_register(count, channels, [=](ptrdiff_t x, ptrdiff_t c, auto store) ROTSYM_INLINED {
      const auto corner = [=](Windows windows, int i) ROTSYM_INLINED {
        return (i < 2 ? windows.top : windows.bottom) + (2 * x + i % 2) * channels + c;
      };
      body(corner, x * channels + c, store);
    });
  }
};

// A NaN gives a NaN.
inline void pool_row(const Layer& layer, Windows in, int count, Vec* out) {
  if (layer.pool == Pool::kMax) {
    Windows::for_each(count, layer.outputs, [=](auto corner, ptrdiff_t at, auto store) ROTSYM_INLINED {
      const auto higher = [](Register a, Register b) ROTSYM_INLINED { return a != a ? a : larger(a, b); };
      const Register top = higher(load(corner(in, 0)), load(corner(in, 1)));
      store(out + at, higher(top, higher(load(corner(in, 2)), load(corner(in, 3)))));
    });
  } else {
    Windows::for_each(count, layer.outputs, [=](auto corner, ptrdiff_t at, auto store) ROTSYM_INLINED {
      Register total = load(corner(in, 0));
      ROTSYM_UNROLL for (int i = 1; i < 4; ++i) total += load(corner(in, i));
      store(out + at, Real{0.25} * total);
    });
  }
}

// Writes the gradient of the windows `in` to `in_grad`. As in torch, a maximum's gradient goes to the first of equal
// values, or to the last NaN.
inline void pool_row_backward(const Layer& layer, Windows in, int count, const Vec* out_grad, Windows in_grad) {
  if (layer.pool == Pool::kMax) {
    Windows::for_each(count, layer.outputs, [=](auto corner, ptrdiff_t at, auto store) ROTSYM_INLINED {
      Register best = load(corner(in, 0)), grad = load(out_grad + at);
      RegisterInts leads[4];
      ROTSYM_UNROLL for (int i = 1; i < 4; ++i) {
        const Register value = load(corner(in, i));
        leads[i] = (value > best) | (value != value);
        best = leads[i] ? value : best;
      }
      ROTSYM_UNROLL for (int i = 3; i > 0; --i) {
        store(corner(in_grad, i), leads[i] ? grad : Register{});
        grad = leads[i] ? Register{} : grad;
      }
      store(corner(in_grad, 0), grad);
    });
  } else {
    Windows::for_each(count, layer.outputs, [=](auto corner, ptrdiff_t at, auto store) ROTSYM_INLINED {
      const Register share = Real{0.25} * load(out_grad + at);
      ROTSYM_UNROLL for (int i = 0; i < 4; ++i) store(corner(in_grad, i), share);
    });
  }
}

}  // namespace rotsym::ROTSYM_TARGET
