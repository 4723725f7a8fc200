// dgrad and wgrad of WinogradConvolution: its transforms transposed, around a direct dgrad or wgrad at each point. In
// this file a tile is a Winograd tile.
#pragma once

#include <vector>

#include "cpu/conv/dgrad.h"
#include "cpu/conv/wgrad.h"
#include "cpu/conv/winograd.h"

namespace rotsym::ROTSYM_TARGET {

class WinogradBackward {
 public:
  const WinogradShape shape;
  const bool pairs_rows;  // in dgrad; see row_pairs.h

  // `points` is the transformed filter. It may be empty if only wgrad is needed.
  WinogradBackward(const Layer& layer, const std::vector<Matrices>& points, bool pairs_rows)
      : shape(layer), pairs_rows(pairs_rows && !points.empty()), layer_(layer) {
    for (const Matrices& point : points) {
      if (pairs_rows)
        pack_for_pairs(point);
      else
        points_.emplace_back(layer, point);
    }
  }

  // The length of wgrad()'s `out`, which stays in the transformed domain until to_hwio().
  ptrdiff_t wgrad_size() const { return shape.points * wgrad_size_per_point(); }

  // A dy: transforms `tiles` tiles of the output gradient into row y of `grad`.
  void transform_gradient(const Vec* pixels, int tiles, const RowBuffer& grad, int y) const {
    shape.with_tile([&](auto tile) { transform_gradient<tile>(pixels, tiles, grad, y); });
  }

  // The most rows for one call of wgrad(). They wait transformed, and where a full panel of them would crowd L2, the
  // lanes make K long enough with fewer.
  int band_rows(int tiles) const {
    constexpr int kCrowdingBytes = 256 << 10, kFewerTiles = 24;
    const bool crowds = kLanes > 1 && int64_t{kPanelPixels} * kPoints * kBytes * layer_.outputs > kCrowdingBytes;
    return crowds ? std::max(1, kFewerTiles / tiles) : panel_rows(tiles);
  }

  void wgrad(const RowBuffer& grad, Span rows, int tiles, const RowBuffer& transformed, Real* out) const {
    for (int point = 0; point < shape.points; ++point)
      ROTSYM_TARGET::wgrad(layer_, shape.depth(), grad, rows, columns(point, tiles, grad), transformed,
                           out + point * wgrad_size_per_point());
  }

  // Adds to row y of the input gradient, which starts at `first`. `transformed_row` is room for one row, and `pairs` is
  // for the transposed layer.
  void dgrad_row(const RowBuffer& grad, int tiles, int y, const RowBuffer& transformed_row, RowPairs& pairs,
                 Vec* first) const {
    if (shape.chunks > 1) transformed_row.zero();
    const StoreMode mode = shape.chunks > 1 ? StoreMode::kAccumulate : StoreMode::kOverwrite;
    if (kLanes > 1 && pairs_rows) {
      const auto products = [&](int point, Span block) {
        return transformed_row.at(y, columns(point, tiles, grad).first_in + block.begin);
      };
      pairs.row(paired_, grad, y, {0, tiles}, products, [](Span) {});
    } else {
      for (int point = 0; point < shape.points; ++point)
        if (!points_[point].row(grad, columns(point, tiles, grad), y, transformed_row, mode)) return;
    }
    const ptrdiff_t channels = shape.channels, step = shape.tile * channels, pitch = transformed_row.pitch / kPoints;
    const Vec* const points = transformed_row.data;
    for_each_register(tiles + shape.chunks - 1, channels, [=](ptrdiff_t t, ptrdiff_t c, auto store) ROTSYM_INLINED {
      const Vec* const in = points + t * channels + c;
      Vec* const pixels = first + t * step + c;
      const Register zero = load(in), infinity = load(in + 7 * pitch);
      const Register zeros = Real{5.25} * zero, infinities = Real{5.25} * infinity;
      Register d[kPoints] = {-zero, -infinity, zeros, infinities, -zeros, -infinities, zero, infinity};
      ROTSYM_UNROLL for (int i = 0; i < 3; ++i) {
        const auto [at, middle, low] = kPairs[i];
        const Register plus = load(in + (2 * i + 1) * pitch), minus = load(in + (2 * i + 2) * pitch);
        const Register even = plus + minus, odd = at * (plus - minus);
        d[6] += even;
        d[2] += low * even;
        d[4] -= middle * even;
        d[5] += odd;
        d[1] += low * odd;
        d[3] -= middle * odd;
      }
      ROTSYM_UNROLL for (int i = 0; i < kPoints; ++i) d[i] += load(pixels + i * channels);
      ROTSYM_UNROLL for (int i = 0; i < kPoints; ++i) store(pixels + i * channels, d[i]);
    });
  }

