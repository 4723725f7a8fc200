// The adjoint of Gather: adds the gradient of a bundle's canvas to that of the images.
#pragma once

#include "cpu/runtime/bundle.h"
#include "cpu/runtime/row_buffer.h"
#include "cpu/runtime/transpose.h"
#include "cpu/sampling/tap_row.h"

namespace rotsym::ROTSYM_TARGET {

class Scatter {
 public:
  // Transposes the lanes apart. That needs no access to the images, so it runs outside the ordered section.
  Scatter(const Plan& plan, const Bundle& bundle, const RowBuffer& grad, Scratch& scratch)
      : plan_(plan), bundle_(bundle), box_(bundle.tiles[0].valid), pitch_(grad.pitch) {
    const Real* first = reinterpret_cast<const Real*>(grad.at(box_.rows.begin, box_.cols.begin));
    values_ = first;
    if constexpr (kLanes > 1) {
      pitch_ = static_cast<ptrdiff_t>(box_.cols.size()) * grad.channels;
      Real* const lanes = scratch.take<Real>(kLanes * lane_pitch());
      for (ptrdiff_t y = 0; y < box_.rows.size(); ++y)
        transpose(pitch_, bundle.used, pitched(first + y * grad.pitch * kLanes, kLanes),
                  pitched(lanes + y * pitch_, lane_pitch()));
      values_ = lanes;
    }
  }

  void add_to(Real* grad_images) const {
    with_channels(plan_.canvas.channels, [&](auto channels) {
      for (int lane = 0; lane < bundle_.used; ++lane) add_lane(lane, channels, grad_images);
    });
  }

 private:
  ptrdiff_t lane_pitch() const { return pitch_ * box_.rows.size() + kWidth; }

  template <class Count>
  void add_lane(int lane, Count channels, Real* grad_images) const {
    const Canvas canvas = plan_.canvas;
    const View view = plan_.views[bundle_.lanes[lane].view];
    const int64_t plane = canvas.plane();
    Real* const image = grad_images + bundle_.lanes[lane].image * channels * plane;
    const int top = lane_of(&bundle_.tiles[0].row, lane), left = lane_of(&bundle_.tiles[0].col, lane);
    const Span rows = box_.rows.clipped({-top, canvas.rows - top}),
               cols = box_.cols.clipped({-left, canvas.cols - left});
    const auto row_of = [&](int y) {
      return values_ + lane * lane_pitch() + (y - box_.rows.begin) * pitch_ + (cols.begin - box_.cols.begin) * channels;
    };
    if (canvas.blends(view)) {
      TapRow taps(canvas, view, Frame::kImage, canvas.image_box());
      for (int y = rows.begin; y < rows.end; ++y)
        add_blended(taps, y + top, cols.shifted(left), row_of(y), channels, image);
      return;
    }
    for (int y = rows.begin; y < rows.end; ++y) {
      const Real* pixel = row_of(y);
      for (int x = cols.begin; x < cols.end; ++x, pixel += channels)
        if (const int source = canvas.source(view, y + top, x + left); source >= 0)
          for (int c = 0; c < channels; ++c) image[c * plane + source] += pixel[c];
    }
  }

  template <class Count>
  void add_blended(TapRow& taps, int y, Span cols, const Real* pixel, Count channels, Real* image) const {
    const int64_t plane = plan_.canvas.plane();
    taps.for_each_run(y, cols, [&](Span run) {
      for (int x = 0; x < run.size(); ++x, pixel += channels) {
        const Taps<Real> at = taps.blended(x);
        for (int c = 0; c < channels; ++c) {
          Real shares[kTaps];
          spread(pixel[c], at.across, at.down, shares);
          for (int t = 0; t < kTaps; ++t)
            if (at.offsets[t] >= 0) image[c * plane + at.offsets[t]] += shares[t];
        }
      }
    });
  }

  const Plan& plan_;
  const Bundle& bundle_;
  const Box box_;
  ptrdiff_t pitch_;     // from row to row
  const Real* values_;  // [lane][row][col][channel] of the box
};

}  // namespace rotsym::ROTSYM_TARGET
