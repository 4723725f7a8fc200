// The epilogue: the activation that follows a convolution's sums. Both engines and the cuDNN route apply this one.
#pragma once

#include "cuda/layout/tile.h"
#include "cuda/runtime/platform.cuh"

namespace rotsym::cuda {

template <class T>
class Epilogue {
 public:
  __device__ explicit Epilogue(const Layer& layer) : slope_(layer.slope) {}
  // That of the layer which wrote a tile of the arena's table. The first tile has no activation.
  __device__ static Epilogue of_producer(const Tile& tile, bool produced = true) {
    return produced ? Epilogue((&tile - 1)->layer) : Epilogue(T{1});
  }

  // Calls apply(the activation), which takes a sum with its bias. One branch then serves all of a thread's sums, and a
  // ReLU stays one instruction.
  template <class Apply>
  __device__ __forceinline__ void forward(Apply apply) const {
    if (slope_ == 0) return apply([](T sum) { return relu(sum); });
    apply([slope = slope_](T sum) { return sum < 0 ? slope * sum : sum; });
  }

  // The gradient of a sum, from its activation and the gradient of that. As in torch, a NaN passes the gradient.
  __device__ __forceinline__ T backward(T activation, T grad) const {
    const T below_zero = slope_ == 0 ? 0 : slope_ * grad;
    return activation <= 0 ? below_zero : grad;
  }

 private:
  __device__ explicit Epilogue(T slope) : slope_(slope) {}

  T slope_;
};

}  // namespace rotsym::cuda
