// The one multiplying loop: a tile of pixels by outputs, summed in registers.
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "core/geometry.h"
#include "cpu/matrices.h"

namespace rotsym::ROTSYM_TARGET {

// Splits `total` into as few parts of at most `most` as possible, whose sizes differ by at most one.
struct EvenSplit {
  int parts, small, longer;  // the first `longer` parts have size small + 1

  EvenSplit(unsigned total, unsigned most)
      : parts((total + most - 1) / most), small(total / parts), longer(total % parts) {}
  int size(int part) const { return small + (part < longer); }
};

// A tile's outputs are counted in registers.
constexpr int kTileOutputs = kRegisters / (kLanes > 1 ? 4 : 8), kTilePixels = 8;

// The most pixels whose sums fit in registers, beside all vector operands and one broadcast scalar.
constexpr int tile_pixels(int outputs) {
  return std::min(kTilePixels, kLanes > 1 ? (kRegisters - 1) / (outputs + 1) : (kRegisters - 1) / outputs - 1);
}

inline EvenSplit output_blocks(int outputs) { return EvenSplit(ceil_div(outputs, kPerRegister), kTileOutputs); }

// Weights in the order that the loop reads them. Each output is a sum over `rows` runs of `depth` adjacent inputs.
struct Filter {
  int rows, depth, outputs;
  EvenSplit blocks;  // of the outputs' registers
  int pixels_per_tile;
  std::unique_ptr<Register[]> storage;

  // From weights as [row][depth][output].
  explicit Filter(const Matrices& plain)
      : rows(plain.count),
        depth(plain.rows),
        outputs(plain.cols),
        blocks(output_blocks(outputs)),
        pixels_per_tile(tile_pixels(blocks.size(0))) {
    constexpr int kCopied = kLanes > 1 ? kTileOutputs : kWidth;  // at a time, the excess to be overwritten
    static_assert(kCopied <= Matrices::kSlack);
    const ptrdiff_t terms = static_cast<ptrdiff_t>(rows) * depth, pitch = outputs;
    storage.reset(new Register[(terms * ceil_div(outputs, kPerRegister) * kPerRegister + kCopied) / kWidth + 1]);
    Real* next = weights();
    for (int block = 0, first = 0, width; block < blocks.parts; ++block, first += width) {
      width = blocks.size(block) * kPerRegister;
      for (const Real *from = plain.data + first, *end = from + terms * pitch; from != end;
           from += pitch, next += width)
        for (int o = 0; o < (kLanes > 1 ? 1 : width); o += kCopied)
          std::memcpy(next + o, from + o, kCopied * sizeof(Real));
    }
  }

