// What both passes do to a block's arena: lay out the tiles, and run the layers.
#pragma once

#include "cuda/gather.cuh"
#include "cuda/warps.cuh"

namespace rotsym::cuda {

// The offset in a tile of what a unit reads for the first output.
class UnitOffsets {
 public:
  __device__ explicit UnitOffsets(const Tile& tile)
      : kernel_(small_divider(tile.layer.kernel)), pitch_(tile.pitch), plane_(tile.plane) {}

  __device__ int operator()(int unit) const {
    const auto [column, row] = divide(unit, kernel_);
    const auto [quad, col] = divide(column, kernel_);
    return quad * plane_ + row * pitch_ + col;
  }

  // The units in another order, along the kernel's rows.
  __device__ int by_rows(int number) const {
    const auto [line, col] = divide(number, kernel_);
    const auto [quad, row] = divide(line, kernel_);
    return (quad * kernel_.divisor + col) * kernel_.divisor + row;
  }

 private:
  Divider kernel_;
  int pitch_, plane_;
};

// The offset in a tile's first plane of the live pixel with this row-major number.
__device__ __forceinline__ int live_offset(const Tile& tile, int pixel) {
  const auto [row, col] = divide(pixel, tile.live_cols);
  return tile.live_origin + row * tile.pitch + col;
}

template <class T>
__device__ __forceinline__ Job& job_in(Quad<T>* arena) {
  return *reinterpret_cast<Job*>(arena + kJobQuad);
}
template <class T>
__device__ __forceinline__ Source& source_in(Quad<T>* arena) {
  return *reinterpret_cast<Source*>(arena + kSourceQuad);
}
template <class T>
__device__ __forceinline__ Tile* tiles_in(Quad<T>* arena) {
  return reinterpret_cast<Tile*>(arena + kTileTable);
}

template <class T>
__device__ __forceinline__ const Quad<T>* group_weights(const Problem& problem, int group) {
  return static_cast<const Quad<T>*>(problem.packed) + int64_t{group} * problem.packed_size;
}

// One warp writes the constants, the job and its table of tiles, with all that the others would each work out alike.
template <class Engine, class T>
__device__ void lay_out_arena(const Problem& problem, const Job& job, Quad<T>* arena) {
  const View view = problem.views[job.view];
  for (int l = lane(); l <= problem.depth; l += kWarp) {
    const Stage stage = problem.stages[l];
    const Window outputs = stage.reach.of(job.window);
    const Window frame{stage.layer.reads(outputs.rows), stage.layer.reads(outputs.cols)};
    const Window live{frame.rows.clipped({0, stage.input_size.rows}), frame.cols.clipped({0, stage.input_size.cols})};
    const int pitch = frame.cols.size();
    const int margin = (live.rows.begin - frame.rows.begin) * pitch + live.cols.begin - frame.cols.begin;
    Tile tile{stage.layer,
              frame,
              live,
              stage.places,
              pitch,
              plane_size(frame.area()),
              stage.places.input + margin,
              divider(live.cols.size())};
    if (l < problem.depth) Engine::share_out(outputs, tile);
    tile.gathered = l == 0;
    tiles_in(arena)[l] = tile;
    if (l > 0) continue;
    const auto moved = [&](const Affine& map) {
      return Affine{map.fixed(live.rows.begin, live.cols.begin), map.per_row, map.per_col};
    };
    const T* image =
        static_cast<const T*>(problem.images) + job.image * problem.canvas.channels * problem.canvas.plane();
    source_in(arena) = {{moved(view.row), moved(view.col)}, image};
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

// From global to shared memory; `await_copies` must follow.
template <class T>
__device__ void start_copying(const Quad<T>* from, int count, Quad<T>* to) {
  constexpr int kEach = 16 / sizeof(T);
#pragma unroll 1
  for (int i = threadIdx.x * kEach; i < count * kQuad; i += blockDim.x * kEach)
    start_copy(reinterpret_cast<const T*>(from) + i, reinterpret_cast<T*>(to) + i);
}

// A warp clears a plane. The deal goes on from the layer's own, so this falls to the warps that had least to do.
template <class T>
__device__ void clear_padding(const Tile& tile, Quad<T>* arena, Dealer dealer) {
  const int planes = quads(tile.layer.inputs);
#pragma unroll 1
  for (int quad = dealer.first_item(planes); quad < planes; quad += warps()) {
    const int rows = tile.live.rows.size(), cols = tile.live.cols.size(), pitch = tile.pitch;
    const int area = tile.frame.area();
    if (rows * cols == area) return;
    const int above = (tile.live.rows.begin - tile.frame.rows.begin) * pitch;
    const int left = tile.live.cols.begin - tile.frame.cols.begin;
    Quad<T>* plane = arena + tile.places.input + quad * tile.plane;
#pragma unroll 1
    for (int i = lane(); i < area - rows * pitch; i += kWarp) plane[i < above ? i : i + rows * pitch] = {};
#pragma unroll 1
    for (int i = 0; i < pitch - cols; ++i)
#pragma unroll 1
      for (int row = lane(); row < rows; row += kWarp) plane[above + row * pitch + (i < left ? i : i + cols)] = {};
  }
}

// Fills every tile of an arena that is laid out, up to the last map. The block is synchronised on return.
// `read_layer(l)` is called when tile l is complete, and gives the group's packed parameters.
template <class Engine, bool Backward, class ReadLayer, class T>
__device__ void run_network(const Problem& problem, ReadLayer read_layer, Quad<T>* arena) {
  const Tile* tiles = tiles_in(arena);
  gather<Engine>(problem.canvas, source_in(arena), tiles[0], arena);
  await_copies();  // of the weights
  Dealer dealer;
#pragma unroll 1
  for (int l = 0;; ++l) {
    clear_padding(tiles[l], arena, dealer);
    __syncthreads();
    if (l == problem.depth) return;
    Engine::template convolve<Backward>(tiles[l], tiles[l + 1], read_layer(l) + tiles[l].places.weights, arena, dealer);
  }
}

// A gradient after the ReLU that gave this activation. As in torch, a NaN lets it through.
template <class T>
__device__ __forceinline__ T through_relu(T activation, T grad) {
  return activation <= 0 ? 0 : grad;
}

}  // namespace rotsym::cuda
