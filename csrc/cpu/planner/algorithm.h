// Chooses between direct convolution and Winograd's method for each layer. The choice is by time alone;
// winograd_guards.h checks the accuracy afterwards.
#pragma once

#include <vector>

#include "cpu/planner/cost.h"
#include "cpu/planner/overrides.h"

namespace rotsym::ROTSYM_TARGET {

// A flag for each layer and for the readout, which is always direct.
struct WinogradLayers {
  std::vector<char> chosen;
  bool any = false;

  // Only the `eligible` layers may use Winograd's method.
  WinogradLayers(const Plan& plan, const BundleShape& bundles, Span eligible) : chosen(plan.depth() + 1) {
    if (eligible.empty() || cpu_overrides.algorithm == Algorithm::kDirect) return;
    double saving = 0;
    bundles.for_each_layer(plan, [&](int l, const LayerCost& cost) {
      const double saved =
          cpu_overrides.algorithm == Algorithm::kWinograd ? INFINITY : cost.winograd_saving(bundles.count);
      chosen[l] = saved > 0 && eligible.contains(l);
      if (chosen[l]) saving += saved;
    });
    any = saving > bundles.guard_cost(plan);
    if (!any) chosen.assign(chosen.size(), false);
  }

  bool operator[](int l) const { return chosen[l]; }
};

}  // namespace rotsym::ROTSYM_TARGET
