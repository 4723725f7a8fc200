// The multiplying loops: a tile of pixels by outputs, summed in registers.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/filter.h"

namespace rotsym::ROTSYM_TARGET {

enum class Finish { kStore, kRelu, kAdd };

// The operands of a product, but for the weights.
struct Product {
  const Vec* const* rows;    // the first pixel's run in each row
  int first_row, row_count;  // the filter's rows that `rows` stand for
  ptrdiff_t step;            // from one pixel's runs to the next's
  ptrdiff_t out_step;        // from one pixel's outputs to the next's
  const Real* bias;          // with kRelu, per output and readable up to a whole register; else null
  Finish finish;
};

// The register that multiplies a block's output `o`.
ROTSYM_INLINE Register operand(const Register* values, int o) { return values[o]; }
ROTSYM_INLINE Register operand(const Real* values, int o) {
  return kLanes > 1 ? values[o] - Register{} : load(values + o * kWidth);
}

// sums[s][v] += scalars[s * step] * vectors[v]
template <int Scalars, int Vectors>
ROTSYM_INLINE void accumulate_scalars(Register (&sums)[Scalars][Vectors], const Real* scalars, ptrdiff_t step,
                                      const Register* vectors) {
  Register held[Vectors];
  ROTSYM_UNROLL for (int v = 0; v < Vectors; ++v) held[v] = in_register(vectors[v]);
  ROTSYM_UNROLL for (int s = 0; s < Scalars; ++s) {
    ROTSYM_UNROLL for (int v = 0; v < Vectors; ++v) sums[s][v] += scalars[s * step] * held[v];
  }
}

// sums[p][o] += in[p * step] * weights[o]
template <int Pixels, int Outputs, class Weight>
ROTSYM_INLINE void accumulate(Register (&sums)[Pixels][Outputs], const Vec* in, ptrdiff_t step, const Weight* weights) {
#ifdef ROTSYM_ONE_LANE
  accumulate_scalars(sums, in, step, reinterpret_cast<const Register*>(weights));
#else
  Register held[Pixels];
  ROTSYM_UNROLL for (int p = 0; p < Pixels; ++p) held[p] = Outputs > 1 ? in_register(in[p * step]) : in[p * step];
  ROTSYM_UNROLL for (int o = 0; o < Outputs; ++o) {
    ROTSYM_UNROLL for (int p = 0; p < Pixels; ++p) sums[p][o] += held[p] * operand(weights, o);
  }
#endif
}

// Writes value(sum, old) for the first `outputs` elements of each pixel, which are registers or scalars.
template <int Pixels, int Outputs, class Element, class Value>
ROTSYM_INLINE void store_tile(Register (&sums)[Pixels][Outputs], int outputs, Element* out, ptrdiff_t step,
                              Value value) {
  constexpr int kElements = sizeof(Register) / sizeof(Element);
  const FirstLanes store_last(std::min(outputs - (Outputs - 1) * kElements, kElements));
  ROTSYM_UNROLL for (int p = 0; p < Pixels; ++p, out += step) {
    ROTSYM_UNROLL for (int o = 0; o < Outputs; ++o) {
      Element* const at = out + o * kElements;
      const Register result = value(sums[p][o], load(at));
      kElements == 1 || o + 1 < Outputs ? Whole()(at, result) : store_last(at, result);
    }
  }
}

// The instance of Tile::run<Length, Registers> for a tile's shape.
template <class Tile, int... I>
ROTSYM_INLINE auto tile_function(int length, int registers, std::integer_sequence<int, I...>) {
  static constexpr std::array kTable{
      &Tile::template run<std::min(I % kTilePixels + 1, Tile::longest(I / kTilePixels + 1)), I / kTilePixels + 1>...};
  return kTable[(registers - 1) * kTilePixels + length - 1];
}
template <class Tile>
ROTSYM_INLINE auto tile_function(int length, int registers) {
  return tile_function<Tile>(length, registers, std::make_integer_sequence<int, Tile::kMostRegisters * kTilePixels>());
}

// The limits of a tile of pixels by outputs.
struct PixelTile {
  static constexpr int kMostRegisters = kTileOutputs;
  static constexpr int longest(int registers) { return tile_pixels(registers); }
};

// Tiles of one shape that a single call computes, and the step from each to the next in inputs, outputs and filters.
struct Series {
  int count;
  ptrdiff_t in, out, filter;
};

// The order of each sum is the same in every tile shape, so equal inputs give equal outputs, bit for bit.
struct ProductTile : PixelTile {
  // Computes the outputs from `first` on.
  template <int Pixels, int Outputs>
  static void run(const Filter* filter, const Product& product, int first, ptrdiff_t offset, const Series& series,
                  Vec* out) {
    constexpr int kWeights = Outputs * kPerRegister;
    const ptrdiff_t step = product.step, out_step = product.out_step, depth = filter->depth;
    const ptrdiff_t block = (static_cast<ptrdiff_t>(first) * filter->rows + product.first_row * kWeights) * depth;
    const int outputs = filter->outputs - first;
    out += first;
    for (int i = series.count; i > 0; --i, offset += series.in, out += series.out, filter += series.filter) {
      Register sums[Pixels][Outputs];
      ROTSYM_UNROLL for (int o = 0; o < Outputs; ++o) {
        const Register start = product.bias ? operand(product.bias + first, o) : Register{};
        ROTSYM_UNROLL for (int p = 0; p < Pixels; ++p) sums[p][o] = start;
      }
      const Real* weights = filter->weights() + block;
      int row = 0;
      do {
        const Vec *in = product.rows[row] + offset, *const end = in + depth;
        do {
          accumulate(sums, in, step, weights);
          weights += kWeights;
        } while (++in != end);
      } while (++row < product.row_count);

      if (product.finish == Finish::kStore)
        store_tile(sums, outputs, out, out_step, [](Register x, Register) { return x; });
      else if (product.finish == Finish::kRelu)
        store_tile(sums, outputs, out, out_step, [](Register x, Register) { return relu(x); });
      else
        store_tile(sums, outputs, out, out_step, [](Register x, Register old) { return old + x; });
    }
  }
};

#ifdef ROTSYM_ONE_LANE
// The same for a filter's leftovers, whose registers lie along the inputs.
struct DotTile : PixelTile {
  template <int Pixels, int Outputs>
  static void run(const Filter* filter, const Product& product, int first, ptrdiff_t offset, const Series& series,
                  Vec* out) {
    const ptrdiff_t step = product.step, whole = (filter->depth - 1) / kWidth;  // registers before the last
    const ptrdiff_t block = (first - filter->outputs + filter->leftovers) * filter->dot_length() +
                            product.first_row * (whole + 1) * Outputs;
    // What follows a run may be NaN, so a weight of zero would not do.
    const RegisterInts last = first_lanes(static_cast<int>(filter->depth - whole * kWidth));
    out += first;
    for (int i = series.count; i > 0; --i, offset += series.in, out += series.out, filter += series.filter) {
      Register sums[Pixels * Outputs] = {};
      const Register* weights = filter->dot_weights() + block;
      const auto add = [&](const Vec* in, auto select) ROTSYM_INLINED {
        Register held[Outputs];
        ROTSYM_UNROLL for (int o = 0; o < Outputs; ++o) held[o] = in_register(*weights++);
        ROTSYM_UNROLL for (int p = 0; p < Pixels; ++p) {
          const Register values = in_register(select(load(in + p * step)));
          ROTSYM_UNROLL for (int o = 0; o < Outputs; ++o) sums[p * Outputs + o] += values * held[o];
        }
      };
      int row = 0;
      do {
        const Vec *in = product.rows[row] + offset, *const end = in + whole * kWidth;
        for (; in != end; in += kWidth) add(in, [](Register x) { return x; });
        add(in, [=](Register x) { return last ? x : Register{}; });
      } while (++row < product.row_count);

      sum_each<Pixels * Outputs>(sums);
      constexpr int kTotals = ceil_div(Pixels * Outputs, kWidth);
      Register totals[kTotals];
      ROTSYM_UNROLL for (int j = 0; j < kTotals; ++j) totals[j] = sums[j];
      finish<Pixels, Outputs>(product, first, reinterpret_cast<const Real*>(totals), out);
    }
  }

