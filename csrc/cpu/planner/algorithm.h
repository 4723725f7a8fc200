// Which layers run by Winograd's method. The choice is by time alone: winograd_guards.h checks what comes of it.
#pragma once

#include <vector>

#include "cpu/planner/cost.h"
#include "cpu/planner/overrides.h"

namespace rotsym::ROTSYM_TARGET {

// A flag for each layer and the readout.
struct WinogradLayers {
  std::vector<char> chosen;
  bool any = false;

  // Of the first `eligible` layers.
  WinogradLayers(const Plan& plan, const BundleShape& bundles, int eligible) : chosen(plan.depth() + 1) {
    if (eligible == 0) return;
    double saving = 0;
    bundles.for_each_layer(plan, [&](int l, const LayerCost& cost) {
      const double saved = cpu_overrides.winograd ? INFINITY : cost.winograd_saving(bundles.count);
      chosen[l] = saved > 0 && l < eligible;
      saving += chosen[l] ? saved : 0;
    });
    any = saving > bundles.guard_cost(plan);
    if (!any) chosen.assign(chosen.size(), false);
  }

  bool operator[](int l) const { return chosen[l]; }
};

}  // namespace rotsym::ROTSYM_TARGET
