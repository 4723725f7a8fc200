// The multiplying loops: a tile of pixels by outputs, summed in registers.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/conv/packed_filter.h"

namespace rotsym::ROTSYM_TARGET {

enum class StoreMode { kOverwrite, kEpilogue, kAccumulate };

// The operands of a product, but for the weights.
struct GemmArgs {
  const Vec* const* rows;    // the first pixel's run in each row
  int first_row, row_count;  // the filter's rows that `rows` stand for
  ptrdiff_t step;            // from one pixel's runs to the next's
  ptrdiff_t out_step;        // from one pixel's outputs to the next's
  const Real* bias;          // with kEpilogue, per output and readable up to a whole register; else null
  StoreMode mode;
};

// The register that multiplies a block's output `o`.
ROTSYM_INLINE Register operand(const Register* values, int o) { return values[o]; }
ROTSYM_INLINE Register operand(const Real* values, int o) {
  return kLanes > 1 ? values[o] - Register{} : load(values + o * kWidth);
}

// sums[s][v] += scalars[s * step] * vectors[v]
template <int Scalars, int Vectors>
ROTSYM_INLINE void accumulate_scalars(Register (&acc)[Scalars][Vectors], const Real* scalars, ptrdiff_t step,
                                      const Register* vectors) {
  Register held[Vectors];
  ROTSYM_UNROLL for (int v = 0; v < Vectors; ++v) held[v] = in_register(vectors[v]);
  ROTSYM_UNROLL for (int s = 0; s < Scalars; ++s) {
    ROTSYM_UNROLL for (int v = 0; v < Vectors; ++v) acc[s][v] += scalars[s * step] * held[v];
  }
}

// sums[p][o] += in[p * step] * weights[o]
template <int Mr, int Nr, class Weight>
ROTSYM_INLINE void accumulate(Register (&acc)[Mr][Nr], const Vec* in, ptrdiff_t step, const Weight* weights) {
#ifdef ROTSYM_ONE_LANE
  accumulate_scalars(acc, in, step, reinterpret_cast<const Register*>(weights));
#else
  Register held[Mr];
  ROTSYM_UNROLL for (int p = 0; p < Mr; ++p) held[p] = Nr > 1 ? in_register(in[p * step]) : in[p * step];
  ROTSYM_UNROLL for (int o = 0; o < Nr; ++o) {
    ROTSYM_UNROLL for (int p = 0; p < Mr; ++p) acc[p][o] += held[p] * operand(weights, o);
  }
#endif
}

// Writes value(sum, old) for the first `outputs` elements of each pixel, which are registers or scalars.
template <int Mr, int Nr, class Element, class Value>
ROTSYM_INLINE void store_accumulators(Register (&acc)[Mr][Nr], int outputs, Element* out, ptrdiff_t step, Value value) {
  constexpr int kElements = sizeof(Register) / sizeof(Element);
  const StoreMasked store_last(std::min(outputs - (Nr - 1) * kElements, kElements));
  ROTSYM_UNROLL for (int p = 0; p < Mr; ++p, out += step) {
    ROTSYM_UNROLL for (int o = 0; o < Nr; ++o) {
      Element* const at = out + o * kElements;
      const Register result = value(acc[p][o], load(at));
      kElements == 1 || o + 1 < Nr ? StoreFull()(at, result) : store_last(at, result);
    }
  }
}

// The instance of Tile::run<Length, Registers> for a tile's shape.
template <class Microkernel, int... I>
ROTSYM_INLINE auto select_microkernel(int length, int registers, std::integer_sequence<int, I...>) {
  static constexpr std::array kTable{
      &Microkernel::template run<std::min(I % kMaxMr + 1, Microkernel::max_length(I / kMaxMr + 1)), I / kMaxMr + 1>...};
  return kTable[(registers - 1) * kMaxMr + length - 1];
}
template <class Microkernel>
ROTSYM_INLINE auto select_microkernel(int length, int registers) {
  return select_microkernel<Microkernel>(length, registers,
                                         std::make_integer_sequence<int, Microkernel::kMaxRegisters * kMaxMr>());
}

// The limits of a tile of pixels by outputs.
struct GemmLimits {
  static constexpr int kMaxRegisters = kMaxNr;
  static constexpr int max_length(int registers) { return max_mr(registers); }
};

// Tiles of one shape that a single call computes, and the step from each to the next in inputs, outputs and filters.
struct GemmBatch {
  int count;
  ptrdiff_t in, out, filter;
};

// The order of each sum is the same in every tile shape, so equal inputs give equal outputs, bit for bit.
struct GemmMicrokernel : GemmLimits {
  // Computes the outputs from `first` on.
  template <int Mr, int Nr>
  static void run(const PackedFilter* filter, const GemmArgs& args, int first, ptrdiff_t offset, const GemmBatch& batch,
                  Vec* out) {
    constexpr int kWeights = Nr * kPerRegister;
    const ptrdiff_t step = args.step, out_step = args.out_step, depth = filter->depth;
    const ptrdiff_t block = (static_cast<ptrdiff_t>(first) * filter->rows + args.first_row * kWeights) * depth;
    const int outputs = filter->outputs - first;
    out += first;
    for (int i = batch.count; i > 0; --i, offset += batch.in, out += batch.out, filter += batch.filter) {
      Register acc[Mr][Nr];
      ROTSYM_UNROLL for (int o = 0; o < Nr; ++o) {
        const Register start = args.bias ? operand(args.bias + first, o) : Register{};
        ROTSYM_UNROLL for (int p = 0; p < Mr; ++p) acc[p][o] = start;
      }
      const Real* weights = filter->weights() + block;
      int row = 0;
      do {
        const Vec *in = args.rows[row] + offset, *const end = in + depth;
        do {
          accumulate(acc, in, step, weights);
          weights += kWeights;
        } while (++in != end);
      } while (++row < args.row_count);

      if (args.mode == StoreMode::kOverwrite)
        store_accumulators(acc, outputs, out, out_step, [](Register x, Register) { return x; });
      else if (args.mode == StoreMode::kEpilogue)
        store_accumulators(acc, outputs, out, out_step, [](Register x, Register) { return relu(x); });
      else
        store_accumulators(acc, outputs, out, out_step, [](Register x, Register old) { return old + x; });
    }
  }
};

#ifdef ROTSYM_ONE_LANE
// The same for a filter's leftovers, whose registers lie along the inputs.
struct DotMicrokernel : GemmLimits {
  template <int Mr, int Nr>
  static void run(const PackedFilter* filter, const GemmArgs& args, int first, ptrdiff_t offset, const GemmBatch& batch,
                  Vec* out) {
    const ptrdiff_t step = args.step, full = (filter->depth - 1) / kWidth;  // registers before the last
    const ptrdiff_t block =
        (first - filter->outputs + filter->dot_outputs) * filter->dot_length() + args.first_row * (full + 1) * Nr;
    // What follows a run may be NaN, so a weight of zero would not do.
    const RegisterInts last = first_lanes(static_cast<int>(filter->depth - full * kWidth));
    out += first;
    for (int i = batch.count; i > 0; --i, offset += batch.in, out += batch.out, filter += batch.filter) {
      Register acc[Mr * Nr] = {};
      const Register* weights = filter->dot_weights() + block;
      const auto add = [&](const Vec* in, auto select) ROTSYM_INLINED {
        Register held[Nr];
        ROTSYM_UNROLL for (int o = 0; o < Nr; ++o) held[o] = in_register(*weights++);
        ROTSYM_UNROLL for (int p = 0; p < Mr; ++p) {
          const Register values = in_register(select(load(in + p * step)));
          ROTSYM_UNROLL for (int o = 0; o < Nr; ++o) acc[p * Nr + o] += values * held[o];
        }
      };
      int row = 0;
      do {
        const Vec *in = args.rows[row] + offset, *const end = in + full * kWidth;
        for (; in != end; in += kWidth) add(in, [](Register x) { return x; });
        add(in, [=](Register x) { return last ? x : Register{}; });
      } while (++row < args.row_count);

      horizontal_sums<Mr * Nr>(acc);
      constexpr int kTotals = ceil_div(Mr * Nr, kWidth);
      Register totals[kTotals];
      ROTSYM_UNROLL for (int j = 0; j < kTotals; ++j) totals[j] = acc[j];
      store<Mr, Nr>(args, first, reinterpret_cast<const Real*>(totals), out);
    }
  }

