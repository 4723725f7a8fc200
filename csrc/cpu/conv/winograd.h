// Winograd's F(9 - n, n) in one dimension, along rows, for kernels of n = 2 to 6 taps. Its 8 interpolation points are
// 0, ±1, ±2, ±1/2 and infinity. Between the input and output transforms, a GEMM at each point sums over kernel rows and
// channels. In this file a tile is a Winograd tile: 8 input pixels of one row, and the 9 - n outputs that they give.
//
// A longer kernel is cut into chunks 4 taps apart, which read neighbouring tiles and so only lengthen K. A stride of s
// is a stride of 1 over wide pixels of s times the channels, which is how an HWC row already lies in memory.
#pragma once

#include <vector>

#include "cpu/conv/row_pairs.h"

namespace rotsym::ROTSYM_TARGET {

constexpr int kPoints = 8;

// The rows of the input transform for a pair of points ±at. The polynomial whose roots are all three pairs is x^6 -
// 5.25 x^4 + 5.25 x^2 - 1, and without this pair it is x^4 - middle x^2 + low.
struct PointPair {
  Real at, middle, low;
};
constexpr PointPair kPairs[3] = {{1, 4.25, 1}, {2, 1.25, 0.25}, {0.5, 5, 4}};

struct WinogradShape {
  int tile;      // outputs per tile
  int chunks;    // of the kernel
  int points;    // infinity is left out where no chunk has the last tap
  int channels;  // of a wide input pixel
  int stride;

  explicit WinogradShape(const Layer& layer) : channels(layer.stride * layer.inputs), stride(layer.stride) {
    const int taps = std::max(ceil_div(layer.kernel, layer.stride), 2);
    tile = taps <= 6 ? kPoints + 1 - taps : 4;
    chunks = taps <= 6 ? 1 : ceil_div(taps - 1, 4);
    points = chunks * tile < taps || chunks == 1 ? kPoints : kPoints - 1;
  }

  // Calls body(tile), as a compile-time constant.
  template <int TileSize = 3, class Body>
  ROTSYM_INLINE void with_tile(Body body) const {
    if (tile == TileSize) return body(std::integral_constant<int, TileSize>());
    if constexpr (TileSize < kPoints - 1) with_tile<TileSize + 1>(body);
  }

  // The tiles that cover some output columns, and the columns that some tiles write and read. `origin` is where tile 0
  // starts: the first column of the output, or of the padded input.
  Span tiles_of(Span cols, int origin) const {
    return {(cols.begin - origin) / tile, ceil_div(cols.end - origin, tile)};
  }
  Span outputs_of(Span tiles, int origin) const { return {origin + tiles.begin * tile, origin + tiles.end * tile}; }
  Span inputs_of(Span tiles, int origin) const {
    return {origin + tiles.begin * tile * stride, origin + ((tiles.end + chunks - 2) * tile + kPoints) * stride};
  }

  int depth() const { return chunks * channels; }

  // G g: the filter at each point, as [ky][chunk, input][output].
  std::vector<Matrices> filter_transform(const Matrices& taps, Scratch& scratch) const {
    std::vector<Matrices> result;
    for (int point = 0; point < points; ++point) {
      const Matrices& at_point = result.emplace_back(scratch, taps.count, depth(), taps.cols);
      std::fill_n(at_point.data, at_point.size(), Real{0});
      add_filter_transform<false>(point, taps, at_point);
    }
    return result;
  }

  // Accumulates one point's filter transform into `at_point` or, with `Adjoint`, its transpose into `hwio`.
  template <bool Adjoint>
  void add_filter_transform(int point, const Matrices& taps, const Matrices& at_point) const {
    Real coefficients[kPoints];
    filter_coefficients(point, coefficients);
    for (int ky = 0; ky < taps.count; ++ky)
      for (int chunk = 0; chunk < chunks; ++chunk)
        for (int tap = 0; tap < (chunk < chunks - 1 ? tile : kPoints + 1 - tile); ++tap) {
          const ptrdiff_t first = static_cast<ptrdiff_t>(chunk * tile + tap) * channels;
          const Real coefficient = coefficients[tap];
          if (coefficient == 0 || first >= taps.rows) continue;
          Real *own = taps.at(ky, first), *shared = at_point.at(ky, chunk * channels);
          const ptrdiff_t size = std::min<ptrdiff_t>(channels, taps.rows - first) * taps.cols;
          add_scaled(coefficient, Adjoint ? shared : own, size, Adjoint ? own : shared);
        }
  }

