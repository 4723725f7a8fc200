// Plain matrices, in which weights are rearranged between torch's layout and the kernels'.
#pragma once

#include <algorithm>

#include "cpu/runtime/scratch.h"
#include "cpu/runtime/simd.h"

namespace rotsym::ROTSYM_TARGET {

// to += factor * from
ROTSYM_INLINE void add_scaled(Real factor, const Real* __restrict from, ptrdiff_t size, Real* __restrict to) {
  for (ptrdiff_t i = 0; i < size; ++i) to[i] += factor * from[i];
}

// The function from a row's number to its address.
template <class T>
auto pitched(T* first, ptrdiff_t pitch) {
  return [=](ptrdiff_t row) { return first + row * pitch; };
}

// to(col)[row] = from(row)[col], a square of registers at a time. Rows that are shorter than a register are read up to
// a whole one, and written so too, in rising order, unless `Exact`.
template <bool Exact = false, class From, class To>
void transpose(ptrdiff_t rows, ptrdiff_t cols, From from, To to) {
  // The last square overlaps the one before it.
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
      ROTSYM_UNROLL for (int i = 0; i < kWidth; ++i) if (i < cols) {
        Real* out = to(col + i) + row;
        rows >= kWidth || !Exact ? StoreFull()(out, square[i]) : store_short(out, square[i]);
      }
    }
}

// As [matrix][row][col], with room after it for whole registers to read and rewrite.
struct Matrices {
  static constexpr int kSlack = 16;

  int count, rows, cols;
  Real* data;

  Matrices(int count, int rows, int cols, Real* data) : count(count), rows(rows), cols(cols), data(data) {}
  Matrices(Scratch& scratch, int count, int rows, int cols) : Matrices(count, rows, cols, nullptr) {
    data = scratch.take<Real>(size() + kSlack);
    std::fill_n(data + size(), kSlack, Real{0});
  }

  ptrdiff_t size() const { return static_cast<ptrdiff_t>(count) * rows * cols; }
  Real* at(ptrdiff_t matrix, ptrdiff_t row = 0) const { return data + (matrix * rows + row) * cols; }

  // Every `step`-th matrix from `first` on, transposed.
  Matrices transposed(Scratch& scratch, int first, int step) const {
    const Matrices result(scratch, (count - first + step - 1) / step, cols, rows);
    for (int i = 0; i < result.count; ++i)
      transpose(rows, cols, pitched(at(first + i * step), cols), pitched(result.at(i), rows));
    return result;
  }
};

}  // namespace rotsym::ROTSYM_TARGET
