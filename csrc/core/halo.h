// What a tile of the last map depends on, through all layers at once.
#pragma once

#include "core/layer.h"
#include "core/sampler.h"

namespace rotsym {

// Maps a box of the last map to the outputs of an earlier layer that it depends on: every later layer's
// `input_span`, composed. Those outputs are pooled ones, and `Layer::unpooled` gives their windows.
struct Halo {
  int stride, before, after;
  Size limit;  // the end of what the whole last map depends on

  ROTSYM_SHARED Span unclipped(Span last) const {
    return {last.begin * stride - before, (last.end - 1) * stride + after + 1};
  }
  // Without what lies in the zero padding.
  ROTSYM_SHARED Box of(const Box& last) const {
    return {unclipped(last.rows).clipped({0, limit.rows}), unclipped(last.cols).clipped({0, limit.cols})};
  }
};

// The part of a tile of the last map that can hold its argmax. A blank tile reads nothing but the fill value, with no
// image and no zero padding in any layer. Its scores are all equal, so only its first pixel can win.
// `first` is the first layer, and `halo` is `Plan::halo(0)`.
ROTSYM_SHARED inline Box argmax_candidates(const Canvas& canvas, const View& view, const Layer& first, const Halo& halo,
                                           const Box& tile) {
  const Box outputs{halo.unclipped(tile.rows), halo.unclipped(tile.cols)};
  if (!canvas.constant_fill() || !outputs.rows.within(halo.limit.rows) || !outputs.cols.within(halo.limit.cols))
    return tile;
  const Span rows = first.input_span(outputs.rows), cols = first.input_span(outputs.cols);
  if (!rows.within(canvas.rows) || !cols.within(canvas.cols)) return tile;
  if (!canvas.misses(view, rows, cols)) return tile;
  return {{tile.rows.begin, tile.rows.begin + 1}, {tile.cols.begin, tile.cols.begin + 1}};
}

// The same test taken apart, for a planner that has time to merge blank tiles along the border too. Two tiles of a view
// that miss the image have equal scores if they meet the same zero padding.
struct ReceptiveField {
  Box box;                    // on the canvas, without the padding
  bool pads_rows, pads_cols;  // whether any layer reads zero padding along that axis

  ReceptiveField(const Canvas& canvas, const Layer& first, const Halo& halo, const Box& tile) {
    const Box padded = first.input_box(halo.of(tile));
    box = padded.clipped({canvas.rows, canvas.cols});
    pads_rows = !halo.unclipped(tile.rows).within(halo.limit.rows) || !padded.rows.within(canvas.rows);
    pads_cols = !halo.unclipped(tile.cols).within(halo.limit.cols) || !padded.cols.within(canvas.cols);
  }

  bool misses_image(const Canvas& canvas, const View& view) const { return canvas.misses(view, box.rows, box.cols); }
};

}  // namespace rotsym
