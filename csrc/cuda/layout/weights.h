// The layouts of packed weights and of their gradients. fused/pack_weights.cu writes them.
#pragma once

#include "core/layer.h"
#include "cuda/layout/quad.h"

namespace rotsym::cuda {

// The reduction (K) dimension of a convolution counts k-quads: one quad of input channels at one tap of the kernel.
// That of (quad, col, row) has the index (quad * kernel + col) * kernel + row.
ROTSYM_SHARED inline int k_quads(const Layer& layer) { return quads(layer.inputs) * layer.kernel * layer.kernel; }

// The direct layout: [output quad][k-quad][input channel in the k-quad] -> a quad of outputs. The bias is one more
// k-quad, whose input is (1, 0, 0, 0). The FMA engine, the readout and all parameter gradients use it.
ROTSYM_SHARED inline int direct_stride(const Layer& layer) { return (k_quads(layer) + 1) * kQuad; }
ROTSYM_SHARED inline int direct_size(const Layer& layer) { return quads(layer.outputs) * direct_stride(layer); }

// The fragment layouts: [k-step][octet of N][lane] -> that lane's two elements of the 8 x 8 B operand of an MMA.
// In fprop a k-step is two k-quads, and the biases follow the last. In dgrad it is one octet of outputs at one tap.
constexpr int kFragment = 8 * 8 / kQuad;
ROTSYM_SHARED inline int fprop_steps(const Layer& layer) { return div_up(k_quads(layer), 2); }
ROTSYM_SHARED inline int bias_offset(const Layer& layer) {
  return fprop_steps(layer) * octets(layer.outputs) * kFragment;
}
ROTSYM_SHARED inline int fprop_fragments_size(const Layer& layer) {
  return bias_offset(layer) + 2 * octets(layer.outputs);
}
ROTSYM_SHARED inline int dgrad_fragments_size(const Layer& layer) {
  return octets(layer.outputs) * layer.kernel * layer.kernel * octets(layer.inputs) * kFragment;
}

// A warp may read this far past a layer's last fragment, for accumulators that it discards.
constexpr int kFragmentSlack = 3 * kFragment;

// Strided dgrad groups the taps into phases, by their row and column modulo the stride.
struct PhaseTaps {
  int each, extra;  // kernel / stride, kernel % stride

  ROTSYM_SHARED int in(int phase) const { return each + (phase < extra); }
  ROTSYM_SHARED int before(int phase) const { return phase * each + (phase < extra ? phase : extra); }
  // dgrad's k-steps are ordered by phase, and within a phase as [octet][col][row]. This is a phase's first.
  ROTSYM_SHARED int first_step(const Layer& layer, int row_phase, int col_phase) const {
    return octets(layer.outputs) * (before(col_phase) * layer.kernel + in(col_phase) * before(row_phase));
  }
};

}  // namespace rotsym::cuda
