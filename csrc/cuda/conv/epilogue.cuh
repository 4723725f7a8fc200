// The epilogue: what follows a convolution's sums. Both engines and the cuDNN route apply this one.
#pragma once

#include "cuda/layout/tile.h"
#include "cuda/runtime/platform.cuh"

namespace rotsym::cuda {

class Epilogue {
 public:
  // Every layer ends in a ReLU, so there is no option to read.
  __device__ explicit Epilogue(const Layer&) {}
  // That of the layer which wrote a tile of the arena's table, other than the first.
  __device__ static Epilogue of_producer(const Tile& tile) { return Epilogue((&tile - 1)->layer); }

  // `sum` includes the bias.
  template <class T>
  __device__ __forceinline__ T forward(T sum) const {
    return relu(sum);
  }

  // The gradient of `sum`, from the result of `forward` and its gradient. As in torch, a NaN passes the gradient.
  template <class T>
  __device__ __forceinline__ T backward(T activation, T grad) const {
    return activation <= 0 ? 0 : grad;
  }
};

}  // namespace rotsym::cuda
