// Chooses between direct convolution and Winograd's method for each layer. The choice is by time alone;
// winograd_guards.h checks the accuracy afterwards.
#pragma once

#include <vector>

#include "cpu/planner/cost.h"
#include "cpu/planner/overrides.h"

namespace rotsym::ROTSYM_TARGET {

// The algorithm of each layer and of the readout, which is always direct.
struct WinogradLayers {
  std::vector<Algorithm> chosen;
  bool any = false;

  // Only the `eligible` layers may use Winograd's method.
  WinogradLayers(const Plan& plan, const BundleShape& bundles, Span eligible)
      : chosen(plan.depth() + 1, Algorithm::kDirect) {
    if (eligible.empty() || cpu_overrides.algorithm == Algorithm::kDirect) return;
    double saving = 0;
    bundles.for_each_layer(plan, [&](int l, const LayerCost& cost) {
      if (!eligible.contains(l)) return;
      chosen[l] = cost.choose(cpu_overrides.algorithm, bundles.count);
      saving += cost.winograd_saving(bundles.count);
    });
    any = saving > bundles.guard_cost(plan) || cpu_overrides.algorithm != Algorithm::kCheapest;
    if (!any) chosen.assign(chosen.size(), Algorithm::kDirect);
  }

  bool operator[](int l) const { return chosen[l] != Algorithm::kDirect; }
  bool pairs_rows(int l) const { return chosen[l] == Algorithm::kRowPairs; }
};

}  // namespace rotsym::ROTSYM_TARGET
