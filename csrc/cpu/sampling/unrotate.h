// The kernels of `rotsym_ext.unrotate` that pool the views. They take a tile of the result through all its views, so no
// view is stored.
#pragma once

#include <numeric>

#include "cpu/sampling/coverage.h"
#include "cpu/sampling/resample_backward.h"

namespace rotsym::ROTSYM_TARGET {

inline PlaneStack<int32_t> winner_planes(const Unrotation& job) {
  return {job.winners, job.batch, 1, job.canvas.channels, {job.canvas.rows, job.canvas.cols}};
}

// Pools one tile of one group of planes at a time.
template <class Pixel>
class TilePool {
 public:
  static constexpr int kSide = kTileSide<Pixel>;

  TilePool(const Unrotation& job, const Resampling& views, const Coverage& coverage, Interrupt* interrupt,
           Scratch& scratch)
      : job_(job),
        views_(views),
        coverage_(coverage),
        interrupt_(interrupt),
        window_(views, scratch),
        buffers_(scratch.take<Pixel>((kMostSplits + 1) * kArea)) {
    // Mirroring the input swaps the halves of the views, and turning it rolls the quarters of each half.
    if (static_cast<int>(job.views.size()) > job.angles) splits_[split_count_++] = job.angles;
    if (job.angles % 4 == 0) splits_[split_count_++] = job.angles / 4;
    if (job.angles % 2 == 0) splits_[split_count_++] = job.angles / 2;
  }

  void run(int64_t group, const Box& tile) {
    group_ = group;
    tile_ = tile;
    if (job_.reduce == Reduce::kMean)
      mean();
    else
      maximum();
    PlaneGroup<Pixel>(views_.targets, group, 0).unpack(buffers_, tile);
  }

 private:
  static constexpr int kArea = kSide * kSide, kMostSplits = 3;

  // Calls visit(offset in the tile, value) where a view of the chunk has a say. The view `next` is prefetched, or if it
  // is not in the chunk, the first of the tile to the right.
  template <class Visit>
  void for_each_sample(int view, int next, Visit visit) {
    const int own = view - job_.chunk.begin;
    const Box tile = tile_;
    TapRow taps = window_.load(group_, own, tile);
    if (job_.chunk.contains(next))
      window_.expect(group_, next - job_.chunk.begin, tile);
    else
      window_.expect(group_, 0, Box{tile.rows, tile.cols.shifted(kSide)}.clipped(views_.targets.size));
    for (int y = tile.rows.begin; y < tile.rows.end; ++y) {
      window_.read_ahead();
      coverage_.for_each_counted(own, y, tile.cols, [&](Span cols) ROTSYM_INLINED {
        const ptrdiff_t first = (y - tile.rows.begin) * tile.cols.size() + cols.begin - tile.cols.begin;
        taps.list(y, cols);
        window_.read(taps, {0, cols.size()}, [=](ptrdiff_t x, Pixel value) ROTSYM_INLINED { visit(first + x, value); });
      });
    }
    interrupt_.after(kArea * kGroupSize<Pixel>);
  }

  // Sums the views in pairs that a turn or a mirror of the input only swaps, so it turns the mean bit for bit. It uses
  // the buffers from `sums` on, and returns false if none of the views is in the chunk. The view `next` follows them.
  bool sum_views(int split, int first, int next, Pixel* sums) {
    const int area = tile_.area();
    if (split == split_count_) {
      const Span run = Span{first, first + job_.angles / std::gcd(job_.angles, 4)}.clipped(job_.chunk);
      if (!run.empty()) std::fill_n(sums, area, Pixel{});
      for (int view = run.begin; view < run.end; ++view)
        for_each_sample(view, view + 1 < run.end ? view + 1 : next,
                        [=](ptrdiff_t i, Pixel value) { sums[i] += value; });
      return !run.empty();
    }
    const int second = first + splits_[split];
    if (!sum_views(split + 1, first, second, sums)) return sum_views(split + 1, second, next, sums);
    if (sum_views(split + 1, second, next, sums + kArea))
      for (int i = 0; i < area; ++i) sums[i] += sums[kArea + i];
    return true;
  }

