// Channels are packed in quads of four (NC/4HW4), so that one 16-byte load fetches a float32 pixel. An octet is two
// quads: the N and the K of an MMA. Offsets and sizes in csrc/cuda count quads unless they say otherwise.
#pragma once

#include "core/geometry.h"

namespace rotsym::cuda {

constexpr int kQuad = 4;

template <class T>
struct alignas(16) Quad {
  T v[kQuad];
};

// `ceil_div` for a count that is not negative, which takes fewer instructions.
ROTSYM_SHARED constexpr int div_up(int count, int size) { return (unsigned(count) + size - 1) / size; }
ROTSYM_SHARED constexpr int quads(int channels) { return div_up(channels, kQuad); }
ROTSYM_SHARED constexpr int round_to_quads(int channels) { return quads(channels) * kQuad; }
ROTSYM_SHARED constexpr int octets(int channels) { return div_up(channels, 2 * kQuad); }

}  // namespace rotsym::cuda