  // One row of G: powers of the point over its Lagrange denominator. Infinity selects the last tap.
  void filter_coefficients(int point, Real* coefficients) const {
    constexpr double kAt[kPoints - 1] = {0, 1, -1, 2, -2, 0.5, -0.5};
    constexpr double kDenominators[kPoints - 1] = {-1, -4.5, -4.5, 90, 90, 45.0 / 32, 45.0 / 32};
    double coefficient = point < kPoints - 1 ? 1 / kDenominators[point] : 0;
    for (int tap = 0; tap < kPoints; ++tap) {
      coefficients[tap] = point < kPoints - 1 ? static_cast<Real>(coefficient) : tap == kPoints - tile;
      if (point < kPoints - 1) coefficient *= kAt[point];
    }
  }

  // A buffer for transformed rows, each [point][tile][channel], for `tiles` tiles of output.
  RowBuffer allocate_transformed(Scratch& scratch, Span rows, int tiles, int width, int kept) const {
    return RowBuffer(scratch, rows, {0, kPoints * ((tiles + chunks - 1) | 1)}, width, kept);
  }
};

class WinogradConvolution {
 public:
  const WinogradShape shape;
  const bool pairs_rows;  // see row_pairs.h

  WinogradConvolution(const LayerTensors& p, const std::vector<Matrices>& points, bool pairs_rows)
      : shape(p.layer), pairs_rows(pairs_rows), layer_(p.layer), epilogue_(p.layer), bias_(p.padded_bias()) {
    for (const Matrices& point : points) {
      Scratch scratch;
      filters_.emplace_back(pairs_rows ? RowPairs::filter_transform(layer_, point, scratch) : point);
    }
    const int tiles = filters_[0].mr;
    block_tiles_ = tiles * std::max(1, kProductBytes / (kPoints * kBytes * layer_.outputs * tiles));
  }

  // The size of row()'s `products`, which holds the GEMMs' results until the output transform.
  ptrdiff_t product_size() const { return kPoints * product_pitch() + kPerRegister; }

  // B^T d: transforms an input row for the output `tiles`, starting at pixel `first`. For winograd_guards.h it also
  // keeps the running maximum magnitude of each channel of a wide pixel in `peaks`. `Signed` is false where the row is
  // known not to be negative.
  template <bool Signed>
  void input_transform(const Vec* first, Span tiles, const RowBuffer& transformed, int y, Vec* peaks) const {
    const ptrdiff_t channels = shape.channels, step = shape.tile * channels, pitch = transformed.pitch / kPoints;
    Vec* const transformed_row = transformed.at(y, tiles.begin);
    const int tile = shape.tile, last = tiles.size() + shape.chunks - 2;
    for_each_register(last + 1, channels, [=](ptrdiff_t t, ptrdiff_t c, auto store) ROTSYM_INLINED {
      const Vec* const pixels = first + t * step + c;
      Vec* const out = transformed_row + t * channels + c;
      Register d[kPoints];
      ROTSYM_UNROLL for (int i = 0; i < kPoints; ++i) d[i] = load(pixels + i * channels);
      // Tiles overlap, so the later pixels are left to the next tile.
      const auto size = [&](int i) ROTSYM_INLINED { return Signed ? magnitude(d[i]) : d[i]; };
      Register peak = larger(larger(size(0), size(1)), larger(size(2), size(3)));
      if (tile > 4 || t == last) peak = larger(larger(size(4), size(5)), peak);
      if (tile > 6 || t == last) peak = larger(larger(size(6), size(7)), peak);
      store(peaks + c, larger(peak, load(peaks + c)));
      store(out, d[6] - d[0] + Real{5.25} * (d[2] - d[4]));
      store(out + 7 * pitch, d[7] - d[1] + Real{5.25} * (d[3] - d[5]));
      ROTSYM_UNROLL for (int i = 0; i < 3; ++i) {
        const auto [at, middle, low] = kPairs[i];
        const Register even = d[6] + low * d[2] - middle * d[4], odd = d[5] + low * d[1] - middle * d[3];
        store(out + (2 * i + 1) * pitch, even + at * odd);
        store(out + (2 * i + 2) * pitch, even - at * odd);
      }
    });
  }

