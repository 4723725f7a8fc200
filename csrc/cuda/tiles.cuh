// What both passes do to a block's arena: lay out the tiles, gather the view, and run the layers.
#pragma once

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
__device__ __forceinline__ View& view_in(Quad<T>* arena) {
  return *reinterpret_cast<View*>(arena + kViewQuad);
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
  if (lane() == 0) {
    job_in(arena) = job;
    view_in(arena) = problem.views[job.view];
    arena[kZeroQuad] = {};
    arena[kOneQuad] = {{1, 0, 0, 0}};
  }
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
    tiles_in(arena)[l] = tile;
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

struct Nearest {
  unsigned offset;  // in an image plane
  bool read;        // or else the canvas holds the fill value
};

// `Canvas::source` without branches.
__device__ __forceinline__ Nearest nearest(const Canvas& canvas, const View& view, int row, int col) {
  const int i = view.row.at(row, col), j = view.col.at(row, col);
  const int near_i = min(max(i, 0), canvas.image_rows - 1), near_j = min(max(j, 0), canvas.image_cols - 1);
  return {unsigned(near_i * canvas.image_cols + near_j), bool(canvas.edge | ((i == near_i) & (j == near_j)))};
}

// Fills one plane of the first tile. A warp reads a patch of 4 x 8 pixels, which at any angle lies in few cache lines.
template <class Engine, int Channels, class T>
__device__ void gather_plane(const Canvas& canvas, const View& view, const T* image, const Tile& tile, Quad<T>* plane) {
  constexpr int kPatchRows = 4, kPatchCols = 8, kInFlight = 4;
  const int rows = tile.live.rows.size(), cols = tile.live.cols.size(), pitch = tile.pitch;
  const int top = tile.live.rows.begin, left = tile.live.cols.begin;
  const Divider patch_cols = small_divider(blocks_of(cols, kPatchCols));
  const int columns = blocks_of(rows, kPatchRows * kInFlight) * patch_cols.divisor;
  const T fill = canvas.fill;
#pragma unroll 1
  for (int column = warp(); column < columns; column += warps()) {
    const auto [down, across] = divide(column, patch_cols);
    const int first_row = down * kPatchRows * kInFlight + lane() / kPatchCols;
    const int col = across * kPatchCols + lane() % kPatchCols;
    const View from_here{{view.row.fixed(top + first_row, left + col), view.row.per_row, 0},
                         {view.col.fixed(top + first_row, left + col), view.col.per_row, 0}};
    Quad<T> pixels[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Nearest source = nearest(canvas, from_here, i * kPatchRows, 0);
#pragma unroll
      for (int c = 0; c < Channels; ++c)
        pixels[i].v[c] = source.read ? __ldg(image + c * canvas.plane() + source.offset) : fill;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = first_row + i * kPatchRows;
#pragma unroll
      for (int c = 0; c < Channels; ++c) pixels[i].v[c] = Engine::operand(pixels[i].v[c]);
      if (row < rows && col < cols) plane[row * pitch + col] = pixels[i];
    }
  }
}

template <class Engine, class T>
__device__ void gather(const Problem& problem, int64_t image, const View& view, const Tile& tile, Quad<T>* arena) {
  const Canvas& canvas = problem.canvas;
#pragma unroll 1
  for (int first = 0; first < canvas.channels; first += kQuad) {
    const T* source = static_cast<const T*>(problem.images) + (image * canvas.channels + first) * canvas.plane();
    Quad<T>* plane = arena + tile.live_origin + first / kQuad * tile.plane;
    switch (canvas.channels - first) {
      case 1:
        gather_plane<Engine, 1>(canvas, view, source, tile, plane);
        break;
      case 2:
        gather_plane<Engine, 2>(canvas, view, source, tile, plane);
        break;
      case 3:
        gather_plane<Engine, 3>(canvas, view, source, tile, plane);
        break;
      default:
        gather_plane<Engine, 4>(canvas, view, source, tile, plane);
    }
  }
}

// Fills every tile of an arena that is laid out, up to the last map. The block is synchronised on return.
// `read_layer(l)` is called when tile l is complete, and gives the group's packed parameters.
template <class Engine, bool Backward, class ReadLayer, class T>
__device__ void run_network(const Problem& problem, ReadLayer read_layer, Quad<T>* arena) {
  const Tile* tiles = tiles_in(arena);
  const View view = view_in(arena);
  gather<Engine>(problem, job_in(arena).image, view, tiles[0], arena);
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
