// The forward pass: choose each layer's method, pipeline all bundles, and settle the winners.
#pragma once

#include <optional>
#include <vector>

#include "cpu/conv/packed_weights.h"
#include "cpu/forward/argmax_results.h"
#include "cpu/kernels.h"
#include "cpu/pipeline/row_pipeline.h"
#include "cpu/pipeline/winograd_guards.h"
#include "cpu/planner/algorithm.h"
#include "cpu/planner/forward_schedule.h"

namespace rotsym::ROTSYM_TARGET {

class Forward {
 public:
  Forward(const Plan& plan, const Arguments& arguments, const ForwardSchedule& schedule, const Threads& threads,
          bool winograd)
      : plan_(plan),
        arguments_(arguments),
        schedule_(schedule),
        threads_(threads.worth(schedule.cost())),
        interleaves_(arguments.batch >= kLanes && Gather::can_interleave(plan.canvas)),
        images_(prepare_images()),
        winograd_(plan, schedule.typical(), winograd ? plan.depth() : 0),
        extended_(winograd_.any ? std::make_optional<MagnitudeHead>(plan, arguments.inputs) : std::nullopt),
        pipeline_plan_(extended_ ? extended_->plan : plan),
        packed_(pipeline_plan_, extended_ ? extended_->inputs : arguments.inputs, threads_,
                [&, both = background_pays() || rescoring_pays()](int l) {
                  return PackedLayer::Formats{both || !winograd_[l], winograd_[l], false, winograd_.any};
                }),
        results_(plan, arguments, winograd_.any, schedule.one_tile()) {}

  ForwardReport run() {
    if (background_pays()) {
      backgrounds_.resize(plan_.groups);
      threads_.for_each(plan_.groups, [&](int64_t g) { backgrounds_[g] = background(static_cast<int>(g)); });
    }
    if (winograd_.any) {
      bound_.emplace(pipeline_plan_, packed_);
      run_tasks<true>();
      rescore_near_ties(results_.near_ties());
    } else {
      run_tasks<false>();
    }
    return {multiplications_, results_.inexact_rows()};
  }

 private:
  // What one task leaves.
  struct TaskOutput {
    Lane origins[kLanes];
    int used, group;
    Box tile;
    RunningArgmax* maxima;  // per register of heads
    Vec least_magnitude;
    Vec *peaks, *errors;  // those of ErrorBound, where the task is one of several bands; per scanned head
  };

  Images prepare_images() {
    const int64_t first = interleaves_ ? arguments_.batch / kLanes * kLanes : 0;
    const double views = static_cast<double>(arguments_.batch - first) * plan_.view_count() * plan_.groups;
    return {plan_,    arguments_, first, views * computed_share(plan_) * plan_.canvas.rows * plan_.canvas.cols,
            threads_, scratch_};
  }

