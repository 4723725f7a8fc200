// How each phase divides its work among threads and warps, for the kernels and the cost model alike.
#pragma once

#include "cuda/layout/weights.h"
#include "cuda/runtime/device.h"

namespace rotsym::cuda {

// The largest block: 128 registers a thread in float32, and twice that in float64.
template <class T>
constexpr int kMaxThreads = 512 * sizeof(float) / sizeof(T);

// In the gather, one load of a warp covers kGatherRows x kGatherCols pixels, and kGatherDepth loads are in flight.
constexpr int kGatherRows = 4, kGatherCols = kWarpSize / kGatherRows, kGatherDepth = 4;

// In the readout, a lane scores this many pixels, which share each load of weights.
constexpr int kReadoutPixels = 4;

// In the sum of the workers' gradients, kUnpackLanes lanes share a quad, each with kUnpackDepth loads in flight.
constexpr int kUnpackLanes = 16, kUnpackDepth = 4;

// The FMA engine's thread tile is a strip: one quad of outputs down some rows of one column. Tall strips come first.
// Short ones cover the rest: they are half as tall, or single rows in a tile so small that latency bounds it.
template <class T>
constexpr int kTallStrip = 32 / sizeof(T);

struct alignas(16) Strips {
  int tall_rows, short_height;
  int tall_warps, warps;  // work items of one warp each: those of tall strips, and all

  Strips() = default;
  // `columns` is the width times the output quads.
  ROTSYM_SHARED Strips(int rows, int columns, int tall_height, int max_tall, int threads) {
    const bool single = rows < tall_height / 2 || 2 * rows * columns <= 3 * threads;
    tall_rows = single || rows < tall_height ? 0 : rows < max_tall * tall_height ? rows : max_tall * tall_height;
    short_height = single ? 1 : tall_height / 2;
    tall_warps = div_up(div_up(tall_rows, tall_height) * columns, kWarpSize);
    warps = tall_warps + div_up((single ? rows : div_up(rows - tall_rows, tall_height / 2)) * columns, kWarpSize);
  }
};

// The M of one MMA, in pixels. Its N and K are an octet.
constexpr int kMmaRows = 16;

// The MMA engine packs addresses, and pairs of coordinates, into 32 bits.
constexpr int kMaxMmaArena = 1 << 22, kMaxMmaTileSide = 1 << 14;

// The MMA engine's warp tile is (`rows` x 16) pixels by (`cols` x 8) channels: the largest, for operand reuse, that
// leaves at most half of the warps idle. The backward kernel lacks the registers for 4 x 4.
ROTSYM_SHARED inline Size warp_tile(int pixels, int octet_count, int warps, bool backward) {
  const auto busy = [&](int rows, int cols) {
    return 2 * div_up(pixels, kMmaRows * rows) * div_up(octet_count, cols) >= warps;
  };
  if (octet_count == 1) return {busy(4, 1) ? 4 : 1, 1};
  if (!backward && octet_count > 2 && busy(4, 4)) return {4, 4};
  return busy(4, 2) ? Size{4, 2} : busy(2, 2) ? Size{2, 2} : Size{1, 1};
}

// Its warp tile in wgrad is eight k-quads by this many octets of outputs.
ROTSYM_SHARED inline int wgrad_octets(const Layer& layer) { return octets(layer.outputs) > 1 ? 2 : 1; }
ROTSYM_SHARED inline int wgrad_items(const Layer& layer) {
  return div_up(k_quads(layer) + 1, 8) * div_up(octets(layer.outputs), wgrad_octets(layer));
}

}  // namespace rotsym::cuda
