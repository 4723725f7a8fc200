// The output of the forward pass that stores every score. The lanes in which Winograd's method fails range_guard.h are
// computed again directly, within the same task.
#pragma once

#include <bitset>

#include "cpu/forward/forward.h"
#include "cpu/kernels.h"
#include "cpu/runtime/planar_tile.h"

namespace rotsym::ROTSYM_TARGET {

class MapsOutput {
 public:
  MapsOutput(const Plan& plan, const Arguments& arguments, const ForwardSchedule& schedule, const Saving* saving,
             const Threads& threads)
      : plan_(plan),
        scores_(arguments.values),
        streams_(arguments.batch * plan.results_per_image() * plan.scored().area() * sizeof(Real) > kCachedBytes),
        forward_(plan, arguments, schedule, saving, threads, true, true) {}

  ForwardReport run() {
    forward_.for_each_task(0, forward_.schedule().tasks(), [&](int64_t, const Forward::PlacedTask& task) {
      PlanarTile tile(plan_, scores_, task.bundle, task.group, task.owned);
      if (forward_.uses_winograd() && store_by_winograd(task, tile)) return;
      forward_.with_pipeline(task, false, nullptr, [&](RowPipeline& pipeline) {
        pipeline.for_each_score_row([&](int y, const Vec* scores) { tile.store(y, scores, streams_); });
      });
    });
    return {forward_.multiplications(), {}};
  }

 private:
  static constexpr int kRowsPerTest = 8;
  static constexpr size_t kCachedBytes = 32 << 20;

  // Drops from `tile` the lanes that pass, and returns whether all do.
  bool store_by_winograd(const Forward::PlacedTask& task, PlanarTile& tile) {
    const Span rows = task.bundle.tiles.back().valid.rows;
    RangeGuard guard(plan_, task.bundle, forward_.layers(task.group));
    std::bitset<kLanes> failed;
    // One failure costs a bundle as much as many. But among several views each lane must answer for itself, so that a
    // quarter turn only permutes the maps.
    const size_t most = task.fills_lanes_with_images ? 1 : task.bundle.used;
    const auto hopeless = [&] { return failed.count() >= most; };
    forward_.with_pipeline(task, true, &guard, [&](RowPipeline& pipeline) {
      for (int y = rows.begin; y < rows.end && !hopeless(); ++y) {
        tile.store(y, pipeline.score_row(y), streams_);
        if ((y - rows.begin) % kRowsPerTest != 1 && y + 1 < rows.end) continue;
        const Ints verdict = guard.failures([&](int l) { return pipeline.peaks(l); });
        for (int lane = 0; lane < task.bundle.used; ++lane) failed[lane] = lane_of(&verdict, lane);
      }
    });
    for (int lane = 0; lane < task.bundle.used && !hopeless(); ++lane)
      if (!failed[lane]) tile.drop(lane);
    return failed.none();
  }

  const Plan& plan_;
  void* const scores_;
  const bool streams_;
  Forward forward_;
};

}  // namespace rotsym::ROTSYM_TARGET
