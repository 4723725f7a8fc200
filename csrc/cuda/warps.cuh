// A block's warps, and the arithmetic that shares work out among them.
#pragma once

#include "cuda/layout.h"
#include "cuda/platform.cuh"

namespace rotsym::cuda {

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }
// The shuffle shows the compiler that all lanes agree, so loops over a warp's items can use uniform registers.
__device__ __forceinline__ int warp() { return __shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0); }
__device__ __forceinline__ int warps() { return blockDim.x / kWarp; }

template <class Unsigned>
__device__ __forceinline__ Unsigned warp_max(Unsigned value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value = max(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}
#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ unsigned warp_max(unsigned value) { return __reduce_max_sync(kWholeWarp, value); }
#endif

struct Division {
  int quotient, rest;
};

__device__ __forceinline__ Divider divider(unsigned by) { return {by, 0xffffffffu / by}; }

// Quicker to make, and right for quotients below 2^20.
__device__ __forceinline__ Divider small_divider(unsigned by) {
  return {by, unsigned(__fdividef(0x1p32f - 0x1p11f, by))};
}

__device__ __forceinline__ Division divide(int number, Divider by) {
  const unsigned quotient = __umulhi(number, by.inverse);  // right, or one too small
  const unsigned rest = number - quotient * by.divisor;
  return rest < by.divisor ? Division{int(quotient), int(rest)} : Division{int(quotient + 1), int(rest - by.divisor)};
}

// Deals items to a block's warps. Each deal starts at the warp after the one where the last ended, so that the odd
// item does not always fall to the same scheduler. Block sizes are powers of two.
class Dealer {
 public:
  __device__ Dealer() : next_(warp() - blockIdx.x) {}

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
