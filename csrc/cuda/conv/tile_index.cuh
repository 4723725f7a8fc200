// Addressing within a tile, for both engines.
#pragma once

#include "cuda/layout/tile.h"
#include "cuda/runtime/divmod.cuh"

namespace rotsym::cuda {

// The offset in a tile that k-quad k reads for output (0, 0).
class KQuadOffsets {
 public:
  __device__ explicit KQuadOffsets(const Tile& tile)
      : kernel_(small_divmod(tile.layer.kernel)), pitch_(tile.pitch), plane_(tile.plane) {}

  __device__ int operator()(int k) const {
    const auto [column, row] = divmod(k, kernel_);
    const auto [quad, col] = divmod(column, kernel_);
    return quad * plane_ + row * pitch_ + col;
  }

  // Maps an index in (quad, row, col) order to its k-quad.
  __device__ int by_rows(int number) const {
    const auto [line, col] = divmod(number, kernel_);
    const auto [quad, row] = divmod(line, kernel_);
    return (quad * kernel_.divisor + col) * kernel_.divisor + row;
  }

 private:
  FastDivmod kernel_;
  int pitch_, plane_;
};

// The arena offset, in a tile's first plane, of the valid pixel with this row-major index.
__device__ __forceinline__ int valid_offset(const Tile& tile, int pixel) {
  const auto [row, col] = divmod(pixel, tile.valid_cols);
  return tile.valid_origin + row * tile.pitch + col;
}

}  // namespace rotsym::cuda
