// Chooses the activations that a forward pass saves for a dense backward pass: the layers that take longer to compute
// than to store and load, in as many tasks as the memory holds. Both passes then follow one schedule.
//
// Each pass derives all of this anew from the shapes and the size of the memory, and never from the threads.
#pragma once

#include <optional>
#include <vector>

#include "cpu/planner/algorithm.h"
#include "cpu/planner/forward_schedule.h"
#include "cpu/runtime/saved_maps.h"

namespace rotsym::ROTSYM_TARGET {

class Saving {
 public:
  Saving(const Plan& plan, int64_t batch, Activations memory)
      : plan_(plan),
        batch_(batch),
        memory_(static_cast<char*>(memory.data)),
        schedule_(plan, batch, kNominalThreads, Pass::kBackward),
        layers_(plan.depth()) {
    choose_layers();
    Bundle bundle;
    for (int64_t index = 0; depth_ > 0 && index < schedule_.tasks(); ++index) {
      const Box tile = schedule_.task(index, bundle).tile;
      bundle.place(plan, tile);
      const int64_t end = bytes() + SavedMaps(plan, bundle, layers_, nullptr).bytes();
      if (end > memory.bytes) break;
      offsets_.push_back(end);
    }
  }

  const ForwardSchedule& schedule() const { return schedule_; }
  int64_t bytes() const { return offsets_.back(); }
  // How many layers lead up to the last one that is saved.
  int depth() const { return depth_; }

  // The forward pass computes these layers directly, for the reason that backprop.h gives.
  int direct_depth() const { return std::min(plan_.max_pooled_depth(), depth_); }

  // Whether a backward pass with these layers guards all the rounding that is in the saved maps.
  bool is_guarded_by(const WinogradLayers& backward) const {
    const WinogradLayers forward(plan_, schedule_.typical(), {direct_depth(), plan_.depth()});
    for (int l = 0; l < depth_; ++l)
      if (forward[l] && !backward[l]) return false;
    return true;
  }

  // Of one of the schedule's tasks, whose `bundle` is placed. Empty if the memory ends before it.
  std::optional<SavedMaps> maps(int64_t task, const Bundle& bundle) const {
    if (task >= saved_tasks()) return std::nullopt;
    return SavedMaps(plan_, bundle, layers_, memory_ + offsets_[task]);
  }

  // The cost of the backward pass, in the unit of BackwardTiling::cost().
  double backward_cost() const { return schedule_.cost() - saved_bundles() * recomputation_ / kBackwardConvolutions; }

  // Whether a step is faster for saving. `sparse_cost` is that of a backward pass by winner.
  bool pays(double sparse_cost) const {
    constexpr double kLeastGain = 0.1;  // of a forward pass
    if (cpu_overrides.saves != Saves::kCheapest) return cpu_overrides.saves == Saves::kAlways;
    BundleShape shape = schedule_.typical();
    shape.pass = Pass::kForward;
    // The forward pass gives up the background, and some of Winograd's method.
    double each = shape.cost_of_one(plan_);
    shape.for_each_layer(plan_, [&](int l, const LayerCost& cost) {
      if (l < direct_depth()) each += cost.winograd_saving(shape.count);
    });
    const double usual = ForwardSchedule(plan_, batch_, kNominalThreads).cost();
    const double loss = schedule_.cost() / schedule_.typical().cost_of_one(plan_) * each - usual;
    const double gain = kBackwardConvolutions * (std::min(schedule_.cost(), sparse_cost) - backward_cost());
    return gain - loss - saved_bundles() * traffic_ > kLeastGain * usual;
  }

 private:
  int64_t saved_tasks() const { return static_cast<int64_t>(offsets_.size()) - 1; }
  double saved_bundles() const { return static_cast<double>(saved_tasks()) / schedule_.bands(); }

  // Whether the backward pass will have no use for the last map.
  bool skips_last_layer() const {
    const Layer& last = plan_.layers.back();
    if (last.slope == 1 && last.pool != Pool::kMax) return true;
    if (plan_.output == Output::kMaps || cpu_overrides.saves == Saves::kAlways) return false;
    const BundleShape shape = schedule_.typical();
    const double winners = static_cast<double>(plan_.results_per_image() * batch_ * schedule_.bands()) /
                           static_cast<double>(schedule_.tasks());
    double saved = shape.saved_at_winners(plan_, winners);
    if (plan_.heads == last.outputs) saved = std::max(saved, shape.saved_by_selection(plan_, winners));
    return saved > shape.last_layer_cost(plan_) / kBackwardConvolutions;
  }

  void choose_layers() {
    constexpr double kPerByte = 0.4;  // to store it and load it again, in multiply-adds
    const int eligible = plan_.depth() - skips_last_layer();
    BundleShape shape = schedule_.typical();
    shape.pass = Pass::kForward;
    Size out = shape.tile;
    shape.for_each_layer(plan_, [&](int l, const LayerCost& cost) {
      const Layer& layer = plan_.layers[l];
      const double traffic = kPerByte * out.rows * out.cols * layer.outputs * kBytes;
      const double time =
          cost.by(l < plan_.max_pooled_depth() ? Algorithm::kDirect : Algorithm::kCheapest, shape.count);
      out = shape.input_tile(plan_, l, out);
      // Average pooling's gradient needs the unpooled activations, which are four times as many.
      if (l >= eligible || layer.pool == Pool::kAverage) return;
      if (time < traffic && cpu_overrides.saves != Saves::kAlways) return;
      layers_[l] = true;
      depth_ = std::max(depth_, l + 1);
      recomputation_ += time;
      traffic_ += traffic;
    });
  }

  const Plan& plan_;
  const int64_t batch_;
  char* const memory_;
  const ForwardSchedule schedule_;
  std::vector<char> layers_;  // a flag for each that is saved
  int depth_ = 0;
  double recomputation_ = 0, traffic_ = 0;  // of those layers, in one bundle
  std::vector<int64_t> offsets_{0};         // in the memory, of each saved task and of their end
};

}  // namespace rotsym::ROTSYM_TARGET
