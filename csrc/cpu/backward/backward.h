// The backward pass. Each bundle sums its parameter gradients in a buffer of its own, and those are added up in bundle
// order, so the result does not depend on the threads.
#pragma once

#include <vector>

#include "cpu/backward/backprop.h"
#include "cpu/conv/packed_weights.h"
#include "cpu/planner/algorithm.h"
#include "cpu/sampling/scatter.h"

namespace rotsym::ROTSYM_TARGET {

// `Source` is a gradient source (backprop.h). It names the `Tiling` that places its bundles, and the `OutputGradient`
// that the tiling hands it for each.
template <class Source>
class Backward {
 public:
  using Tiling = typename Source::Tiling;

  Backward(const Plan& plan, const Arguments& arguments, const Tiling& tiling, const Threads& threads, bool winograd)
      : plan_(plan),
        arguments_(arguments),
        grads_(arguments.grads),
        tiling_(tiling),
        threads_(threads.worth(kBackwardConvolutions * tiling.cost())),
        lowest_(lowest_map()),
        winograd_(plan, tiling.typical(), {0, winograd ? plan.depth() - tiling.sparse() : 0}),
        saving_(tiling.saving() && tiling.saving()->is_guarded_by(winograd_) ? tiling.saving() : nullptr),
        packed_(plan, arguments.inputs, threads_,
                [&](int l) {
                  const bool direct = l < plan.depth() ? !winograd_[l] : plan.output == Output::kMaps;
                  return PackedLayer::Formats{direct, winograd_[l], l >= lowest_, winograd_.any,
                                              winograd_.pairs_rows(l)};
                }),
        bound_(plan, packed_) {
    for (int l = 0; l < plan.depth(); ++l) {
      ptrdiff_t weights = 0;
      if (grads_.weights[l])
        weights = winograd_[l] ? packed_[0][l].winograd_backward->wgrad_size() : plan.layers[l].weights();
      offsets_.push_back(offsets_.back() + plan.layers[l].outputs + weights);
    }
    offsets_.push_back(offsets_.back() + (grads_.readout ? plan.readout().weights() : 0));
    if (tiling.selects_channels()) list_last_kernels();
  }

  // Returns false if Winograd's method was not exact enough, in which case the gradients are unfinished.
  bool run() {
    // 1. Buffers.
    const ptrdiff_t size = offsets_.back();
    Scratch shared;
    Real* totals = shared.take<Real>(plan_.groups * size + Matrices::kSlack);
    std::fill_n(totals, plan_.groups * size + Matrices::kSlack, Real{0});
    Real* grad_images = static_cast<Real*>(grads_.images);
    if (grad_images) clear(grad_images, arguments_.batch * plan_.canvas.channels * plan_.canvas.plane());
    const BundleShape& typical = tiling_.typical();
    const bool interleaves = typical.interleaved && Gather::can_interleave(plan_.canvas);
    const Size canvas = typical.canvas_tile(plan_);
    const double pixels = interleaves ? 0 : static_cast<double>(tiling_.count()) * canvas.rows * canvas.cols;
    const Images images(plan_, arguments_, 0, pixels, threads_, shared);
    const int layers = plan_.depth() + 1;
    std::vector<GradientError> errors(winograd_.any ? static_cast<size_t>(plan_.groups) * layers : 0);
    std::atomic<bool> exact{true};

    // 2. The bundles.
    threads_.run(tiling_.bundles(), [&](TaskQueue& queue) {
      Scratch own;
      Real* sums = own.take<Real>(size + kWidth);
      Gather gather(plan_, images);
      if (interleaves) gather.reserve(own);
      Bundle bundle;
      typename Source::OutputGradient output_gradient;
      for (int64_t index; queue.next(index);) {
        std::fill_n(sums, size, Real{0});
        const int group = tiling_.place(index, bundle, output_gradient);
        gather.select(bundle);
        const BackwardLayers group_layers = network(group, sums);
        Scratch scratch;
        std::optional<ReluGuard> guard;
        if (winograd_.any) guard.emplace(plan_, bound_, packed_[group], group, scratch);
        Source source(plan_, tiling_, bundle, group_layers, output_gradient, scratch);
        const std::optional<SavedMaps> saved = saving_ ? saving_->maps(tiling_.task(index), bundle) : std::nullopt;
        Backprop<Source> backprop(plan_, bundle, gather, group_layers, source, lowest_, guard ? &*guard : nullptr,
                                  saved ? &*saved : nullptr, scratch);
        const RowBuffer grad = backprop.run();
        if (guard && !guard->passes(bundle.used)) {
          exact = false;
          return queue.close();
        }
        std::vector<GradientError> added;
        if (guard) added = bundle_errors(group, bundle.used, backprop, *guard);
        std::optional<Scatter> scatter;
        if (grad_images) scatter.emplace(plan_, bundle, grad, scratch);
        queue.in_order(index, [&] {
          add_scaled(1, sums, size, totals + group * size);
          for (size_t l = 0; l < added.size(); ++l) errors[group * layers + l].merge(added[l]);
          if (scatter) scatter->add_to(grad_images);
        });
      }
    });
    if (!exact) return false;

    // 3. The gradient tensors, and the tests of their norms.
    threads_.worth(static_cast<double>(plan_.groups) * size).for_each(int64_t{plan_.groups} * layers, [&](int64_t i) {
      const int group = static_cast<int>(i % plan_.groups), l = static_cast<int>(i / plan_.groups);
      write(group, l, totals + group * size);
      if (winograd_.any && !errors[group * layers + l].passes(LayerTensors(plan_, grads_, group, l))) exact = false;
    });
    return exact;
  }

