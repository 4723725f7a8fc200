// Warp indices, a warp reduction, and the assignment of work items to a block's warps.
#pragma once

#include "cuda/runtime/platform.cuh"

namespace rotsym::cuda {

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
// The shuffle proves to the compiler that the index is warp-uniform, so loops over it can use uniform registers.
__device__ __forceinline__ int warp() { return __shfl_sync(kFullMask, threadIdx.x / kWarpSize, 0); }
__device__ __forceinline__ int warps() { return blockDim.x / kWarpSize; }

template <class Unsigned>
__device__ __forceinline__ Unsigned warp_max(Unsigned value) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    value = max(value, __shfl_xor_sync(kFullMask, value, distance));
  return value;
}
#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ unsigned warp_max(unsigned value) { return __reduce_max_sync(kFullMask, value); }
#endif

// Assigns work items to a block's warps. Each loop starts at the warp after the one where the previous loop ended, so
// leftover items do not always land on the same warp scheduler. Block sizes are powers of two.
class RoundRobin {
 public:
  __device__ RoundRobin() : next_(warp() - blockIdx.x) {}

  // This warp's first item, of `count`; it then takes every `warps()`-th.
  __device__ int first_item(int count) {
    const int item = next_ & (warps() - 1);
    next_ -= count;
    return item;
  }

 private:
  unsigned next_;
};

}  // namespace rotsym::cuda
