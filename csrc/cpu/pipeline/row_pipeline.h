// Depth-first fusion of all layers over line buffers. A row is computed when the next layer needs it, and each map
// keeps only the rows that the next kernel spans, so the working set stays in cache.
//
// Map 0 is the canvas, map l + 1 is the output of layer l, and the last map here is the readout's: the scores. A layer
// that pools makes its map in two steps a row: it convolves into a side buffer, and pools after every second row.
#pragma once

#include <vector>

#include "cpu/conv/packed_weights.h"
#include "cpu/conv/pooling.h"
#include "cpu/pipeline/background.h"
#include "cpu/pipeline/range_guard.h"
#include "cpu/runtime/saved_maps.h"
#include "cpu/sampling/gather.h"

namespace rotsym::ROTSYM_TARGET {

struct PipelineLayers {
  const PackedLayer* layers;               // of one group
  Interrupt* interrupt;                    // or null
  bool winograd;                           // use Winograd's method in the layers that are packed for it
  const Background* background = nullptr;  // null: compute every pixel
  int direct_depth = 0;         // so many layers are direct in any case, but still transform their inputs for wgrad
  RangeGuard* range = nullptr;  // if not null, it sees the rows of the layers that use Winograd's method
  // If not null, the maps that it holds are written to it, or read from it instead of computed. Neither goes with a
  // background.
  const SavedMaps *save_to = nullptr, *restore_from = nullptr;
};

// How many of a map's newest rows to keep, as pixels and transformed, if more than the next kernel spans.
struct RowsKept {
  int pixels, transformed;
  int windows = 0;  // the rows whose pooling is to be differentiated
};

class RowPipeline {
 public:
  // `kept` has an entry for each map. If it is null, and nothing is saved, rows that a stride steps over are not
  // computed at all.
  RowPipeline(const Plan& plan, const Bundle& bundle, const Gather& gather, PipelineLayers network,
              const RowsKept* kept, Scratch& scratch)
      : plan_(plan),
        bundle_(bundle),
        gather_(gather),
        network_(network),
        kept_(kept),
        every_row_(kept || network.save_to),
        last_(plan.depth() + 1),
        skip_(network.background && bundle.aligned),
        maps_(last_ + 1),
        interrupt_(network.interrupt) {
    for (int l = 0; l <= last_; ++l) allocate(l, scratch);
    ptrdiff_t products = 0;
    for (const MapState& state : maps_)
      products = std::max(products, state.winograd ? state.winograd->product_size() : 0);
    products_ = scratch.take<Vec>(products);
    if (skip_) follow_footprint();
  }

  // Calls consume(y, scores) for each row of the bundle's tile, from the top down. The scores are [col][head], and are
  // overwritten by the next row.
  template <class Consume>
  ROTSYM_INLINE void for_each_score_row(Consume consume) {
    const Box tile = bundle_.tiles[last_].valid;
    for (int y = tile.rows.begin; y < tile.rows.end; ++y) consume(y, score_row(y));
  }
  ROTSYM_INLINE const Vec* score_row(int y) {
    advance(last_, y + 1);
    return maps_[last_].pixels.at(y, bundle_.tiles[last_].valid.cols.begin);
  }

  // Computes map `top` up to row `end`, with all that it needs. This is a loop because recursion would overflow the
  // stack on a deep network.
  void advance(int top, int end) {
    const int steps = maps_[top].steps(end);
    for (int l = top; maps_[top].next_step < steps; l = std::min(l + 1, top)) {
      while (waits(l)) --l;
      produce(l, maps_[l].next_step++);
      ++steps_;
    }
  }

  // Map l, with layer l's zero padding at the sides; and its input transform, if layer l uses Winograd's method.
  const RowBuffer& pixels(int l) const { return maps_[l].pixels; }
  const RowBuffer& transformed(int l) const { return maps_[l].transformed; }
  // The `peaks` of that input transform so far, or null.
  const Vec* peaks(int l) const { return maps_[l].peaks; }
  // What map l was pooled from, or the map itself if its layer does not pool. Max-pooling keeps only the newest row of
  // windows, and for its gradient the `corners` from pixel (y, x) on, which are null otherwise.
  const RowBuffer& unpooled(int l) const { return maps_[l].unpooled; }
  Vec* corners(int l, int y, int x) const { return maps_[l].corners.data ? maps_[l].corners.at(y, x) : nullptr; }

