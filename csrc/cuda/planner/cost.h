// The cost model: estimates in SM cycles that rank schedules, and choose between the fused kernel and cuDNN.
#pragma once

#include "cuda/planner/coefficients.h"
#include "cuda/planner/schedule.h"

namespace rotsym::cuda {

// One pass on the fused kernels.
double estimate_cycles(const Schedule& schedule, const Coefficients& c = {});

// The forward pass through cuDNN.
double cudnn_cycles(const Plan& plan, const Request& request, const Coefficients& c = {});

// The best `Placement::tall_strips` for layer l of a forward pass: fewer than fit can balance the warps better.
int cheapest_tall_strips(const Schedule& schedule, int l);

}  // namespace rotsym::cuda
