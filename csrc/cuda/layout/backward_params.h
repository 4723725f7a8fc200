// The parameters of the backward kernel.
#pragma once

#include "cuda/layout/problem.h"
#include "cuda/layout/source_grad.h"

namespace rotsym::cuda {

// Where the backward pass keeps a job's tiles, one for each layer.
enum class Storage {
  shared,   // all of them in shared memory
  swapped,  // two at a time in shared memory, as in the forward pass; the rest wait in global memory
  global,
};

struct BackwardParams {
  Problem problem;
  int64_t jobs;  // of each group
  bool by_winner;
  int workers, partial_size, winners, scratch_size, canvas_tile_area;
  int lowest_layer;        // the first layer with a parameter that needs a gradient
  const void* grad;        // (results)
  const int64_t* indices;  // (results, kIndexSize)
  void* partials;          // (groups, workers, partial_size) quads
  Storage storage;
  void* scratch;          // (blocks, scratch_size) quads
  SourceGrad image_grad;  // its samples are (jobs, groups, channels, canvas_tile_area)
};

}  // namespace rotsym::cuda
