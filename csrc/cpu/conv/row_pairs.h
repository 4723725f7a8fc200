// Winograd's F(2, 3) down the columns, nested in winograd.h's method along the rows. Two output rows then take four
// GEMMs in place of six or, with five kernel rows cut into chunks of two and three, seven in place of ten.
//
// For kernel rows g and transformed input rows d, an even output row is m0 + m1 + m2, and the next m1 - m2 + m3, where
//
//     m0 = (d0 - d2) g0    m1 = (d1 + d2) (g0 + g1 + g2) / 2    m2 = (d2 - d1) (g0 - g1 + g2) / 2    m3 = (d3 - d1) g2.
//
// Each reads only the rows under its own kernel, so rows still come one at a time, and the even one leaves m1 - m2 as
// a carry for the odd one. The microkernels add and subtract the input rows as they load them, which needs the
// many-lanes layout.
#pragma once

#include <functional>
#include <vector>

#include "cpu/conv/direct.h"

namespace rotsym::ROTSYM_TARGET {

constexpr int kMostPairedKernel = 5;

// One point of some Winograd tiles.
struct RowPairArgs {
  const Vec* inputs[kMostPairedKernel + 1];  // d0 and on, as [tile][channel]
  int chunks;
  Vec *carry, *products;  // as [tile][output]
};

// The filter's kernel rows are the chunks of m2, those of m1, those of m0, and last m3.
template <bool Even>
struct RowPairMicrokernel : GemmLimits {
  // Computes the outputs from `first` on.
  template <int Mr, int Nr>
  static void run(const PackedFilter& filter, const RowPairArgs& args, int first) {
    const ptrdiff_t depth = filter.depth, outputs = filter.outputs;
    const int chunks = args.chunks;
    const Real* weights =
        filter.weights() + (static_cast<ptrdiff_t>(first) * filter.rows + (Even ? 0 : 3 * chunks * Nr)) * depth;
    Register acc[Mr][Nr] = {};
    // acc += combine(input row a, input row b) * the next kernel row
    const auto add = [&](int a, int b, auto combine) ROTSYM_INLINED {
      const Vec *left = args.inputs[a], *right = args.inputs[b], *const end = left + depth;
      do {
        Vec terms[Mr];
        ROTSYM_UNROLL for (int p = 0; p < Mr; ++p) terms[p] = combine(left[p * depth], right[p * depth]);
        accumulate(acc, terms, 1, weights);
        weights += Nr;
        ++right;
      } while (++left != end);
    };
    const auto store = [&](Vec* out, auto value)
                           ROTSYM_INLINED { store_accumulators(acc, Nr, out + first, outputs, value); };
    const auto as_is = [](Register x, Register) { return x; };
    if constexpr (Even) {
      ROTSYM_UNROLL_BY(1) for (int i = 0; i < 2 * chunks; i += 2) add(i + 2, i + 1, std::minus());
      store(args.carry, as_is);
      ROTSYM_UNROLL_BY(1) for (int i = 0; i < 2 * chunks; i += 2) add(i + 2, i + 1, std::plus());
      store(args.carry, [](Register x, Register m2) { return x - 2 * m2; });
      ROTSYM_UNROLL_BY(1) for (int i = 0; i < 2 * chunks; i += 2) add(i, i + 2, std::minus());
    } else {
      ROTSYM_UNROLL for (int p = 0; p < Mr; ++p) {
        ROTSYM_UNROLL for (int o = 0; o < Nr; ++o) acc[p][o] = load(args.carry + p * outputs + first + o);
      }
      add(2 * chunks + 1, 2 * chunks - 1, std::minus());
    }
    store(args.products, as_is);
  }
};

// One layer's state in one bundle.
class RowPairs {
 public:
  static bool fits(const Layer& layer) {
    return kLanes > 1 && (layer.kernel == 3 || layer.kernel == kMostPairedKernel) && layer.stride == 1;
  }
  // The kernel rows of all GEMMs for a pair of rows.
  static int gemm_rows(const Layer& layer) { return 3 * (layer.kernel / 2) + 1; }

