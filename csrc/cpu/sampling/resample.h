// Resamples whole planes, for bilinear `rotate` and for `unrotate`.
//
// A tile of the target reads a window of the source. That is packed with one plane in each lane, so it stays in cache
// at any angle, and the taps are computed once for all the lanes.
#pragma once

#include <utility>

#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"
#include "cpu/sampling/plane_group.h"
#include "cpu/sampling/tap_row.h"

namespace rotsym::ROTSYM_TARGET {

// Views of the sources onto the targets. With Frame::kImage all views read one source, and otherwise each its own.
struct Resampling {
  const Canvas& canvas;
  const View* views;
  int view_count;
  Frame frame;
  PlaneStack<> sources, targets;

  int source_of(int view) const { return frame == Frame::kImage ? 0 : view; }
  double cost() const { return 2.0 * (sources.planes() + 8) * view_count * canvas.rows * canvas.cols; }
};

// Cuts a map into boxes of one size, but for the last of each row and column.
struct Grid {
  Size map, box;

  int64_t across() const { return ceil_div(map.cols, box.cols); }
  int64_t count() const { return ceil_div(map.rows, box.rows) * across(); }
  Box at(int64_t index) const {
    const int top = static_cast<int>(index / across()) * box.rows, left = static_cast<int>(index % across()) * box.cols;
    return Box{{top, top + box.rows}, {left, left + box.cols}}.clipped(map);
  }
};

template <class Pixel>
constexpr int kTileSide = sizeof(Pixel) > sizeof(NarrowPixel) ? 32 : TapRow::kPixels;

// The packed window, of which each thread has one.
template <class Pixel>
class Window {
 public:
  // A small image is packed whole, once for all its views.
  static bool holds_whole(const Resampling& job) {
    return job.frame == Frame::kImage && job.canvas.plane() * sizeof(Pixel) <= kWholeBytes;
  }

  Window(const Resampling& job, Scratch& scratch)
      : job_(job),
        ahead_planes_(job.sources, 0, 0),
        pixels_(scratch.take<Pixel>(1 + (holds_whole(job) ? job.canvas.plane() : kSide * kSide)) + 1) {}

  // Packs what a tile of the view reads, and returns its taps.
  TapRow load(int64_t group, int view, const Box& tile) {
    const Canvas& canvas = job_.canvas;
    const bool whole = holds_whole(job_), fresh = std::exchange(group_, group) != group;
    const Box box = whole ? canvas.image_box() : canvas.reads(job_.views[view], tile);
    for (int i = 0; fresh && i < kGroupSize<Pixel>; ++i)
      pixels_[-1][i] = static_cast<Real>(canvas.fill_of((group * kGroupSize<Pixel> + i) % canvas.channels));
    if (fresh || !whole) PlaneGroup<Pixel>(job_.sources, group, job_.source_of(view)).pack(box, pixels_);
    return TapRow(canvas, job_.views[view], job_.frame, box);
  }

  // Names the tile that comes next. Calling read_ahead() for each row of the present one prefetches its window.
  void expect(int64_t group, int view, const Box& tile) {
    ahead_ = tile.area() ? job_.canvas.reads(job_.views[view], tile) : Box{};
    ahead_planes_ = PlaneGroup<Pixel>(job_.sources, group, job_.source_of(view));
    ahead_per_row_ = ceil_div(ahead_.rows.size(), kTileSide<Pixel>);
  }
  void read_ahead() {
    for (int i = 0; i < ahead_per_row_ && ahead_.area(); ++i) ahead_planes_.prefetch(ahead_.rows.begin++, ahead_.cols);
  }

  Pixel fill() const { return pixels_[-1]; }

  // Calls visit(x, value) for the pixels `xs` of those that the taps list.
  template <class Visit>
  ROTSYM_INLINE void read(const TapRow& taps, Span xs, Visit visit) const {
    taps.read(pixels_, xs, std::integral_constant<ptrdiff_t, 1>(),
              [=](ptrdiff_t x, ptrdiff_t, Pixel value) ROTSYM_INLINED { visit(x, value); });
  }

 private:
  static constexpr size_t kWholeBytes = 640 << 10;
  static constexpr int kSide = kTileSide<Pixel> * 3 / 2 + 2;  // past a tile's diagonal and the taps at its ends

  const Resampling& job_;
  PlaneGroup<Pixel> ahead_planes_;
  Box ahead_;  // what read_ahead() has yet to ask for
  int ahead_per_row_ = 0;
  Pixel* const pixels_;  // pixel -1 is the fill
  int64_t group_ = -1;
};

// Writes every view's target.
template <class Pixel>
void resample(const Resampling& job, const Threads& threads) {
  const Canvas& canvas = job.canvas;
  constexpr int kRows = kTileSide<Pixel>;
  const int tile_cols = Window<Pixel>::holds_whole(job) ? canvas.cols : kRows;
  const Grid bands{job.targets.size, {kRows, canvas.cols}};
  const int64_t per_group = job.view_count * bands.count();
  const int64_t groups = ceil_div<int64_t>(job.sources.planes(), kGroupSize<Pixel>);
  threads.worth(job.cost()).run(groups * per_group, [&](TaskQueue& queue) {
    Scratch scratch;
    Window<Pixel> window(job, scratch);
    Pixel* const row = scratch.take<Pixel>(tile_cols);
    for (int64_t task; queue.next(task);) {
      const int64_t group = task / per_group;
      const int view = static_cast<int>(task % per_group / bands.count());
      const Span rows = bands.at(task % bands.count()).rows;
      const PlaneGroup<Pixel> targets(job.targets, group, view);
      Span covered[kRows];
      for (int y = rows.begin; y < rows.end; ++y)
        covered[y - rows.begin] = canvas.constant_fill() ? canvas.covered(job.views[view], y) : Span{0, canvas.cols};
      for (int left = 0; left < canvas.cols; left += tile_cols) {
        const Span cols{left, std::min(left + tile_cols, canvas.cols)};
        const Span next = cols.shifted(tile_cols).clipped({0, canvas.cols});
        TapRow taps = window.load(group, view, {rows, cols});
        window.expect(group, view, {rows, next});
        for (int y = rows.begin; y < rows.end; ++y) {
          window.read_ahead();
          if (!next.empty()) targets.prefetch(y, next);
          const Span read = covered[y - rows.begin].clipped(cols);
          if (read.size() < cols.size()) std::fill_n(row, cols.size(), window.fill());
          taps.for_each_run(y, read, [&](Span run) {
            Pixel* const out = row + (run.begin - left);
            window.read(taps, {0, run.size()}, [=](ptrdiff_t x, Pixel value) { out[x] = value; });
          });
          targets.unpack(row, {{y, y + 1}, cols});
        }
      }
    }
  });
}

}  // namespace rotsym::ROTSYM_TARGET
