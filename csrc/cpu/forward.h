// The forward pass: choose each layer's method, scan all bundles, and settle the winners.
#pragma once

#include <vector>

#include "cpu/leaders.h"
#include "cpu/method.h"
#include "cpu/packed.h"
#include "cpu/scan.h"
#include "cpu/schedule.h"

namespace rotsym::ROTSYM_TARGET {

class Forward {
 public:
  Forward(const Plan& plan, const Arguments& arguments, const Schedule& schedule, const Threads& threads)
      : plan_(plan),
        arguments_(arguments),
        schedule_(schedule),
        threads_(threads.worth(schedule.cost())),
        interleaves_(arguments.batch >= kLanes && Gather::can_interleave(plan.canvas)),
        images_(prepare_images()),
        chosen_(winograd_layers(plan, arguments, threads_, schedule.typical(), [](int) { return true; })),
        packed_(plan, arguments.inputs, threads_, [&](int l) { return Forms::Wanted{true, chosen_[l] != 0, false}; }) {}

  int64_t run() {
    if (background_pays()) {
      backgrounds_.resize(plan_.groups);
      threads_.for_each(plan_.groups, [&](int64_t g) { backgrounds_[g] = background(static_cast<int>(g)); });
    }
    const bool noisy = std::count(chosen_.begin(), chosen_.end(), 1) > 0;
    if (noisy) least_noise_ = noise_at_zero(), scan<true>();
    // Only direct convolution keeps NaN and infinity to their receptive fields.
    const auto finite = [](const Standing& s) { return std::isfinite(s.best.value + s.scale); };
    if (noisy && std::all_of(standings_.begin(), standings_.end(), finite))
      settle_close_calls();
    else
      scan<false>();

    int64_t* index = arguments_.indices;
    Real* value = static_cast<Real*>(arguments_.values);
    for (const Standing& standing : standings_) {
      *value++ = standing.best.value;
      for (const int coordinate : {standing.best.view(), standing.best.row(), standing.best.col()})
        *index++ = coordinate;
    }
    return multiplications_;
  }

 private:
  // The rounding that can get through ReLUs at zero, which a head's own scores give no measure of.
  Real noise_at_zero() const {
    for (int l = 0; l < plan_.depth(); ++l)
      if (chosen_[l] && has_round_bias(plan_, arguments_.inputs, l))
        return static_cast<Real>(kWinogradNoise / 8 * open_magnitude(plan_, arguments_));
    return 0;
  }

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
    const Plan small = Background::small_plan(plan_);
    Bundle bundle;
    bundle.add({});
    bundle.place(small, {small.scored_rows(), small.scored_cols()});
    Scratch scratch;
    Gather gather(small, images_);
    gather.select(bundle);
    const std::vector<Kept> all(bundle.stages.size(), {INT32_MAX, 0});
    Scan scan(small, bundle, gather, {packed_[group], false}, all.data(), scratch);
    for (int l = plan_.depth() + 1; l >= 0; --l) scan.advance(l, bundle.stages[l].valid.rows.end);
    return Background(plan_, bundle, [&](int l) { return scan.pixels(l); });
  }

  template <bool Noisy>
  void scan() {
    standings_.assign(arguments_.batch * plan_.results_per_image(), {});
    // Tasks run in waves, which bounds the memory for their results, and are merged in a fixed order.
    struct Outcome {
      Lane origins[kLanes];
      int used, group;
    };
    const int registers = registers_of(plan_.heads);
    const int64_t wave = std::min<int64_t>(schedule_.tasks(), std::max(1024 / registers, 16) * threads_.count);
    Scratch scratch;
    Outcome* outcomes = scratch.take<Outcome>(wave);
    Leaders* all_leaders = scratch.take<Leaders>(wave * registers);
    for (int64_t first = 0; first < schedule_.tasks(); first += wave) {
      const int64_t count = std::min(wave, schedule_.tasks() - first);
      threads_.run(count, [&](Queue& queue) {
        Scratch interleaved;
        Gather gather(plan_, images_);
        if (interleaves_) gather.reserve(interleaved);
        Bundle bundle;
        for (int64_t i; queue.next(i);) {
          const Schedule::Task task = schedule_.task(first + i, bundle);
          bundle.place(plan_, task.block);
          gather.select(bundle);
          const Background* background = backgrounds_.empty() ? nullptr : &backgrounds_[task.group];
          Scratch rows;
          Scan scan(plan_, bundle, gather, {packed_[task.group], Noisy, background}, nullptr, rows);
          find_leaders<Noisy>(scan, bundle.stages.back().valid, all_leaders + i * registers);
          multiplications_ += scan.multiplications();
          outcomes[i].used = bundle.used, outcomes[i].group = task.group;
          std::copy_n(bundle.lanes, kLanes, outcomes[i].origins);
        }
      });
      for (int64_t i = 0; i < count; ++i)
        for (int lane = 0; lane < outcomes[i].used; ++lane) {
          const Lane& origin = outcomes[i].origins[lane];
          Standing* standings = &standings_[plan_.result(origin.image, origin.view, outcomes[i].group, 0)];
          for (int head = 0; head < plan_.heads; ++head) {
            const Leaders& leaders = all_leaders[i * registers + head / kPerRegister];
            standings[head].merge(leaders.standing(lane + head % kPerRegister, origin), least_noise_);
          }
        }
    }
  }

