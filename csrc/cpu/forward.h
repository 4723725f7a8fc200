// The forward pass: choose each layer's method, scan all bundles, and settle the winners.
#pragma once

#include <optional>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/method.h"
#include "cpu/packed.h"
#include "cpu/results.h"
#include "cpu/scan.h"
#include "cpu/schedule.h"
#include "cpu/winograd_guards.h"

namespace rotsym::ROTSYM_TARGET {

class Forward {
 public:
  Forward(const Plan& plan, const Arguments& arguments, const Schedule& schedule, const Threads& threads, bool winograd)
      : plan_(plan),
        arguments_(arguments),
        schedule_(schedule),
        threads_(threads.worth(schedule.cost())),
        interleaves_(arguments.batch >= kLanes && Gather::can_interleave(plan.canvas)),
        images_(prepare_images()),
        chosen_(plan, schedule.typical(), winograd ? plan.depth() : 0),
        extended_(chosen_.any ? std::make_optional<MagnitudeHead>(plan, arguments.inputs) : std::nullopt),
        scanned_(extended_ ? extended_->plan : plan),
        packed_(scanned_, extended_ ? extended_->inputs : arguments.inputs, threads_,
                [&, both = background_pays() || rescoring_pays()](int l) {
                  return Forms::Wanted{both || !chosen_[l], chosen_[l], false, chosen_.any};
                }),
        results_(plan, arguments, chosen_.any, schedule.one_window()) {}

  ForwardReport run() {
    if (background_pays()) {
      backgrounds_.resize(plan_.groups);
      threads_.for_each(plan_.groups, [&](int64_t g) { backgrounds_[g] = background(static_cast<int>(g)); });
    }
    if (chosen_.any) {
      bound_.emplace(scanned_, packed_);
      scan<true>();
      rescore_near_ties(results_.near_ties());
    } else {
      scan<false>();
    }
    return {multiplications_, results_.inexact_rows()};
  }

 private:
  // What one task leaves.
  struct Outcome {
    Lane origins[kLanes];
    int used, group;
    Box block;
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
    const Plan small = Background::small_plan(scanned_);
    Bundle bundle;
    bundle.add({});
    bundle.place(small, {small.scored_rows(), small.scored_cols()});
    Scratch scratch;
    Gather gather(small, images_);
    gather.select(bundle);
    const std::vector<Kept> all(bundle.stages.size(), {INT32_MAX, 0});
    Scan scan(small, bundle, gather, {packed_[group], threads_.interrupt, false}, all.data(), scratch);
    for (int l = plan_.depth() + 1; l >= 0; --l) scan.advance(l, bundle.stages[l].valid.rows.end);
    return Background(scanned_, bundle, [&](int l) { return scan.pixels(l); });
  }

  // Tasks run in waves, which bounds the memory for their outcomes, and are merged in a fixed order.
  template <bool Winograd>
  void scan() {
    const int registers = registers_of(plan_.heads), bands = schedule_.bands();
    const int64_t wave =
        std::min<int64_t>(schedule_.tasks(), ceil_div(std::max(1024 / registers, 16) * threads_.count, bands) * bands);
    const ptrdiff_t heads = Winograd ? scanned_.heads : 0, peaks = Winograd && bands > 1 ? bound_->size() : 0;
    Scratch scratch;
    Outcome* const outcomes = scratch.take<Outcome>(wave);
    RunningArgmax* const maxima = scratch.take<RunningArgmax>(wave * registers);
    Vec* const bounds = scratch.take<Vec>(wave * (heads + peaks));
    for (int64_t i = 0; i < wave; ++i) {
      outcomes[i].maxima = maxima + i * registers;
      outcomes[i].errors = bounds + i * (heads + peaks), outcomes[i].peaks = outcomes[i].errors + heads;
    }
    for (int64_t first = 0; first < schedule_.tasks(); first += wave) {
      const int64_t count = std::min(wave, schedule_.tasks() - first);
      threads_.run(count, [&](Queue& queue) {
        Scratch interleaved;
        Gather gather(plan_, images_);
        if (interleaves_) gather.reserve(interleaved);
        Bundle bundle;
        for (int64_t i; queue.next(i);) run_task<Winograd>(first + i, bundle, gather, outcomes[i]);
      });
      for (int64_t i = 0; i < count; i += bands) merge<Winograd>(outcomes + i, bands);
    }
    results_.finish<Winograd>();
  }

  template <bool Winograd>
  void run_task(int64_t index, Bundle& bundle, Gather& gather, Outcome& outcome) {
    const Schedule::Task task = schedule_.task(index, bundle);
    bundle.place(scanned_, task.block);
    gather.select(bundle);
    const Background* background = backgrounds_.empty() ? nullptr : &backgrounds_[task.group];
    Scratch scratch;
    Scan scan(scanned_, bundle, gather, {packed_[task.group], threads_.interrupt, Winograd, background}, nullptr,
              scratch);
    const Box block = bundle.stages.back().valid;
    const int registers = registers_of(plan_.heads), step = scanned_.heads;
    for (int i = 0; i < registers; ++i) outcome.maxima[i].start(block);
    Vec least = splat(kInfinity);
    for (int y = block.rows.begin; y < block.rows.end; ++y) {
      const Vec* scores = scan.scores(y);
      for (int i = 0; i < registers; ++i)
        outcome.maxima[i].update<Winograd>(scores + i * kPerRegister, step, y, block.cols);
      if (Winograd) least = smaller(MagnitudeHead::least(scores, step, block.cols.size()), least);
    }
    multiplications_ += scan.multiplications();
    outcome.used = bundle.used, outcome.group = task.group, outcome.block = block, outcome.least_magnitude = least;
    std::copy_n(bundle.lanes, kLanes, outcome.origins);
    if (!Winograd) return;
    Vec* const peaks = schedule_.bands() > 1 ? outcome.peaks : scratch.take<Vec>(bound_->size());
    bound_->read_peaks(scan, peaks);
    if (schedule_.bands() == 1) bound_->score_errors(task.group, peaks, outcome.errors);
  }

