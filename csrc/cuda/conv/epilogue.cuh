// What follows a convolution's sums.
#pragma once

#include "cuda/runtime/platform.cuh"

namespace rotsym::cuda {

// As in torch, a NaN activation passes the gradient.
template <class T>
__device__ __forceinline__ T relu_backward(T activation, T grad) {
  return activation <= 0 ? 0 : grad;
}

}  // namespace rotsym::cuda