  int next_row(int l) const { return maps_[l].row_of(maps_[l].next_step); }

  // The steps so far, of all maps.
  int64_t steps() const { return steps_; }
  // The multiplications by weights so far, in the lanes that are in use.
  int64_t multiplications() const { return multiplications_ * bundle_.used; }

 private:
  struct RowPlan {
    Span computed;  // the columns that may differ from the background
    Span wanted;    // the next map's columns that are computed from this row
  };
  // The state of one map, and of the layer that reads it.
  struct MapState {
    Layer reader;
    int origin;                           // its first unpooled column, at which its Winograd tiles start
    const WinogradConvolution* winograd;  // null if the reader needs no input transform
    bool convolves_directly;              // the reader does, whether or not it has `winograd`
    bool pooled, negative;                // whether this map is pooled, and whether it can hold negative values
    bool saved, restored;                 // see PipelineLayers
    RowBuffer pixels, unpooled, corners, transformed;
    Vec* peaks;
    RowPairs pairs;  // if the reader `pairs_rows`

    RowPlan all_columns, *rows;  // the plan of every row; with `skip_`, one for each valid row instead
    int next_step;               // a step is an unpooled row

    int steps(int row) const { return pooled ? 2 * row : row; }
    int row_of(int step) const { return pooled ? step >> 1 : step; }
    RowPlan& operator[](int y) const { return rows[y - pixels.rows.begin]; }
  };

  // Layer l's Winograd tiles for the columns `cols` of its output.
  Span tiles_of(int l, Span cols) const {
    return maps_[l].winograd->shape.tiles_of(maps_[l].reader.unpooled(cols), maps_[l].origin);
  }

  // The unpooled columns behind `cols` of map l, rounded to full Winograd tiles.
  Span written(int l, Span cols) const {
    if (l == 0) return cols;
    const MapState& below = maps_[l - 1];
    if (!below.winograd) return below.reader.unpooled(cols);
    return below.winograd->shape.outputs_of(tiles_of(l - 1, cols), below.origin);
  }

  // The columns of map l that are read when `cols` of the next map are computed.
  Span read(int l, Span cols) const {
    const WinogradConvolution* reader = maps_[l].winograd;
    if (!reader) return maps_[l].reader.input_span(cols);
    return reader->shape.inputs_of(tiles_of(l, cols), bundle_.tiles[l].padded.cols.begin);
  }

  void allocate(int l, Scratch& scratch) {
    const Box valid = bundle_.tiles[l].valid;
    MapState& state = maps_[l];
    state.reader = plan_.layer(l);
    state.winograd =
        l < plan_.depth() && network_.winograd && network_.layers[l].winograd ? &*network_.layers[l].winograd : nullptr;
    state.convolves_directly = !state.winograd || l < network_.direct_depth;
    state.pooled = l > 0 && maps_[l - 1].reader.pools();
    state.negative = l == 0 || !Epilogue(maps_[l - 1].reader).is_relu();
    state.saved = network_.save_to && network_.save_to->holds(l);
    state.restored = network_.restore_from && network_.restore_from->holds(l);
    state.next_step = state.steps(valid.rows.begin);
    state.all_columns = {valid.cols, bundle_.tiles[std::min(l + 1, last_)].valid.cols};
    state.origin = state.reader.unpooled(state.all_columns.wanted).begin;
    if (skip_) state.rows = scratch.take<RowPlan>(valid.rows.size());

    const RowsKept kept = kept_ ? kept_[l] : RowsKept{};
    const int channels = bundle_.tiles[l].channels;
    const Span cols = read(l, state.all_columns.wanted).joined(state.pooled ? valid.cols : written(l, valid.cols));
    state.unpooled = state.pixels = RowBuffer(
        scratch, valid.rows, cols, channels, std::max(kept.pixels, state.convolves_directly ? state.reader.kernel : 1));
    if (state.pooled) {
      const Layer& layer = maps_[l - 1].reader;
      const int windows = layer.pool == Pool::kMax ? 1 : std::max(kept.windows, 1);
      state.unpooled = RowBuffer(scratch, layer.unpooled(valid.rows), written(l, valid.cols), channels, 2 * windows);
      if (layer.pool == Pool::kMax && (kept.windows || state.saved))
        state.corners = RowBuffer(scratch, valid.rows, valid.cols, channels, std::max(kept.windows, 1));
    }
    for (int y = valid.rows.begin; y < valid.rows.begin + state.pixels.kept; ++y) {
      state.pixels.zero(y, {cols.begin, valid.cols.begin});
      state.pixels.zero(y, {valid.cols.end, cols.end});
    }
    if (!state.winograd) return;
    if (network_.range) network_.range->watch(l, state.pixels, scratch);
    const WinogradShape& shape = state.winograd->shape;
    state.transformed = shape.allocate_transformed(scratch, valid.rows, tiles_of(l, state.all_columns.wanted).size(),
                                                   shape.channels, std::max(kept.transformed, state.reader.kernel));
    if (state.winograd->pairs_rows) state.pairs = RowPairs(state.reader, state.transformed, scratch);
    state.peaks = scratch.take<Vec>(shape.channels + kPerRegister);
    std::fill_n(state.peaks, shape.channels + kPerRegister, Vec{});
  }

