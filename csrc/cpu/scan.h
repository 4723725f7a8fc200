// Runs a bundle through all layers at once, row by row, so that each row is used while it is in cache.
#pragma once

#include <vector>

#include "cpu/background.h"
#include "cpu/gather.h"
#include "cpu/packed.h"

namespace rotsym::ROTSYM_TARGET {

struct ScanNetwork {
  const Forms* layers;                     // of one group
  Interrupt* interrupt;                    // or null
  bool winograd;                           // whether the layers that have that form run in it
  const Background* background = nullptr;  // null: compute every pixel
};

// How many of a stage's newest rows are kept, if more than the next kernel spans.
struct Kept {
  int pixels, spectra;
};

class Scan {
 public:
  // With no `kept` for each stage, rows that a stride steps over are not computed either.
  Scan(const Plan& plan, const Bundle& bundle, const Gather& gather, ScanNetwork network, const Kept* kept,
       Scratch& scratch)
      : plan_(plan),
        bundle_(bundle),
        gather_(gather),
        network_(network),
        kept_(kept),
        last_(plan.depth() + 1),
        skip_(network.background && bundle.aligned),
        levels_(last_ + 1),
        interrupt_(network.interrupt) {
    for (int l = 0; l <= last_; ++l) allocate(l, scratch);
    ptrdiff_t products = 0;
    for (const Level& level : levels_)
      products = std::max(products, level.winograd ? level.winograd->product_size() : 0);
    products_ = scratch.take<Vec>(products);
    if (skip_) follow_footprint();
  }

  // The scores of row y, as [col][head]. Rows must be asked for in order.
  const Vec* scores(int y) {
    advance(last_, y + 1);
    return levels_[last_].pixels.at(y, origin(last_));
  }

  // Produces the rows of stage `top` before `end`. Recursion would overflow the stack on a deep network.
  void advance(int top, int end) {
    for (int l = top; levels_[top].next_row < end; l = std::min(l + 1, top)) {
      while (waits(l)) --l;
      produce(l, levels_[l].next_row++);
    }
  }

  // Stage l, with zeros in the columns that layer l pads it with; and its transform, where that layer is Winograd's.
  const Rows& pixels(int l) const { return levels_[l].pixels; }
  const Rows& spectra(int l) const { return levels_[l].spectra; }
  // The largest magnitudes so far in the channels of that transform's wide pixels, or null.
  const Vec* peaks(int l) const { return levels_[l].peaks; }

  int next_row(int l) const { return levels_[l].next_row; }

  // Of weights so far, in the lanes that are in use.
  int64_t multiplications() const { return multiplications_ * bundle_.used; }

 private:
  struct RowPlan {
    Span computed;  // the columns that may differ from the background
    Span wanted;    // the next stage's columns that are computed from this row
  };
  // The state of one stage, and of the layer that reads it.
  struct Level {
    Layer reader;
    const WinogradConvolution* winograd;  // the reader's form, or null
    Rows pixels, spectra;
    Vec* peaks;

    RowPlan whole, *rows;  // for every row, or when skipping for each valid one
    int next_row;

    RowPlan& operator[](int y) const { return rows[y - pixels.rows.begin]; }
  };

  int origin(int l) const { return bundle_.stages[l].valid.cols.begin; }

  // The columns of stage l that get written when `cols` are computed.
  Span written(int l, Span cols) const {
    const WinogradConvolution* maker = l ? levels_[l - 1].winograd : nullptr;
    return maker ? maker->shape.outputs_of(maker->shape.tiles_of(cols, origin(l)), origin(l)) : cols;
  }

  // The columns of stage l that get read when `cols` of the next are computed.
  Span read(int l, Span cols) const {
    const WinogradConvolution* reader = levels_[l].winograd;
    if (!reader) return levels_[l].reader.reads(cols);
    return reader->shape.inputs_of(reader->shape.tiles_of(cols, origin(l + 1)), bundle_.stages[l].padded.cols.begin);
  }

  void allocate(int l, Scratch& scratch) {
    const Box valid = bundle_.stages[l].valid;
    Level& level = levels_[l];
    level.reader = l < plan_.depth() ? plan_.layers[l] : plan_.readout();
    level.winograd =
        l < plan_.depth() && network_.winograd && network_.layers[l].winograd ? &*network_.layers[l].winograd : nullptr;
    level.next_row = valid.rows.begin;
    level.whole = {valid.cols, bundle_.stages[std::min(l + 1, last_)].valid.cols};
    if (skip_) level.rows = scratch.take<RowPlan>(valid.rows.size());

    const Kept kept = kept_ ? kept_[l] : Kept{};
    const Span cols = read(l, level.whole.wanted).joined(written(l, valid.cols));
    level.pixels = Rows(scratch, valid.rows, cols, bundle_.stages[l].channels,
                        std::max(kept.pixels, level.winograd ? 1 : level.reader.kernel));
    for (int y = valid.rows.begin; y < valid.rows.begin + level.pixels.kept; ++y) {
      level.pixels.zero(y, {cols.begin, valid.cols.begin});
      level.pixels.zero(y, {valid.cols.end, cols.end});
    }
    if (!level.winograd) return;
    const WinogradShape& shape = level.winograd->shape;
    level.spectra = shape.make_spectra(scratch, valid.rows, ceil_div(level.whole.wanted.size(), shape.tile),
                                       shape.channels, std::max(kept.spectra, level.reader.kernel));
    level.peaks = scratch.take<Vec>(shape.channels + kPerRegister);
    std::fill_n(level.peaks, shape.channels + kPerRegister, Vec{});
  }

