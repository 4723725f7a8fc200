// Compiled once for each instruction set, dtype and layout, which the build names in ROTSYM_TARGET, ROTSYM_REAL and
// ROTSYM_ONE_LANE. The main layout hands a call to its twin, ROTSYM_TWIN, where that would be faster.
#include "cpu/backward.h"
#include "cpu/forward.h"
#include "cpu/kernels.h"
#include "cpu/rotate.h"

#ifdef ROTSYM_ONE_LANE

namespace rotsym::ROTSYM_TARGET {

int64_t forward(const Plan& plan, const Arguments& arguments, const Threads& threads) {
  return Forward(plan, arguments, Schedule(plan, arguments.batch, threads.count), threads).run();
}

void backward(const Plan& plan, const Arguments& arguments, const std::vector<Winner>& winners,
              const Threads& threads) {
  Backward(plan, arguments, Windows(plan, winners), threads).run();
}

}  // namespace rotsym::ROTSYM_TARGET

#else

namespace rotsym::ROTSYM_TWIN {
int64_t forward(const Plan&, const Arguments&, const Threads&);
void backward(const Plan&, const Arguments&, const std::vector<Winner>&, const Threads&);
}  // namespace rotsym::ROTSYM_TWIN

namespace rotsym::ROTSYM_TARGET {

static bool use_twin(double own_cost, double twin_cost) {
  return cpu_layout() == Layout::kCheapest ? twin_cost < own_cost : cpu_layout() == Layout::kOneLane;
}

static int64_t forward(const Plan& plan, const Arguments& arguments, const Threads& threads) {
  if (arguments.batch == 0) return 0;
  const Schedule schedule(plan, arguments.batch, threads.count);
  if (use_twin(schedule.cost(), schedule.one_lane_cost())) return ROTSYM_TWIN::forward(plan, arguments, threads);
  return Forward(plan, arguments, schedule, threads).run();
}

static void backward(const Plan& plan, const Arguments& arguments, const Threads& threads) {
  const std::vector<Winner> winners = collect_winners<Real>(plan, arguments, threads);
  const Windows windows(plan, winners);
  if (use_twin(windows.cost(), Windows(plan, winners, 1).cost()))
    return ROTSYM_TWIN::backward(plan, arguments, winners, threads);
  Backward(plan, arguments, windows, threads).run();
}

extern const Kernels kKernels{forward, backward, rotate, rotate_backward};

}  // namespace rotsym::ROTSYM_TARGET

#endif