  // [block][row][depth][output of the block], up to a whole register
  Real* weights() const { return reinterpret_cast<Real*>(storage.get()); }
};

enum class Finish { kStore, kRelu, kAdd };

// The operands of a product, but for the weights.
struct Product {
  const Vec* const* rows;    // the first pixel's run in each row
  int first_row, row_count;  // the filter's rows that `rows` stand for
  ptrdiff_t step;            // from one pixel's runs to the next's
  ptrdiff_t out_step;        // from one pixel's outputs to the next's
  const Real* bias;          // per output and readable up to a whole register, or null
  Finish finish;
};

// The register that multiplies a block's output `o`.
ROTSYM_INLINE Register operand(const Register* values, int o) { return values[o]; }
ROTSYM_INLINE Register operand(const Real* values, int o) {
  return kLanes > 1 ? values[o] - Register{} : load(values + o * kWidth);
}

// sums[p][o] += in[p * step] * weights[o]
template <int Pixels, int Outputs, class Weight>
ROTSYM_INLINE void accumulate(Register (&sums)[Pixels][Outputs], const Vec* in, ptrdiff_t step, const Weight* weights) {
#ifdef ROTSYM_ONE_LANE
  Register held[Outputs];
  ROTSYM_UNROLL for (int o = 0; o < Outputs; ++o) held[o] = in_register(operand(weights, o));
  ROTSYM_UNROLL for (int p = 0; p < Pixels; ++p) {
    ROTSYM_UNROLL for (int o = 0; o < Outputs; ++o) sums[p][o] += in[p * step] * held[o];
  }
#else
  Register held[Pixels];
  ROTSYM_UNROLL for (int p = 0; p < Pixels; ++p) held[p] = Outputs > 1 ? in_register(in[p * step]) : in[p * step];
  ROTSYM_UNROLL for (int o = 0; o < Outputs; ++o) {
    ROTSYM_UNROLL for (int p = 0; p < Pixels; ++p) sums[p][o] += held[p] * operand(weights, o);
  }
#endif
}

// Writes value(sum, old) for the first `outputs` Vecs of each pixel. With one lane it rewrites, unchanged, what
// follows them in the last register, so buffers need that much slack.
template <int Pixels, int Outputs, class Value>
ROTSYM_INLINE void store_tile(Register (&sums)[Pixels][Outputs], int outputs, Vec* out, ptrdiff_t step, Value value) {
  const RegisterInts last = first_lanes(outputs - (Outputs - 1) * kWidth);
  ROTSYM_UNROLL for (int p = 0; p < Pixels; ++p, out += step) {
    ROTSYM_UNROLL for (int o = 0; o < Outputs; ++o) {
      const Register old = load(out + o * kPerRegister), fresh = value(sums[p][o], old);
      const Register result = kLanes > 1 || o + 1 < Outputs ? fresh : last ? fresh : old;
      if constexpr (kLanes > 1)
        *reinterpret_cast<Register*>(out + o) = result;
      else
        store(out + o * kWidth, result);
    }
  }
}

// The instance of Tile<Pixels, Outputs>::run for a tile's shape.
template <template <int, int> class Tile, int... I>
ROTSYM_INLINE auto tile_function(int pixels, int outputs, std::integer_sequence<int, I...>) {
  static constexpr std::array kTable{
      &Tile<std::min(I % kTilePixels + 1, tile_pixels(I / kTilePixels + 1)), I / kTilePixels + 1>::run...};
  return kTable[(outputs - 1) * kTilePixels + pixels - 1];
}
template <template <int, int> class Tile>
ROTSYM_INLINE auto tile_function(int pixels, int outputs) {
  return tile_function<Tile>(pixels, outputs, std::make_integer_sequence<int, kTileOutputs * kTilePixels>());
}

// Tiles of one shape that a single call computes, and the step from each to the next in inputs, outputs and filters.
struct Series {
  int count;
  ptrdiff_t in, out, filter;
};

// The order of each sum is the same in every tile shape, so equal inputs give equal outputs, bit for bit.
template <int Pixels, int Outputs>
struct ProductTile {
  // Computes the outputs from `first` on.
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

// All outputs of some `tiles` of pixels, whose runs start `offset` past `product.rows`.
ROTSYM_INLINE void multiply(const Filter& filter, const Product& product, ptrdiff_t offset, EvenSplit tiles, Vec* out) {
  // Whichever operand is made of whole registers stays in cache while the other goes by.
  const bool tile_by_tile = kLanes > 1 && filter.blocks.parts > 1;
  for (int tile = 0, pixel = 0; tile < tiles.parts;) {
    const int count = tile_by_tile ? 1 : (tile < tiles.longer ? tiles.longer : tiles.parts) - tile;
    const Series series{count, tiles.size(tile) * product.step, tiles.size(tile) * product.out_step, 0};
    for (int block = 0, first = 0; block < filter.blocks.parts; first += filter.blocks.size(block++) * kPerRegister)
      tile_function<ProductTile>(tiles.size(tile), filter.blocks.size(block))(
          &filter, product, first, offset + pixel * product.step, series, out + pixel * product.out_step);
    pixel += count * tiles.size(tile), tile += count;
  }
}

ROTSYM_INLINE void multiply(const Filter& filter, const Product& product, int pixels, Vec* out) {
  multiply(filter, product, 0, EvenSplit(pixels, filter.pixels_per_tile), out);
}

}  // namespace rotsym::ROTSYM_TARGET
