// The packed weights of one call. Nothing is cached between calls, so an update of the weights takes effect at once.
#pragma once

#include <optional>
#include <vector>

#include "cpu/conv/winograd_backward.h"
#include "cpu/runtime/threads.h"

namespace rotsym::ROTSYM_TARGET {

// A floor for squares in the error bound. The product of two is still a normal number.
constexpr Real kLeastSquare = sizeof(Real) == 4 ? 0x1p-62 : 0x1p-510;

// One layer of one group, packed in the formats that a pass asks for.
struct PackedLayer {
  struct Formats {
    bool direct, winograd;
    bool dgrad;  // also for dgrad: by Winograd's method if that is set, and else directly
    bool gains;
    bool row_pairs;  // within Winograd's method
  };

  std::optional<DirectConvolution> direct;
  std::optional<WinogradConvolution> winograd;
  std::optional<DirectDgrad> dgrad;
  std::optional<WinogradBackward> winograd_backward;
  // For winograd_guards.h: the weights' squares, summed over the taps as [input][output], and over the inputs too.
  std::vector<Real> gains, output_gains;
  const Real* bias = nullptr;

  void pack(const LayerTensors& p, Formats wanted) {
    if (!wanted.direct && !wanted.winograd) return;
    Scratch scratch;
    const Matrices hwio = p.to_hwio(scratch);
    if (wanted.gains) sum_squares(p, hwio);
    if (wanted.direct) direct.emplace(p, hwio);
    if (wanted.dgrad && !wanted.winograd) dgrad.emplace(p.layer, hwio);
    if (!wanted.winograd) return;
    const std::vector<Matrices> points = WinogradShape(p.layer).filter_transform(hwio, scratch);
    winograd.emplace(p, points, wanted.row_pairs);
    winograd_backward.emplace(p.layer, wanted.dgrad ? points : std::vector<Matrices>(), wanted.row_pairs);
  }

 private:
  void sum_squares(const LayerTensors& p, const Matrices& hwio) {
    const ptrdiff_t size = static_cast<ptrdiff_t>(p.layer.inputs) * p.layer.outputs;
    gains.assign(size, kLeastSquare);
    output_gains.assign(p.layer.outputs, 0);
    bias = p.bias;
    Real* __restrict const sums = gains.data();
    for (const Real* tap = hwio.data; tap != hwio.data + hwio.size(); tap += size)
      for (ptrdiff_t i = 0; i < size; ++i) sums[i] += tap[i] * tap[i];
    for (ptrdiff_t i = 0; i < size; i += p.layer.outputs)
      add_scaled(1, gains.data() + i, p.layer.outputs, output_gains.data());
  }
};

class PackedWeights {
 public:
  // wanted(l) gives the formats of layer l. Layer plan.depth() is the readout.
  template <class Formats>
  PackedWeights(const Plan& plan, const Tensors& inputs, const Threads& threads, Formats wanted)
      : layer_count_(plan.depth() + 1), layers_(static_cast<size_t>(plan.groups) * layer_count_) {
    double weights = 0;
    for (const Layer& layer : plan.layers) weights += plan.groups * static_cast<double>(layer.weights());
    const int max_pooled = plan.max_pooled_depth();
    threads.worth(weights).for_each(layers_.size(), [&](int64_t i) {
      const int l = static_cast<int>(i % layer_count_);
      PackedLayer::Formats formats = wanted(l);
      formats.direct |= l < max_pooled;  // Backprop recomputes these directly
      layers_[i].pack(LayerTensors(plan, inputs, static_cast<int>(i / layer_count_), l), formats);
    });
  }

  // A group's layers.
  const PackedLayer* operator[](int group) const { return &layers_[static_cast<size_t>(group) * layer_count_]; }

 private:
  int layer_count_;
  std::vector<PackedLayer> layers_;
};

}  // namespace rotsym::ROTSYM_TARGET
