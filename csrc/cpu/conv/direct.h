// Direct convolution, as one GEMM for each output row.
#pragma once

#include <optional>
#include <vector>

#include "cpu/conv/identity.h"
#include "cpu/conv/layer_tensors.h"
#include "cpu/conv/microkernel.h"
#include "cpu/runtime/row_buffer.h"

namespace rotsym::ROTSYM_TARGET {

// The columns of a row convolution: output `first_out + i` reads the input from column `first_in + i * stride` on.
struct ConvColumns {
  int count, first_out, first_in;
  int stride;

  static ConvColumns of(const Layer& layer, Span out) {
    return {out.size(), out.begin, layer.reads(out).begin, layer.stride};
  }
};

// The GEMM for output row y, without an epilogue. `addresses` is room for its indirection buffer.
ROTSYM_INLINE GemmArgs row_gemm_args(const Layer& layer, const RowBuffer& in, int y, ConvColumns cols,
                                     const Vec** addresses) {
  const Span all = layer.reads({y, y + 1}), rows = all.clipped(in.rows);
  in.list(rows.begin, 1, rows.size(), cols.first_in, addresses);
  const ptrdiff_t step = static_cast<ptrdiff_t>(cols.stride) * in.channels;
  return {addresses, rows.begin - all.begin, rows.size(), step, layer.outputs, nullptr, StoreMode::kOverwrite};
}

class DirectConvolution {
 public:
  DirectConvolution(const LayerTensors& p, const Matrices& hwio)
      : layer_(p.layer),
        filter_(hwio),
        bias_(p.padded_bias()),
        epilogue_(p.layer),
        copies_(!p.bias && starts_with_identity(p)) {
    if (!copies_ || layer_.outputs == layer_.inputs) return;
    Scratch scratch;
    const Matrices rest(scratch, 1, layer_.inputs, layer_.outputs - layer_.inputs);
    for (int i = 0; i < rest.rows; ++i) std::copy_n(hwio.at(0, i) + layer_.inputs, rest.cols, rest.at(0, i));
    past_identity_.emplace(rest);
  }

  bool is_identity() const { return copies_ && !past_identity_; }

  // Writes unpooled row y.
  ROTSYM_INLINE void row(const RowBuffer& in, int y, ConvColumns cols, Vec* out) const {
    const Vec* rows[kMaxKernel];
    GemmArgs args = row_gemm_args(layer_, in, y, cols, rows);
    const PackedFilter* filter = &filter_;
    if (copies_ && copy_if_finite(rows[0], cols.count, layer_.inputs, layer_.outputs, out)) {
      if (!past_identity_) return;
      filter = &*past_identity_;
      out += layer_.inputs;
    } else if (!bias_.empty()) {  // the readout has no bias and no activation
      args.bias = bias_.data();
      args.mode = StoreMode::kEpilogue;
      args.epilogue = epilogue_;
    }
    gemm(*filter, args, cols.count, out);
    epilogue_.leak(out, static_cast<ptrdiff_t>(cols.count) * layer_.outputs);
  }

 private:
  Layer layer_;
  PackedFilter filter_;
  std::vector<Real> bias_;
  Epilogue epilogue_;
  bool copies_;                                // whether this is a readout that starts with the identity
  std::optional<PackedFilter> past_identity_;  // its other heads
};

}  // namespace rotsym::ROTSYM_TARGET
