// The adjoint of resample.h.
//
// A task owns a block of the sources' gradient, and visits the tiles of the targets that read it. Tiles come in one
// order whatever the blocks are, so the sums do not depend on the threads.
#pragma once

#include "cpu/sampling/resample.h"

namespace rotsym::ROTSYM_TARGET {

// Calls visit(tile) for the tiles of `region` that may read `block`. Halving skips the others in few steps.
template <class Visit>
void for_each_reader(const Canvas& canvas, const View& view, const Box& block, const Box& region, Visit& visit) {
  const Box read = canvas.reads(view, region);
  if (read.rows.clipped(block.rows).empty() || read.cols.clipped(block.cols).empty()) return;
  Span Box::* const longer = region.rows.size() > region.cols.size() ? &Box::rows : &Box::cols;
  const int tiles = ceil_div((region.*longer).size(), TapRow::kPixels);
  if (tiles == 1) return visit(region);
  Box first = region, second = region;
  (first.*longer).end = (second.*longer).begin = (region.*longer).begin + tiles / 2 * TapRow::kPixels;
  for_each_reader(canvas, view, block, first, visit);
  for_each_reader(canvas, view, block, second, visit);
}

// Blocks that stay in cache, and smaller ones if threads would idle.
inline Grid gradient_blocks(Size map, int64_t most_pixels, int64_t copies, int threads) {
  constexpr int kFewestPixels = 2048;
  Grid grid{map, map};
  const auto area = [&] { return int64_t{grid.box.rows} * grid.box.cols; };
  while (area() > most_pixels || (area() > kFewestPixels && threads > 1 && grid.count() * copies < 2 * threads)) {
    int& longer = grid.box.rows >= grid.box.cols ? grid.box.rows : grid.box.cols;
    longer = ceil_div(longer, 2);
  }
  return grid;
}

// Overwrites `job.sources`. `gradient_of(group, view)` makes a function (y, cols, pixels) that packs a part of a row of
// that target's gradient.
template <class Pixel, class GradientOf>
void resample_backward(const Resampling& job, const Threads& all_threads, GradientOf gradient_of) {
  constexpr int64_t kBlockBytes = 1 << 20;
  const Canvas& canvas = job.canvas;
  const Threads threads = all_threads.worth(job.cost());
  const int64_t sources = ceil_div<int64_t>(job.sources.planes(), kGroupSize<Pixel>) * job.sources.views;
  const Grid blocks = gradient_blocks(job.sources.size, kBlockBytes / sizeof(Pixel), sources, threads.count);
  threads.for_each(sources * blocks.count(), [&](int64_t task) {
    const int64_t group = task / blocks.count() / job.sources.views;
    const int source = static_cast<int>(task / blocks.count() % job.sources.views);
    const Box block = blocks.at(task % blocks.count());
    Scratch scratch;
    Pixel* const sums = scratch.take<Pixel>(block.area() + 1) + 1;
    std::fill_n(sums - 1, block.area() + 1, Pixel{});
    InterruptCheck interrupt(threads.interrupt);
    const Span views = job.frame == Frame::kImage ? Span{0, job.view_count} : Span{source, source + 1};
    for (int view = views.begin; view < views.end; ++view) {
      TapRow taps(canvas, job.views[view], job.frame, block);
      const auto pack_gradient = gradient_of(group, view);
      auto add_tile = [&](const Box& tile) {
        interrupt.after(tile.area() * kGroupSize<Pixel>);
        for (int y = tile.rows.begin; y < tile.rows.end; ++y) {
          taps.list(y, tile.cols);
          const Span xs = taps.readers(tile.cols.size());
          if (xs.empty()) continue;
          // Fewer pixels than a group has planes would be packed one by one.
          const int end = std::min(std::max(xs.end, xs.begin + kGroupSize<Pixel>), tile.cols.size());
          const int begin = std::max(std::min(xs.begin, end - kGroupSize<Pixel>), 0);
          Pixel grads[TapRow::kPixels];
          pack_gradient(y, Span{begin, end}.shifted(tile.cols.begin), grads + begin);
          taps.add(grads, xs, sums);
        }
      };
      for_each_reader(canvas, job.views[view], block, {{0, canvas.rows}, {0, canvas.cols}}, add_tile);
    }
    PlaneGroup<Pixel>(job.sources, group, source).unpack(sums, block);
  });
}

// The same where `job.targets` holds each view's gradient.
template <class Pixel>
void resample_backward(const Resampling& job, const Threads& threads) {
  resample_backward<Pixel>(job, threads, [&](int64_t group, int view) {
    return [grads = PlaneGroup<Pixel>(job.targets, group, view)](int y, Span cols, Pixel* pixels) {
      grads.pack({{y, y + 1}, cols}, pixels);
    };
  });
}

}  // namespace rotsym::ROTSYM_TARGET
