// The layer descriptor, and the receptive fields that follow from it.
#pragma once

#include "core/geometry.h"

namespace rotsym {

// The largest kernel size. The CPU kernels keep a pointer for each kernel row on the stack.
constexpr int kMaxKernel = 255;

enum class Pool { kNone, kMax, kAverage };  // of size and stride 2; an odd last row or column is dropped

// One layer of one group: a convolution with "same" zero padding, an activation, and then pooling. The layer's outputs
// are the pooled ones, and the convolution's are called unpooled. Without pooling they are the same.
struct Layer {
  int inputs, outputs, kernel, stride;
  double slope = 0;  // of the leaky ReLU: 0 is a ReLU, and 1 no activation
  Pool pool = Pool::kNone;

  // The convolution alone.

  // The zero padding above and to the left.
  ROTSYM_SHARED int before() const { return (kernel - 1) / 2; }
  ROTSYM_SHARED int64_t weights() const { return int64_t{outputs} * inputs * kernel * kernel; }
  // With the inputs and outputs swapped, as a gradient passes it.
  ROTSYM_SHARED Layer transposed() const { return {outputs, inputs, kernel, stride}; }
  // The receptive field of some unpooled outputs, zero padding included.
  ROTSYM_SHARED Span reads(Span out) const {
    return out.empty() ? Span{} : Span{out.begin * stride - before(), (out.end - 1) * stride - before() + kernel};
  }
  // The unpooled outputs whose receptive fields meet some inputs.
  ROTSYM_SHARED Span readers(Span in) const {
    if (in.empty()) return {};
    const Span all{in.begin + before() - kernel + 1, in.end + before()};
    return stride == 1 ? all : Span{ceil_div(all.begin, stride), ceil_div(all.end, stride)};
  }

  // The pooling alone.

  ROTSYM_SHARED bool pools() const { return pool != Pool::kNone; }
  // The side of a pooling window.
  ROTSYM_SHARED int window() const { return pools() ? 2 : 1; }
  // The windows of some outputs.
  ROTSYM_SHARED Span unpooled(Span out) const { return {out.begin * window(), out.end * window()}; }
  ROTSYM_SHARED Box unpooled(const Box& out) const { return {unpooled(out.rows), unpooled(out.cols)}; }
  // The outputs whose windows meet some unpooled ones.
  ROTSYM_SHARED Span pooled(Span some) const {
    if (!pools()) return some;
    const int end = ceil_div(some.end, 2);
    return {some.empty() ? end : floor_div(some.begin, 2), end};
  }

  // The whole layer.

  // The inputs from one output to the next.
  ROTSYM_SHARED int step() const { return stride * window(); }
  ROTSYM_SHARED int output_size(int input_size) const { return ceil_div(input_size, stride) / window(); }
  // As `reads` and `readers`, for the layer's outputs.
  ROTSYM_SHARED Span input_span(Span out) const { return reads(unpooled(out)); }
  ROTSYM_SHARED Box input_box(const Box& out) const { return {input_span(out.rows), input_span(out.cols)}; }
  ROTSYM_SHARED Span output_span(Span in) const { return pooled(readers(in)); }
};

}  // namespace rotsym
