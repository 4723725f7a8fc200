// The layer descriptor, and the receptive fields that follow from it.
#pragma once

#include "core/geometry.h"

namespace rotsym {

// The largest kernel size. The CPU kernels keep a pointer for each kernel row on the stack.
constexpr int kMaxKernel = 255;

enum class Pool { kNone, kMax, kAverage };  // of size and stride 2

// One convolution of one group, with "same" zero padding. A layer option is a field here, which each back end's
// epilogue applies.
struct Layer {
  int inputs, outputs, kernel, stride;
  double slope = 0;  // of the leaky ReLU: 0 is a ReLU, and 1 no activation
  Pool pool = Pool::kNone;

  // The zero padding above and to the left.
  ROTSYM_SHARED int before() const { return (kernel - 1) / 2; }
  ROTSYM_SHARED int64_t weights() const { return int64_t{outputs} * inputs * kernel * kernel; }
  ROTSYM_SHARED int output_size(int input_size) const { return ceil_div(input_size, stride); }

  // The receptive field of some outputs, zero padding included.
  ROTSYM_SHARED Span reads(Span out) const {
    return out.empty() ? Span{} : Span{out.begin * stride - before(), (out.end - 1) * stride - before() + kernel};
  }
  ROTSYM_SHARED Box input_box(const Box& out) const { return {reads(out.rows), reads(out.cols)}; }
  // The outputs whose receptive fields meet some inputs.
  ROTSYM_SHARED Span readers(Span in) const {
    if (in.empty()) return {};
    const Span all{in.begin + before() - kernel + 1, in.end + before()};
    return stride == 1 ? all : Span{ceil_div(all.begin, stride), ceil_div(all.end, stride)};
  }
};

}  // namespace rotsym