  // Writes full `tiles` of unpooled row y. It works in blocks of tiles whose products fit in L1.
  void row(const RowBuffer& transformed, int y, Span tiles, Vec* products, Vec* out) const {
    const Vec* rows[kMaxKernel];
    const GemmArgs args = row_gemm_args(layer_, transformed, y, {tiles.size(), tiles.begin, tiles.begin, 1}, rows);
    const ptrdiff_t pitch = transformed.pitch / kPoints;
    const PackedFilter& filter = filters_[0];
    const EvenSplit blocks(tiles.size(), block_tiles_);
    for (int block = 0, first = 0; block < blocks.parts; first += blocks.size(block++)) {
      const int count = blocks.size(block);
      const EvenSplit split(count, filter.mr);
      if (kLanes > 1 ? filter.blocks.parts == 1 : split.parts == 1) {
        // One batched call for all points: with few channels a single GEMM is shorter than a call's overhead.
        const GemmBatch points{shape.points, pitch, product_pitch(), 1};
        for (int part = 0, tile = 0; part < split.parts; tile += split.size(part++))
          gemm(filter, args, (first + tile) * args.step, split.size(part), points, products + tile * args.out_step);
      } else {
        for (int point = 0; point < shape.points; ++point)
          gemm(filters_[point], args, point * pitch + first * args.step, split, products + point * product_pitch());
      }
      if (shape.points < kPoints) std::fill_n(products + shape.points * product_pitch(), count * layer_.outputs, Vec{});
      finish(products, {first, first + count}, out);
    }
  }

  // As row(), if this layer `pairs_rows`.
  void paired_row(const RowBuffer& transformed, int y, Span tiles, RowPairs& pairs, Vec* products, Vec* out) const {
    pairs.row(
        filters_, transformed, y, tiles, [&](int point, Span) { return products + point * product_pitch(); },
        [&](Span block) { finish(products, block.shifted(-tiles.begin), out); });
  }

 private:
  static constexpr int kProductBytes = 12 << 10;  // leaves most of L1 to the rows that stream through it

  ptrdiff_t product_pitch() const { return (block_tiles_ * layer_.outputs) | 1; }

  // From the products of some `tiles` to their pixels in the row that starts at `out`.
  ROTSYM_INLINE void finish(const Vec* products, Span tiles, Vec* out) const {
    const ptrdiff_t per_tile = static_cast<ptrdiff_t>(shape.tile) * layer_.outputs;
    Vec* const pixels = out + tiles.begin * per_tile;
    shape.with_tile([&](auto tile) { output_transform<tile>(products, tiles.size(), pixels); });
    epilogue_.leak(pixels, tiles.size() * per_tile);
  }

  // A^T m, fused with the bias and the epilogue.
  template <int TileSize>
  void output_transform(const Vec* first, int tiles, Vec* pixels) const {
    const ptrdiff_t outputs = layer_.outputs, pitch = product_pitch();
    const Real* const bias = bias_.data();
    const Epilogue epilogue = epilogue_;
    for_each_register(tiles, outputs, [=](ptrdiff_t t, ptrdiff_t c, auto store) ROTSYM_INLINED {
      const Vec* const products = first + t * outputs + c;
      Vec* const out = pixels + t * TileSize * outputs + c;
      Register m[kPoints];
      ROTSYM_UNROLL for (int i = 0; i < kPoints; ++i) m[i] = load(products + i * pitch);
      m[1] += operand(bias + c, 0);  // point 1 has a coefficient of 1 in every output
      const Register ones[2] = {m[1] + m[2], m[1] - m[2]}, twos[2] = {m[3] + m[4], m[3] - m[4]};
      const Register halves[2] = {m[5] + m[6], m[5] - m[6]};
      ROTSYM_UNROLL for (int i = 0; i < TileSize; ++i) {
        const Real power = 1 << i;
        Register value = ones[i % 2] + power * twos[i % 2] + (1 / power) * halves[i % 2];
        if (i == 0) value += m[0];
        if (i == TileSize - 1) value += m[7];
        store(out + i * outputs, epilogue.clamp(value));
      }
    });
  }

  Layer layer_;
  Epilogue epilogue_;
  std::vector<Real> bias_;
  std::vector<PackedFilter> filters_;  // per point
  int block_tiles_;                    // the tiles in one block of row()
};

}  // namespace rotsym::ROTSYM_TARGET