  bool background_pays() const {
    const Canvas& canvas = plan_.canvas;
    const Size small = Background::Shape(plan_).canvas;
    const double area = static_cast<double>(canvas.rows) * canvas.cols;
    // Even a wide receptive field misses the image from the corners' tips.
    const double skipped = (1 - computed_share(plan_)) * area + 0.15 * (area - static_cast<double>(canvas.plane()));
    return !canvas.edge && skipped * schedule_.aligned_views() > 2.0 * small.rows * small.cols;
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

  // Tasks run in waves, which bounds the memory for their outcomes, and are merged in a fixed order.
  template <bool Winograd>
  void run_tasks() {
    const int registers = registers_of(plan_.heads), bands = schedule_.bands();
    const int64_t wave =
        std::min<int64_t>(schedule_.tasks(), ceil_div(std::max(1024 / registers, 16) * threads_.count, bands) * bands);
    const ptrdiff_t heads = Winograd ? pipeline_plan_.heads : 0, peaks = Winograd && bands > 1 ? bound_->size() : 0;
    Scratch scratch;
    TaskOutput* const outputs = scratch.take<TaskOutput>(wave);
    RunningArgmax* const maxima = scratch.take<RunningArgmax>(wave * registers);
    Vec* const bounds = scratch.take<Vec>(wave * (heads + peaks));
    for (int64_t i = 0; i < wave; ++i) {
      outputs[i].maxima = maxima + i * registers;
      outputs[i].errors = bounds + i * (heads + peaks), outputs[i].peaks = outputs[i].errors + heads;
    }
    for (int64_t first = 0; first < schedule_.tasks(); first += wave) {
      const int64_t count = std::min(wave, schedule_.tasks() - first);
      threads_.run(count, [&](TaskQueue& queue) {
        Scratch interleaved;
        Gather gather(plan_, images_);
        if (interleaves_) gather.reserve(interleaved);
        Bundle bundle;
        for (int64_t i; queue.next(i);) run_task<Winograd>(first + i, bundle, gather, outputs[i]);
      });
      for (int64_t i = 0; i < count; i += bands) merge<Winograd>(outputs + i, bands);
    }
    results_.finish<Winograd>();
  }

  template <bool Winograd>
  void run_task(int64_t index, Bundle& bundle, Gather& gather, TaskOutput& output) {
    const ForwardSchedule::Task task = schedule_.task(index, bundle);
    bundle.place(pipeline_plan_, task.tile);
    gather.select(bundle);
    const Background* background = backgrounds_.empty() ? nullptr : &backgrounds_[task.group];
    Scratch scratch;
    RowPipeline pipeline(pipeline_plan_, bundle, gather,
                         {packed_[task.group], threads_.interrupt, Winograd, background}, nullptr, scratch);
    const Box tile = bundle.tiles.back().valid;
    const int registers = registers_of(plan_.heads), step = pipeline_plan_.heads;
    for (int i = 0; i < registers; ++i) output.maxima[i].start(tile);
    Vec least = splat(kInfinity);
    for (int y = tile.rows.begin; y < tile.rows.end; ++y) {
      const Vec* scores = pipeline.scores(y);
      for (int i = 0; i < registers; ++i)
        output.maxima[i].update<Winograd>(scores + i * kPerRegister, step, y, tile.cols);
      if (Winograd) least = smaller(MagnitudeHead::least(scores, step, tile.cols.size()), least);
    }
    multiplications_ += pipeline.multiplications();
    output.used = bundle.used, output.group = task.group, output.tile = tile, output.least_magnitude = least;
    std::copy_n(bundle.lanes, kLanes, output.origins);
    if (!Winograd) return;
    Vec* const peaks = schedule_.bands() > 1 ? output.peaks : scratch.take<Vec>(bound_->size());
    bound_->read_peaks(pipeline, peaks);
    if (schedule_.bands() == 1) bound_->score_errors(task.group, peaks, output.errors);
  }

  // The bands of a bundle are joined first, so that their number changes nothing.
  template <bool Winograd>
  void merge(TaskOutput* outputs, int bands) {
    TaskOutput& top = outputs[0];
    for (int band = 1; Winograd && band < bands; ++band) {
      ErrorBound::raise(outputs[band].peaks, bound_->size(), top.peaks);
      top.least_magnitude = smaller(outputs[band].least_magnitude, top.least_magnitude);
    }
    if (Winograd && bands > 1) bound_->score_errors(top.group, top.peaks, top.errors);
    const int heads = plan_.heads;
    const Real tolerance = score_tolerance(plan_);
    for (int lane = 0; lane < top.used; ++lane) {
      const Lane origin = top.origins[lane];
      const Box tile = top.tile;
      const int64_t first = plan_.result(origin.image, origin.view, top.group, 0);
      const bool even = Winograd && ScoreError::is_even(lane_of(top.errors + heads, lane),
                                                        lane_of(&top.least_magnitude, lane), tolerance);
      for (int head = 0; head < heads; ++head) {
        const int i = head / kPerRegister, slot = lane + head % kPerRegister;
        const ScoreError error = Winograd ? ScoreError(lane_of(top.errors + head, lane), even) : ScoreError();
        if (bands == 1) {
          results_.add_tile<Winograd>(first + head, top.maxima[i].candidate(slot, origin, tile), error);
          continue;
        }
        Candidate candidate;
        for (const TaskOutput* band = outputs; band != outputs + bands; ++band)
          candidate.merge<Winograd>(band->maxima[i].candidate(slot, band->origins[lane], band->tile));
        results_.add_tile<Winograd>(first + head, candidate, error);
      }
    }
  }

  // Whether two receptive fields are much less than all that competes for a result.
  bool rescoring_pays() const {
    const Size field = BundleShape{1, {1, 1}, Pass::kForward}.for_each_layer(plan_, [](int, const LayerCost&) {});
    const double views = plan_.per_view ? 1 : plan_.view_count();
    return 4.0 * field.rows * field.cols < views * plan_.canvas.rows * plan_.canvas.cols;
  }

  // Scores both places of each again, directly. If the first is the lower, one between them may be the winner.
  void rescore_near_ties(std::vector<NearTie> ties) {
    if (ties.empty() || !rescoring_pays()) {
      for (const NearTie& tie : ties) results_.reject(tie.result);
      return;
    }
    const auto group_of = [&](const NearTie& tie) { return static_cast<int>(tie.result / plan_.heads % plan_.groups); };
    std::stable_sort(ties.begin(), ties.end(), [&](auto& a, auto& b) { return group_of(a) < group_of(b); });
    // Window 2i is the first of close[i], and 2i + 1 its best. A bundle's tiles are of one group.
    std::vector<Real> scores(2 * ties.size());
    std::vector<size_t> starts;
    for (size_t w = 0; w < scores.size(); ++w)
      if (!w || w - starts.back() == kLanes || group_of(ties[w / 2]) != group_of(ties[(w - 1) / 2]))
        starts.push_back(w);
    starts.push_back(scores.size());

    threads_.for_each(starts.size() - 1, [&](int64_t i) {
      Bundle bundle;
      for (size_t w = starts[i]; w < starts[i + 1]; ++w) {
        const Score& score = w % 2 ? ties[w / 2].best : ties[w / 2].first;
        bundle.add({ties[w / 2].result / plan_.results_per_image(), score.view(), score.row(), score.col()});
      }
      bundle.place(pipeline_plan_, {{0, 1}, {0, 1}});
      Scratch scratch;
      Gather gather(plan_, images_);
      gather.select(bundle);
      RowPipeline pipeline(pipeline_plan_, bundle, gather,
                           {packed_[group_of(ties[starts[i] / 2])], threads_.interrupt, false}, nullptr, scratch);
      const Vec* heads = pipeline.scores(bundle.tiles.back().valid.rows.begin);
      for (size_t w = starts[i]; w < starts[i + 1]; ++w)
        scores[w] = lane_of(heads + ties[w / 2].result % plan_.heads, static_cast<int>(w - starts[i]));
    });
    for (size_t i = 0; i < ties.size(); ++i) {
      if (scores[2 * i] >= scores[2 * i + 1])
        results_.write(ties[i].result, {scores[2 * i], ties[i].first.place});
      else
        results_.reject(ties[i].result);
    }
  }

  const Plan& plan_;
  const Arguments& arguments_;
  const ForwardSchedule& schedule_;
  const Threads threads_;
  Scratch scratch_;
  const bool interleaves_;  // the whole blocks of kLanes images
  const Images images_;
  const WinogradLayers winograd_;
  const std::optional<MagnitudeHead> extended_;  // if any layer is chosen
  const Plan& pipeline_plan_;                    // with that head
  const PackedWeights packed_;
  ArgmaxResults results_;
  std::optional<ErrorBound> bound_;
  std::vector<Background> backgrounds_;  // per group, or none
  std::atomic<int64_t> multiplications_{0};
};

}  // namespace rotsym::ROTSYM_TARGET
