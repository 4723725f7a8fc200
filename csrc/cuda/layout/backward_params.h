// The parameters of the backward kernel.
#pragma once

#include "cuda/layout/problem.h"

namespace rotsym::cuda {

// Where the backward pass keeps a job's tiles, one for each layer.
enum class Storage {
  shared,   // all of them in shared memory
  swapped,  // two at a time in shared memory, as in the forward pass; the rest wait in global memory
  global,
};

// The image gradient as (offset, value) pairs, which the caller sums in a fixed order where atomics would not be
// deterministic. Both arrays are (jobs, groups, channels, canvas_tile_area); unused entries are not written.
struct ImageGradTerms {
  void* values;
  int64_t* offsets;  // in the images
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
  void* scratch;     // (blocks, scratch_size) quads
  void* image_grad;  // may be null
  ImageGradTerms terms;
};

}  // namespace rotsym::cuda
