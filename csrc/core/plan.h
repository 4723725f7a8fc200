// What one call of the fused op computes, and the memory it works on. Python has checked all of it.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "core/halo.h"
#include "core/results.h"

namespace rotsym {

// What a call returns: each head's maximum with its indices, or every score.
enum class Output { kMaximum, kMaps };

// Everything about a call but the batch size and the data.
struct Plan {
  Canvas canvas;
  std::vector<View> views;
  std::vector<Layer> layers;  // of one group
  int groups, heads, bound;   // heads of one group
  bool per_view;
  Output output;
  std::vector<Size> maps;  // maps[0] is the canvas, and maps[l + 1] the output of layer l, after its pooling

  Plan(Canvas canvas, std::vector<View> views, std::vector<Layer> layers, int groups, int heads, int bound,
       bool per_view, Output output = Output::kMaximum)
      : canvas(canvas),
        views(std::move(views)),
        layers(std::move(layers)),
        groups(groups),
        heads(heads),
        bound(bound),
        per_view(per_view),
        output(output),
        maps{{canvas.rows, canvas.cols}} {
    for (const Layer& layer : this->layers)
      maps.push_back({layer.output_size(maps.back().rows), layer.output_size(maps.back().cols)});
  }

  int depth() const { return static_cast<int>(layers.size()); }
  int view_count() const { return static_cast<int>(views.size()); }
  // The readout, seen as a convolution without bias or activation.
  Layer readout() const { return {layers.back().outputs, heads, 1, 1}; }
  // Layer depth() is the readout.
  Layer layer(int l) const { return l < depth() ? layers[l] : readout(); }
  // How many layers lead up to the last max-pooling. Their rounding decides which value of a window is the first
  // of its equals.
  int max_pooled_depth() const {
    int count = depth();
    while (count > 0 && layers[count - 1].pool != Pool::kMax) --count;
    return count;
  }
  // The positions of the last map that compete for the maximum.
  Span scored_rows() const { return {bound, maps.back().rows - bound}; }
  Span scored_cols() const { return {bound, maps.back().cols - bound}; }
  Box scored() const { return {scored_rows(), scored_cols()}; }

  Results results() const { return {view_count(), groups, heads, per_view}; }
  int64_t results_per_image() const { return results().per_image(); }
  // The offset in `values` that a score competes for.
  int64_t result(int64_t image, int view, int group, int head) const {
    return results().first_result(image, view, group) + head;
  }

  // From the last map to the output of layer l. For the last layer and the readout, that is the identity.
  Halo halo(int l) const {
    constexpr int64_t kPastAnyCanvas = 1 << 20;
    const auto capped = [=](int64_t value) { return static_cast<int>(std::min(value, kPastAnyCanvas)); };
    Halo halo{1, 0, 0, maps.back()};
    for (int later = depth() - 1; later > l; --later) {
      const Layer& layer = layers[later];
      const int64_t step = layer.step();
      const Box read = layer.input_box({{0, halo.limit.rows}, {0, halo.limit.cols}}).clipped(maps[later]);
      halo = {capped(halo.stride * step),
              capped(halo.before * step + layer.before()),
              capped(halo.after * step + layer.input_span({0, 1}).end - 1),
              {read.rows.end, read.cols.end}};
    }
    return halo;
  }

  // The size of layer l's input for a tile of its output, capped at `most_maps` times the input map.
  Size input_tile(int l, Size output, int most_maps = 1) const {
    return {std::min(layers[l].input_span({0, output.rows}).size(), most_maps * maps[l].rows),
            std::min(layers[l].input_span({0, output.cols}).size(), most_maps * maps[l].cols)};
  }
};

// One pointer for each input of the op, to contiguous data of one dtype.
struct Tensors {
  void* images;                // (batch, channels, image_rows, image_cols)
  std::vector<void*> weights;  // per layer (groups * outputs, inputs, kernel, kernel)
  std::vector<void*> biases;   // per layer (groups * outputs)
  void* readout;               // (groups * heads, the last layer's outputs)

  Tensors() = default;
  // From addresses in the order above.
  explicit Tensors(const std::vector<uintptr_t>& addresses) {
    const size_t depth = addresses.size() / 2 - 1;
    const auto pointer = [&](size_t i) { return reinterpret_cast<void*>(addresses.at(i)); };
    images = pointer(0);
    for (size_t l = 0; l < depth; ++l) {
      weights.push_back(pointer(1 + l));
      biases.push_back(pointer(1 + depth + l));
    }
    readout = pointer(1 + 2 * depth);
  }
};

// Memory in which the forward pass saves activations for the backward pass. Only the CPU kernels use it.
struct Activations {
  void* data = nullptr;
  int64_t bytes = 0;
};

struct Arguments {
  int64_t batch;
  Tensors inputs;
  void* values;      // (batch, results_per_image): written forward; backward reads their gradient here
  int64_t* indices;  // (batch, results_per_image, kIndexSize): written forward, read backward
  Tensors grads;     // backward overwrites those that are not null
  Activations activations = {};
};

}  // namespace rotsym
