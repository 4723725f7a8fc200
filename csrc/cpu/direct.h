// Direct convolution of a row.
#pragma once

#include <vector>

#include "cpu/parameters.h"
#include "cpu/product.h"
#include "cpu/rows.h"

namespace rotsym::ROTSYM_TARGET {

constexpr int kMaxKernel = 255;  // MAX_KERNEL in rotsym_ext/ops/checks.py

// Which columns of a layer's output meet which of its input.
struct Columns {
  int count, first_out, first_in;
  int stride;  // in input columns per output

  static Columns of(const Layer& layer, Span out) {
    return {out.size(), out.begin, layer.reads(out).begin, layer.stride};
  }
};

// The product for output row y. Its rows go into `addresses`; those that are padding are left out.
ROTSYM_INLINE Product row_product(const Layer& layer, const Rows& in, int y, Columns cols, const Vec** addresses) {
  const Span all = layer.reads({y, y + 1}), rows = all.clipped(in.rows);
  in.list(rows.begin, 1, rows.size(), cols.first_in, addresses);
  return {
      addresses, rows.begin - all.begin, rows.size(), static_cast<ptrdiff_t>(cols.stride) * in.channels, layer.outputs,
      nullptr,   Finish::kStore};
}

class DirectConvolution {
 public:
  DirectConvolution(const Parameters& p, const Matrices& taps)
      : layer_(p.layer), filter_(taps), bias_(p.padded_bias()) {}

  void row(const Rows& in, int y, Columns cols, Vec* out) const {
    const Vec* rows[kMaxKernel];
    Product product = row_product(layer_, in, y, cols, rows);
    if (!bias_.empty()) product.bias = bias_.data(), product.finish = Finish::kRelu;
    multiply(filter_, product, cols.count, out);
  }

 private:
  Layer layer_;
  Filter filter_;
  std::vector<Real> bias_;
};

}  // namespace rotsym::ROTSYM_TARGET
