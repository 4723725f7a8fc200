// The adjoint of WinogradConvolution. At each point it is the adjoint of a direct convolution.
#pragma once

#include <vector>

#include "cpu/correlation.h"
#include "cpu/gradients.h"
#include "cpu/winograd.h"

namespace rotsym::ROTSYM_TARGET {

class WinogradAdjoint {
 public:
  const WinogradShape shape;

  // Without `points`, it gives only the weights' gradient.
  WinogradAdjoint(const Layer& layer, const std::vector<Matrices>& points) : shape(layer), layer_(layer) {
    for (const Matrices& point : points) points_.emplace_back(layer, point);
  }

  // The length of the weights' gradient at all points.
  ptrdiff_t sums() const { return shape.points * sums_per_point(); }

  // Transforms `tiles` tiles of the output's gradient into row y of `grad`.
  void transform(const Vec* pixels, int tiles, const Rows& grad, int y) const {
    shape.with_tile([&](auto tile) { transform<tile>(pixels, tiles, grad, y); });
  }

  void add_weight_gradient(const Rows& grad, Span rows, int tiles, const Rows& spectra, Real* out) const {
    for (int point = 0; point < shape.points; ++point)
      ROTSYM_TARGET::add_weight_gradient(layer_, shape.depth(), grad, rows, columns(point, tiles, grad), spectra,
                                         out + point * sums_per_point());
  }

  // Adds to an input row what `grad` sends it. `spectrum` is room for one transformed row.
  void add_row(const Rows& grad, int tiles, int y, const Rows& spectrum, Vec* first) const {
    if (shape.chunks > 1) spectrum.zero();
    const Finish finish = shape.chunks > 1 ? Finish::kAdd : Finish::kStore;
    for (int point = 0; point < shape.points; ++point)
      if (!points_[point].send_row(grad, columns(point, tiles, grad), y, spectrum, finish)) return;
    const ptrdiff_t channels = shape.channels, step = shape.tile * channels, pitch = spectrum.pitch / kPoints;
    const Vec* const points = spectrum.data;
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
        d[6] += even, d[2] += low * even, d[4] -= middle * even;
        d[5] += odd, d[1] += low * odd, d[3] -= middle * odd;
      }
      ROTSYM_UNROLL for (int i = 0; i < kPoints; ++i) d[i] += load(pixels + i * channels);
      ROTSYM_UNROLL for (int i = 0; i < kPoints; ++i) store(pixels + i * channels, d[i]);
    });
  }

  // From the weights' gradient at the points to that of the taps.
  Matrices taps(Real* at_points, Scratch& scratch) const {
    const Matrices taps(scratch, layer_.kernel, layer_.kernel * layer_.inputs, layer_.outputs);
    std::fill_n(taps.data, taps.size(), Real{0});
    for (int point = 0; point < shape.points; ++point)
      shape.add_shares<true>(point, taps, {taps.count, shape.depth(), taps.cols, at_points + point * sums_per_point()});
    return taps;
  }

 private:
  ptrdiff_t sums_per_point() const { return static_cast<ptrdiff_t>(layer_.kernel) * shape.depth() * layer_.outputs; }

  static Columns columns(int point, int tiles, const Rows& spectra) {
    const int first = point * (spectra.cols.size() / kPoints);
    return {tiles, first, first, 1};
  }

  template <int Tile>
  void transform(const Vec* first, int tiles, const Rows& grad, int y) const {
    const ptrdiff_t outputs = layer_.outputs, pitch = grad.pitch / kPoints;
    Vec* const spectrum = grad.at(y, 0);
    constexpr int kEven = (Tile - 1) / 2 * 2, kOdd = Tile / 2 * 2 - 1;  // the last of each
    for_each_register(tiles, outputs, [=](ptrdiff_t t, ptrdiff_t c, auto store) ROTSYM_INLINED {
      const Vec* const pixels = first + t * Tile * outputs + c;
      Vec* const out = spectrum + t * outputs + c;
      Register g[Tile];
      ROTSYM_UNROLL for (int i = 0; i < Tile; ++i) g[i] = load(pixels + i * outputs);
      store(out, g[0]);
      store(out + 7 * pitch, g[Tile - 1]);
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
  std::vector<TransposedConvolution> points_;
};

}  // namespace rotsym::ROTSYM_TARGET
