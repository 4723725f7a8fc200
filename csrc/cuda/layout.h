// How activations and parameters lie in memory, for the planner and the kernels alike.
//
// Channels go in quads of four, so that one 16-byte load fetches a pixel. A *unit* is one input quad at one tap of
// the kernel. All offsets and sizes here count quads.
#pragma once

#include "core/geometry.h"
#include "core/plan.h"
#include "cuda/device.h"

namespace rotsym::cuda {

constexpr int kQuad = 4;

template <class T>
struct alignas(16) Quad {
  T v[kQuad];
};

ROTSYM_SHARED constexpr int blocks_of(int count, int size) { return (unsigned(count) + size - 1) / size; }
ROTSYM_SHARED constexpr int quads(int channels) { return blocks_of(channels, kQuad); }
ROTSYM_SHARED constexpr int round_to_quads(int channels) { return quads(channels) * kQuad; }
ROTSYM_SHARED constexpr int octets(int channels) { return blocks_of(channels, 2 * kQuad); }

// Unit (quad, col, row) has the number (quad * kernel + col) * kernel + row.
ROTSYM_SHARED inline int units(const Layer& layer) { return quads(layer.inputs) * layer.kernel * layer.kernel; }

// The direct layout: [output quad][unit][input channel of the unit] -> quad of outputs. The bias is one more unit,
// whose first channel is always 1. The FMA engine, the readout and all parameter gradients use it.
ROTSYM_SHARED inline int direct_stride(const Layer& layer) { return (units(layer) + 1) * kQuad; }
ROTSYM_SHARED inline int direct_size(const Layer& layer) { return quads(layer.outputs) * direct_stride(layer); }

// The fragment layouts: [step][octet of results][lane] -> the lane's two elements of an 8 x 8 matrix.
// Forward, a step is two units, and the biases follow the last step. Transposed, it is an output octet at one tap.
constexpr int kFragment = 8 * 8 / kQuad;
ROTSYM_SHARED inline int forward_steps(const Layer& layer) { return blocks_of(units(layer), 2); }
ROTSYM_SHARED inline int bias_offset(const Layer& layer) {
  return forward_steps(layer) * octets(layer.outputs) * kFragment;
}
ROTSYM_SHARED inline int fragments_size(const Layer& layer) { return bias_offset(layer) + 2 * octets(layer.outputs); }
ROTSYM_SHARED inline int transposed_size(const Layer& layer) {
  return octets(layer.outputs) * layer.kernel * layer.kernel * octets(layer.inputs) * kFragment;
}

// A warp may read this far past a layer's last fragment, for results that it discards.
constexpr int kFragmentSlack = 3 * kFragment;

// A layer's taps fall into phases, by their row and column modulo the stride.
struct PhaseTaps {
  int each, extra;  // kernel / stride, and the rest

  ROTSYM_SHARED int in(int phase) const { return each + (phase < extra); }
  ROTSYM_SHARED int before(int phase) const { return phase * each + (phase < extra ? phase : extra); }
  // Transposed steps go by phase, and within a phase by [octet][col][row]. This is a phase's first.
  ROTSYM_SHARED int first_step(const Layer& layer, int row_phase, int col_phase) const {
    return octets(layer.outputs) * (before(col_phase) * layer.kernel + in(col_phase) * before(row_phase));
  }
};

struct Window {
  Span rows, cols;

  ROTSYM_SHARED int area() const { return rows.size() * cols.size(); }
};

// Four quads more than a multiple of eight, so that two planes read together use different banks.
template <class Int>
ROTSYM_SHARED constexpr Int plane_size(Int area) {
  return (area + 3) / 8 * 8 + 4;
}

// Which outputs of a layer a span of the last map depends on: every later layer's `reads`, composed.
struct Reach {
  int jump, before, after;
  Size limit;  // no span of the last map reaches further

  ROTSYM_SHARED Span unclipped(Span last) const {
    return {last.begin * jump - before, (last.end - 1) * jump + after + 1};
  }
  ROTSYM_SHARED Window of(const Window& last) const {
    return {unclipped(last.rows).clipped({0, limit.rows}), unclipped(last.cols).clipped({0, limit.cols})};
  }
};

// Where one layer's data lie.
struct Places {
  int input;        // in a block's arena
  int swapped;      // in a block's swap space
  int weights;      // in a group's packed parameters
  int transposed;   // likewise; only the tensor-core engine's backward pass has them
  int grads;        // in a worker's partial gradients
  int copies;       // of those gradients: several warps share a layer that has few weights
  int tall_strips;  // the FMA engine's, down the layer's output; short strips cover the rest
};

// One layer, the readout being the last.
struct Stage {
  Layer layer;
  Size input_size;
  Reach reach;
  Places places;
};

// Division by a run-time constant. `inverse` is a little below 2^32 / divisor.
struct Divider {
  unsigned divisor, inverse;
};

// The FMA engine gives a thread one quad of outputs down a strip of rows. Tall strips come first. Short ones cover the
// rest: they are half as tall, or single rows in a window so small that it is bound by latency.
template <class T>
constexpr int kTallStrip = 32 / sizeof(T);

struct alignas(16) Strips {
  int tall_rows, short_height;
  int tall_warps, warps;  // how many warps' worth of tall strips there are, and of all

