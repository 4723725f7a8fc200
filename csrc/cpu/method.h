// Which layers run by Winograd's method.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/cost.h"
#include "cpu/overrides.h"
#include "cpu/threads.h"

namespace rotsym::ROTSYM_TARGET {

// Winograd's rounding spreads from a pixel to its neighbours. That is harmless unless a few pixels, such as
// no-data markers, dwarf many others.
inline bool has_extreme_range(const Plan& plan, const Arguments& arguments, const Threads& threads) {
  constexpr Real kRange = 4096;
  const int64_t size = plan.canvas.plane() * plan.canvas.channels;
  std::atomic<bool> extreme{false};
  threads.worth(static_cast<double>(arguments.batch * size) / 4).for_each(arguments.batch, [&](int64_t n) {
    const Real* image = static_cast<const Real*>(arguments.inputs.images) + n * size;
    const auto for_each_magnitude = [&](auto visit) {
      for (int64_t i = 0; i < size; i += kWidth) {
        Register x{};
        i + kWidth <= size ? std::memcpy(&x, image + i, kRegisterBytes)
                           : std::memcpy(&x, image + i, (size - i) * sizeof(Real));
        visit(larger(x, -x));
      }
    };
    Register peaks = Register{} + static_cast<Real>(std::abs(plan.canvas.fill)), nonzero{}, dwarfed{};
    for_each_magnitude([&](Register x) { peaks = larger(x, peaks); });
    Real small = 0;
    for (int lane = 0; lane < kWidth; ++lane) small = std::max(small, peaks[lane] / kRange);
    for_each_magnitude([&](Register x) {
      nonzero += x > 0 ? Register{} + 1 : Register{};
      dwarfed += ((x > 0) & (x < small)) ? Register{} + 1 : Register{};
    });
    if (sum(dwarfed) > sum(nonzero) / 8) extreme = true;
  });
  return extreme;
}

// With a round bias, such as 0 or an integer, a ReLU's input is often exactly zero, and Winograd's rounding would
// open it. Learnt biases use all their bits.
inline bool has_round_bias(const Plan& plan, const Tensors& inputs, int l) {
  const Real* bias = static_cast<const Real*>(inputs.biases[l]);
  return std::any_of(bias, bias + int64_t{plan.groups} * plan.layers[l].outputs, [](Real value) {
    int exponent;
    const Real digits = std::frexp(value, &exponent) * 1024;
    return digits == std::trunc(digits);
  });
}

// About how large the scores would be if no ReLU were shut: the largest pixel, times each layer's largest gain.
inline double open_magnitude(const Plan& plan, const Arguments& arguments) {
  const auto peak = [](const Real* values, int64_t size) {
    Real highest = 0;
    for (int64_t i = 0; i < size; ++i) highest = std::max(highest, std::abs(values[i]));
    return static_cast<double>(highest);
  };
  const int64_t pixels = arguments.batch * plan.canvas.channels * plan.canvas.plane();
  double magnitude =
      std::max(peak(static_cast<const Real*>(arguments.inputs.images), pixels), std::abs(plan.canvas.fill));
  for (int l = 0; l <= plan.depth(); ++l) {
    const Parameters all(plan, arguments.inputs, 0, l);  // the groups follow each other
    const int64_t outputs = int64_t{plan.groups} * all.layer.outputs, size = all.layer.weights() / all.layer.outputs;
    double squares = 0;
    for (const Real* row = all.weights; row != all.weights + outputs * size; row += size)
      squares = std::max(squares, std::inner_product(row, row + size, row, 0.0));
    magnitude = magnitude * std::sqrt(squares) + (all.bias ? peak(all.bias, outputs) : 0);
  }
  return magnitude;
}

// A flag for each layer and the readout.
template <class Allowed>
std::vector<char> winograd_layers(const Plan& plan, const Arguments& arguments, const Threads& threads,
                                  const Bundles& bundles, Allowed allowed) {
  std::vector<char> chosen(plan.depth() + 1);
  double saving = 0;
  bundles.for_each_layer(plan, [&](int l, const LayerCost& cost) {
    const double saved = cpu_overrides.winograd ? INFINITY : cost.winograd_saving(bundles.count);
    chosen[l] = saved > 0 && allowed(l);
    saving += chosen[l] ? saved * bundles.count * plan.groups : 0;
  });
  // The look at the images must repay itself too.
  const double look = 0.5 * static_cast<double>(arguments.batch * plan.canvas.plane() * plan.canvas.channels);
  if (saving <= look || has_extreme_range(plan, arguments, threads)) chosen.assign(chosen.size(), false);
  return chosen;
}

}  // namespace rotsym::ROTSYM_TARGET
