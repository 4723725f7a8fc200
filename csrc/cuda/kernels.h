// The host functions that launch kernels. None allocates or synchronises, so a CUDA graph can capture them.
#pragma once

#include "core/unrotation.h"
#include "cuda/planner/schedule.h"

namespace rotsym::cuda {

enum class RotateMode {
  to_nchw,  // `rotated` is (batch, views, channels, rows, cols)
  adjoint,  // the adjoint of to_nchw: adds `rotated` to `image_grad`
  to_nhwc,  // `rotated` is (batch, views, rows, cols, channels rounded up to quads)
};

// A range of views of the images, cropped to a box of the canvas.
struct RotateParams {
  RotateMode mode;
  Canvas canvas;
  Span views;
  Box box;
  int64_t batch;
  void *images, *rotated;
  SourceGrad image_grad;  // its samples are those of `rotated`
};

// Stored NHWC scores for ranges of images, views and groups, cropped to a box of the last map.
struct ScoreMaps {
  Results results;
  int64_t first_image, batch;
  Span views, groups;
  Box box;
  const void* data;  // (batch, views, rows, cols, groups, heads rounded up to quads)
};

// An NHWC output of cuDNN, to which the epilogue is applied in place.
struct EpilogueParams {
  int64_t pixels;
  int channels;      // a multiple of kQuad
  void* maps;        // (pixels, channels)
  const void* bias;  // (channels)
  Layer layer;
};

// `workspace` has `schedule.workspace.size` bytes, of any content.
void forward(const Schedule& schedule, const Arguments& arguments, char* workspace, const Stream& stream);

// Adds to `image_grad`, and overwrites the other gradients.
void backward(const Schedule& schedule, const Arguments& arguments, const SourceGrad& image_grad, char* workspace,
              const Stream& stream);

// `room` is device memory for the channels' own fills, if they have any.
void rotate(RotateParams params, const std::vector<View>& views, bool doubles, void* room, const Stream& stream);

// With `maps_grad` the adjoint, whose samples are (batch, chunk, channels, rows, cols). `room` is for the views.
void unrotate(const Unrotation& job, const SourceGrad& maps_grad, bool doubles, void* room, const Stream& stream);

// Copies the parameters to KRSC layout for cuDNN, with each group's channels rounded up to quads.
void pad_filters(const Plan& plan, const Tensors& inputs, const Tensors& padded, bool doubles, const Stream& stream);

void apply_epilogue(const EpilogueParams& params, bool doubles, const Stream& stream);

// `argmax` is the state of an `AtomicArgmax` (output/atomic_argmax.cuh), which starts as zeros.
void update_argmax(const ScoreMaps& scores, const ArgmaxFormat& format, void* argmax, bool doubles,
                   const Stream& stream);
void read_argmax(const ArgmaxFormat& format, void* argmax, int64_t results, void* values, int64_t* indices,
                 bool doubles, bool pdl, const Stream& stream);

// Writes the layer and view tables into the workspace, packs the weights and zeroes the argmax state.
Problem pack_weights(const Schedule& schedule, const Tensors& inputs, char* workspace, const Stream& stream);

// Reduces the workers' partial gradients in a fixed order, into the layout of the caller's tensors.
void unpack_grads(const Schedule& schedule, const Tensors& grads, const char* workspace, const Stream& stream);

}  // namespace rotsym::cuda
