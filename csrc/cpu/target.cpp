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

namespace rotsym {

// The passes of one layout. Those that take a cost run only if their own estimate is below it.
struct LayoutKernels {
  CpuEstimate (*estimate)(const Plan&, const Arguments&, bool backward);
  std::optional<ForwardReport> (*forward)(double cost, const Plan&, const Arguments&, const Threads&, bool winograd);
  bool (*argmax_backward)(double cost, const Plan&, const Arguments&, const std::vector<Winner>&, const Threads&);
  // Of a backward pass with a tile for each winner, and of one over every score.
  double (*cost_by_winner)(const Plan&, int64_t batch);
  double (*dense_cost)(const Plan&, int64_t batch);

  // The rest run in the layout with the lower dense_cost(), so that both passes agree on that of the activations.
  int64_t (*activation_bytes)(const Plan&, int64_t batch, int64_t budget, double cost_by_winner);
  ForwardReport (*saving_forward)(const Plan&, const Arguments&, const Threads&);
  void (*maps_backward)(const Plan&, const Arguments&, const Threads&);
  bool (*saved_argmax_backward)(double cost, const Plan&, const Arguments&, const std::vector<Winner>&, const Threads&);
};

}  // namespace rotsym

namespace rotsym::ROTSYM_TARGET {

static CpuEstimate estimate_in_layout(const Plan& plan, const Arguments& arguments, bool backward) {
  if (!backward) return estimate_of(plan, ForwardSchedule(plan, arguments.batch, 1).cost_terms());
  if (plan.output == Output::kMaps) return estimate_of(plan, MapsTiling(plan, arguments).cost_terms());
  const std::vector<Winner> winners = collect_winners<Real>(plan, arguments, Threads{nullptr, 1});
  return estimate_of(plan, BackwardTiling(plan, arguments, winners).cost_terms());
}

static ForwardReport run_forward(const Plan& plan, const Arguments& arguments, const ForwardSchedule& schedule,
                                 const Saving* saving, const Threads& threads, bool winograd) {
  if (plan.output == Output::kMaps) return MapsOutput(plan, arguments, schedule, saving, threads).run();
  return ArgmaxOutput(plan, arguments, schedule, saving, threads, winograd).run();
}

static std::optional<ForwardReport> forward_within(double cost, const Plan& plan, const Arguments& arguments,
                                                   const Threads& threads, bool winograd) {
  const ForwardSchedule schedule(plan, arguments.batch, threads.count);
  if (schedule.cost() >= cost) return std::nullopt;
  return run_forward(plan, arguments, schedule, nullptr, threads, winograd);
}

static bool run_within(double cost, const Plan& plan, const Arguments& arguments, const BackwardTiling& tiling,
                       const Threads& threads) {
  if (tiling.cost() >= cost) return false;
  run_backward<ArgmaxGradient>(plan, arguments, tiling, threads);
  return true;
}

static bool argmax_backward(double cost, const Plan& plan, const Arguments& arguments,
                            const std::vector<Winner>& winners, const Threads& threads) {
  return run_within(cost, plan, arguments, BackwardTiling(plan, arguments, winners), threads);
}

static double dense_cost(const Plan& plan, int64_t batch) {
  return ForwardSchedule(plan, batch, kNominalThreads, Pass::kBackward).cost();
}

static int64_t bytes_in_layout(const Plan& plan, int64_t batch, int64_t budget, double cost_by_winner) {
  const Saving saving(plan, batch, {nullptr, budget});
  return saving.pays(cost_by_winner) ? saving.bytes() : 0;
}

static ForwardReport saving_forward(const Plan& plan, const Arguments& arguments, const Threads& threads) {
  const Saving saving(plan, arguments.batch, arguments.activations);
  return run_forward(plan, arguments, saving.schedule(), &saving, threads, true);
}

static void maps_backward(const Plan& plan, const Arguments& arguments, const Threads& threads) {
  const Saving saving(plan, arguments.batch, arguments.activations);
  run_backward<MapsGradient>(plan, arguments, MapsTiling(plan, arguments, &saving), threads);
}

static bool saved_argmax_backward(double cost, const Plan& plan, const Arguments& arguments,
                                  const std::vector<Winner>& winners, const Threads& threads) {
  const Saving saving(plan, arguments.batch, arguments.activations);
  return run_within(cost, plan, arguments, BackwardTiling(plan, arguments, winners, saving), threads);
}

extern const LayoutKernels kLayout{
    estimate_in_layout, forward_within, argmax_backward, BackwardTiling::cost_by_winner, dense_cost,
    bytes_in_layout,    saving_forward, maps_backward,   saved_argmax_backward};

}  // namespace rotsym::ROTSYM_TARGET