  // Finds the columns of each row whose receptive field meets the rotated image in some lane. The rest is background.
  void follow_footprint() {
    // The identity of join(), which therefore needs no branch.
    constexpr Span kNothing{INT32_MAX / 2, INT32_MIN / 2};
    const auto join = [](Span& to, Span more) { to = {std::min(to.begin, more.begin), std::max(to.end, more.end)}; };
    const auto or_nothing = [=](Span cols) { return cols.empty() ? kNothing : cols; };

    const Box canvas = bundle_.tiles[0].valid;
    std::fill_n(maps_[0].rows, canvas.rows.size(), RowPlan{kNothing, kNothing});
    int view = -1;
    for (const Lane& lane : bundle_.lanes) {
      if (std::exchange(view, lane.view) == lane.view) continue;
      for (int y = canvas.rows.begin; y < canvas.rows.end; ++y)
        join(maps_[0][y].computed, or_nothing(plan_.canvas.covered(plan_.views[view], y).clipped(canvas.cols)));
    }
    for (int l = 1; l <= last_; ++l) {
      const Box valid = bundle_.tiles[l].valid;
      const Layer layer = maps_[l - 1].reader;
      const Span valid_below = maps_[l - 1].pixels.rows;
      for (int y = valid.rows.begin; y < valid.rows.end; ++y) {
        const Span rows = layer.input_span({y, y + 1}).clipped(valid_below);
        RowPlan *const first = &maps_[l - 1][rows.begin], *const end = first + rows.size();
        Span changed = kNothing;
        for (const RowPlan* row = first; row != end; ++row) join(changed, row->computed);
        const Span computed = or_nothing(layer.output_span(changed).clipped(valid.cols));
        for (RowPlan* row = first; row != end; ++row) join(row->wanted, computed);
        maps_[l][y] = {computed, l == last_ ? valid.cols : kNothing};
      }
    }
  }

  RowPlan row_plan(int l, int y) const { return skip_ ? maps_[l][y] : maps_[l].all_columns; }

  // Whether map l's next step waits for more rows of the map before it.
  ROTSYM_INLINE bool waits(int l) {
    const int step = maps_[l].next_step, y = maps_[l].row_of(step);
    if (l == 0 || row_plan(l, y).computed.empty() || row_plan(l, y).wanted.empty()) return false;
    MapState& below = maps_[l - 1];
    const Span rows = below.reader.reads({step, step + 1}).clipped(below.pixels.rows);
    if (!every_row_) below.next_step = std::max(below.next_step, below.steps(rows.begin));
    return below.next_step < below.steps(rows.end);
  }