  // Plans each row, by following through the layers what the lanes' images cover of the canvas.
  void follow_footprint() {
    // Empty in such a way that the minimum and maximum of the ends join spans.
    constexpr Span kNothing{INT32_MAX / 2, INT32_MIN / 2};
    const auto join = [](Span& to, Span more) { to = {std::min(to.begin, more.begin), std::max(to.end, more.end)}; };
    const auto or_nothing = [=](Span cols) { return cols.empty() ? kNothing : cols; };

    const Box canvas = bundle_.stages[0].valid;
    std::fill_n(levels_[0].rows, canvas.rows.size(), RowPlan{kNothing, kNothing});
    int view = -1;
    for (const Lane& lane : bundle_.lanes) {
      if (std::exchange(view, lane.view) == lane.view) continue;
      for (int y = canvas.rows.begin; y < canvas.rows.end; ++y)
        join(levels_[0][y].computed, or_nothing(plan_.canvas.covered(plan_.views[view], y).clipped(canvas.cols)));
    }
    for (int l = 1; l <= last_; ++l) {
      const Box valid = bundle_.stages[l].valid;
      const Layer layer = levels_[l - 1].reader;
      const Span valid_below = levels_[l - 1].pixels.rows;
      for (int y = valid.rows.begin; y < valid.rows.end; ++y) {
        const Span rows = layer.reads({y, y + 1}).clipped(valid_below);
        RowPlan *const first = &levels_[l - 1][rows.begin], *const end = first + rows.size();
        Span changed = kNothing;
        for (const RowPlan* row = first; row != end; ++row) join(changed, row->computed);
        const Span computed = or_nothing(layer.readers(changed).clipped(valid.cols));
        for (RowPlan* row = first; row != end; ++row) join(row->wanted, computed);
        levels_[l][y] = {computed, l == last_ ? valid.cols : kNothing};
      }
    }
  }

  RowPlan row_plan(int l, int y) const { return skip_ ? levels_[l][y] : levels_[l].whole; }

  // Whether stage l's next row waits for more rows of the stage before it.
  bool waits(int l) {
    const int y = levels_[l].next_row;
    if (l == 0 || row_plan(l, y).computed.empty() || row_plan(l, y).wanted.empty()) return false;
    Level& below = levels_[l - 1];
    const Span rows = below.reader.reads({y, y + 1}).clipped(below.pixels.rows);
    if (!kept_) below.next_row = std::max(below.next_row, rows.begin);
    return below.next_row < rows.end;
  }

  void produce(int l, int y) {
    const Stage& stage = bundle_.stages[l];
    const Level& level = levels_[l];
    const RowPlan row = row_plan(l, y);
    if (row.wanted.empty()) return;
    interrupt_.after(row.wanted.size() * level.reader.weights());
    const Span valid = stage.valid.cols;
    Vec* const first = level.pixels.at(y, valid.begin);
    const auto at = [&](int x) { return first + static_cast<ptrdiff_t>(x - valid.begin) * stage.channels; };
    // 1. The computed pixels. Whole tiles may reach into the padding.
    Span done{valid.end, valid.end};
    if (!row.computed.empty()) {
      done = written(l, row.computed);
      l ? convolve(l, y, done, at(done.begin)) : gather_.row(bundle_, y, done, at(done.begin));
      if (!bundle_.aligned) stage.zero_padding(y, valid, first);
      if (done.end > valid.end) std::fill(at(valid.end), at(done.end), Vec{});
    }
    // 2. The background beside them.
    const Span needed = read(l, row.wanted);
    if (skip_) network_.background->row(l, y, needed.clipped(valid), done, at(needed.clipped(valid).begin));
    // 3. The next layer's transform.
    if (!level.winograd) return;
    const Span tiles = level.winograd->shape.tiles_of(row.wanted, origin(l + 1));
    if (l == 0)
      level.winograd->transform<true>(at(needed.begin), tiles, level.spectra, y, level.peaks);
    else
      level.winograd->transform<false>(at(needed.begin), tiles, level.spectra, y, level.peaks);
  }

  void convolve(int l, int y, Span cols, Vec* out) {
    const Level& below = levels_[l - 1];
    const Span rows = below.reader.reads({y, y + 1}).clipped(below.pixels.rows);
    const int64_t runs = int64_t{rows.size()} * below.reader.outputs;
    if (below.winograd) {
      const Span tiles = below.winograd->shape.tiles_of(cols, origin(l));
      below.winograd->row(below.spectra, y, tiles, products_, out);
      multiplications_ += runs * tiles.size() * below.winograd->shape.points * below.winograd->shape.depth();
    } else {
      network_.layers[l - 1].direct->row(below.pixels, y, Columns::of(below.reader, cols), out);
      multiplications_ += runs * cols.size() * below.reader.kernel * below.reader.inputs;
    }
  }

  const Plan& plan_;
  const Bundle& bundle_;
  const Gather& gather_;
  const ScanNetwork network_;
  const Kept* const kept_;
  const int last_;  // the stage of the scores
  const bool skip_;
  std::vector<Level> levels_;
  InterruptCheck interrupt_;
  Vec* products_;  // shared by all layers, so that it stays in L1
  int64_t multiplications_ = 0;
};

}  // namespace rotsym::ROTSYM_TARGET