#ifndef ROTSYM_ONE_LANE

namespace rotsym::ROTSYM_TWIN {
extern const LayoutKernels kLayout;
}

namespace rotsym::ROTSYM_TARGET {

static const LayoutKernels& kTwin = ROTSYM_TWIN::kLayout;

static double cost_to_beat(double own) {
  const Layout layout = cpu_overrides.layout;
  if (layout == Layout::kCheapest) return own;
  return layout == Layout::kOneLane ? INFINITY : 0;
}

static const LayoutKernels& dense_layout(const Plan& plan, int64_t batch) {
  return kTwin.dense_cost(plan, batch) < cost_to_beat(dense_cost(plan, batch)) ? kTwin : kLayout;
}

static int64_t activation_bytes(const Plan& plan, int64_t batch, int64_t budget) {
  if (batch == 0 || cpu_overrides.saves == Saves::kNever) return 0;
  double by_winner = INFINITY;
  if (plan.output == Output::kMaximum)
    by_winner = std::min(kLayout.cost_by_winner(plan, batch), kTwin.cost_by_winner(plan, batch));
  return dense_layout(plan, batch).activation_bytes(plan, batch, budget, by_winner);
}

static ForwardReport forward_once(const Plan& plan, const Arguments& arguments, const Threads& threads, bool winograd) {
  const ForwardSchedule schedule(plan, arguments.batch, threads.count);
  if (auto done = kTwin.forward(cost_to_beat(schedule.cost()), plan, arguments, threads, winograd))
    return std::move(*done);
  return run_forward(plan, arguments, schedule, nullptr, threads, winograd);
}

static int64_t forward(const Plan& plan, const Arguments& arguments, const Threads& threads) {
  if (arguments.batch == 0) return 0;
  ForwardReport report = arguments.activations.bytes
                             ? dense_layout(plan, arguments.batch).saving_forward(plan, arguments, threads)
                             : forward_once(plan, arguments, threads, true);
  const auto directly = [&](const Plan& part, const Arguments& some) {
    return forward_once(part, some, threads, false).multiplications;
  };
  return report.multiplications + recompute<Real>(plan, arguments, std::move(report.inexact), directly);
}

static void backward(const Plan& plan, const Arguments& arguments, const Threads& threads) {
  // An empty batch has no winners either, and so gradients of zero.
  if (plan.output == Output::kMaps && arguments.batch > 0)
    return dense_layout(plan, arguments.batch).maps_backward(plan, arguments, threads);
  const std::vector<Winner> winners = collect_winners<Real>(plan, arguments, threads);
  const BackwardTiling tiling(plan, arguments, winners);
  // So few results may have a gradient that recomputing around them beats the saved activations.
  if (arguments.activations.bytes && !winners.empty()) {
    const double cost = cpu_overrides.saves == Saves::kAlways ? INFINITY : tiling.cost();
    if (dense_layout(plan, arguments.batch).saved_argmax_backward(cost, plan, arguments, winners, threads)) return;
  }
  if (kTwin.argmax_backward(cost_to_beat(tiling.cost()), plan, arguments, winners, threads)) return;
  run_backward<ArgmaxGradient>(plan, arguments, tiling, threads);
}

static CpuEstimate estimate(const Plan& plan, const Arguments& arguments, bool backward) {
  return (cpu_overrides.layout == Layout::kOneLane ? kTwin : kLayout).estimate(plan, arguments, backward);
}

extern const Kernels kKernels{forward, backward, activation_bytes, estimate};

}  // namespace rotsym::ROTSYM_TARGET

#endif
