// Transposes of strided matrices, in blocks of kWidth x kWidth.
#pragma once

#include <algorithm>

#include "cpu/runtime/simd.h"

namespace rotsym::ROTSYM_TARGET {

// The rows of a matrix with leading dimension `pitch`, as a function from a row's number to its address.
template <class T>
auto pitched(T* first, ptrdiff_t pitch) {
  return [=](ptrdiff_t row) { return first + row * pitch; };
}

// to(col)[row] = from(row)[col]. Input rows shorter than a register are over-read up to a full one. Short output rows
// are likewise overwritten, in rising order, unless `Exact` masks the stores.
template <bool Exact = false, class From, class To>
void transpose(ptrdiff_t rows, ptrdiff_t cols, From from, To to) {
  // The last block overlaps the one before it, so there is no remainder loop.
  const auto start = [](ptrdiff_t next, ptrdiff_t size) {
    return std::max<ptrdiff_t>(std::min(next, size - kWidth), 0);
  };
  const StoreMasked store_short(static_cast<int>(std::min<ptrdiff_t>(rows, kWidth)));
  for (ptrdiff_t next_col = 0; next_col < cols; next_col += kWidth)
    for (ptrdiff_t next_row = 0; next_row < rows; next_row += kWidth) {
      const ptrdiff_t row = start(next_row, rows), col = start(next_col, cols);
      Register square[kWidth];
      ROTSYM_UNROLL for (int i = 0; i < kWidth; ++i) square[i] = load(from(std::min(row + i, rows - 1)) + col);
      transpose(square);
      ROTSYM_UNROLL for (int i = 0; i < kWidth; ++i) {
        if (i >= cols) continue;
        Real* out = to(col + i) + row;
        if (rows >= kWidth || !Exact)
          StoreFull()(out, square[i]);
        else
          store_short(out, square[i]);
      }
    }
}

}  // namespace rotsym::ROTSYM_TARGET
