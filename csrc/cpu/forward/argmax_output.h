// The output of the forward pass that keeps each head's maximum and its position.
#pragma once

#include <algorithm>
#include <new>
#include <vector>

#include "cpu/forward/argmax_results.h"
#include "cpu/forward/forward.h"
#include "cpu/kernels.h"

namespace rotsym::ROTSYM_TARGET {

// The consumer of one task's scores. It lives in Scratch, and outlives the task until its wave is merged.
template <bool Winograd>
struct ArgmaxConsumer {
  const Forward& forward;
  const int registers;          // of heads
  RunningArgmax* const maxima;  // per register
  Vec* const errors;            // with Winograd: the bound of each head of the pipeline's plan
  Vec* const peaks;             // with Winograd and several bands, which merge these before they have `errors`
  Lane origins[kLanes];
  int used, group;
  Box tile;
  Vec least_magnitude;  // the MagnitudeHead's lowest score

  ArgmaxConsumer(const Forward& forward, int registers, RunningArgmax* maxima, Vec* errors, Vec* peaks)
      : forward(forward), registers(registers), maxima(maxima), errors(errors), peaks(peaks) {}

  void begin(const Bundle& bundle, int task_group) {
    std::copy_n(bundle.lanes, kLanes, origins);
    used = bundle.used;
    group = task_group;
    tile = bundle.tiles.back().valid;
    least_magnitude = splat(kInfinity);
    for (int i = 0; i < registers; ++i) maxima[i].start(tile);
  }

  void consume(int y, const Vec* scores) {
    const int step = forward.pipeline_plan().heads;
    for (int i = 0; i < registers; ++i) maxima[i].update<Winograd>(scores + i * kPerRegister, step, y, tile.cols);
    if (Winograd) least_magnitude = smaller(MagnitudeHead::least(scores, step, tile.cols.size()), least_magnitude);
  }

  void end(const RowPipeline& pipeline) {
    if (!Winograd) return;
    const ErrorBound& bound = *forward.bound();
    if (forward.schedule().bands() > 1) return bound.read_peaks(pipeline, peaks);
    Scratch scratch;
    Vec* const own_peaks = scratch.take<Vec>(bound.size());
    bound.read_peaks(pipeline, own_peaks);
    bound.score_errors(group, own_peaks, errors);
  }
};

class ArgmaxOutput {
 public:
  ArgmaxOutput(const Plan& plan, const Arguments& arguments, const ForwardSchedule& schedule, const Saving* saving,
               const Threads& threads, bool winograd)
      : plan_(plan),
        forward_(plan, arguments, schedule, saving, threads, winograd, rescoring_pays()),
        results_(plan, arguments, forward_.bound() != nullptr, schedule.one_tile()) {}

  ForwardReport run() {
    if (forward_.bound()) {
      run_waves<true>();
      rescore_near_ties(results_.near_ties());
    } else {
      run_waves<false>();
    }
    return {forward_.multiplications(), results_.inexact_rows()};
  }

 private:
  // Tasks run in waves, which bounds the memory for their consumers. Each wave is merged serially, in task order.
  template <bool Winograd>
  void run_waves() {
    const int64_t tasks = forward_.schedule().tasks();
    const int registers = registers_of(plan_.heads), bands = forward_.schedule().bands();
    const int per_thread = std::max(1024 / registers, 16);
    const int64_t wave = std::min<int64_t>(tasks, ceil_div(per_thread * forward_.threads().count, bands) * bands);
    const ptrdiff_t heads = Winograd ? forward_.pipeline_plan().heads : 0;
    const ptrdiff_t peaks = Winograd && bands > 1 ? forward_.bound()->size() : 0;
    Scratch scratch;
    auto* const consumers = scratch.take<ArgmaxConsumer<Winograd>>(wave);
    RunningArgmax* const maxima = scratch.take<RunningArgmax>(wave * registers);
    Vec* const bounds = scratch.take<Vec>(wave * (heads + peaks));
    for (int64_t i = 0; i < wave; ++i) {
      Vec* const errors = bounds + i * (heads + peaks);
      new (consumers + i) ArgmaxConsumer<Winograd>(forward_, registers, maxima + i * registers, errors, errors + heads);
    }
    for (int64_t first = 0; first < tasks; first += wave) {
      const int64_t count = std::min(wave, tasks - first);
      forward_.for_each_task(first, count, [&](int64_t i, const Forward::PlacedTask& task) {
        consumers[i].begin(task.bundle, task.group);
        forward_.with_pipeline(task, Winograd, nullptr, [&](RowPipeline& pipeline) {
          pipeline.for_each_score_row([&](int y, const Vec* scores) { consumers[i].consume(y, scores); });
          consumers[i].end(pipeline);
        });
      });
      for (int64_t i = 0; i < count; i += bands) merge(consumers + i, bands);
    }
    results_.finish<Winograd>();
  }

