// The adjoint of the gather: adds the first tile's gradient to the image pixels that it was sampled from.
#pragma once

#include "cuda/conv/tile_index.cuh"
#include "cuda/layout/arena.cuh"
#include "cuda/layout/backward_params.h"
#include "cuda/sampling/sample.cuh"

namespace rotsym::cuda {

template <class T>
__device__ void scatter(const BackwardParams& p, const Job& job, const Tile& tile, Quad<T>* arena) {
  const Canvas& canvas = p.problem.canvas;
  const View view = source_in(arena).view;
  for (int pixel = threadIdx.x; pixel < tile.valid.area(); pixel += blockDim.x) {
    const auto [row, col] = divmod(pixel, tile.valid_cols);
    const Sample<T> sample(canvas, view, Frame::kImage, row, col);
    for (int channel = 0; channel < canvas.channels; ++channel) {
      const T value = arena[valid_offset(tile, pixel) + channel / kQuad * tile.plane].v[channel % kQuad];
      const int64_t plane = (job.number * p.problem.groups + job.group) * canvas.channels + channel;
      sample.add(value, (job.image * canvas.channels + channel) * canvas.plane(), plane * p.canvas_tile_area + pixel,
                 p.image_grad);
    }
  }
}

}  // namespace rotsym::cuda
