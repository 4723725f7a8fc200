// Unpacked row-major matrices: the form that weights pass through between torch's layout and the packed one.
#pragma once

#include <algorithm>

#include "cpu/runtime/scratch.h"
#include "cpu/runtime/transpose.h"

namespace rotsym::ROTSYM_TARGET {

// axpy: to += factor * from
ROTSYM_INLINE void add_scaled(Real factor, const Real* __restrict from, ptrdiff_t size, Real* __restrict to) {
  for (ptrdiff_t i = 0; i < size; ++i) to[i] += factor * from[i];
}

// A contiguous batch, [matrix][row][col], followed by kSlack values that full-register loads and stores may touch.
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
