// Backpropagation through one bundle. The row pipeline recomputes the maps that were not saved, and dgrad and wgrad
// follow it down the tile, so only about a receptive field's rows of each map and gradient are kept.
//
// Winograd's rounding would break the ties within a max-pooling window, and so move gradients. The layers up to the
// last such pooling are therefore recomputed directly. Their dgrad and wgrad decide nothing, and can use that method.
//
// The gradient comes from a source, which differentiates the readout and adds to its sums. A source has:
//
//     top()                     the map whose gradient it gives; it differentiates all later layers itself
//     row(y, pipeline, grad)    completes row y of that gradient; rows are asked for from the top down
//     lead()                    how many rows past y it may advance the pipeline and write
//     finish()                  after the last row
//     squares(l)                as Backprop::squares(), for the maps after top()
#pragma once

#include <vector>

#include "cpu/pipeline/row_pipeline.h"
#include "cpu/pipeline/winograd_guards.h"

namespace rotsym::ROTSYM_TARGET {

// One group's layers, and where a bundle adds their gradients.
struct BackwardLayers {
  const PackedLayer* layers;
  const Real* readout;
  Interrupt* interrupt;  // or null
  // Per layer. `weight_sums` ends with the readout's, and is null for a layer whose weights are frozen.
  std::vector<Real*> weight_sums, bias_sums;
  // The last layer's parameters, if the tiling selects channels. The kernels are [output][ky][kx][input].
  const Real *kernels = nullptr, *last_bias = nullptr;
};

template <class Source>
class Backprop {
 public:
  // Maps before `lowest` need no gradient. `guard` is null if every layer is direct, and `saved` if no map was saved.
  Backprop(const Plan& plan, const Bundle& bundle, const Gather& gather, const BackwardLayers& network, Source& source,
           int lowest, ReluGuard* guard, const SavedMaps* saved, Scratch& scratch)
      : plan_(plan),
        bundle_(bundle),
        network_(network),
        source_(source),
        guard_(guard),
        interrupt_(network.interrupt),
        top_(source.top()),
        bottom_(std::min(lowest, top_)),
        direct_depth_(plan.max_pooled_depth()),
        maps_(make_maps()),
        kept_(rows_to_keep()),
        pipeline_(plan, bundle, gather,
                  {network.layers, network.interrupt, true, nullptr, direct_depth_, nullptr, nullptr, saved},
                  kept_.data(), scratch) {
    for (int l = bottom_; l <= top_; ++l) allocate(l, scratch);
  }

  // Returns the gradient of the canvas, if that is the lowest map.
  RowBuffer run() {
    for (int l = bottom_; maps_[bottom_].next_row < valid(bottom_).rows.end; l = std::max(l - 1, bottom_)) {
      while (waits(l)) ++l;
      produce(l, maps_[l].next_row++);
    }
    source_.finish();
    if (guard_) guard_->update(pipeline_);
    for (int l = std::max(bottom_, 1); l <= top_; ++l) maps_[l].epilogue.add_bias_gradient(network_.bias_sums[l - 1]);
    return maps_[0].pixels;
  }

  // After run(): the squared norm of each channel of map l's gradient, or empty if that was not computed.
  std::vector<double> squares(int l) const { return l > top_ ? source_.squares(l) : maps_[l].epilogue.squares(); }

 private:
  // The gradient of one map, and the state of the layer that produced the map.
  struct MapState {
    const WinogradBackward* producer = nullptr;  // null if that layer is direct
    int tiles = 0;                               // its Winograd tiles in a row
    int band = 1;                                // the unpooled rows in one call of its wgrad
    int next_row = 0, next_summed = 0;           // of the map, and unpooled
    RowBuffer pixels, unpooled;                  // the same, unless it pools
    RowBuffer dy;                                // what its dgrad and wgrad read: `unpooled` itself, or its transform
    RowBuffer transformed_row;                   // room for the next layer's Winograd dgrad
    RowPairs pairs;                              // for its dgrad
    EpilogueBackward epilogue;
  };

