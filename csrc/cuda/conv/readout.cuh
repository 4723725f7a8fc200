// The readout: a 1 x 1 convolution from the last map to the heads, without bias or epilogue. Every output uses it.
#pragma once

#include "cuda/layout/tile.h"
#include "cuda/runtime/platform.cuh"

namespace rotsym::cuda {

// Adds to a thread's `scores` of `Heads` heads at the given pixels of the last tile. `weights` are those of one quad of
// heads, in the direct layout.
template <int Heads, class T>
__device__ __forceinline__ void add_scores(T (&scores)[kReadoutPixels][Heads], const int (&pixel)[kReadoutPixels],
                                           const Tile& tile, int channels, const Quad<T>* weights,
                                           const Quad<T>* arena) {
  const Quad<T>* plane = arena + tile.placement.input;
#pragma unroll 2
  for (int first = 0; first < channels; first += kQuad, plane += tile.plane) {
    Quad<T> inputs[kReadoutPixels], weight[kQuad];
#pragma unroll
    for (int i = 0; i < kReadoutPixels; ++i) inputs[i] = plane[pixel[i]];
#pragma unroll
    for (int c = 0; c < kQuad; ++c) weight[c] = weights[first + c];
#pragma unroll
    for (int i = 0; i < kQuad * kReadoutPixels * Heads; ++i) {
      const int c = i / (kReadoutPixels * Heads), at = i / Heads % kReadoutPixels, h = i % Heads;
      if (c == 0 || first + c < channels) scores[at][h] = fma(inputs[at].v[c], weight[c].v[h], scores[at][h]);
    }
  }
}

}  // namespace rotsym::cuda
