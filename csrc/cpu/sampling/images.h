// The images of a call, with a channels-last copy where that pays: it makes a pixel one load instead of one a channel.
#pragma once

#include "cpu/planner/cost.h"
#include "cpu/runtime/threads.h"
#include "cpu/runtime/transpose.h"

namespace rotsym::ROTSYM_TARGET {

class Images {
 public:
  // `pixels` estimates how many samples the call will read, lane by lane, from the images `first` and later.
  Images(const Plan& plan, const Arguments& arguments, int64_t first, double pixels, const Threads& threads,
         Scratch& scratch)
      : planar_(static_cast<const Real*>(arguments.inputs.images)),
        channels_(plan.canvas.channels),
        plane_(plan.canvas.plane()),
        pitch_((plane_ + 1) * channels_ + kWidth),
        first_(arguments.batch) {
    const int64_t count = arguments.batch - first;
    const ReadCost cost(plan.canvas);
    const double copied = static_cast<double>(count * plane_);
    if (!count || count * pitch_ * sizeof(Real) > kMostBytes || !cost.copy_pays(pixels / copied)) return;
    first_ = first;
    copies_ = scratch.take<Real>(count * pitch_);
    const int64_t segments = ceil_div(plane_, kSegmentPixels);
    threads.worth(copied * cost.copying).for_each(count * segments, [&](int64_t task) {
      const int64_t image = first + task / segments, segment = task % segments;
      copy(image, plane_ * segment / segments, plane_ * (segment + 1) / segments, plan.canvas);
    });
  }

  const Real* planar(int64_t image) const { return planar_ + image * channels_ * plane_; }
  // [pixel][channel], where pixel -1 is the fill value. Null if this image has no copy.
  const Real* channels_last(int64_t image) const { return image < first_ ? nullptr : copy_of(image); }

 private:
  static constexpr size_t kMostBytes = 32 << 20;
  static constexpr int64_t kSegmentPixels = 16384;

  Real* copy_of(int64_t image) const { return copies_ + (image - first_) * pitch_ + channels_; }

  void copy(int64_t image, int64_t begin, int64_t end, const Canvas& canvas) const {
    Real* const out = copy_of(image);
    for (int c = 0; begin == 0 && c < channels_; ++c) out[c - channels_] = static_cast<Real>(canvas.fill_of(c));
    if (end == plane_) std::fill_n(out + plane_ * channels_, kWidth, Real{0});
    // The transpose's stores overrun a pixel, so the last pixels, which border another task's, are copied one by one.
    const int64_t tail = std::max(begin, end - kWidth);
    if (tail - begin >= kWidth)
      transpose(channels_, tail - begin, pitched(planar(image) + begin, plane_),
                pitched(out + begin * channels_, channels_));
    for (int64_t i = tail - begin >= kWidth ? tail : begin; i < end; ++i)
      for (int64_t c = 0; c < channels_; ++c) out[i * channels_ + c] = planar(image)[c * plane_ + i];
  }

  const Real* const planar_;
  const int64_t channels_, plane_, pitch_;
  int64_t first_;  // the first image that has a copy
  Real* copies_ = nullptr;
};

}  // namespace rotsym::ROTSYM_TARGET
