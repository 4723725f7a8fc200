// 2 x 2 pooling, which the fused kernels run as a layer of its own between two tiles. A thread takes one quad of one
// window.
#pragma once

#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/tile_index.cuh"

namespace rotsym::cuda {

constexpr int kWindow = 4;

// Calls visit(the window's pixels in `in`, its pixel in `out`), for the valid part of `out`.
template <class T, class Visit>
__device__ __forceinline__ void for_each_window(const Tile& in, const Tile& out, Quad<T>* arena, Visit visit) {
  const int pixels = out.valid.area();
#pragma unroll 1
  for (int item = threadIdx.x; item < pixels * quads(in.layer.inputs); item += blockDim.x) {
    const auto [quad, pixel] = divmod(item, small_divmod(pixels));
    const auto [row, col] = divmod(pixel, out.valid_cols);
    Quad<T>* corner = arena + in.valid_origin + quad * in.plane + 2 * (row * in.pitch + col);
    Quad<T>* const window[kWindow] = {corner, corner + 1, corner + in.pitch, corner + in.pitch + 1};
    visit(window, arena[out.valid_origin + quad * out.plane + row * out.pitch + col]);
  }
}

// The largest of a window's values in one channel, and its place. As in torch, that is the first of equal values, or
// the last NaN.
template <class T>
__device__ __forceinline__ T window_max(const Quad<T> (&values)[kWindow], int c, int& winner) {
  T best = values[0].v[c];
  winner = 0;
#pragma unroll
  for (int i = 1; i < kWindow; ++i) {
    const T value = values[i].v[c];
    if (value > best || value != value) best = value, winner = i;
  }
  return best;
}

// Inlined, it would make the tensor-core kernel spill registers.
template <class Engine, class T>
__device__ ROTSYM_NOINLINE void pool(const Tile& in, const Tile& out, Quad<T>* arena) {
  const bool average = in.layer.pool == Pool::kAverage;
  for_each_window(in, out, arena, [&](Quad<T>* const(&window)[kWindow], Quad<T>& target) {
    const Quad<T> values[kWindow] = {*window[0], *window[1], *window[2], *window[3]};
    Quad<T> pooled;
#pragma unroll
    for (int c = 0; c < kQuad; ++c) {
      int winner;
      const T sum = values[0].v[c] + values[1].v[c] + values[2].v[c] + values[3].v[c];
      pooled.v[c] = average ? Engine::to_operand(sum / kWindow) : window_max(values, c, winner);
    }
    target = pooled;
  });
}

// Overwrites the activations in `in` with the gradient of their sums, from the gradient in `out`.
template <class Engine, class T>
__device__ void pool_backward(const Tile& in, const Tile& out, Quad<T>* arena) {
  const bool average = in.layer.pool == Pool::kAverage;
  const Epilogue<T> epilogue = Epilogue<T>::of_producer(in);
  for_each_window(in, out, arena, [&](Quad<T>* const(&window)[kWindow], const Quad<T> grad) {
    Quad<T> values[kWindow] = {*window[0], *window[1], *window[2], *window[3]};
#pragma unroll
    for (int c = 0; c < kQuad; ++c) {
      int winner;
      window_max(values, c, winner);
#pragma unroll
      for (int i = 0; i < kWindow; ++i) {
        const T share = average ? grad.v[c] / kWindow : i == winner ? grad.v[c] : 0;
        values[i].v[c] = Engine::to_operand(epilogue.backward(values[i].v[c], share));
      }
    }
#pragma unroll
    for (int i = 0; i < kWindow; ++i) *window[i] = values[i];
  });
}

}  // namespace rotsym::cuda