  template <int Pixels, int Outputs>
  static ROTSYM_INLINE void finish(const Product& product, int first, const Real* totals, Vec* out) {
    Real bias[Outputs] = {};
    if (product.bias) std::copy_n(product.bias + first, Outputs, bias);
    const ptrdiff_t step = product.out_step;
    const auto write = [&](auto value) ROTSYM_INLINED {
      _Pragma("GCC unroll 1") for (int p = 0; p < Pixels; ++p, out += step, totals += Outputs) {
        ROTSYM_UNROLL for (int o = 0; o < Outputs; ++o) out[o] = value(totals[o], o);
      }
    };
    if (product.finish == Finish::kStore)
      write([](Real x, int) { return x; });
    else if (product.finish == Finish::kRelu)
      write([&](Real x, int o) { return relu(x + bias[o]); });
    else
      write([&](Real x, int o) { return out[o] + x; });
  }
};
#endif

// Every output of a series of tiles.
ROTSYM_INLINE void multiply(const Filter& filter, const Product& product, ptrdiff_t offset, int pixels,
                            const Series& series, Vec* out) {
  int first = 0;
  for (int block = 0; block < filter.blocks.parts; first += filter.blocks.size(block++) * kPerRegister)
    tile_function<ProductTile>(pixels, filter.blocks.size(block))(&filter, product, first, offset, series, out);
#ifdef ROTSYM_ONE_LANE
  for (int block = 0; block < filter.dots.parts; first += filter.dots.size(block++))
    tile_function<DotTile>(pixels, filter.dots.size(block))(&filter, product, first, offset, series, out);
#endif
}

// All outputs of some `tiles` of pixels, whose runs start `offset` past `product.rows`.
ROTSYM_INLINE void multiply(const Filter& filter, const Product& product, ptrdiff_t offset, EvenSplit tiles, Vec* out) {
  // Whichever operand is made of whole registers stays in cache while the other goes by.
  const bool tile_by_tile = kLanes > 1 && filter.blocks.parts > 1;
  for (int tile = 0, pixel = 0; tile < tiles.parts;) {
    const int count = tile_by_tile ? 1 : (tile < tiles.longer ? tiles.longer : tiles.parts) - tile;
    const Series series{count, tiles.size(tile) * product.step, tiles.size(tile) * product.out_step, 0};
    multiply(filter, product, offset + pixel * product.step, tiles.size(tile), series, out + pixel * product.out_step);
    pixel += count * tiles.size(tile), tile += count;
  }
}

ROTSYM_INLINE void multiply(const Filter& filter, const Product& product, int pixels, Vec* out) {
  multiply(filter, product, 0, EvenSplit(pixels, filter.pixels_per_tile), out);
}

}  // namespace rotsym::ROTSYM_TARGET