 private:
  void clear(Real* values, int64_t size) const {
    constexpr int64_t kPiece = 1 << 18;
    threads_.for_each(ceil_div(size, kPiece), [&](int64_t i) {
      std::fill(values + i * kPiece, values + std::min(size, (i + 1) * kPiece), Real{0});
    });
  }

  void list_last_kernels() {
    for (int group = 0; group < plan_.groups; ++group) {
      Scratch scratch;
      const Matrices hwio = LayerTensors(plan_, arguments_.inputs, group, plan_.depth() - 1).to_hwio(scratch);
      const Matrices ohwi = Matrices(1, hwio.count * hwio.rows, hwio.cols, hwio.data).transposed(scratch, 0, 1);
      last_kernels_.insert(last_kernels_.end(), ohwi.data, ohwi.data + ohwi.size());
    }
    last_kernels_.resize(last_kernels_.size() + kWidth);
  }

  // The first map whose gradient is needed; frozen layers before it cost nothing.
  int lowest_map() const {
    if (grads_.images) return 0;
    for (int l = 0; l < plan_.depth(); ++l)
      if (grads_.weights[l] || grads_.biases[l]) return l + 1;
    return plan_.depth() + 1;
  }

  // What one bundle adds to the error bound of each layer's gradients, the readout's last.
  std::vector<GradientError> bundle_errors(int group, int lanes, const Backprop<Source>& backprop,
                                           const ReluGuard& maps) const {
    std::vector<GradientError> errors(plan_.depth() + 1);
    std::vector<double> output = backprop.squares(plan_.depth() + 1);
    for (int l = plan_.depth(); l >= 0 && !output.empty(); --l) {
      std::vector<double> input = l ? backprop.squares(l) : std::vector<double>();
      errors[l].add_bundle(plan_, bound_, packed_[group], group, l, maps, lanes, output, input);
      output = std::move(input);
    }
    return errors;
  }

  BackwardLayers network(int group, Real* sums) const {
    const Real* readout = LayerTensors(plan_, arguments_.inputs, group, plan_.depth()).weights;
    BackwardLayers network{packed_[group], readout, threads_.interrupt, {}, {}};
    for (int l = 0; l < plan_.depth(); ++l) {
      network.bias_sums.push_back(sums + offsets_[l]);
      network.weight_sums.push_back(grads_.weights[l] ? sums + offsets_[l] + plan_.layers[l].outputs : nullptr);
    }
    network.weight_sums.push_back(grads_.readout ? sums + offsets_[plan_.depth()] : nullptr);
    if (!last_kernels_.empty()) {
      network.kernels = last_kernels_.data() + group * plan_.layers.back().weights();
      network.last_bias = LayerTensors(plan_, arguments_.inputs, group, plan_.depth() - 1).bias;
    }
    return network;
  }

  // Reorders one layer of one group's sums into the gradient tensors.
  void write(int group, int l, Real* sums) const {
    const LayerTensors grad(plan_, grads_, group, l);
    const Layer& layer = grad.layer;
    sums += offsets_[l];
    if (grad.bias) std::copy_n(sums, layer.outputs, grad.bias);
    if (!grad.weights) return;
    Scratch scratch;
    if (l == plan_.depth())
      std::copy_n(sums, layer.weights(), grad.weights);
    else if (winograd_[l])
      grad.from_hwio(packed_[group][l].winograd_backward->to_hwio(sums + layer.outputs, scratch), scratch);
    else
      grad.from_hwio({layer.kernel, layer.kernel * layer.inputs, layer.outputs, sums + layer.outputs}, scratch);
  }

  const Plan& plan_;
  const Arguments& arguments_;
  const Tensors& grads_;
  const Tiling& tiling_;
  const Threads threads_;
  const int lowest_;
  const WinogradLayers winograd_;
  const Saving* const saving_;  // or null
  const PackedWeights packed_;
  const ErrorBound bound_;
  std::vector<Real> last_kernels_;     // of all groups; see BackwardLayers::kernels
  std::vector<ptrdiff_t> offsets_{0};  // in one group's sums: each layer's bias then weights, and last the readout
};

// Runs again by direct convolution if Winograd's method fails a guard.
template <class Source>
void run_backward(const Plan& plan, const Arguments& arguments, const typename Source::Tiling& tiling,
                  const Threads& threads) {
  for (const bool winograd : {true, false})
    if (Backward<Source>(plan, arguments, tiling, threads, winograd).run()) return;
}

}  // namespace rotsym::ROTSYM_TARGET
