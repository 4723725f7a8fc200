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
  void add_row(const Rows& grad, int tiles, int y, const Rows& spectrum, Vec* pixels) const {
    if (shape.chunks > 1) spectrum.zero();
    const Finish finish = shape.chunks > 1 ? Finish::kAdd : Finish::kStore;
    for (int point = 0; point < shape.points; ++point)
      if (!points_[point].send_row(grad, columns(point, tiles, grad), y, spectrum, finish)) return;
    const ptrdiff_t channels = shape.channels, pitch = spectrum.pitch / kPoints;
    const Vec* in = spectrum.data;
    for (int t = tiles + shape.chunks - 1; t > 0; --t, pixels += shape.tile * channels, in += channels)
      for_each_register(channels, [&](ptrdiff_t c, auto store) ROTSYM_INLINED {
        const Register zero = load(in + c), infinity = load(in + c + 7 * pitch);
        const Register zeros = Real{5.25} * zero, infinities = Real{5.25} * infinity;
        Register d[kPoints] = {-zero, -infinity, zeros, infinities, -zeros, -infinities, zero, infinity};
        ROTSYM_UNROLL for (int i = 0; i < 3; ++i) {
          const auto [at, middle, low] = kPairs[i];
          const Register plus = load(in + c + (2 * i + 1) * pitch), minus = load(in + c + (2 * i + 2) * pitch);
          const Register even = plus + minus, odd = at * (plus - minus);
          d[6] += even, d[2] += low * even, d[4] -= middle * even;
          d[5] += odd, d[1] += low * odd, d[3] -= middle * odd;
        }
        ROTSYM_UNROLL for (int i = 0; i < kPoints; ++i) d[i] += load(pixels + c + i * channels);
        ROTSYM_UNROLL for (int i = 0; i < kPoints; ++i) store(pixels + c + i * channels, d[i]);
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
  void transform(const Vec* pixels, int tiles, const Rows& grad, int y) const {
    const ptrdiff_t outputs = layer_.outputs, pitch = grad.pitch / kPoints;
    Vec* out = grad.at(y, 0);
    constexpr int kEven = (Tile - 1) / 2 * 2, kOdd = Tile / 2 * 2 - 1;  // the last of each
    for (; tiles > 0; --tiles, pixels += Tile * outputs, out += outputs)
      for_each_register(outputs, [&](ptrdiff_t c, auto store) ROTSYM_INLINED {
        Register g[Tile];
        ROTSYM_UNROLL for (int i = 0; i < Tile; ++i) g[i] = load(pixels + c + i * outputs);
        store(out + c, g[0]);
        store(out + c + 7 * pitch, g[Tile - 1]);
        ROTSYM_UNROLL for (int i = 0; i < 3; ++i) {
          const Real at = kPairs[i].at;
          Register even = g[kEven], odd = g[kOdd];
          ROTSYM_UNROLL for (int j = kEven - 2; j >= 0; j -= 2) even = at * at * even + g[j];
          ROTSYM_UNROLL for (int j = kOdd - 2; j >= 0; j -= 2) odd = at * at * odd + g[j];
          store(out + c + (2 * i + 1) * pitch, even + at * odd);
          store(out + c + (2 * i + 2) * pitch, even - at * odd);
        }
      });
  }

  Layer layer_;
  std::vector<TransposedConvolution> points_;
};

}  // namespace rotsym::ROTSYM_TARGET