  // G g down the columns of one point's filter.
  static Matrices filter_transform(const Layer& layer, const Matrices& taps, Scratch& scratch) {
    const Matrices result(scratch, gemm_rows(layer), taps.rows, taps.cols);
    const ptrdiff_t size = static_cast<ptrdiff_t>(taps.rows) * taps.cols;
    const int chunks = layer.kernel / 2;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const Real *const g0 = taps.at(2 * chunk), *const g1 = g0 + size, *const g2 = g1 + size;
      Real* __restrict const m2 = result.at(chunk), * __restrict const m1 = result.at(chunks + chunk);
      const Real share = chunk == chunks - 1;  // the next chunk has this one's g2 as its g0
      for (ptrdiff_t i = 0; i < size; ++i) {
        m2[i] = Real{0.5} * (g0[i] + share * g2[i] - g1[i]);
        m1[i] = Real{0.5} * (g0[i] + share * g2[i] + g1[i]);
      }
      std::copy_n(g0, size, result.at(2 * chunks + chunk));
    }
    std::copy_n(taps.at(layer.kernel - 1), size, result.at(3 * chunks));
    return result;
  }

  RowPairs() = default;
  // `transformed` holds the layer's input, as [point][tile][channel].
  RowPairs(const Layer& layer, const RowBuffer& transformed, Scratch& scratch)
      : layer_(layer),
        carry_(scratch, {0, 1}, transformed.cols, layer.outputs),
        zeros_(scratch, {0, 1}, {0, kMaxMr}, layer.inputs) {
    zeros_.zero();
  }

  // Multiplies `tiles` of row y by each point's filter, a block of tiles at a time. The results go to
  // products(point, block), and finish(block) follows the block's last point.
  template <class Products, class Finish>
  void row(const std::vector<PackedFilter>& filters, const RowBuffer& transformed, int y, Span tiles, Products products,
           Finish finish) {
    const Span carried = start(transformed, y, tiles);
    const int points = static_cast<int>(filters.size()), per_point = transformed.cols.size() / points;
    const auto run = [&](auto even, Span some, bool finishes) {
      const EvenSplit blocks(some.size(), filters[0].mr);
      for (int i = 0, first = some.begin; i < blocks.parts; first += blocks.size(i++)) {
        const Span block{first, first + blocks.size(i)};
        for (int point = 0; point < points; ++point)
          multiply<even>(filters[point], block.shifted(point * per_point), products(point, block));
        if (finishes) finish(block);
      }
    };
    if (y % 2 == 0) return run(std::true_type(), tiles, true);
    // A carry does not depend on d0, so one that is missing comes out the same from this row's inputs.
    run(std::true_type(), carried.empty() ? tiles : Span{tiles.begin, carried.begin}, false);
    if (!carried.empty()) run(std::true_type(), {carried.end, tiles.end}, false);
    run(std::false_type(), tiles, true);
  }

 private:
  // Starts row y, which covers `tiles`. Returns those of them that the row before covered too.
  Span start(const RowBuffer& transformed, int y, Span tiles) {
    const Span own = layer_.reads({y, y + 1}).clipped(transformed.rows);
    for (int i = 0; i <= layer_.kernel; ++i) {
      const int row = y - (y & 1) - layer_.before() + i;
      inputs_[i] = own.contains(row) ? transformed.at(row, 0) : nullptr;
    }
    const bool follows = std::exchange(row_, y) == y - 1;
    const Span shared = std::exchange(tiles_, tiles).clipped(tiles);
    return follows ? shared : Span{};
  }

  // The products of the pair's even or odd row, for at most filter.mr columns of the transformed rows.
  template <bool Even>
  ROTSYM_INLINE void multiply(const PackedFilter& filter, Span cols, Vec* products) const {
    RowPairArgs args{{}, layer_.kernel / 2, carry_.at(0, cols.begin), products};
    for (int i = 0; i <= kMostPairedKernel; ++i)
      args.inputs[i] = inputs_[i] ? inputs_[i] + static_cast<ptrdiff_t>(cols.begin) * layer_.inputs : zeros_.data;
    for (int block = 0, first = 0; block < filter.blocks.parts; first += filter.blocks.size(block++))
      select_microkernel<RowPairMicrokernel<Even>>(cols.size(), filter.blocks.size(block))(filter, args, first);
  }

  Layer layer_{};
  RowBuffer carry_, zeros_;
  const Vec* inputs_[kMostPairedKernel + 1] = {};  // null for zero padding, and outside the row's own kernel
  int row_ = INT32_MAX;                            // the last one started
  Span tiles_;
};

}  // namespace rotsym::ROTSYM_TARGET
