// One layer of one group within the op's tensors, and reorders between torch's OIHW and HWIO.
#pragma once

#include <vector>

#include "core/plan.h"
#include "cpu/conv/matrices.h"

namespace rotsym::ROTSYM_TARGET {

// Layer plan.depth() is the readout. The tensors are the op's inputs, or their gradients.
struct LayerTensors {
  Layer layer;
  Real* weights;  // (outputs, inputs, kernel, kernel)
  Real* bias;     // null for the readout

  LayerTensors(const Plan& plan, const Tensors& tensors, int group, int l) {
    const bool readout = l == plan.depth();
    const auto part = [=](void* all, int64_t size) { return all ? static_cast<Real*>(all) + group * size : nullptr; };
    layer = plan.layer(l);
    weights = part(readout ? tensors.readout : tensors.weights[l], layer.weights());
    bias = readout ? nullptr : part(tensors.biases[l], layer.outputs);
  }

  // Padded with zeros for full-register loads. Empty for the readout.
  std::vector<Real> padded_bias() const {
    std::vector<Real> values(bias ? layer.outputs + kPerRegister - 1 : 0);
    if (bias) std::copy_n(bias, layer.outputs, values.begin());
    return values;
  }

  // HWIO, as one matrix for each kernel row: [ky][kx, input][output].
  Matrices to_hwio(Scratch& scratch) const {
    const Matrices hwio(scratch, layer.kernel, layer.kernel * layer.inputs, layer.outputs);
    copy<false>(hwio, scratch);
    return hwio;
  }
  void from_hwio(const Matrices& hwio, Scratch& scratch) const { copy<true>(hwio, scratch); }

 private:
  template <bool ToTensor>
  void copy(const Matrices& hwio, Scratch& scratch) const {
    const ptrdiff_t area = layer.kernel * layer.kernel, size = area * layer.inputs;
    Real** const addresses = scratch.take<Real*>(size);  // in `hwio`, of each weight of output 0
    for (ptrdiff_t c = 0, i = 0; c < layer.inputs; ++c)
      for (ptrdiff_t tap = 0; tap < area; ++tap) addresses[i++] = hwio.at(0, tap * layer.inputs + c);
    const auto in_tensor = pitched(weights, size);
    const auto in_hwio = [=](ptrdiff_t i) { return addresses[i]; };
    if (size < kWidth || layer.outputs < 4) {  // a tensor cannot be over-read, and a block would be nearly empty
      for (int o = 0; o < layer.outputs; ++o)
        for (ptrdiff_t i = 0; i < size; ++i) {
          if (ToTensor)
            in_tensor(o)[i] = addresses[i][o];
          else
            addresses[i][o] = in_tensor(o)[i];
        }
    } else if (ToTensor) {
      transpose(size, layer.outputs, in_hwio, in_tensor);
    } else {
      transpose<true>(layer.outputs, size, in_tensor, in_hwio);
    }
  }
};

}  // namespace rotsym::ROTSYM_TARGET
