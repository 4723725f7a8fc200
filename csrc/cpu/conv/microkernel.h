// The GEMM microkernels, which serve direct convolution, Winograd's method and dgrad.
//
// C[pixel][output] = A[pixel][k] B[k][output], where k runs over (kernel row, kernel column, input channel). It is an
// indirect GEMM with one pointer for each kernel row: within an HWC row the other two axes are contiguous, so A is read
// in place, with no im2col. In the many-lanes layout each element of A and C is a vector, and B is broadcast.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/conv/epilogue.h"
#include "cpu/conv/packed_filter.h"

namespace rotsym::ROTSYM_TARGET {

enum class StoreMode { kOverwrite, kEpilogue, kAccumulate };

// All that a GEMM needs but its filter and its destination.
struct GemmArgs {
  const Vec* const* rows;    // the indirection buffer: pixel 0 of A, for each kernel row
  int first_row, row_count;  // the kernel rows that `rows` holds; those on zero padding are left out
  ptrdiff_t step;            // the leading dimension of A
  ptrdiff_t out_step;        // the leading dimension of C
  const Real* bias;          // only with kEpilogue; readable up to a full register
  StoreMode mode;
  Epilogue epilogue = {};
};

// Operand `o` of a block of weights or biases: a broadcast scalar, or in the one-lane layout a vector of outputs.
ROTSYM_INLINE Register operand(const Register* values, int o) { return values[o]; }
ROTSYM_INLINE Register operand(const Real* values, int o) {
  return kLanes > 1 ? values[o] - Register{} : load(values + o * kWidth);
}

// A rank-1 update: acc[s][v] += scalars[s * step] * vectors[v]
template <int Scalars, int Vectors>
ROTSYM_INLINE void accumulate_scalars(Register (&acc)[Scalars][Vectors], const Real* scalars, ptrdiff_t step,
                                      const Register* vectors) {
  Register held[Vectors];
  ROTSYM_UNROLL for (int v = 0; v < Vectors; ++v) held[v] = in_register(vectors[v]);
  ROTSYM_UNROLL for (int s = 0; s < Scalars; ++s) {
    ROTSYM_UNROLL for (int v = 0; v < Vectors; ++v) acc[s][v] += scalars[s * step] * held[v];
  }
}

// One step along K: acc[p][o] += in[p * step] * weights[o]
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

// Stores value(accumulator, old C) to the first `outputs` elements of each row of C. Elements are registers or scalars.
template <int Mr, int Nr, class Element, class Value>
ROTSYM_INLINE void store_accumulators(Register (&acc)[Mr][Nr], int outputs, Element* out, ptrdiff_t step, Value value) {
  constexpr int kElements = sizeof(Register) / sizeof(Element);
  const StoreMasked store_last(std::min(outputs - (Nr - 1) * kElements, kElements));
  ROTSYM_UNROLL for (int p = 0; p < Mr; ++p, out += step) {
    ROTSYM_UNROLL for (int o = 0; o < Nr; ++o) {
      Element* const at = out + o * kElements;
      const Register result = value(acc[p][o], load(at));
      if (kElements == 1 || o + 1 < Nr)
        StoreFull()(at, result);
      else
        store_last(at, result);
    }
  }
}

// Looks up Microkernel::run<length, registers>. Every shape has an instance, so there is no remainder loop.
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

// The largest register blocks of pixels by outputs.
struct GemmLimits {
  static constexpr int kMaxRegisters = kMaxNr;
  static constexpr int max_length(int registers) { return max_mr(registers); }
};

// A strided batch of register blocks for one microkernel call: the steps in A, in C, and in an array of filters.
struct GemmBatch {
  int count;
  ptrdiff_t in, out, filter;
};

// Every register block sums along K in the same order, so equal inputs give equal outputs, bit for bit. The argmax's
// rule for ties depends on that.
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
        store_accumulators(acc, outputs, out, out_step,
                           [epilogue = args.epilogue](Register x, Register) { return epilogue.clamp(x); });
      else
        store_accumulators(acc, outputs, out, out_step, [](Register x, Register old) { return old + x; });
    }
  }
};

#ifdef ROTSYM_ONE_LANE
// The same for a filter's `dot_outputs`: vectorised along K, with a horizontal sum at the end.
struct DotMicrokernel : GemmLimits {
  template <int Mr, int Nr>
  static void run(const PackedFilter* filter, const GemmArgs& args, int first, ptrdiff_t offset, const GemmBatch& batch,
                  Vec* out) {
    const ptrdiff_t step = args.step, full = (filter->depth - 1) / kWidth;  // registers before the last
    const ptrdiff_t block =
        (first - filter->outputs + filter->dot_outputs) * filter->dot_length() + args.first_row * (full + 1) * Nr;
    // The remainder of K is masked, since the values past it may be NaN, which a zero weight would not cancel.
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
      ROTSYM_UNROLL_BY(1) for (int p = 0; p < Mr; ++p, out += step, totals += Nr) {
        ROTSYM_UNROLL for (int o = 0; o < Nr; ++o) out[o] = value(totals[o], o);
      }
    };
    if (args.mode == StoreMode::kOverwrite)
      write([](Real x, int) { return x; });
    else if (args.mode == StoreMode::kEpilogue)
      write([&](Real x, int o) { return args.epilogue.clamp(x + bias[o]); });
    else
      write([&](Real x, int o) { return out[o] + x; });
  }
};
#endif

// All of N for a batch of register blocks of `pixels` pixels each.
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

// The loop over M, which is split into `blocks_m`. A starts `offset` past `args.rows`.
ROTSYM_INLINE void gemm(const PackedFilter& filter, const GemmArgs& args, ptrdiff_t offset, EvenSplit blocks_m,
                        Vec* out) {
  // The loop order keeps the operand that is made of full registers in L1, while the other streams through.
  const bool block_by_block = kLanes > 1 && filter.blocks.parts > 1;
  for (int block = 0, pixel = 0; block < blocks_m.parts;) {
    const int count = block_by_block ? 1 : (block < blocks_m.longer ? blocks_m.longer : blocks_m.parts) - block;
    const GemmBatch batch{count, blocks_m.size(block) * args.step, blocks_m.size(block) * args.out_step, 0};
    gemm(filter, args, offset + pixel * args.step, blocks_m.size(block), batch, out + pixel * args.out_step);
    pixel += count * blocks_m.size(block);
    block += count;
  }
}

ROTSYM_INLINE void gemm(const PackedFilter& filter, const GemmArgs& args, int pixels, Vec* out) {
  gemm(filter, args, 0, EvenSplit(pixels, filter.mr), out);
}

}  // namespace rotsym::ROTSYM_TARGET
