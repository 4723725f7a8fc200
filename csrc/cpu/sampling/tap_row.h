// The taps of a run of pixels in one row of a view, and the loads and stores through them.
#pragma once

#include <algorithm>

#include "core/sampler.h"
#include "cpu/runtime/simd.h"

namespace rotsym::ROTSYM_TARGET {

// Calls body(the boundary as a compile-time constant).
template <class Body>
ROTSYM_INLINE void with_boundary(Boundary boundary, Body body) {
  if (boundary == Boundary::kConstant) return body(std::integral_constant<Boundary, Boundary::kConstant>());
  if (boundary == Boundary::kEdge) return body(std::integral_constant<Boundary, Boundary::kEdge>());
  body(std::integral_constant<Boundary, Boundary::kReflect>());
}

// Offsets count the pixels of a window of the source. Pixel -1 stands for the fill value, and for all that lies outside
// the window.
class TapRow {
 public:
  static constexpr int kPixels = 64;

  TapRow(const Canvas& canvas, const View& view, Frame frame, const Box& window)
      : sampler_(canvas, window),
        boundary_(canvas.boundary),
        view_(view),
        bilinear_(view, frame),
        blends_(canvas.blends(view)) {}

  // Pixel x of the other methods is then column `cols.begin + x`. It takes at most kPixels columns.
  __attribute__((noinline, flatten)) void list(int y, Span cols) {
    with_boundary(boundary_, [&](auto boundary) {
      const int count = ceil_div(cols.size(), kRun) * kRun;
      const Sampler sampler = sampler_;
      const Orientation orientation = bilinear_.orientation;
      const View& view = blends_ ? bilinear_.view : view_;
      const uint64_t down = view.row.per_col, right = view.col.per_col;
      uint64_t i = view.row.fixed(y, cols.begin), j = view.col.fixed(y, cols.begin);
      if (!blends_) {
        for (int x = 0; x < count; ++x, i += down, j += right) offsets_[0][x] = sampler.source<boundary>(i, j);
        return;
      }
      for (int x = 0; x < count; ++x, i += down, j += right) {
        const Taps<Real> taps = sampler.taps<boundary, Real>(i, j, orientation);
        ROTSYM_UNROLL for (int t = 0; t < kTaps; ++t) offsets_[t][x] = taps.offsets[t];
        across_[x] = taps.across;
        down_[x] = taps.down;
      }
    });
  }

  // Lists any number of columns in turn, and calls visit(those that are listed).
  template <class Visit>
  ROTSYM_INLINE void for_each_run(int y, Span cols, Visit visit) {
    for (int first = cols.begin; first < cols.end; first += kPixels) {
      const Span run{first, std::min(first + kPixels, cols.end)};
      list(y, run);
      visit(run);
    }
  }

  // For a view that blends.
  Taps<Real> blended(int x) const {
    return {{offsets_[0][x], offsets_[1][x], offsets_[2][x], offsets_[3][x]}, across_[x], down_[x]};
  }

  // From the first to the last of `count` pixels that have a tap in the window.
  Span readers(int count) const {
    Span xs{0, count};
    while (!xs.empty() && !reads_window(xs.begin)) ++xs.begin;
    while (!xs.empty() && !reads_window(xs.end - 1)) --xs.end;
    return xs;
  }

  // Calls visit(x, c, value) for the pixels `xs`, from a window laid out as [pixel][channel].
  template <class Pixel, class Count, class Visit>
  ROTSYM_INLINE void read(const Pixel* window, Span xs, Count channels, Visit visit) const {
    if (!blends_) {
      for (ptrdiff_t x = xs.begin; x < xs.end; ++x)
        for (ptrdiff_t c = 0; c < channels; ++c) visit(x, c, window[offsets_[0][x] * channels + c]);
      return;
    }
    for (ptrdiff_t x = xs.begin; x < xs.end; ++x) {
      const Pixel* taps[kTaps];
      ROTSYM_UNROLL for (int t = 0; t < kTaps; ++t) taps[t] = window + offsets_[t][x] * channels;
      const Pixel across = across_[x] - Pixel{}, down = down_[x] - Pixel{};
      for (ptrdiff_t c = 0; c < channels; ++c)
        visit(x, c, blend(taps[0][c], taps[1][c], taps[2][c], taps[3][c], across, down));
    }
  }

  // The adjoint of read(), for one channel: adds grads[x] through the taps. Pixel -1 collects what falls outside.
  template <class Pixel>
  ROTSYM_INLINE void add(const Pixel* grads, Span xs, Pixel* window) const {
    if (!blends_) {
      for (ptrdiff_t x = xs.begin; x < xs.end; ++x) window[offsets_[0][x]] += grads[x];
      return;
    }
    for (ptrdiff_t x = xs.begin; x < xs.end; ++x) {
      Pixel shares[kTaps];
      spread(grads[x], across_[x], down_[x], shares);
      ROTSYM_UNROLL for (int t = 0; t < kTaps; ++t) window[offsets_[t][x]] += shares[t];
    }
  }

 private:
  static constexpr int kRun = 16;  // list() rounds up to this, to avoid a remainder loop

  bool reads_window(int x) const {
    return (blends_ ? offsets_[0][x] & offsets_[1][x] & offsets_[2][x] & offsets_[3][x] : offsets_[0][x]) >= 0;
  }

  const Sampler sampler_;
  const Boundary boundary_;
  const View view_;
  const BilinearView bilinear_;
  const bool blends_;
  alignas(64) int offsets_[kTaps][kPixels];
  Real across_[kPixels], down_[kPixels];
};

}  // namespace rotsym::ROTSYM_TARGET