  // The bands of a bundle are joined first, so that their number changes nothing.
  template <bool Winograd>
  void merge(Outcome* outcomes, int bands) {
    Outcome& top = outcomes[0];
    for (int band = 1; Winograd && band < bands; ++band) {
      ErrorBound::raise(outcomes[band].peaks, bound_->size(), top.peaks);
      top.least_magnitude = smaller(outcomes[band].least_magnitude, top.least_magnitude);
    }
    if (Winograd && bands > 1) bound_->score_errors(top.group, top.peaks, top.errors);
    const int heads = plan_.heads;
    const Real tolerance = score_tolerance(plan_);
    for (int lane = 0; lane < top.used; ++lane) {
      const Lane origin = top.origins[lane];
      const Box block = top.block;
      const int64_t first = plan_.result(origin.image, origin.view, top.group, 0);
      const bool even = Winograd && ScoreError::is_even(lane_of(top.errors + heads, lane),
                                                        lane_of(&top.least_magnitude, lane), tolerance);
      for (int head = 0; head < heads; ++head) {
        const int i = head / kPerRegister, slot = lane + head % kPerRegister;
        const ScoreError error = Winograd ? ScoreError(lane_of(top.errors + head, lane), even) : ScoreError();
        if (bands == 1) {
          results_.add_window<Winograd>(first + head, top.maxima[i].candidate(slot, origin, block), error);
          continue;
        }
        Candidate window;
        for (const Outcome* band = outcomes; band != outcomes + bands; ++band)
          window.merge<Winograd>(band->maxima[i].candidate(slot, band->origins[lane], band->block));
        results_.add_window<Winograd>(first + head, window, error);
      }
    }
  }

  // Whether two receptive fields are much less than all that competes for a result.
  bool rescoring_pays() const {
    const Size field = Bundles{1, {1, 1}, Pass::kForward}.for_each_layer(plan_, [](int, const LayerCost&) {});
    const double views = plan_.per_view ? 1 : plan_.view_count();
    return 4.0 * field.rows * field.cols < views * plan_.canvas.rows * plan_.canvas.cols;
  }

  // Scores both places of each again, directly. If the first is the lower, one between them may be the winner.
  void rescore_near_ties(std::vector<NearTie> close) {
    if (close.empty() || !rescoring_pays()) {
      for (const NearTie& tie : close) results_.reject(tie.result);
      return;
    }
    const auto group_of = [&](const NearTie& tie) { return static_cast<int>(tie.result / plan_.heads % plan_.groups); };
    std::stable_sort(close.begin(), close.end(), [&](auto& a, auto& b) { return group_of(a) < group_of(b); });
    // Window 2i is the first of close[i], and 2i + 1 its best. A bundle's windows are of one group.
    std::vector<Real> scores(2 * close.size());
    std::vector<size_t> starts;
    for (size_t w = 0; w < scores.size(); ++w)
      if (!w || w - starts.back() == kLanes || group_of(close[w / 2]) != group_of(close[(w - 1) / 2]))
        starts.push_back(w);
    starts.push_back(scores.size());

    threads_.for_each(starts.size() - 1, [&](int64_t i) {
      Bundle bundle;
      for (size_t w = starts[i]; w < starts[i + 1]; ++w) {
        const Score& score = w % 2 ? close[w / 2].best : close[w / 2].first;
        bundle.add({close[w / 2].result / plan_.results_per_image(), score.view(), score.row(), score.col()});
      }
      bundle.place(scanned_, {{0, 1}, {0, 1}});
      Scratch scratch;
      Gather gather(plan_, images_);
      gather.select(bundle);
      Scan scan(scanned_, bundle, gather, {packed_[group_of(close[starts[i] / 2])], threads_.interrupt, false}, nullptr,
                scratch);
      const Vec* heads = scan.scores(bundle.stages.back().valid.rows.begin);
      for (size_t w = starts[i]; w < starts[i + 1]; ++w)
        scores[w] = lane_of(heads + close[w / 2].result % plan_.heads, static_cast<int>(w - starts[i]));
    });
    for (size_t i = 0; i < close.size(); ++i) {
      if (scores[2 * i] >= scores[2 * i + 1])
        results_.write(close[i].result, {scores[2 * i], close[i].first.place});
      else
        results_.reject(close[i].result);
    }
  }

  const Plan& plan_;
  const Arguments& arguments_;
  const Schedule& schedule_;
  const Threads threads_;
  Scratch scratch_;
  const bool interleaves_;  // the whole blocks of kLanes images
  const Images images_;
  const WinogradLayers chosen_;
  const std::optional<MagnitudeHead> extended_;  // if any layer is chosen
  const Plan& scanned_;                          // with that head
  const Packed packed_;
  Results results_;
  std::optional<ErrorBound> bound_;
  std::vector<Background> backgrounds_;  // per group, or none
  std::atomic<int64_t> multiplications_{0};
};

}  // namespace rotsym::ROTSYM_TARGET