  template <bool Noisy>
  void find_leaders(Scan& scan, Box block, Leaders* leaders) const {
    const int heads = plan_.heads, registers = registers_of(heads);
    for (int i = 0; i < registers; ++i) leaders[i].start(block);
    for (int y = block.rows.begin; y < block.rows.end; ++y) {
      const Vec* scores = scan.scores(y);
      for (int i = 0; i < registers; ++i)
        leaders[i].update<Noisy>(scores + i * kPerRegister, heads, y, block.cols, least_noise_);
    }
  }

  // Scores each leader and its earlier rival again, directly.
  void settle_close_calls() {
    std::vector<int64_t> close;  // results
    for (size_t result = 0; result < standings_.size(); ++result)
      if (standings_[result].rival.place != standings_[result].best.place) close.push_back(result);
    const auto group_of = [&](int64_t result) { return static_cast<int>(result / plan_.heads % plan_.groups); };
    std::stable_sort(close.begin(), close.end(), [&](int64_t a, int64_t b) { return group_of(a) < group_of(b); });
    // Window 2i is the rival of close[i], and 2i + 1 its leader. A bundle's windows are of one group.
    std::vector<Real> scores(2 * close.size());
    std::vector<size_t> starts;
    for (size_t w = 0; w < scores.size(); ++w)
      if (!w || w - starts.back() == kLanes || group_of(close[w / 2]) != group_of(close[(w - 1) / 2]))
        starts.push_back(w);
    starts.push_back(scores.size());

    threads_.for_each(starts.size() - 1, [&](int64_t i) {
      Bundle bundle;
      for (size_t w = starts[i]; w < starts[i + 1]; ++w) {
        const Score& score = w % 2 ? standings_[close[w / 2]].best : standings_[close[w / 2]].rival;
        bundle.add({close[w / 2] / plan_.results_per_image(), score.view(), score.row(), score.col()});
      }
      bundle.place(plan_, {{0, 1}, {0, 1}});
      Scratch scratch;
      Gather gather(plan_, images_);
      gather.select(bundle);
      Scan scan(plan_, bundle, gather, {packed_[group_of(close[starts[i] / 2])], false}, nullptr, scratch);
      const Vec* heads = scan.scores(bundle.stages.back().valid.rows.begin);
      for (size_t w = starts[i]; w < starts[i + 1]; ++w)
        scores[w] = lane_of(heads + close[w / 2] % plan_.heads, static_cast<int>(w - starts[i]));
    });
    for (size_t i = 0; i < close.size(); ++i)
      if (scores[2 * i] >= scores[2 * i + 1]) standings_[close[i]].best.place = standings_[close[i]].rival.place;
  }

  const Plan& plan_;
  const Arguments& arguments_;
  const Schedule& schedule_;
  const Threads threads_;
  Scratch scratch_;
  const bool interleaves_;  // the whole blocks of kLanes images
  const Images images_;
  const std::vector<char> chosen_;  // the layers that run by Winograd's method
  const Packed packed_;
  std::vector<Background> backgrounds_;  // per group, or none
  std::vector<Standing> standings_;      // as `values`
  Real least_noise_ = 0;
  std::atomic<int64_t> multiplications_{0};
};

}  // namespace rotsym::ROTSYM_TARGET
