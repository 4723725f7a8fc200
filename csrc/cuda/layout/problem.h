// What the fused kernels know about a call, and its division into output tiles.
#pragma once

#include "core/plan.h"
#include "cuda/layout/tile.h"

namespace rotsym::cuda {

// The size of one result's state in an `AtomicArgmax`.
struct ArgmaxFormat {
  static constexpr int kWideWords = 3;

  Size last_map;
  int words;  // of 64 bits: 1 where the score and its position fit in one, else kWideWords

  static ArgmaxFormat of(const Plan& plan, bool wide) {
    const Size last = plan.maps.back();
    return {last, wide || double(plan.view_count()) * last.rows * last.cols >= UINT32_MAX ? kWideWords : 1};
  }
};

// The parameters that the forward and backward kernels share.
struct Problem : Results {
  Canvas canvas;
  int depth;                     // the layers before the readout, poolings included
  Box scored;                    // the part of the last map inside the bound
  Size tile_shape, tile_counts;  // of the output tiles, which cover `scored`
  int packed_size;               // of one group
  int staged_weights;            // the arena offset of a copy of the packed weights, or 0
  const void* images;
  const View* views;
  const LayerInfo* layers;  // (depth + 1)
  const void* packed;       // (groups, packed_size) quads

  ROTSYM_SHARED int64_t tile_count() const { return int64_t{tile_counts.rows} * tile_counts.cols; }
  ROTSYM_SHARED Box output_tile(unsigned index) const {
    const int top = scored.rows.begin + index / tile_counts.cols * tile_shape.rows;
    const int left = scored.cols.begin + index % tile_counts.cols * tile_shape.cols;
    return {Span{top, top + tile_shape.rows}.clipped(scored.rows),
            Span{left, left + tile_shape.cols}.clipped(scored.cols)};
  }
};

}  // namespace rotsym::cuda
