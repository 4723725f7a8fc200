// Fills a job's first tile from the image.
#pragma once

#include "cuda/layout/tile.h"
#include "cuda/runtime/divmod.cuh"
#include "cuda/runtime/warps.cuh"

namespace rotsym::cuda {

// Each load of a warp covers a small rectangle of the canvas, which touches few cache lines at any angle.
// For the FMA engine, a channel that is alone in its quad is broadcast over it.
template <class Engine, int Channels, class T>
__device__ void gather_plane(const Canvas& canvas, const View& view, const T* image, const Tile& tile, Quad<T>* plane) {
  const int rows = tile.valid.rows.size(), cols = tile.valid.cols.size(), pitch = tile.pitch;
  const FastDivmod warp_cols = small_divmod(div_up(cols, kGatherCols));
  const int columns = div_up(rows, kGatherRows * kGatherDepth) * warp_cols.divisor;
  const Sampler sampler(canvas);
  const T fill = canvas.fill;
#pragma unroll 1
  for (int column = warp(); column < columns; column += warps()) {
    const auto [down, across] = divmod(column, warp_cols);
    const unsigned row = down * kGatherRows * kGatherDepth + lane() / kGatherCols;
    const unsigned col = across * kGatherCols + lane() % kGatherCols;
    const auto from_here = [&](const Affine& map) {
      return Affine{map.origin + map.per_row * row + map.per_col * col, map.per_row * kGatherRows, 0};
    };
    const View steps{from_here(view.row), from_here(view.col)};
    Quad<T> pixels[kGatherDepth] = {};
#pragma unroll
    for (int p = 0; p < kGatherDepth; ++p) {
      const Tap tap = sampler.tap(canvas, steps, p, 0);
      const T* source = image + unsigned(tap.offset);
#pragma unroll
      for (int c = 0; c < Channels; ++c) pixels[p].v[c] = tap.reads_image ? __ldg(source + c * canvas.plane()) : fill;
    }
    const int rows_left = int(col) < cols ? rows - row : 0;
    Quad<T>* target = plane + row * pitch + col;
#pragma unroll
    for (int p = 0; p < kGatherDepth; ++p) {
#pragma unroll
      for (int c = 0; c < kQuad; ++c)
        if (c < Channels) {
          pixels[p].v[c] = Engine::to_operand(pixels[p].v[c]);
        } else if (Channels == 1 && !Engine::kTensorCores) {
          pixels[p].v[c] = pixels[p].v[0];
        }
      if (p * kGatherRows < rows_left) target[p * kGatherRows * pitch] = pixels[p];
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
