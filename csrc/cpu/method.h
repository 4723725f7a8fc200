// Which layers run by Winograd's method.
#pragma once

#include <cmath>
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
