// The backward pass: share out the winners' windows, and sum their gradients in a fixed order.
#pragma once

#include <vector>

#include "cpu/method.h"
#include "cpu/packed.h"
#include "cpu/propagation.h"
#include "cpu/scatter.h"

namespace rotsym::ROTSYM_TARGET {

class Backward {
 public:
  Backward(const Plan& plan, const Arguments& arguments, const Windows& windows, const Threads& threads)
      : plan_(plan),
        arguments_(arguments),
        grads_(arguments.grads),
        windows_(windows),
        threads_(threads.worth(3 * windows.cost())),
        lowest_(lowest_stage()),
        chosen_(
            winograd_layers(plan, arguments, threads_, windows.typical(), [&](int l) { return suits_winograd(l); })),
        packed_(plan, arguments.inputs, threads_,
                [&](int l) { return Forms::Wanted{l < plan.depth() && !chosen_[l], chosen_[l] != 0, l >= lowest_}; }) {
    for (int l = 0; l < plan.depth(); ++l) {
      const ptrdiff_t weights = !grads_.weights[l] ? 0
                                : chosen_[l]       ? packed_[0][l].adjoint->sums()
                                                   : plan.layers[l].weights();
      offsets_.push_back(offsets_.back() + plan.layers[l].outputs + weights);
    }
    offsets_.push_back(offsets_.back() + plan.readout().weights());
  }

  void run() {
    const ptrdiff_t size = offsets_.back();
    Scratch shared;
    Real* totals = shared.take<Real>(plan_.groups * size + Matrices::kSlack);
    std::fill_n(totals, plan_.groups * size + Matrices::kSlack, Real{0});
    Real* grad_images = static_cast<Real*>(grads_.images);
    if (grad_images) clear(grad_images, arguments_.batch * plan_.canvas.channels * plan_.canvas.plane());
    const Bundles& typical = windows_.typical();
    const bool interleaves = typical.interleaved && Gather::can_interleave(plan_.canvas);
    const Size canvas = typical.for_each_layer(plan_, [](int, const LayerCost&) {});
    const double pixels = interleaves ? 0 : static_cast<double>(windows_.count()) * canvas.rows * canvas.cols;
    const Images images(plan_, arguments_, 0, pixels, threads_, shared);

    threads_.run(windows_.bundles(), [&](Queue& queue) {
      Scratch own;
      Real* sums = own.take<Real>(size + kWidth);
      Gather gather(plan_, images);
      if (interleaves) gather.reserve(own);
      Bundle bundle;
      std::vector<Seed> seeds;
      for (int64_t index; queue.next(index);) {
        std::fill_n(sums, size, Real{0});
        const int group = windows_.place(index, bundle, seeds);
        gather.select(bundle);
        const AdjointNetwork layers = network(group, sums);
        Scratch scratch;
        Planting planting(plan_, bundle, layers, seeds, windows_.sparse(), scratch);
        const Rows grad = Propagation(plan_, bundle, gather, layers, planting, lowest_, scratch).run();
        std::optional<Scatter> scatter;
        if (grad_images) scatter.emplace(plan_, bundle, grad, scratch);
        queue.in_order(index, [&] {
          add_scaled(1, sums, size, totals + group * size);
          if (scatter) scatter->add_to(grad_images);
        });
      }
    });
    threads_.worth(static_cast<double>(plan_.groups) * size)
        .for_each(int64_t{plan_.groups} * (plan_.depth() + 1), [&](int64_t i) {
          const int group = static_cast<int>(i % plan_.groups);
          write(group, static_cast<int>(i / plan_.groups), totals + group * size);
        });
  }

 private:
  void clear(Real* values, int64_t size) const {
    constexpr int64_t kPiece = 1 << 18;
    threads_.for_each(ceil_div(size, kPiece), [&](int64_t i) {
      std::fill(values + i * kPiece, values + std::min(size, (i + 1) * kPiece), Real{0});
    });
  }

  // The first stage whose gradient is needed; frozen layers before it cost nothing.
  int lowest_stage() const {
    if (grads_.images) return 0;
    for (int l = 0; l < plan_.depth(); ++l)
      if (grads_.weights[l] || grads_.biases[l]) return l + 1;
    return plan_.depth() + 1;
  }

  bool suits_winograd(int l) const {
    return !(windows_.sparse() && l == plan_.depth() - 1) && !has_round_bias(plan_, arguments_.inputs, l);
  }

  AdjointNetwork network(int group, Real* sums) const {
    const Real* readout = Parameters(plan_, arguments_.inputs, group, plan_.depth()).weights;
    AdjointNetwork network{packed_[group], readout, {}, {}};
    for (int l = 0; l < plan_.depth(); ++l) {
      network.bias_sums.push_back(sums + offsets_[l]);
      network.weight_sums.push_back(grads_.weights[l] ? sums + offsets_[l] + plan_.layers[l].outputs : nullptr);
    }
    network.weight_sums.push_back(sums + offsets_[plan_.depth()]);
    return network;
  }

  // Copies one layer of one group's sums into the gradient tensors, in their layout.
  void write(int group, int l, Real* sums) const {
    const Parameters grad(plan_, grads_, group, l);
    const Layer& layer = grad.layer;
    sums += offsets_[l];
    if (grad.bias) std::copy_n(sums, layer.outputs, grad.bias);
    if (!grad.weights) return;
    Scratch scratch;
    if (l == plan_.depth())
      std::copy_n(sums, layer.weights(), grad.weights);
    else if (chosen_[l])
      grad.assign(packed_[group][l].adjoint->taps(sums + layer.outputs, scratch), scratch);
    else
      grad.assign({layer.kernel, layer.kernel * layer.inputs, layer.outputs, sums + layer.outputs}, scratch);
  }

  const Plan& plan_;
  const Arguments& arguments_;
  const Tensors& grads_;
  const Windows& windows_;
  const Threads threads_;
  const int lowest_;
  const std::vector<char> chosen_;  // the layers that run by Winograd's method
  const Packed packed_;
  std::vector<ptrdiff_t> offsets_{0};  // in one group's sums: each layer's bias then weights, and last the readout
};

}  // namespace rotsym::ROTSYM_TARGET
