// The kernels of `rotsym_ext.rotate` for nearest-neighbour views, and their adjoint. One tap does not repay packing.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/sampling/tap_row.h"

namespace rotsym::ROTSYM_TARGET {

// Computes the source offsets of a tile of the canvas once, and applies them to many image planes. Tiling keeps a
// slanted walk through the image in cache.
class SourceTable {
 public:
  static constexpr int kPlanes = 16;

  explicit SourceTable(const Rotation& job)
      : job_(job),
        sampler_(job.canvas),
        tile_cols_(job.canvas.cols <= kWidestWhole ? job.canvas.cols : kTileCols),
        rows_(std::min(kPixels / tile_cols_, kMostRows)),
        bands_(ceil_div(job.canvas.rows, rows_)) {}

  // The bands of rows, over all views.
  int64_t bands() const { return static_cast<int64_t>(job_.views.size()) * bands_; }
  int64_t band_size() const { return int64_t{rows_} * job_.canvas.cols; }
  int64_t planes() const { return job_.batch * job_.canvas.channels; }
  double cost() const { return 2.0 * (planes() + 2) * job_.views.size() * job_.canvas.rows * job_.canvas.cols; }

  // Calls visit(offset in the images, offset in the views, width, columns that read the image, their sources, fill)
  // for each row of each tile of a band, in each of the planes [first, last).
  template <class Visit>
  void for_each_row(int64_t band, int64_t first, int64_t last, Visit visit) const {
    const Canvas canvas = job_.canvas;
    const int64_t v = band / bands_, views = static_cast<int64_t>(job_.views.size());
    const View view = job_.views[v];
    const int top = static_cast<int>(band % bands_) * rows_, rows = std::min(rows_, canvas.rows - top);
    Span covered[kMostRows], spans[kMostRows];
    int sources[kPixels + kRun];
    for (int y = 0; y < rows; ++y)
      covered[y] = canvas.constant_fill() ? canvas.covered(view, top + y) : Span{0, canvas.cols};
    for (int left = 0; left < canvas.cols; left += tile_cols_) {
      const int width = std::min(tile_cols_, canvas.cols - left);
      for (int y = 0; y < rows; ++y) {
        const Span cols = covered[y].shifted(-left).clipped({0, width});
        spans[y] = cols.empty() ? Span{} : cols;
        list_sources(view, top + y, spans[y].shifted(left), sources + y * width + spans[y].begin);
      }
      for (int64_t plane = first; plane < std::min(last, planes()); ++plane) {
        const int64_t rotated = (plane / canvas.channels * views + v) * canvas.channels + plane % canvas.channels;
        const Real fill = static_cast<Real>(canvas.fill_of(plane % canvas.channels));
        for (int y = 0; y < rows; ++y)
          visit(plane * canvas.plane(), (rotated * canvas.rows + top + y) * canvas.cols + left, width, spans[y],
                sources + y * width, fill);
      }
    }
  }

 private:
  static constexpr int kPixels = 8192, kMostRows = 128, kTileCols = 128, kWidestWhole = 512;
  static constexpr int kRun = 16;  // list_sources() rounds up to this, to avoid a remainder loop

  void list_sources(const View& view, int row, Span cols, int* __restrict sources) const {
    const Sampler sampler = sampler_;
    const uint64_t down = view.row.per_col, right = view.col.per_col;
    uint64_t i = view.row.fixed(row, cols.begin), j = view.col.fixed(row, cols.begin);
    with_boundary(job_.canvas.boundary, [&](auto boundary) ROTSYM_INLINED {
      for (int x = 0, count = ceil_div(cols.size(), kRun) * kRun; x < count; ++x, i += down, j += right)
        sources[x] = sampler.source<boundary>(i, j);
    });
  }

  const Rotation& job_;
  const Sampler sampler_;
  int tile_cols_, rows_, bands_;
};

inline void rotate_nearest(const Rotation& job, const Threads& threads) {
  const SourceTable table(job);
  const int64_t blocks = ceil_div<int64_t>(table.planes(), SourceTable::kPlanes);
  threads.worth(table.cost()).for_each(blocks * table.bands(), [&](int64_t task) {
    const int64_t first = task / table.bands() * SourceTable::kPlanes;
    const auto copy = [&](int64_t image, int64_t rotated, int width, Span cols, const int* sources, Real fill) {
      const Real* from = static_cast<const Real*>(job.images) + image;
      Real* to = static_cast<Real*>(job.rotated) + rotated;
      if (cols.size() < width) std::fill_n(to, width, fill);
      ROTSYM_UNROLL_BY(8) for (int x = cols.begin; x < cols.end; ++x) to[x] = from[sources[x]];
    };
    table.for_each_row(task % table.bands(), first, first + SourceTable::kPlanes, copy);
  });
}

// Each plane is summed by one thread, in a fixed order.
inline void rotate_nearest_backward(const Rotation& job, const Threads& threads) {
  const SourceTable table(job);
  const int64_t block = std::clamp<int64_t>(table.planes() / threads.count, 1, SourceTable::kPlanes);
  threads.worth(table.cost()).for_each(ceil_div(table.planes(), block), [&](int64_t task) {
    Real* images = static_cast<Real*>(job.images);
    const int64_t first = task * block, last = std::min(first + block, table.planes());
    InterruptCheck interrupt(threads.interrupt);
    for (int64_t row = first * job.canvas.image_rows; row < last * job.canvas.image_rows; ++row) {
      std::fill_n(images + row * job.canvas.image_cols, job.canvas.image_cols, Real{0});
      interrupt.after(job.canvas.image_cols);
    }
    for (int64_t band = 0; band < table.bands(); ++band) {
      interrupt.after((last - first) * table.band_size());
      table.for_each_row(band, first, last,
                         [&](int64_t image, int64_t rotated, int, Span cols, const int* sources, Real) {
                           const Real* from = static_cast<const Real*>(job.rotated) + rotated;
                           for (int x = cols.begin; x < cols.end; ++x) images[image + sources[x]] += from[x];
                         });
    }
  });
}

}  // namespace rotsym::ROTSYM_TARGET