  Box valid(int l) const { return bundle_.tiles[l].valid; }
  Box unpooled(int l) const { return l ? plan_.layers[l - 1].unpooled(valid(l)) : valid(l); }

  std::vector<MapState> make_maps() const {
    std::vector<MapState> maps(top_ + 1);
    for (int l = bottom_; l <= top_; ++l) {
      MapState& state = maps[l];
      const int rows = unpooled(l).rows.size(), cols = unpooled(l).cols.size();
      if (l && network_.layers[l - 1].winograd_backward) state.producer = &*network_.layers[l - 1].winograd_backward;
      if (state.producer) state.tiles = ceil_div(cols, state.producer->shape.tile);
      state.band =
          ceil_div(rows, ceil_div(rows, state.producer ? state.producer->band_rows(state.tiles) : panel_rows(cols)));
      state.next_row = valid(l).rows.begin;
      state.next_summed = unpooled(l).rows.begin;
    }
    return maps;
  }

  // The pipeline runs `lead` rows of a map ahead of its gradient. The epilogue's backward needs those rows, and the
  // next layer's wgrad a band more.
  std::vector<RowsKept> rows_to_keep() const {
    std::vector<RowsKept> kept(plan_.depth() + 2);
    int lead = source_.lead();
    kept[top_] = {lead + 1, 0, lead + 1};
    for (int l = top_ - 1; l >= std::max(bottom_ - 1, 0); --l) {
      const auto reads = [&](int rows) {
        return std::min(plan_.layers[l].reads({0, rows}).size(), valid(l).rows.size());
      };
      const int unpooled_rows = (lead + 1) * plan_.layers[l].window();
      const int for_weights = reads(unpooled_rows - 1 + maps_[l + 1].band);
      lead = reads(unpooled_rows) - 1;
      const int for_epilogue = l >= std::max(bottom_, 1) ? lead + 1 : 0;
      if (maps_[l + 1].producer)
        kept[l] = {for_epilogue, for_weights, for_epilogue};
      else
        kept[l] = {for_weights, 0, for_epilogue};
    }
    return kept;
  }

  void allocate(int l, Scratch& scratch) {
    MapState& state = maps_[l];
    const RowBuffer& map = pipeline_.pixels(l);
    const auto like = [&](const RowBuffer& values, int rows) {
      return RowBuffer(scratch, values.rows, values.cols, values.channels, rows);
    };
    if (l == 0) {
      state.pixels = like(map, map.rows.size());
    } else {
      const Layer& layer = plan_.layers[l - 1];
      const int read = std::max(state.band, ceil_div(layer.kernel, layer.stride)) + layer.window() - 1;
      const int rows = state.producer ? layer.window() : read, lead = l == top_ ? source_.lead() : 0;
      state.pixels = like(map, (layer.pools() ? 1 : rows) + lead);
      state.dy = state.unpooled = layer.pools() ? like(pipeline_.unpooled(l), rows) : state.pixels;
      if (state.producer)
        state.dy = state.producer->shape.allocate_transformed(scratch, state.dy.rows, state.tiles, map.channels, read);
      if (state.producer && state.producer->pairs_rows) state.pairs = RowPairs(layer.transposed(), state.dy, scratch);
      state.epilogue = EpilogueBackward(scratch, layer);
    }
    if (const WinogradBackward* reader = l < top_ ? maps_[l + 1].producer : nullptr)
      state.transformed_row =
          reader->shape.allocate_transformed(scratch, map.rows, maps_[l + 1].tiles, reader->shape.channels, 1);
  }

  // Whether map l's next row waits for more rows of the map after it.
  bool waits(int l) const {
    const int y = maps_[l].next_row;
    return l < top_ &&
           maps_[l + 1].next_row < std::min(plan_.layers[l].output_span({y, y + 1}).end, valid(l + 1).rows.end);
  }

