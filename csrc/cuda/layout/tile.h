// A block's tiles and the arena that holds them, for the planner and the kernels alike.
//
// A block computes one output tile, a box of the last map. In each earlier map it needs a tile that is larger by a
// halo.
#pragma once

#include "core/halo.h"
#include "cuda/layout/partition.h"

namespace rotsym::cuda {

// A tile's plane stride: 4 modulo 8 quads, so that two planes read together have no bank conflicts.
template <class Int>
ROTSYM_SHARED constexpr Int plane_size(Int area) {
  return (area + 3) / 8 * 8 + 4;
}

// Where one layer's data lie, and how its work is split.
struct Placement {
  int input;          // in a block's arena
  int swapped;        // in a block's swap space
  int weights;        // in a group's packed parameters
  int dgrad_weights;  // likewise; only in the MMA engine's backward pass
  int grads;          // in a worker's partial gradients
  int split_k;        // copies of those gradients: that many warps share the wgrad of a small layer
  int tall_strips;    // the most that the FMA engine uses down the layer's output
};

// What the planner fixes for one layer. A pooling counts as a layer of its own, and the readout as the last.
struct LayerInfo {
  Layer layer;
  Size input_size;
  Halo halo;
  Placement placement;
};

// The part of a layer's input that a block holds, halo included, as [quad][row][col]; and the layer that reads it.
struct alignas(16) Tile {
  Layer layer;
  Box padded;  // in the map's coordinates, zero padding included
  Box valid;   // the part of `padded` that is inside the map
  Placement placement;
  int pitch, plane;  // the strides of a row and of a quad of channels
  int valid_origin;  // the arena offset of the first valid pixel
  FastDivmod valid_cols;
  Strips strips;  // over the layer's output
  FastDivmod tall_strips, short_strips;
  bool gathered;  // from the image, so a lone channel is broadcast over its quad
};

// What a block is working on. It is kept in the arena, to leave the registers to the layers.
struct Job {
  int64_t image, first_result;
  int view, group;
  Box box;  // the part of the last map to compute
  // Backward only.
  Span heads;
  int64_t number;  // among its group's
  int worker;
};

// Where a job's first tile is gathered from.
struct alignas(16) ImageSource {
  View view;  // shifted so that (0, 0) is the tile's first valid pixel
  const void* image;
};

// The arena is a block's working memory: shared memory, unless a backward job is too large for that. Its header holds
// two constant quads, the `Job`, the `ImageSource` and a `Tile` for each layer. Any staged weights and the tiles' data
// follow.
constexpr int kZeroQuad = 0, kOneQuad = 1, kJobQuad = 2, kSourceQuad = kJobQuad + div_up(sizeof(Job), 16);
constexpr int kTileTable = kSourceQuad + div_up(sizeof(ImageSource), 16);

// The argmax of one head, as a backward job lists it.
template <class T>
struct Winner {
  int pixel;  // its row-major index in the job's box, or -1 if it lies elsewhere
  T grad;
};

}  // namespace rotsym::cuda
