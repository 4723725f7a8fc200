// Weights rearranged for one call. Nothing outlives the call, so changes to the weights take effect at once.
#pragma once

#include <optional>
#include <vector>

#include "cpu/threads.h"
#include "cpu/winograd_gradients.h"

namespace rotsym::ROTSYM_TARGET {

// The product of two of these is still a normal number.
constexpr Real kLeastSquare = sizeof(Real) == 4 ? 0x1p-62 : 0x1p-510;

// One layer of one group, in the forms that a pass asked for.
struct Forms {
  struct Wanted {
    bool direct, winograd;
    bool transposed;  // of whichever of those two is wanted
    bool gains;
  };

  std::optional<DirectConvolution> direct;
  std::optional<WinogradConvolution> winograd;
  std::optional<TransposedConvolution> transposed;
  std::optional<WinogradAdjoint> adjoint;
  // For winograd_guards.h: the weights' squares, summed over the taps as [input][output], and over the inputs too.
  std::vector<Real> gains, output_gains;
  const Real* bias = nullptr;

  void make(const Parameters& p, Wanted wanted) {
    if (!wanted.direct && !wanted.winograd) return;
    Scratch scratch;
    const Matrices taps = p.taps(scratch);
    if (wanted.gains) sum_squares(p, taps);
    if (wanted.direct) direct.emplace(p, taps);
    if (wanted.direct && wanted.transposed) transposed.emplace(p.layer, taps);
    if (!wanted.winograd) return;
    const std::vector<Matrices> points = WinogradShape(p.layer).to_points(taps, scratch);
    winograd.emplace(p, points);
    adjoint.emplace(p.layer, wanted.transposed ? points : std::vector<Matrices>());
  }

 private:
  void sum_squares(const Parameters& p, const Matrices& taps) {
    const ptrdiff_t size = static_cast<ptrdiff_t>(p.layer.inputs) * p.layer.outputs;
    gains.assign(size, kLeastSquare), output_gains.assign(p.layer.outputs, 0), bias = p.bias;
    Real* __restrict const sums = gains.data();
    for (const Real* tap = taps.data; tap != taps.data + taps.size(); tap += size)
      for (ptrdiff_t i = 0; i < size; ++i) sums[i] += tap[i] * tap[i];
    for (ptrdiff_t i = 0; i < size; i += p.layer.outputs)
      add_scaled(1, gains.data() + i, p.layer.outputs, output_gains.data());
  }
};

class Packed {
 public:
  // From wanted(l). Layer plan.depth() is the readout.
  template <class Wanted>
  Packed(const Plan& plan, const Tensors& inputs, const Threads& threads, Wanted wanted)
      : layers_(plan.depth() + 1), forms_(static_cast<size_t>(plan.groups) * layers_) {
    double weights = 0;
    for (const Layer& layer : plan.layers) weights += plan.groups * static_cast<double>(layer.weights());
    threads.worth(weights).for_each(forms_.size(), [&](int64_t i) {
      const int l = static_cast<int>(i % layers_);
      forms_[i].make(Parameters(plan, inputs, static_cast<int>(i / layers_), l), wanted(l));
    });
  }

  // Indexed by layer.
  const Forms* operator[](int group) const { return &forms_[static_cast<size_t>(group) * layers_]; }

 private:
  int layers_;
  std::vector<Forms> forms_;
};

}  // namespace rotsym::ROTSYM_TARGET