  ROTSYM_INLINE void produce(int l, int step) {
    const Tile& tile = bundle_.tiles[l];
    const MapState& state = maps_[l];
    const int y = state.row_of(step);
    const RowPlan row = row_plan(l, y);
    if (row.wanted.empty()) return;
    interrupt_.after(row.wanted.size() * state.reader.weights());
    if (state.pooled && !convolve_and_pool(l, step, row.computed)) return;
    const Span valid = tile.valid.cols;
    Vec* const first = state.pixels.at(y, valid.begin);
    const auto at = [&](int x) { return first + static_cast<ptrdiff_t>(x - valid.begin) * tile.channels; };
    // 1. The computed pixels. The last Winograd tile may overrun into the padding, which is cleared again.
    Span done{valid.end, valid.end};
    if (!row.computed.empty()) {
      done = row.computed;
      if (l == 0)
        sample_row(y, done, at(done.begin));
      else if (state.restored)
        network_.restore_from->read(l, y, first, corners(l, y, valid.begin));
      else if (!state.pooled)
        done = convolve(l, y, done, first);
      if (!bundle_.aligned) tile.zero_padding(y, valid, first);
      if (done.end > valid.end) std::fill(at(valid.end), at(done.end), Vec{});
      if (state.saved) network_.save_to->write(l, y, first, corners(l, y, valid.begin));
    }
    // 2. The background beside them.
    const Span needed = read(l, row.wanted);
    if (skip_) network_.background->row(l, y, needed.clipped(valid), done, at(needed.clipped(valid).begin));
    // 3. The next layer's input transform.
    if (!state.winograd) return;
    if (network_.range) network_.range->add_input(l, y, needed, at(needed.begin));
    const Span tiles = tiles_of(l, row.wanted);
    if (state.negative)
      state.winograd->input_transform<true>(at(needed.begin), tiles, state.transformed, y, state.peaks);
    else
      state.winograd->input_transform<false>(at(needed.begin), tiles, state.transformed, y, state.peaks);
  }

  // Inside advance(), the compiler runs out of its inlining budget, and calls the sampler for each pixel.
  __attribute__((noinline, flatten)) void sample_row(int y, Span cols, Vec* out) const {
    gather_.row(bundle_, y, cols, out);
  }

  // One step of the columns `cols` of a pooled map. Returns whether that completes a row.
  __attribute__((noinline)) bool convolve_and_pool(int l, int step, Span cols) {
    const MapState& state = maps_[l];
    const Layer& layer = maps_[l - 1].reader;
    const int y = state.row_of(step);
    const bool completes = step > state.steps(y);
    if (cols.empty() || state.restored) return completes;
    convolve(l, step, layer.unpooled(cols), state.unpooled.at(step, maps_[l - 1].origin));
    if (completes)
      pool_row(layer.pool, Windows::of(state.unpooled, y, cols.begin), cols.size(), state.pixels.at(y, cols.begin),
               corners(l, y, cols.begin));
    return completes;
  }

  // Computes the columns `cols` of unpooled row y of map l, whose first valid pixel is `first`. Returns those that it
  // wrote.
  ROTSYM_INLINE Span convolve(int l, int y, Span cols, Vec* first) {
    MapState& below = maps_[l - 1];
    const auto at = [&](int x) { return first + static_cast<ptrdiff_t>(x - below.origin) * below.reader.outputs; };
    const Span rows = below.reader.reads({y, y + 1}).clipped(below.pixels.rows);
    int64_t runs = int64_t{rows.size()} * below.reader.outputs;
    if (below.convolves_directly) {
      network_.layers[l - 1].direct->row(below.pixels, y, ConvColumns::of(below.reader, cols), at(cols.begin));
      multiplications_ += runs * cols.size() * below.reader.kernel * below.reader.inputs;
      return cols;
    }
    const WinogradShape& shape = below.winograd->shape;
    const Span tiles = shape.tiles_of(cols, below.origin);
    cols = shape.outputs_of(tiles, below.origin);
    if (kLanes > 1 && below.winograd->pairs_rows) {
      below.winograd->paired_row(below.transformed, y, tiles, below.pairs, products_, at(cols.begin));
      runs = int64_t{y % 2 ? 1 : RowPairs::gemm_rows(below.reader) - 1} * below.reader.outputs;
    } else {
      below.winograd->row(below.transformed, y, tiles, products_, at(cols.begin));
    }
    if (network_.range) network_.range->add_output(l - 1, y, cols);
    multiplications_ += runs * tiles.size() * shape.points * shape.depth();
    return cols;
  }

  const Plan& plan_;
  const Bundle& bundle_;
  const Gather& gather_;
  const PipelineLayers network_;
  const RowsKept* const kept_;
  const bool every_row_;
  const int last_;   // the map of the scores
  const bool skip_;  // whether to copy the background instead of computing it
  std::vector<MapState> maps_;
  InterruptCheck interrupt_;
  Vec* products_;  // shared by all layers, so that it stays in L1
  int64_t steps_ = 0, multiplications_ = 0;
};

}  // namespace rotsym::ROTSYM_TARGET
