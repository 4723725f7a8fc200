// dgrad of a direct convolution: the gradient of its input, one row at a time.
#pragma once

#include <vector>

#include "cpu/conv/direct.h"

namespace rotsym::ROTSYM_TARGET {

// A GEMM with K = (kernel row, output channel) and N = (kernel column, input channel). Its rows of C overlap in the
// input row and are accumulated there, as in col2im. So no multiplication is spent on the zeros that a stride would
// insert, or on padding around the tile.
class DirectDgrad {
 public:
  DirectDgrad(const Layer& layer, const Matrices& hwio) : layer_(layer) {
    for (int phase = 0; phase < std::min(layer.stride, layer.kernel); ++phase) {
      Scratch scratch;
      phases_.emplace_back(hwio.transposed(scratch, phase, layer.stride));
    }
  }

  // Computes row y of the input gradient `out`. kOverwrite is valid only if cols.stride keeps the rows of C apart.
  // Returns false, having written nothing, if no row of `grad` reads row y.
  bool row(const RowBuffer& grad, ConvColumns cols, int y, const RowBuffer& out, StoreMode mode) const {
    const Span from = layer_.readers({y, y + 1}).clipped(grad.rows);
    if (from.empty()) return false;
    const Vec* rows[kMaxKernel];
    grad.list(from.begin, 1, from.size(), cols.first_out, rows);
    std::reverse(rows, rows + from.size());
    const int ky = y - layer_.reads({from.end - 1, from.end}).begin;
    const ptrdiff_t out_step = static_cast<ptrdiff_t>(cols.stride) * out.channels;
    gemm(phases_[ky % layer_.stride], {rows, ky / layer_.stride, from.size(), layer_.outputs, out_step, nullptr, mode},
         cols.count, out.at(y, cols.first_in));
    return true;
  }

 private:
  Layer layer_;
  std::vector<PackedFilter> phases_;  // phase p holds the kernel rows that equal p modulo the stride
};

}  // namespace rotsym::ROTSYM_TARGET
