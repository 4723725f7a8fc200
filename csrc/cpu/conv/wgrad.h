// wgrad: dW[input][output] += X[pixel][input] dY[pixel][output], a GEMM whose K runs over a bundle's pixels and lanes.
// X is read in place, and dY is packed into a panel.
#pragma once

#include "cpu/conv/direct.h"

namespace rotsym::ROTSYM_TARGET {

// The block along K: long enough to amortise the horizontal sums, and short enough for the panel to stay in L1.
constexpr int kPanelPixels = 64;

// How many rows of `cols` pixels fill a panel.
inline int panel_rows(int cols) { return std::max(1, kPanelPixels / cols); }

struct WgradArgs {
  Size pixels;
  const Vec* const* rows;  // of the input
  ptrdiff_t step;          // of the input, from pixel to pixel
  ptrdiff_t out_pitch;

  // Calls visit(input) for each pixel.
  template <class Visit>
  ROTSYM_INLINE void for_each_pixel(ptrdiff_t offset, Visit visit) const {
    const ptrdiff_t pixel_step = step;
    int y = 0;
    do {
      const Vec *pixel = rows[y] + offset, *const end = pixel + pixels.cols * pixel_step;
      do {
        visit(pixel);
        pixel += pixel_step;
      } while (pixel != end);
    } while (++y < pixels.rows);
  }
};

// There are two microkernels, which vectorise different axes. Each packs its own panel.

// Vectorised along the outputs. Its panel is [pixel][lane][output], which takes a transpose in the many-lanes layout.
struct WgradAlongOutputs {
  static constexpr int kOutputsPerRegister = kWidth, kMaxRegisters = kRegisters / 8;
  static constexpr int max_length(int registers) { return max_broadcasts(registers); }

  static void pack_panel(const Vec* pixel, int outputs, int registers, Register* panel) {
    if constexpr (kLanes > 1) {
      // Uninitialised padding may hold subnormal numbers, which multiply slowly.
      if (outputs < registers * kWidth) std::fill_n(panel, kLanes * registers, Register{});
      transpose(std::min(outputs, registers * kWidth), kLanes, pitched(reinterpret_cast<const Real*>(pixel), kLanes),
                pitched(reinterpret_cast<Real*>(panel), registers * kWidth));
    } else {
      ROTSYM_UNROLL for (int i = 0; i < kMaxRegisters; ++i) {
        if (i < registers) panel[i] = load(pixel + i * kWidth);
      }
    }
  }

  template <int Inputs, int Registers>
  static void run(const WgradArgs& args, const Register* panel, ptrdiff_t offset, int outputs, Real* out) {
    Register acc[Inputs][Registers] = {};
    args.for_each_pixel(offset, [&](const Vec* pixel) ROTSYM_INLINED {
      ROTSYM_UNROLL_BY(1) for (int lane = 0; lane < kLanes; ++lane, panel += Registers) {
        accumulate_scalars(acc, reinterpret_cast<const Real*>(pixel) + lane, kLanes, panel);
      }
    });
    store_accumulators(acc, outputs, out, args.out_pitch, [](Register x, Register old) { return old + x; });
  }
};

#ifndef ROTSYM_ONE_LANE
// Vectorised along the lanes, with a horizontal sum at the end. Its panel is [pixel][output].
struct WgradAlongLanes : GemmLimits {
  static constexpr int kOutputsPerRegister = 1;

  static void pack_panel(const Vec* pixel, int, int registers, Register* panel) {
    ROTSYM_UNROLL for (int i = 0; i < kMaxRegisters; ++i) {
      if (i < registers) panel[i] = pixel[i];
    }
  }