  // Merges the bands of one bundle into the results. They are joined first, so that their number changes nothing.
  template <bool Winograd>
  void merge(ArgmaxConsumer<Winograd>* consumers, int bands) {
    ArgmaxConsumer<Winograd>& top = consumers[0];
    for (int band = 1; Winograd && band < bands; ++band) {
      ErrorBound::raise(consumers[band].peaks, forward_.bound()->size(), top.peaks);
      top.least_magnitude = smaller(consumers[band].least_magnitude, top.least_magnitude);
    }
    if (Winograd && bands > 1) forward_.bound()->score_errors(top.group, top.peaks, top.errors);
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
        for (const auto* band = consumers; band != consumers + bands; ++band)
          candidate.merge<Winograd>(band->maxima[i].candidate(slot, band->origins[lane], band->tile));
        results_.add_tile<Winograd>(first + head, candidate, error);
      }
    }
  }

  // Whether two receptive fields are much smaller than the area that competes for a result.
  bool rescoring_pays() const {
    const Size field = receptive_field(plan_);
    const double views = plan_.per_view ? 1 : plan_.view_count();
    return 4.0 * field.rows * field.cols < views * plan_.canvas.rows * plan_.canvas.cols;
  }

  // Scores both ends of each plateau by direct convolution. If the first is the lower, any position between them may
  // be the argmax, so the result is rejected.
  void rescore_near_ties(std::vector<NearTie> ties) {
    if (ties.empty() || !rescoring_pays()) {
      for (const NearTie& tie : ties) results_.reject(tie.result);
      return;
    }
    const Results numbering = plan_.results();
    const auto group_of = [&](const NearTie& tie) { return numbering.group_of(tie.result); };
    std::stable_sort(ties.begin(), ties.end(), [&](auto& a, auto& b) { return group_of(a) < group_of(b); });

    // 1. Score 2i is that of ties[i].first, and 2i + 1 that of ties[i].best. A bundle's scores are of one group.
    std::vector<Real> scores(2 * ties.size());
    std::vector<size_t> starts;
    for (size_t s = 0; s < scores.size(); ++s)
      if (!s || s - starts.back() == kLanes || group_of(ties[s / 2]) != group_of(ties[(s - 1) / 2]))
        starts.push_back(s);
    starts.push_back(scores.size());

    // 2. The scores.
    forward_.threads().for_each(starts.size() - 1, [&](int64_t i) {
      Bundle bundle;
      for (size_t s = starts[i]; s < starts[i + 1]; ++s) {
        const Score& score = s % 2 ? ties[s / 2].best : ties[s / 2].first;
        bundle.add({numbering.image_of(ties[s / 2].result), score.view(), score.row(), score.col()});
      }
      forward_.score_directly(bundle, group_of(ties[starts[i] / 2]), [&](const Vec* heads) {
        for (size_t s = starts[i]; s < starts[i + 1]; ++s)
          scores[s] = lane_of(heads + numbering.head_of(ties[s / 2].result), static_cast<int>(s - starts[i]));
      });
    });

    // 3. The verdicts.
    for (size_t i = 0; i < ties.size(); ++i) {
      if (scores[2 * i] >= scores[2 * i + 1])
        results_.write(ties[i].result, {scores[2 * i], ties[i].first.position});
      else
        results_.reject(ties[i].result);
    }
  }

  const Plan& plan_;
  Forward forward_;
  ArgmaxResults results_;
};

}  // namespace rotsym::ROTSYM_TARGET
