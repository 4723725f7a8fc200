// The launches. They neither allocate nor synchronise, so a CUDA graph can capture them.
#pragma once

#include "cuda/schedule.h"

namespace rotsym::cuda {

// Where the backward pass leaves the image gradient if the order of its sums must be fixed: as terms, which the
// caller adds up. Both are (jobs, groups, channels, patch_area); unused entries are not written.
struct Terms {
  void* values;
  int64_t* offsets;  // in the images
};

enum class TurnMode {
  to_planes,    // `turned` is (batch, views, channels, rows, cols)
  from_planes,  // the transpose of that, added to `images`
  to_quads,     // `turned` is (batch, views, rows, cols, channels rounded up to quads)
};

// Some views of the images, in a window of their canvas.
struct Turning {
  TurnMode mode;
  Canvas canvas;
  Span views;
  Window window;
  int64_t batch;
  void *images, *turned;
};

// The scores of some images, views and groups, in a window of the last map.
struct Scores {
  Results results;
  int64_t first_image, batch;
  Span views, groups;
  Window window;
  const void* data;  // (batch, views, rows, cols, groups, heads rounded up to quads)
};

// A layer's output, which gets its bias and ReLU in place.
struct Epilogue {
  int64_t pixels;
  int channels;      // whole quads
  void* maps;        // (pixels, channels)
  const void* bias;  // (channels)
};

// `workspace` has `schedule.workspace.size` bytes, of any content.
void forward(const Schedule& schedule, const Arguments& arguments, char* workspace, const Queue& queue);

// Adds to the images' gradient, unless `terms` are given, and overwrites the others.
void backward(const Schedule& schedule, const Arguments& arguments, const Terms& terms, char* workspace,
              const Queue& queue);

void turn(const Turning& turning, const std::vector<View>& views, bool doubles, const Queue& queue);

// Writes the parameters channels last, with every group's channels rounded up to quads.
void pad_filters(const Plan& plan, const Tensors& inputs, const Tensors& padded, bool doubles, const Queue& queue);

void bias_relu(const Epilogue& epilogue, bool doubles, const Queue& queue);

// `keys` start as zeros, and then hold each result's best score so far.
void offer_maxima(const Scores& scores, const KeyFormat& format, void* keys, bool doubles, const Queue& queue);
void read_maxima(const KeyFormat& format, void* keys, int64_t results, void* values, int64_t* indices, bool doubles,
                 bool starts_early, const Queue& queue);

// Fills a workspace's tables, packs the parameters and clears the keys.
Problem prepare(const Schedule& schedule, const Tensors& inputs, char* workspace, const Queue& queue);

// Adds up the workers' partial gradients, in a fixed order.
void collect_grads(const Schedule& schedule, const Tensors& grads, const char* workspace, const Queue& queue);

}  // namespace rotsym::cuda
