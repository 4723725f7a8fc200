// Compiled once for each instruction set, dtype and layout, which the build names in ROTSYM_TARGET, ROTSYM_REAL and
// ROTSYM_ONE_LANE. The main layout hands a call to its twin, ROTSYM_TWIN, where that would be faster.
#include <cmath>
#include <optional>

#include "cpu/backward/backward.h"
#include "cpu/forward/forward.h"
#include "cpu/forward/recompute.h"
#include "cpu/kernels.h"
#include "cpu/sampling/rotate.h"

#ifdef ROTSYM_ONE_LANE

namespace rotsym::ROTSYM_TARGET {

std::optional<ForwardReport> forward_within(double cost, const Plan& plan, const Arguments& arguments,
                                            const Threads& threads, bool winograd) {
  const ForwardSchedule schedule(plan, arguments.batch, threads.count);
  if (schedule.cost() >= cost) return std::nullopt;
  return Forward(plan, arguments, schedule, threads, winograd).run();
}

bool backward_within(double cost, const Plan& plan, const Arguments& arguments, const std::vector<Winner>& winners,
                     const Threads& threads) {
  const BackwardTiling tiling(plan, winners);
  if (tiling.cost() >= cost) return false;
  run_backward(plan, arguments, tiling, threads);
  return true;
}

}  // namespace rotsym::ROTSYM_TARGET

#else

// These run only if they expect to take less than `cost`.
namespace rotsym::ROTSYM_TWIN {
std::optional<ForwardReport> forward_within(double cost, const Plan&, const Arguments&, const Threads&, bool winograd);
bool backward_within(double cost, const Plan&, const Arguments&, const std::vector<Winner>&, const Threads&);
}  // namespace rotsym::ROTSYM_TWIN

namespace rotsym::ROTSYM_TARGET {

static double cost_to_beat(double own) {
  const Layout layout = cpu_overrides.layout;
  return layout == Layout::kCheapest ? own : layout == Layout::kOneLane ? INFINITY : 0;
}

static ForwardReport forward_once(const Plan& plan, const Arguments& arguments, const Threads& threads, bool winograd) {
  const ForwardSchedule schedule(plan, arguments.batch, threads.count);
  if (auto done = ROTSYM_TWIN::forward_within(cost_to_beat(schedule.cost()), plan, arguments, threads, winograd))
    return std::move(*done);
  return Forward(plan, arguments, schedule, threads, winograd).run();
}

static int64_t forward(const Plan& plan, const Arguments& arguments, const Threads& threads) {
  if (arguments.batch == 0) return 0;
  ForwardReport report = forward_once(plan, arguments, threads, true);
  const auto directly = [&](const Plan& part, const Arguments& some) {
    return forward_once(part, some, threads, false).multiplications;
  };
  return report.multiplications + recompute<Real>(plan, arguments, std::move(report.inexact), directly);
}

static void backward(const Plan& plan, const Arguments& arguments, const Threads& threads) {
  const std::vector<Winner> winners = collect_winners<Real>(plan, arguments, threads);
  const BackwardTiling tiling(plan, winners);
  if (ROTSYM_TWIN::backward_within(cost_to_beat(tiling.cost()), plan, arguments, winners, threads)) return;
  run_backward(plan, arguments, tiling, threads);
}

extern const Kernels kKernels{forward, backward, rotate, rotate_backward};

}  // namespace rotsym::ROTSYM_TARGET

#endif