  template <int Mr, int Nr>
  static ROTSYM_INLINE void store(const GemmArgs& args, int first, const Real* totals, Vec* out) {
    Real bias[Nr] = {};
    if (args.bias) std::copy_n(args.bias + first, Nr, bias);
    const ptrdiff_t step = args.out_step;
    const auto write = [&](auto value) ROTSYM_INLINED {
      _Pragma("GCC unroll 1") for (int p = 0; p < Mr; ++p, out += step, totals += Nr) {
        ROTSYM_UNROLL for (int o = 0; o < Nr; ++o) out[o] = value(totals[o], o);
      }
    };
    if (args.mode == StoreMode::kOverwrite)
      write([](Real x, int) { return x; });
    else if (args.mode == StoreMode::kEpilogue)
      write([&](Real x, int o) { return relu(x + bias[o]); });
    else
      write([&](Real x, int o) { return out[o] + x; });
  }
};
#endif

// Every output of a series of tiles.
ROTSYM_INLINE void gemm(const PackedFilter& filter, const GemmArgs& args, ptrdiff_t offset, int pixels,
                        const GemmBatch& batch, Vec* out) {
  int first = 0;
  for (int block = 0; block < filter.blocks.parts; first += filter.blocks.size(block++) * kPerRegister)
    select_microkernel<GemmMicrokernel>(pixels, filter.blocks.size(block))(&filter, args, first, offset, batch, out);
#ifdef ROTSYM_ONE_LANE
  for (int block = 0; block < filter.dots.parts; first += filter.dots.size(block++))
    select_microkernel<DotMicrokernel>(pixels, filter.dots.size(block))(&filter, args, first, offset, batch, out);
#endif
}

// All outputs of some `tiles` of pixels, whose runs start `offset` past `product.rows`.
ROTSYM_INLINE void gemm(const PackedFilter& filter, const GemmArgs& args, ptrdiff_t offset, EvenSplit blocks_m,
                        Vec* out) {
  // Whichever operand is made of whole registers stays in cache while the other goes by.
  const bool block_by_block = kLanes > 1 && filter.blocks.parts > 1;
  for (int block = 0, pixel = 0; block < blocks_m.parts;) {
    const int count = block_by_block ? 1 : (block < blocks_m.longer ? blocks_m.longer : blocks_m.parts) - block;
    const GemmBatch batch{count, blocks_m.size(block) * args.step, blocks_m.size(block) * args.out_step, 0};
    gemm(filter, args, offset + pixel * args.step, blocks_m.size(block), batch, out + pixel * args.out_step);
    pixel += count * blocks_m.size(block), block += count;
  }
}

ROTSYM_INLINE void gemm(const PackedFilter& filter, const GemmArgs& args, int pixels, Vec* out) {
  gemm(filter, args, 0, EvenSplit(pixels, filter.mr), out);
}

}  // namespace rotsym::ROTSYM_TARGET
