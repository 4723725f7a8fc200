// What one call of `unrotate` computes, and the memory it works on.
#pragma once

#include <vector>

#include "core/sampler.h"

namespace rotsym {

enum class Reduce { kNone, kMean, kMax };

struct Unrotation {
  Canvas canvas;            // from the maps to the results
  std::vector<View> views;  // all of them: `angles`, and as many again if mirrored
  int angles;
  Span chunk;  // the views that `maps` holds
  Reduce reduce;
  int64_t batch;
  void* maps;        // (batch, chunk, channels, image_rows, image_cols), or their gradient
  void* results;     // (batch, channels, rows, cols), with the chunk's views second for kNone; or their gradient
  int32_t* winners;  // like `results`, for kMax: written forward, read backward
};

}  // namespace rotsym