  // G^T: from wgrad()'s sums at the points to the gradient of the weights.
  Matrices to_hwio(Real* at_points, Scratch& scratch) const {
    const Matrices hwio(scratch, layer_.kernel, layer_.kernel * layer_.inputs, layer_.outputs);
    std::fill_n(hwio.data, hwio.size(), Real{0});
    for (int point = 0; point < shape.points; ++point)
      shape.add_filter_transform<true>(
          point, hwio, {hwio.count, shape.depth(), hwio.cols, at_points + point * wgrad_size_per_point()});
    return hwio;
  }

 private:
  // At a stride of 1, dgrad is a convolution by the transposed kernel rows in reverse order.
  void pack_for_pairs(const Matrices& point) {
    Scratch scratch;
    const Matrices rows = point.transposed(scratch, 0, 1);
    for (int i = 0; i < rows.count / 2; ++i) std::swap_ranges(rows.at(i), rows.at(i + 1), rows.at(rows.count - 1 - i));
    paired_.emplace_back(RowPairs::filter_transform(layer_, rows, scratch));
  }

  ptrdiff_t wgrad_size_per_point() const {
    return static_cast<ptrdiff_t>(layer_.kernel) * shape.depth() * layer_.outputs;
  }

  static ConvColumns columns(int point, int tiles, const RowBuffer& transformed) {
    const int first = point * (transformed.cols.size() / kPoints);
    return {tiles, first, first, 1};
  }

  template <int TileSize>
  void transform_gradient(const Vec* first, int tiles, const RowBuffer& grad, int y) const {
    const ptrdiff_t outputs = layer_.outputs, pitch = grad.pitch / kPoints;
    Vec* const transformed_row = grad.at(y, 0);
    constexpr int kEven = (TileSize - 1) / 2 * 2, kOdd = TileSize / 2 * 2 - 1;  // where Horner's rule starts
    for_each_register(tiles, outputs, [=](ptrdiff_t t, ptrdiff_t c, auto store) ROTSYM_INLINED {
      const Vec* const pixels = first + t * TileSize * outputs + c;
      Vec* const out = transformed_row + t * outputs + c;
      Register g[TileSize];
      ROTSYM_UNROLL for (int i = 0; i < TileSize; ++i) g[i] = load(pixels + i * outputs);
      store(out, g[0]);
      store(out + 7 * pitch, g[TileSize - 1]);
      ROTSYM_UNROLL for (int i = 0; i < 3; ++i) {
        const Real at = kPairs[i].at;
        Register even = g[kEven], odd = g[kOdd];
        ROTSYM_UNROLL for (int j = kEven - 2; j >= 0; j -= 2) even = at * at * even + g[j];
        ROTSYM_UNROLL for (int j = kOdd - 2; j >= 0; j -= 2) odd = at * at * odd + g[j];
        store(out + (2 * i + 1) * pitch, even + at * odd);
        store(out + (2 * i + 2) * pitch, even - at * odd);
      }
    });
  }

  Layer layer_;
  std::vector<DirectDgrad> points_;
  std::vector<PackedFilter> paired_;  // instead, if it `pairs_rows`
};

}  // namespace rotsym::ROTSYM_TARGET