  Strips() = default;
  // `columns` counts those of every quad.
  ROTSYM_SHARED Strips(int rows, int columns, int tall_height, int most_tall, int threads) {
    const bool single = rows < tall_height / 2 || 2 * rows * columns <= 3 * threads;
    tall_rows = single || rows < tall_height ? 0 : rows < most_tall * tall_height ? rows : most_tall * tall_height;
    short_height = single ? 1 : tall_height / 2;
    tall_warps = blocks_of(blocks_of(tall_rows, tall_height) * columns, kWarp);
    warps = tall_warps + blocks_of((single ? rows : blocks_of(rows - tall_rows, tall_height / 2)) * columns, kWarp);
  }
};

// The part of a layer's input that one block holds, as [quad][row][col], and the layer that reads it.
struct alignas(16) Tile {
  Layer layer;
  Window frame;  // zero padding included
  Window live;   // the part of the frame that is inside the map
  Places places;
  int pitch, plane;
  int live_origin;
  Divider live_cols;
  Strips strips;  // over the layer's output
  Divider tall_strips, short_strips;
  bool gathered;  // from the image
};

// What a block is working on. It lies in the arena, to leave the registers to the layers.
struct Job {
  int64_t image, first_result;
  int view, group;
  Window window;  // of the last map
  // Backward only.
  Span heads;
  int64_t number;  // among its group's
  int worker;
};

// Where a job's first tile comes from.
struct alignas(16) Source {
  View view;  // from the tile's first live pixel
  const void* image;
};

// An arena starts with two constant quads, the job and its source, and then holds a `Tile` for each stage.
constexpr int kZeroQuad = 0, kOneQuad = 1, kJobQuad = 2, kSourceQuad = kJobQuad + blocks_of(sizeof(Job), 16);
constexpr int kTileTable = kSourceQuad + blocks_of(sizeof(Source), 16);

// A winner of a backward job.
template <class T>
struct Winner {
  int pixel;  // its row-major number in the job's window, or -1 if it lies elsewhere
  T grad;
};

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

// How the best score so far of a result is kept, with its position.
struct KeyFormat {
  Size last_map;
  int words;  // of 64 bits: 1 where both fit in one, else 3

  static KeyFormat of(const Plan& plan, bool wide) {
    const Size last = plan.maps.back();
    return {last, wide || double(plan.view_count()) * last.rows * last.cols >= UINT32_MAX ? 3 : 1};
  }
};

// What every kernel of a call knows.
struct Problem : Results {
  Canvas canvas;
  int depth;
  Window scored;
  Size cell, cells;    // a block scores one cell of the last map at a time; `cells` of them cover `scored`
  int packed_size;     // of one group
  int staged_weights;  // where the arena keeps a copy of the packed parameters, or 0
  const void* images;
  const View* views;
  const Stage* stages;  // (depth + 1)
  const void* packed;   // (groups, packed_size) quads

  ROTSYM_SHARED int64_t cell_count() const { return int64_t{cells.rows} * cells.cols; }
  ROTSYM_SHARED Window cell_window(unsigned index) const {
    const int top = scored.rows.begin + index / cells.cols * cell.rows;
    const int left = scored.cols.begin + index % cells.cols * cell.cols;
    return {Span{top, top + cell.rows}.clipped(scored.rows), Span{left, left + cell.cols}.clipped(scored.cols)};
  }
};

ROTSYM_SHARED inline bool within(Span span, int size) { return span.begin >= 0 && span.end <= size; }

// The part of a cell that needs scoring. If it sees nothing but the fill value, with no image and no zero padding in
// any layer, then all its scores are equal and only the first can win.
ROTSYM_SHARED inline Window scored_window(const Problem& problem, const Stage& first, const View& view, unsigned cell) {
  const Canvas& canvas = problem.canvas;
  const Window window = problem.cell_window(cell);
  const Window outputs{first.reach.unclipped(window.rows), first.reach.unclipped(window.cols)};
  if (canvas.edge || !within(outputs.rows, first.reach.limit.rows) || !within(outputs.cols, first.reach.limit.cols))
    return window;
  const Span rows = first.layer.reads(outputs.rows), cols = first.layer.reads(outputs.cols);
  if (!within(rows, canvas.rows) || !within(cols, canvas.cols)) return window;
  if (!canvas.misses(view, rows, cols)) return window;
  return {{window.rows.begin, window.rows.begin + 1}, {window.cols.begin, window.cols.begin + 1}};
}

// The tensor-core engine packs addresses, and pairs of coordinates, into 32 bits.
constexpr int kMostTensorArena = 1 << 22, kLongestTensorFrame = 1 << 14;

// The tensor-core engine gives a warp `rows` x 16 pixels and `cols` x 8 channels: the largest shape, with the most
// reuse of operands, that leaves no more than half of the warps idle. The backward pass lacks the registers for 4 x 4.
ROTSYM_SHARED inline Size warp_shape(int pixels, int octet_count, int warps, bool backward) {
  const auto busy = [&](int rows, int cols) {
    return 2 * blocks_of(pixels, 16 * rows) * blocks_of(octet_count, cols) >= warps;
  };
  if (octet_count == 1) return {busy(4, 1) ? 4 : 1, 1};
  if (!backward && octet_count > 2 && busy(4, 4)) return {4, 4};
  return busy(4, 2) ? Size{4, 2} : busy(2, 2) ? Size{2, 2} : Size{1, 1};
}

// For a weight gradient it gives a warp eight units and this many octets of outputs.
ROTSYM_SHARED inline int gradient_octets(const Layer& layer) { return octets(layer.outputs) > 1 ? 2 : 1; }
ROTSYM_SHARED inline int gradient_items(const Layer& layer) {
  return blocks_of(units(layer) + 1, 8) * blocks_of(octets(layer.outputs), gradient_octets(layer));
}

}  // namespace rotsym::cuda