  template <int Inputs, int Outputs>
  static void run(const WgradArgs& args, const Register* panel, ptrdiff_t offset, int, Real* out) {
    Register acc[Inputs][Outputs] = {};
    args.for_each_pixel(offset, [&](const Vec* pixel) ROTSYM_INLINED {
      accumulate(acc, pixel, 1, panel);
      panel += Outputs;
    });
    Register totals[Inputs * Outputs];
    ROTSYM_UNROLL for (int i = 0; i < Inputs * Outputs; ++i) totals[i] = acc[i / Outputs][i % Outputs];
    horizontal_sums<Inputs * Outputs>(totals);
    Real values[ceil_div(Inputs * Outputs, kLanes) * kLanes];
    std::memcpy(values, totals, sizeof values);
    ROTSYM_UNROLL for (int d = 0; d < Inputs; ++d, out += args.out_pitch) {
      ROTSYM_UNROLL for (int o = 0; o < Outputs; ++o) out[o] += values[d * Outputs + o];
    }
  }
};
#endif

// Packs each panel once, and runs every kernel row and block of inputs against it.
template <class Microkernel>
void wgrad_with(const Layer& layer, int depth, const RowBuffer& grad, Span all_rows, ConvColumns cols,
                const RowBuffer& in, Real* out) {
  constexpr int kPanelLanes = Microkernel::kOutputsPerRegister > 1 ? kLanes : 1;
  const EvenSplit blocks(ceil_div(layer.outputs, Microkernel::kOutputsPerRegister), Microkernel::kMaxRegisters);
  const EvenSplit inputs(depth, Microkernel::max_length(blocks.size(0)));
  // A transposed pixel takes registers for each lane, so fewer of them stay in L1.
  constexpr int kTransposedBytes = 20 << 10;
  const int most = kPanelLanes > 1
                       ? std::min(kTransposedBytes / (kLanes * blocks.size(0) * kRegisterBytes), kPanelPixels)
                       : kPanelPixels;
  const EvenSplit segments(cols.count, most), bands(all_rows.size(), most / segments.size(0));
  const ptrdiff_t step = static_cast<ptrdiff_t>(cols.stride) * in.channels;
  Scratch scratch;
  Register* const panel = scratch.take<Register>(bands.size(0) * segments.size(0) * blocks.size(0) * kPanelLanes);

  // For `width` columns from x on, and `registers` of outputs from o on.
  const auto add_panel = [&](Span rows, int x, int width, int o, int registers) {
    const int per_pixel = registers * kPanelLanes;
    Register* next = panel;
    for (int y = rows.begin; y < rows.end; ++y) {
      const Vec* pixel = grad.at(y, cols.first_out + x) + o;
      for (int i = 0; i < width; ++i, pixel += layer.outputs, next += per_pixel)
        Microkernel::pack_panel(pixel, layer.outputs - o, registers, next);
    }
    for (int ky = 0; ky < layer.kernel; ++ky) {
      // The output rows for which this kernel row does not fall on padding.
      const Span some = Layer{0, 0, 1, layer.stride}.readers(in.rows.shifted(layer.before() - ky)).clipped(rows);
      if (some.empty()) continue;
      const Vec* in_rows[kPanelPixels];
      in.list(layer.reads(some).begin + ky, layer.stride, some.size(), cols.first_in, in_rows);
      const WgradArgs args{{some.size(), width}, in_rows, step, layer.outputs};
      for (int i = 0, d = 0; i < inputs.parts; d += inputs.size(i++))
        select_microkernel<Microkernel>(inputs.size(i), registers)(
            args, panel + (some.begin - rows.begin) * width * per_pixel, x * step + d, layer.outputs - o,
            out + (static_cast<ptrdiff_t>(ky) * depth + d) * layer.outputs + o);
    }
  };
  for (int band = 0, y = all_rows.begin; band < bands.parts; y += bands.size(band++))
    for (int segment = 0, x = 0; segment < segments.parts; x += segments.size(segment++))
      for (int block = 0, o = 0; block < blocks.parts; o += blocks.size(block++) * Microkernel::kOutputsPerRegister)
        add_panel({y, y + bands.size(band)}, x, segments.size(segment), o, blocks.size(block));
}

// Adds to `out`, which is [kernel row][depth][output], the wgrad of `rows` of `grad`: at most panel_rows() of them.
// `depth` is as in PackedFilter.
inline void wgrad(const Layer& layer, int depth, const RowBuffer& grad, Span rows, ConvColumns cols,
                  const RowBuffer& in, Real* out) {
#ifndef ROTSYM_ONE_LANE
  constexpr double kPerLaneSum = 8, kPerTransposed = 6;  // in multiply-add instructions
  const double pixels = std::min(rows.size() * cols.count, kPanelPixels);
  const double padded = ceil_div(layer.outputs, kWidth) * kWidth;
  if ((pixels + kPerLaneSum) * layer.outputs < pixels * padded * (1 + kPerTransposed / depth / layer.kernel))
    return wgrad_with<WgradAlongLanes>(layer, depth, grad, rows, cols, in, out);
#endif
  wgrad_with<WgradAlongOutputs>(layer, depth, grad, rows, cols, in, out);
}

}  // namespace rotsym::ROTSYM_TARGET
