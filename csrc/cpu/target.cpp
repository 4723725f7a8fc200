// The one translation unit of the CPU kernels. It is compiled for each instruction set, dtype and layout, which the
// build names in ROTSYM_TARGET, ROTSYM_REAL and ROTSYM_ONE_LANE. Calls enter the many-lanes build, which hands them to
// its one-lane twin, ROTSYM_TWIN, if that estimates a lower cost.
#include <cmath>
#include <optional>

#include "cpu/backward/argmax_gradient.h"
#include "cpu/backward/backward.h"
#include "cpu/backward/maps_gradient.h"
#include "cpu/forward/argmax_output.h"
#include "cpu/forward/maps_output.h"
#include "cpu/forward/recompute.h"
#include "cpu/kernels.h"

namespace rotsym::ROTSYM_TARGET {

CpuEstimate estimate_in_layout(const Plan& plan, const Arguments& arguments, bool backward) {
  if (!backward) return estimate_of(plan, ForwardSchedule(plan, arguments.batch, 1).cost_terms());
  if (plan.output == Output::kMaps) return estimate_of(plan, MapsTiling(plan, arguments).cost_terms());
  const std::vector<Winner> winners = collect_winners<Real>(plan, arguments, Threads{nullptr, 1});
  return estimate_of(plan, BackwardTiling(plan, arguments, winners).cost_terms());
}

static ForwardReport run_forward(const Plan& plan, const Arguments& arguments, const ForwardSchedule& schedule,
                                 const Threads& threads, bool winograd) {
  if (plan.output == Output::kMaps) return MapsOutput(plan, arguments, schedule, threads).run();
  return ArgmaxOutput(plan, arguments, schedule, threads, winograd).run();
}

}  // namespace rotsym::ROTSYM_TARGET

#ifdef ROTSYM_ONE_LANE

namespace rotsym::ROTSYM_TARGET {

std::optional<ForwardReport> forward_within(double cost, const Plan& plan, const Arguments& arguments,
                                            const Threads& threads, bool winograd) {
  const ForwardSchedule schedule(plan, arguments.batch, threads.count);
  if (schedule.cost() >= cost) return std::nullopt;
  return run_forward(plan, arguments, schedule, threads, winograd);
}

bool backward_within(double cost, const Plan& plan, const Arguments& arguments, const std::vector<Winner>& winners,
                     const Threads& threads) {
  const BackwardTiling tiling(plan, arguments, winners);
  if (tiling.cost() >= cost) return false;
  run_backward<ArgmaxGradient>(plan, arguments, tiling, threads);
  return true;
}

bool maps_backward_within(double cost, const Plan& plan, const Arguments& arguments, const Threads& threads) {
  const MapsTiling tiling(plan, arguments);
  if (tiling.cost() >= cost) return false;
  run_backward<MapsGradient>(plan, arguments, tiling, threads);
  return true;
}

}  // namespace rotsym::ROTSYM_TARGET

#else

namespace rotsym::ROTSYM_TWIN {
CpuEstimate estimate_in_layout(const Plan&, const Arguments&, bool backward);
// These run only if their estimate is below `cost`.
std::optional<ForwardReport> forward_within(double cost, const Plan&, const Arguments&, const Threads&, bool winograd);
bool backward_within(double cost, const Plan&, const Arguments&, const std::vector<Winner>&, const Threads&);
bool maps_backward_within(double cost, const Plan&, const Arguments&, const Threads&);
}  // namespace rotsym::ROTSYM_TWIN

namespace rotsym::ROTSYM_TARGET {

static double cost_to_beat(double own) {
  const Layout layout = cpu_overrides.layout;
  if (layout == Layout::kCheapest) return own;
  return layout == Layout::kOneLane ? INFINITY : 0;
}

static ForwardReport forward_once(const Plan& plan, const Arguments& arguments, const Threads& threads, bool winograd) {
  const ForwardSchedule schedule(plan, arguments.batch, threads.count);
  if (auto done = ROTSYM_TWIN::forward_within(cost_to_beat(schedule.cost()), plan, arguments, threads, winograd))
    return std::move(*done);
  return run_forward(plan, arguments, schedule, threads, winograd);
}

static int64_t forward(const Plan& plan, const Arguments& arguments, const Threads& threads) {
  if (arguments.batch == 0) return 0;
  ForwardReport report = forward_once(plan, arguments, threads, true);
  const auto directly = [&](const Plan& part, const Arguments& some) {
    return forward_once(part, some, threads, false).multiplications;
  };
  return report.multiplications + recompute<Real>(plan, arguments, std::move(report.inexact), directly);
}

static void maps_backward(const Plan& plan, const Arguments& arguments, const Threads& threads) {
  const MapsTiling tiling(plan, arguments);
  if (ROTSYM_TWIN::maps_backward_within(cost_to_beat(tiling.cost()), plan, arguments, threads)) return;
  run_backward<MapsGradient>(plan, arguments, tiling, threads);
}

static void backward(const Plan& plan, const Arguments& arguments, const Threads& threads) {
  // An empty batch has no winners either, and so gradients of zero.
  if (plan.output == Output::kMaps && arguments.batch > 0) return maps_backward(plan, arguments, threads);
  const std::vector<Winner> winners = collect_winners<Real>(plan, arguments, threads);
  const BackwardTiling tiling(plan, arguments, winners);
  if (ROTSYM_TWIN::backward_within(cost_to_beat(tiling.cost()), plan, arguments, winners, threads)) return;
  run_backward<ArgmaxGradient>(plan, arguments, tiling, threads);
}

static CpuEstimate estimate(const Plan& plan, const Arguments& arguments, bool backward) {
  if (cpu_overrides.layout == Layout::kOneLane) return ROTSYM_TWIN::estimate_in_layout(plan, arguments, backward);
  return estimate_in_layout(plan, arguments, backward);
}

extern const Kernels kKernels{forward, backward, estimate};

}  // namespace rotsym::ROTSYM_TARGET

#endif
