// The part that the forward and backward kernels share: set up a block's arena, and run the layers through it.
#pragma once

#include "cuda/conv/pooling.cuh"
#include "cuda/layout/arena.cuh"
#include "cuda/layout/problem.h"
#include "cuda/runtime/warps.cuh"
#include "cuda/sampling/gather.cuh"

namespace rotsym::cuda {

template <class T>
__device__ __forceinline__ const Quad<T>* group_weights(const Problem& problem, int group) {
  return static_cast<const Quad<T>*>(problem.packed) + int64_t{group} * problem.packed_size;
}

// One warp writes the arena's header, a lane for each layer, so that no other warp repeats the index arithmetic.
template <class Engine, class T>
__device__ void init_arena(const Problem& problem, const Job& job, Quad<T>* arena) {
  const View view = problem.views[job.view];
  for (int l = lane(); l <= problem.depth; l += kWarpSize) {
    const LayerInfo info = problem.layers[l];
    const Box outputs = info.halo.of(job.box);
    const Box padded = info.layer.input_box(outputs);
    const Box valid = padded.clipped(info.input_size);
    const int pitch = padded.cols.size();
    const int margin = (valid.rows.begin - padded.rows.begin) * pitch + valid.cols.begin - padded.cols.begin;
    Tile tile{info.layer,
              padded,
              valid,
              info.placement,
              pitch,
              plane_size(padded.area()),
              info.placement.input + margin,
              exact_divmod(valid.cols.size())};
    if (l < problem.depth) Engine::partition(outputs, tile);
    tile.gathered = l == 0;
    tiles_in(arena)[l] = tile;
    if (l > 0) continue;
    const T* image =
        static_cast<const T*>(problem.images) + job.image * problem.canvas.channels * problem.canvas.plane();
    source_in(arena) = {
        {view.row.from(valid.rows.begin, valid.cols.begin), view.col.from(valid.rows.begin, valid.cols.begin)}, image};
    job_in(arena) = job;
    arena[kZeroQuad] = {};
    arena[kOneQuad] = {{1, 0, 0, 0}};
  }
}

template <class T>
__device__ void copy_quads(const Quad<T>* from, int count, Quad<T>* to) {
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}

// From global to shared memory; `cp_async_wait_all` must follow.
template <class T>
__device__ void copy_quads_async(const Quad<T>* from, int count, Quad<T>* to) {
  constexpr int kEach = 16 / sizeof(T);
#pragma unroll 1
  for (int i = threadIdx.x * kEach; i < count * kQuad; i += blockDim.x * kEach)
    cp_async(reinterpret_cast<const T*>(from) + i, reinterpret_cast<T*>(to) + i);
}

// Writes a tile's zero padding, a warp for each plane. The round robin continues from the layer that produced the tile,
// so this lands on the warps that had the least work.
template <class T>
__device__ void clear_padding(const Tile& tile, Quad<T>* arena, RoundRobin round_robin) {
  const int planes = quads(tile.layer.inputs);
#pragma unroll 1
  for (int quad = round_robin.first_item(planes); quad < planes; quad += warps()) {
    const int rows = tile.valid.rows.size(), cols = tile.valid.cols.size(), pitch = tile.pitch;
    const int area = tile.padded.area();
    if (rows * cols == area) return;
    const int above = (tile.valid.rows.begin - tile.padded.rows.begin) * pitch;
    const int left = tile.valid.cols.begin - tile.padded.cols.begin;
    Quad<T>* plane = arena + tile.placement.input + quad * tile.plane;
#pragma unroll 1
    for (int i = lane(); i < area - rows * pitch; i += kWarpSize) plane[i < above ? i : i + rows * pitch] = {};
#pragma unroll 1
    for (int i = 0; i < pitch - cols; ++i)
#pragma unroll 1
      for (int row = lane(); row < rows; row += kWarpSize) plane[above + row * pitch + (i < left ? i : i + cols)] = {};
  }
}

// Gathers the first tile and runs fprop through every layer, with one barrier per layer. The block is synchronised on
// return. `read_layer(l)` is called once tile l is complete, and returns the group's packed weights.
template <class Engine, bool Backward, class ReadLayer, class T>
__device__ void run_layers(const Problem& problem, ReadLayer read_layer, Quad<T>* arena) {
  const Tile* tiles = tiles_in(arena);
  gather<Engine>(problem.canvas, source_in(arena), tiles[0], arena);
  cp_async_wait_all();  // for the staged weights
  RoundRobin round_robin;
#pragma unroll 1
  for (int l = 0;; ++l) {
    clear_padding(tiles[l], arena, round_robin);
    __syncthreads();
    if (l == problem.depth) return;
    const Quad<T>* weights = read_layer(l) + tiles[l].placement.weights;
    if (tiles[l].layer.pools()) {
      pool<Engine>(tiles[l], tiles[l + 1], arena);
    } else {
      Engine::template fprop<Backward>(tiles[l], tiles[l + 1], weights, arena, round_robin);
    }
  }
}

}  // namespace rotsym::cuda
