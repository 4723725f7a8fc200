// A readout whose first heads are the identity, as callers pass to get the last layer's channels, is a copy. The GEMM
// would give the same, unless a value is not finite: times a weight of zero, that is a NaN in the pixel's other heads.
#pragma once

#include "cpu/conv/layer_tensors.h"

namespace rotsym::ROTSYM_TARGET {

inline bool starts_with_identity(const LayerTensors& readout) {
  const ptrdiff_t size = readout.layer.inputs;
  if (readout.layer.outputs < size) return false;
  for (ptrdiff_t head = 0; head < size; ++head) {
    const Real* const row = readout.weights + head * size;
    if (row[head] != 1 || std::count(row, row + size, Real{0}) != size - 1) return false;
  }
  return true;
}

// The sum of the squares of `count` values, which are followed by a register of slack.
inline Real sum_of_squares(const Vec* values, ptrdiff_t count) {
  constexpr int kChains = 4;
  Register totals[kChains] = {};
  ptrdiff_t i = 0;
  for (; i + kChains * kPerRegister <= count; i += kChains * kPerRegister) {
    ROTSYM_UNROLL for (int j = 0; j < kChains; ++j) {
      const Register value = load(values + i + j * kPerRegister);
      totals[j] += value * value;
    }
  }
  for (; i < count; i += kPerRegister) {
    const Register value = first_lanes(static_cast<int>(count - i) * kLanes) ? load(values + i) : Register{};
    totals[0] += value * value;
  }
  return sum((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

// Copies each pixel's `channels` to the first of its `heads`, unless one may not be finite.
inline bool copy_if_finite(const Vec* in, ptrdiff_t pixels, ptrdiff_t channels, ptrdiff_t heads, Vec* out) {
  if (!(sum_of_squares(in, pixels * channels) < kInfinity)) return false;
  for_each_register(pixels, channels, [=](ptrdiff_t x, ptrdiff_t c, auto store) ROTSYM_INLINED {
    store(out + x * heads + c, load(in + x * channels + c));
  });
  return true;
}

}  // namespace rotsym::ROTSYM_TARGET