  void mean() {
    sum_views(0, 0, -1, buffers_);
    Pixel* sum = buffers_;
    for (int y = tile_.rows.begin; y < tile_.rows.end; ++y)
      for (int x = tile_.cols.begin; x < tile_.cols.end; ++x) *sum++ /= coverage_.count(y, x);
  }

  void maximum() {
    Pixel *const best = buffers_, *const winners = buffers_ + kArea;
    std::fill_n(best, tile_.area(), -kInfinity - Pixel{});
    std::fill_n(winners, tile_.area(), -1 - Pixel{});
    for (int view = job_.chunk.begin; view < job_.chunk.end; ++view)
      for_each_sample(view, view + 1, [=, number = static_cast<Real>(view) - Pixel{}](ptrdiff_t i, Pixel value) {
        const auto wins = (~(value <= best[i]) & (best[i] == best[i])) | (winners[i] < 0);  // the first NaN stays
        best[i] = wins ? value : best[i];
        winners[i] = wins ? number : winners[i];
      });
    PlaneGroup<Pixel, int32_t>(winner_planes(job_), group_, 0).unpack(winners, tile_);
  }

  const Unrotation& job_;
  const Resampling& views_;
  const Coverage& coverage_;
  InterruptCheck interrupt_;
  Window<Pixel> window_;
  Pixel* const buffers_;     // [buffer][row][col] of the tile
  int splits_[kMostSplits];  // from the first view of one part to that of its twin, outermost first
  int split_count_ = 0;
  int64_t group_ = 0;
  Box tile_;
};

template <class Pixel>
void pool_views(const Unrotation& job, const Resampling& views, const Threads& threads) {
  Scratch shared;
  const Coverage coverage(job, threads, shared);
  const Grid tiles{views.targets.size, {TilePool<Pixel>::kSide, TilePool<Pixel>::kSide}};
  const int64_t groups = ceil_div<int64_t>(views.sources.planes(), kGroupSize<Pixel>);
  threads.worth(views.cost()).run(groups * tiles.count(), [&](TaskQueue& queue) {
    Scratch scratch;
    TilePool<Pixel> pool(job, views, coverage, threads.interrupt, scratch);
    for (int64_t task; queue.next(task);) pool.run(task / tiles.count(), tiles.at(task % tiles.count()));
  });
}

template <class Pixel>
void mean_backward(const Unrotation& job, const Resampling& views, const Threads& threads) {
  Scratch scratch;
  const Coverage coverage(job, threads, scratch);
  resample_backward<Pixel>(views, threads, [&](int64_t group, int view) {
    return [&, view, grads = PlaneGroup<Pixel>(views.targets, group, 0)](int y, Span cols, Pixel* pixels) {
      grads.pack({{y, y + 1}, cols}, pixels);
      Real shares[TapRow::kPixels] = {};
      coverage.for_each_counted(view, y, cols, [&](Span counted) {
        for (int x = counted.begin; x < counted.end; ++x) shares[x - cols.begin] = 1 / coverage.count(y, x);
      });
      for (int x = 0; x < cols.size(); ++x) pixels[x] = shares[x] > 0 ? pixels[x] * shares[x] : Pixel{};
    };
  });
}

template <class Pixel>
void maximum_backward(const Unrotation& job, const Resampling& views, const Threads& threads) {
  resample_backward<Pixel>(views, threads, [&](int64_t group, int view) {
    const PlaneGroup<Pixel> grads(views.targets, group, 0);
    const PlaneGroup<Pixel, int32_t> winners(winner_planes(job), group, 0);
    return [=, number = static_cast<Real>(job.chunk.begin + view)](int y, Span cols, Pixel* pixels) {
      Pixel numbers[TapRow::kPixels];
      grads.pack({{y, y + 1}, cols}, pixels);
      winners.pack({{y, y + 1}, cols}, numbers);
      for (int x = 0; x < cols.size(); ++x) pixels[x] = numbers[x] == number ? pixels[x] : Pixel{};
    };
  });
}

}  // namespace rotsym::ROTSYM_TARGET
