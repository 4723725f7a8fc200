// Integer division by `FastDivmod`.
#pragma once

#include "cuda/runtime/platform.cuh"

namespace rotsym::cuda {

struct QuotRem {
  int quotient, remainder;
};

__device__ __forceinline__ FastDivmod exact_divmod(unsigned by) { return {by, 0xffffffffu / by}; }

// Cheaper to construct, and exact for quotients below 2^20.
__device__ __forceinline__ FastDivmod small_divmod(unsigned by) {
  return {by, unsigned(__fdividef(0x1p32f - 0x1p11f, by))};
}

__device__ __forceinline__ QuotRem divmod(int number, FastDivmod by) {
  const unsigned quotient = __umulhi(number, by.inverse);  // exact, or one too small
  const unsigned rest = number - quotient * by.divisor;
  return rest < by.divisor ? QuotRem{int(quotient), int(rest)} : QuotRem{int(quotient + 1), int(rest - by.divisor)};
}

}  // namespace rotsym::cuda
