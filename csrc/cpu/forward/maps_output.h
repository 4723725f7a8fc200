// The output of the forward pass that stores every score.
#pragma once

#include "cpu/forward/forward.h"
#include "cpu/kernels.h"
#include "cpu/runtime/planar_tile.h"

namespace rotsym::ROTSYM_TARGET {

struct MapsConsumer {
  PlanarTile tile;

  void consume(int y, const Vec* scores) const { tile.store(y, scores); }
  void end(const RowPipeline&) {}
};

inline ForwardReport store_maps(const Plan& plan, const Arguments& arguments, const ForwardSchedule& schedule,
                                const Threads& threads) {
  Forward forward(plan, arguments, schedule, threads, false, true);
  forward.for_each_task(0, schedule.tasks(), [&](int64_t, const Forward::PlacedTask& task) {
    MapsConsumer consumer{{plan, arguments.values, task.bundle, task.group, task.owned}};
    forward.feed(task, false, consumer);
  });
  return {forward.multiplications(), {}};
}

}  // namespace rotsym::ROTSYM_TARGET
