// The part of the forward pass that does not depend on its output: it packs the weights, prepares the images and the
// background, and runs the schedule's tasks through the row pipeline.
//
// An output visits the tasks, and takes each one's scores from its pipeline, as [col][head of pipeline_plan()].
#pragma once

#include <optional>
#include <vector>

#include "cpu/conv/packed_weights.h"
#include "cpu/pipeline/row_pipeline.h"
#include "cpu/pipeline/winograd_guards.h"
#include "cpu/planner/algorithm.h"
#include "cpu/planner/forward_schedule.h"
#include "cpu/planner/saving.h"

namespace rotsym::ROTSYM_TARGET {

class Forward {
 public:
  // `winograd` allows that method. With `rescores`, its layers are also packed for direct convolution. If there is a
  // `saving`, the schedule is its own.
  Forward(const Plan& plan, const Arguments& arguments, const ForwardSchedule& schedule, const Saving* saving,
          const Threads& threads, bool winograd, bool rescores)
      : plan_(plan),
        arguments_(arguments),
        schedule_(schedule),
        saving_(saving),
        threads_(threads.worth(schedule.cost())),
        interleaves_(arguments.batch >= kLanes && Gather::can_interleave(plan.canvas)),
        images_(prepare_images()),
        winograd_(plan, schedule.typical(), {saving ? saving->direct_depth() : 0, winograd ? plan.depth() : 0}),
        extended_(winograd_.any && plan.output == Output::kMaximum
                      ? std::make_optional<MagnitudeHead>(plan, arguments.inputs)
                      : std::nullopt),
        pipeline_plan_(extended_ ? extended_->plan : plan),
        packed_(pipeline_plan_, extended_ ? extended_->inputs : arguments.inputs, threads_,
                [&, both = background_pays() || rescores](int l) {
                  return PackedLayer::Formats{both || !winograd_[l], winograd_[l], false, winograd_.any,
                                              winograd_.pairs_rows(l)};
                }) {
    if (extended_) bound_.emplace(pipeline_plan_, packed_);
    if (background_pays()) {
      backgrounds_.resize(plan_.groups);
      threads_.for_each(plan_.groups, [&](int64_t g) { backgrounds_[g] = background(static_cast<int>(g)); });
    }
  }

  const ForwardSchedule& schedule() const { return schedule_; }
  const Threads& threads() const { return threads_; }
  bool uses_winograd() const { return winograd_.any; }
  // Null unless Winograd's method serves a maximum.
  const ErrorBound* bound() const { return bound_ ? &*bound_ : nullptr; }
  // The call's plan, with the MagnitudeHead if there is a bound.
  const Plan& pipeline_plan() const { return pipeline_plan_; }
  const PackedLayer* layers(int group) const { return packed_[group]; }
  int64_t multiplications() const { return multiplications_; }

  // A task that is ready to run.
  struct PlacedTask : ForwardSchedule::Task {
    const Bundle& bundle;
    const Gather& gather;
    int64_t index;
  };

  // Calls visit(i, PlacedTask) in parallel, for the `count` tasks `first + i`.
  template <class Visit>
  void for_each_task(int64_t first, int64_t count, Visit visit) const {
    threads_.run(count, [&](TaskQueue& queue) {
      Scratch interleaved;
      Gather gather(plan_, images_);
      if (interleaves_) gather.reserve(interleaved);
      Bundle bundle;
      for (int64_t i; queue.next(i);) {
        const PlacedTask task{schedule_.task(first + i, bundle), bundle, gather, first + i};
        bundle.place(pipeline_plan_, task.tile);
        gather.select(bundle);
        visit(i, task);
      }
    });
  }