  void produce(int l, int y) {
    const MapState& state = maps_[l];
    const RowBuffer& grad = state.pixels;
    const Span cols = valid(l).cols;
    interrupt_.after(cols.size() * plan_.layers[std::max(l - 1, 0)].weights());
    // 1. The source, or the next layer's dgrad.
    if (l == top_) {
      source_.row(y, pipeline_, grad);
    } else {
      MapState& above = maps_[l + 1];
      grad.zero(y, grad.cols);
      if (above.producer)
        above.producer->dgrad_row(above.dy, above.tiles, y, state.transformed_row, above.pairs,
                                  grad.at(y, bundle_.tiles[l].padded.cols.begin));
      else
        network_.layers[l].dgrad->row(above.dy, ConvColumns::of(plan_.layers[l], unpooled(l + 1).cols), y, grad,
                                      StoreMode::kAccumulate);
    }
    if (l == 0) return;
    // 2. Back through the zero padding, which a ReLU's zeros would stop by themselves, and the pooling. A maximum is
    // one of its window's activations, so there the epilogue's backward comes first, on a quarter of the pixels.
    const Layer& layer = plan_.layers[l - 1];
    if (l == top_ && layer.slope == 1 && layer.pool != Pool::kMax)  // a linear layer's gradient needs only its input
      pipeline_.advance(l - 1, std::min(layer.input_span({y, y + 1}).end, valid(l - 1).rows.end));
    else
      pipeline_.advance(l, y + 1);
    if (!bundle_.aligned && (layer.slope > 0 || layer.pools()))
      bundle_.tiles[l].zero_padding(y, cols, grad.at(y, cols.begin));
    if (layer.pool == Pool::kMax) state.epilogue.row(pipeline_.pixels(l), grad, y, cols);
    if (layer.pools())
      pool_row_backward(layer.pool, grad.at(y, cols.begin), pipeline_.corners(l, y, cols.begin), cols.size(),
                        Windows::of(state.unpooled, y, cols.begin));
    const Span rows = layer.unpooled(Span{y, y + 1});
    for (int row = rows.begin; row < rows.end; ++row) finish_unpooled(l, row);
  }

  // The rest of unpooled row y of map l.
  void finish_unpooled(int l, int y) {
    MapState& state = maps_[l];
    const Layer& layer = plan_.layers[l - 1];
    const RowBuffer& grad = state.unpooled;
    const Span cols = unpooled(l).cols;
    // 3. The epilogue's backward, and Winograd's transform.
    if (layer.pool != Pool::kMax) state.epilogue.row(pipeline_.unpooled(l), grad, y, cols);
    if (state.producer) {
      if (l > direct_depth_ && layer.slope < 1) guard_->inspect(pipeline_, l, y, cols);
      grad.zero(y, {cols.end, grad.cols.end});
      state.producer->transform_gradient(grad.at(y, cols.begin), state.tiles, state.dy, y);
    }
    // 4. wgrad, once a band of rows is complete.
    Real* const sums = network_.weight_sums[l - 1];
    if (!sums || (y + 1 < state.next_summed + state.band && y + 1 < grad.rows.end)) return;
    const Span rows{std::exchange(state.next_summed, y + 1), y + 1};
    if (state.producer)
      state.producer->wgrad(state.dy, rows, state.tiles, pipeline_.transformed(l - 1), sums);
    else
      wgrad(layer, layer.kernel * layer.inputs, grad, rows, ConvColumns::of(layer, cols), pipeline_.pixels(l - 1),
            sums);
  }

  const Plan& plan_;
  const Bundle& bundle_;
  const BackwardLayers& network_;
  Source& source_;
  ReluGuard* const guard_;
  InterruptCheck interrupt_;
  const int top_, bottom_, direct_depth_;
  std::vector<MapState> maps_;
  const std::vector<RowsKept> kept_;
  RowPipeline pipeline_;
};

}  // namespace rotsym::ROTSYM_TARGET
