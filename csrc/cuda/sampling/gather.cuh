// Fills a job's first tile from the image, by nearest-neighbour sampling.
#pragma once

#include "cuda/layout/tile.h"
#include "cuda/runtime/divmod.cuh"
#include "cuda/runtime/warps.cuh"

namespace rotsym::cuda {

// One coordinate of `Canvas::source`, without branches.
class Axis {
 public:
  __device__ Axis(int size, bool edge) : last_(size - 1), most_read_(edge ? ~0u : size - 1) {}

  __device__ int nearest(int coordinate) const { return max(min(coordinate, last_), 0); }
  __device__ bool reads(int coordinate) const { return unsigned(coordinate) <= most_read_; }  // and not the fill value

 private:
  int last_;
  unsigned most_read_;
};

// Each load of a warp covers 4 x 8 canvas pixels, which touch few cache lines at any angle; `kInFlight` loads are
// issued before the first store. For the FMA engine, a channel that is alone in its quad is broadcast over it.
template <class Engine, int Channels, class T>
__device__ void gather_plane(const Canvas& canvas, const View& view, const T* image, const Tile& tile, Quad<T>* plane) {
  constexpr int kWarpRows = 4, kWarpCols = 8, kInFlight = 4;
  const int rows = tile.valid.rows.size(), cols = tile.valid.cols.size(), pitch = tile.pitch;
  const FastDivmod warp_cols = small_divmod(div_up(cols, kWarpCols));
  const int columns = div_up(rows, kWarpRows * kInFlight) * warp_cols.divisor;
  const Axis down_image(canvas.image_rows, canvas.edge), across_image(canvas.image_cols, canvas.edge);
  const T fill = canvas.fill;
#pragma unroll 1
  for (int column = warp(); column < columns; column += warps()) {
    const auto [down, across] = divmod(column, warp_cols);
    const unsigned row = down * kWarpRows * kInFlight + lane() / kWarpCols;
    const unsigned col = across * kWarpCols + lane() % kWarpCols;
    const auto from_here = [&](const Affine& map) {
      return Affine{map.origin + map.per_row * row + map.per_col * col, map.per_row * kWarpRows, 0};
    };
    const View steps{from_here(view.row), from_here(view.col)};
    Quad<T> pixels[kInFlight] = {};
#pragma unroll
    for (int p = 0; p < kInFlight; ++p) {
      const int i = steps.row.at(p, 0), j = steps.col.at(p, 0);
      const T* source = image + unsigned(down_image.nearest(i) * canvas.image_cols + across_image.nearest(j));
#pragma unroll
      for (int c = 0; c < Channels; ++c)
        pixels[p].v[c] = down_image.reads(i) & across_image.reads(j) ? __ldg(source + c * canvas.plane()) : fill;
    }
    const int rows_left = int(col) < cols ? rows - row : 0;
    Quad<T>* target = plane + row * pitch + col;
#pragma unroll
    for (int p = 0; p < kInFlight; ++p) {
#pragma unroll
      for (int c = 0; c < kQuad; ++c)
        if (c < Channels) {
          pixels[p].v[c] = Engine::to_operand(pixels[p].v[c]);
        } else if (Channels == 1 && !Engine::kTensorCores) {
          pixels[p].v[c] = pixels[p].v[0];
        }
      if (p * kWarpRows < rows_left) target[p * kWarpRows * pitch] = pixels[p];
    }
  }
}

template <class Engine, class T>
__device__ void gather(const Canvas& canvas, const ImageSource source, const Tile& tile, Quad<T>* arena) {
  const T* image = static_cast<const T*>(source.image);
  Quad<T>* plane = arena + tile.valid_origin;
  int channels = canvas.channels;
#pragma unroll 1
  for (; channels >= kQuad; channels -= kQuad, image += kQuad * canvas.plane(), plane += tile.plane)
    gather_plane<Engine, kQuad>(canvas, source.view, image, tile, plane);
  if (channels == 1) gather_plane<Engine, 1>(canvas, source.view, image, tile, plane);
  if (channels == 2) gather_plane<Engine, 2>(canvas, source.view, image, tile, plane);
  if (channels == 3) gather_plane<Engine, 3>(canvas, source.view, image, tile, plane);
}

}  // namespace rotsym::cuda
