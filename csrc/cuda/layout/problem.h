// What the fused kernels know about a call, and its division into output tiles.
#pragma once

#include "cuda/layout/tile.h"

namespace rotsym::cuda {

// How a call's results are numbered.
struct Results {
  int view_count, groups, heads;
  bool per_view;

  static Results of(const Plan& plan) { return {plan.view_count(), plan.groups, plan.heads, plan.per_view}; }
  // The offset in `values` of a group's first head.
  ROTSYM_SHARED int64_t first_result(int64_t image, int view, int group) const {
    return ((per_view ? image * view_count + view : image) * groups + group) * heads;
  }
};

// The size of one result's state in an `AtomicArgmax`.
struct ArgmaxFormat {
  Size last_map;
  int words;  // of 64 bits: 1 where the score and its position fit in one, else 3

  static ArgmaxFormat of(const Plan& plan, bool wide) {
    const Size last = plan.maps.back();
    return {last, wide || double(plan.view_count()) * last.rows * last.cols >= UINT32_MAX ? 3 : 1};
  }
};

// The parameters that the forward and backward kernels share.
struct Problem : Results {
  Canvas canvas;
  int depth;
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

ROTSYM_SHARED inline bool within(Span span, int size) { return span.begin >= 0 && span.end <= size; }

// The part of an output tile that needs scoring. A blank tile reads nothing but the fill value, with no image and no
// zero padding in any layer, so all its scores are equal and only the first can win.
ROTSYM_SHARED inline Box scored_box(const Problem& problem, const LayerInfo& first, const View& view, unsigned tile) {
  const Canvas& canvas = problem.canvas;
  const Box box = problem.output_tile(tile);
  const Box outputs{first.halo.unclipped(box.rows), first.halo.unclipped(box.cols)};
  if (canvas.edge || !within(outputs.rows, first.halo.limit.rows) || !within(outputs.cols, first.halo.limit.cols))
    return box;
  const Span rows = first.layer.reads(outputs.rows), cols = first.layer.reads(outputs.cols);
  if (!within(rows, canvas.rows) || !within(cols, canvas.cols)) return box;
  if (!canvas.misses(view, rows, cols)) return box;
  return {{box.rows.begin, box.rows.begin + 1}, {box.cols.begin, box.cols.begin + 1}};
}

}  // namespace rotsym::cuda
