// Fills a job's first tile from the image.
#pragma once

#include "cuda/layout/tile.h"
#include "cuda/runtime/divmod.cuh"
#include "cuda/runtime/warps.cuh"
#include "cuda/sampling/sample.cuh"

namespace rotsym::cuda {

// A quad with this many channels, as the engine reads it. For the FMA engine, a lone channel is broadcast over it.
template <class Engine, class T>
__device__ __forceinline__ Quad<T> as_operand(Quad<T> pixel, int channels) {
#pragma unroll
  for (int c = 0; c < kQuad; ++c)
    if (c < channels) {
      pixel.v[c] = Engine::to_operand(pixel.v[c]);
    } else if (channels == 1 && !Engine::kTensorCores) {
      pixel.v[c] = pixel.v[0];
    }
  return pixel;
}

// Nearest pixels, under one fill or the edge. Each load of a warp covers a small rectangle of the canvas, which touches
// few cache lines at any angle.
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
    for (int p = 0; p < kGatherDepth; ++p)
      if (p * kGatherRows < rows_left) target[p * kGatherRows * pitch] = as_operand<Engine>(pixels[p], Channels);
  }
}

// Any interpolation and fill. A thread takes one pixel.
template <class Engine, class T>
__device__ void gather_samples(const Canvas& canvas, const View& view, const T* image, const Tile& tile,
                               Quad<T>* plane) {
#pragma unroll 1
  for (int pixel = threadIdx.x; pixel < tile.valid.area(); pixel += blockDim.x) {
    const auto [row, col] = divmod(pixel, tile.valid_cols);
    const Sample<T> sample(canvas, view, Frame::kImage, row, col);
    Quad<T>* target = plane + row * tile.pitch + col;
#pragma unroll 1
    for (int first = 0; first < canvas.channels; first += kQuad, target += tile.plane) {
      Quad<T> values = {};
#pragma unroll
      for (int c = 0; c < kQuad; ++c)
        if (first + c < canvas.channels)
          values.v[c] = sample.read(image + (first + c) * canvas.plane(), canvas.fill_of(first + c));
      *target = as_operand<Engine>(values, canvas.channels - first);
    }
  }
}

template <class Engine, class T>
__device__ void gather(const Canvas& canvas, const ImageSource source, const Tile& tile, Quad<T>* arena) {
  const T* image = static_cast<const T*>(source.image);
  Quad<T>* plane = arena + tile.valid_origin;
  if (canvas.bilinear || canvas.channel_fills || canvas.boundary == Boundary::kReflect)
    return gather_samples<Engine>(canvas, source.view, image, tile, plane);
  int channels = canvas.channels;
#pragma unroll 1
  for (; channels >= kQuad; channels -= kQuad, image += kQuad * canvas.plane(), plane += tile.plane)
    gather_plane<Engine, kQuad>(canvas, source.view, image, tile, plane);
  if (channels == 1) gather_plane<Engine, 1>(canvas, source.view, image, tile, plane);
  if (channels == 2) gather_plane<Engine, 2>(canvas, source.view, image, tile, plane);
  if (channels == 3) gather_plane<Engine, 3>(canvas, source.view, image, tile, plane);
}

}  // namespace rotsym::cuda