  // Calls consume(pipeline) with a task's row pipeline. Without `winograd`, every layer is direct. With it, stored maps
  // need a `range` guard.
  template <class Consume>
  void with_pipeline(const PlacedTask& task, bool winograd, RangeGuard* range, Consume consume) {
    // The background is direct, and a bundle copies only what all its views miss. Among several views, stored maps
    // would then round by their neighbours, and a quarter turn would no longer just permute them.
    const bool computes_all = backgrounds_.empty() || (range && !task.fills_lanes_with_images);
    const Background* background = computes_all ? nullptr : &backgrounds_[task.group];
    const std::optional<SavedMaps> saved = saving_ ? saving_->maps(task.index, task.bundle) : std::nullopt;
    const PipelineLayers layers{packed_[task.group],      threads_.interrupt, winograd, background, 0, range,
                                saved ? &*saved : nullptr};
    Scratch scratch;
    RowPipeline pipeline(pipeline_plan_, task.bundle, task.gather, layers, nullptr, scratch);
    consume(pipeline);
    multiplications_ += pipeline.multiplications();
  }

  // Calls visit(scores), as [head], with the scores at each lane's origin by direct convolution.
  template <class Visit>
  void score_directly(Bundle& bundle, int group, Visit visit) const {
    bundle.place(pipeline_plan_, {{0, 1}, {0, 1}});
    Scratch scratch;
    Gather gather(plan_, images_);
    gather.select(bundle);
    RowPipeline pipeline(pipeline_plan_, bundle, gather, {packed_[group], threads_.interrupt, false}, nullptr, scratch);
    pipeline.for_each_score_row([&](int, const Vec* scores) { visit(scores); });
  }

 private:
  // Images that Gather interleaves need no channels-last copy.
  Images prepare_images() {
    const int64_t first = interleaves_ ? arguments_.batch / kLanes * kLanes : 0;
    const double views = static_cast<double>(arguments_.batch - first) * plan_.view_count() * plan_.groups;
    const double pixels = views * computed_share(plan_) * plan_.canvas.rows * plan_.canvas.cols;
    return {plan_, arguments_, first, pixels, threads_, scratch_};
  }

  bool background_pays() const {
    if (saving_) return false;
    const Canvas& canvas = plan_.canvas;
    const Size small = Background::Shape(plan_).canvas;
    const double area = static_cast<double>(canvas.rows) * canvas.cols;
    // Even a wide receptive field misses the image from the corners' tips.
    const double skipped = (1 - computed_share(plan_)) * area + 0.15 * (area - static_cast<double>(canvas.plane()));
    return canvas.constant_fill() && skipped * schedule_.aligned_views() > 2.0 * small.rows * small.cols;
  }

  Background background(int group) const {
    const Plan small = Background::small_plan(pipeline_plan_);
    Bundle bundle;
    bundle.add({});
    bundle.place(small, {small.scored_rows(), small.scored_cols()});
    Scratch scratch;
    Gather gather(small, images_);
    gather.select(bundle);
    const std::vector<RowsKept> all(bundle.tiles.size(), {INT32_MAX, 0});
    RowPipeline pipeline(small, bundle, gather, {packed_[group], threads_.interrupt, false}, all.data(), scratch);
    for (int l = plan_.depth() + 1; l >= 0; --l) pipeline.advance(l, bundle.tiles[l].valid.rows.end);
    return Background(pipeline_plan_, bundle, [&](int l) { return pipeline.pixels(l); });
  }

  const Plan& plan_;
  const Arguments& arguments_;
  const ForwardSchedule& schedule_;
  const Saving* const saving_;  // or null
  const Threads threads_;
  Scratch scratch_;
  const bool interleaves_;  // whether Gather interleaves the full blocks of kLanes images
  const Images images_;
  const WinogradLayers winograd_;
  const std::optional<MagnitudeHead> extended_;  // if Winograd's method serves a maximum
  const Plan& pipeline_plan_;                    // with that head
  const PackedWeights packed_;

  std::optional<ErrorBound> bound_;
  std::vector<Background> backgrounds_;  // per group, or none
  std::atomic<int64_t> multiplications_{0};
};

}  // namespace rotsym::ROTSYM_TARGET
