// One pixel of a view, under any interpolation and boundary: its loads, and their adjoint.
#pragma once

#include "core/sampler.h"
#include "cuda/layout/source_grad.h"
#include "cuda/runtime/platform.cuh"

namespace rotsym::cuda {

template <class T>
class Sample {
 public:
  __device__ Sample(const Canvas& canvas, const View& view, Frame frame, int row, int col)
      : taps_{}, blends_(canvas.blends(view)) {
    if (!blends_) {
      taps_.offsets[0] = canvas.source(view, row, col);
      return;
    }
    const Sampler sampler(canvas);
    const BilinearView steps(view, frame);
    const uint64_t i = steps.view.row.fixed(row, col), j = steps.view.col.fixed(row, col);
    if (canvas.boundary == Boundary::kConstant) taps_ = sampler.taps<Boundary::kConstant, T>(i, j, steps.orientation);
    if (canvas.boundary == Boundary::kEdge) taps_ = sampler.taps<Boundary::kEdge, T>(i, j, steps.orientation);
    if (canvas.boundary == Boundary::kReflect) taps_ = sampler.taps<Boundary::kReflect, T>(i, j, steps.orientation);
  }

  __device__ T read(const T* plane, T fill) const {
    const auto tap = [&](int t) { return taps_.offsets[t] < 0 ? fill : __ldg(plane + taps_.offsets[t]); };
    return blends_ ? blend(tap(0), tap(1), tap(2), tap(3), taps_.across, taps_.down) : tap(0);
  }

  // Adds a gradient through the taps, to the plane that starts at offset `plane`. `number` is unique to this pixel and
  // channel.
  __device__ void add(T grad, int64_t plane, int64_t number, const SourceGrad& target) const {
    if (grad == 0) return;
    T shares[kTaps] = {grad};
    if (blends_) spread(grad, taps_.across, taps_.down, shares);
#pragma unroll
    for (int t = 0; t < kTaps; ++t) {
      if ((t > 0 && !blends_) || taps_.offsets[t] < 0) continue;
      if (target.offsets) {
        static_cast<T*>(target.values)[number * target.taps + t] = shares[t];
        target.offsets[number * target.taps + t] = plane + taps_.offsets[t];
      } else {
        atomicAdd(static_cast<T*>(target.values) + plane + taps_.offsets[t], shares[t]);
      }
    }
  }

 private:
  Taps<T> taps_;
  bool blends_;
};

}  // namespace rotsym::cuda
