// Direct convolution of a row.
#pragma once

#include <vector>

#include "cpu/conv/layer_tensors.h"
#include "cpu/conv/microkernel.h"
#include "cpu/runtime/row_buffer.h"

namespace rotsym::ROTSYM_TARGET {

constexpr int kMaxKernel = 255;  // MAX_KERNEL in rotsym_ext/ops/checks.py

// Which columns of a layer's output meet which of its input.
struct ConvColumns {
  int count, first_out, first_in;
  int stride;  // in input columns per output

  static ConvColumns of(const Layer& layer, Span out) {
    return {out.size(), out.begin, layer.reads(out).begin, layer.stride};
  }
};

// The product for output row y. Its rows go into `addresses`; those that are padding are left out.
ROTSYM_INLINE GemmArgs row_gemm_args(const Layer& layer, const RowBuffer& in, int y, ConvColumns cols,
                                     const Vec** addresses) {
  const Span all = layer.reads({y, y + 1}), rows = all.clipped(in.rows);
  in.list(rows.begin, 1, rows.size(), cols.first_in, addresses);
  return {
      addresses, rows.begin - all.begin, rows.size(), static_cast<ptrdiff_t>(cols.stride) * in.channels, layer.outputs,
      nullptr,   StoreMode::kOverwrite};
}

class DirectConvolution {
 public:
  DirectConvolution(const LayerTensors& p, const Matrices& hwio)
      : layer_(p.layer), filter_(hwio), bias_(p.padded_bias()) {}

  void row(const RowBuffer& in, int y, ConvColumns cols, Vec* out) const {
    const Vec* rows[kMaxKernel];
    GemmArgs args = row_gemm_args(layer_, in, y, cols, rows);
    if (!bias_.empty()) args.bias = bias_.data(), args.mode = StoreMode::kEpilogue;
    gemm(filter_, args, cols.count, out);
  }

 private:
  Layer layer_;
  PackedFilter filter_;
  std::vector<Real> bias_;
};

}  // namespace rotsym::ROTSYM_TARGET
