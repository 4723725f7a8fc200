// The gradients of a direct convolution over a bundle's windows.
#pragma once

#include <vector>

#include "cpu/direct.h"

namespace rotsym::ROTSYM_TARGET {

// The gradient of a layer's input. Each output pixel adds a whole run of [kx][input] to an input row, so strides
// and the windows' shrinking waste no multiplications.
class TransposedConvolution {
 public:
  TransposedConvolution(const Layer& layer, const Matrices& taps) : layer_(layer) {
    for (int phase = 0; phase < std::min(layer.stride, layer.kernel); ++phase) {
      Scratch scratch;
      phases_.emplace_back(taps.transposed(scratch, phase, layer.stride));
    }
  }

  // Adds to row y of `out` what `grad` sends it.
  void add_row(const Rows& grad, Columns cols, int y, const Rows& out) const {
    const Span from = layer_.readers({y, y + 1}).clipped(grad.rows);
    if (from.empty()) return;
    const Vec* rows[kMaxKernel];
    grad.list(from.begin, 1, from.size(), cols.first_out, rows);
    std::reverse(rows, rows + from.size());
    const int ky = y - layer_.reads({from.end - 1, from.end}).begin;
    const ptrdiff_t out_step = static_cast<ptrdiff_t>(cols.stride) * out.channels;
    multiply(phases_[ky % layer_.stride],
             {rows, ky / layer_.stride, from.size(), layer_.outputs, out_step, nullptr, Finish::kAdd}, cols.count,
             out.at(y, cols.first_in));
  }

 private:
  Layer layer_;
  std::vector<Filter> phases_;  // of the kernel's rows, modulo the stride
};

// The pixels that a weight's gradient is summed over at a time: enough to repay summing the lanes, and few enough
// for a block of their gradients to stay in L1.
constexpr int kPanelPixels = 64;

struct Correlation {
  Size pixels;
  const Vec* const* rows;  // of the input
  ptrdiff_t step;          // of the input, from pixel to pixel
  ptrdiff_t out_pitch;
};

// out[input][output] += the sum, over pixels and lanes, of input times the panel's [pixel][output].
template <int Inputs, int Outputs>
struct CorrelationTile {
  static void run(const Correlation& shape, const Register* panel, ptrdiff_t offset, [[maybe_unused]] int outputs,
                  Real* out) {
    Register sums[Inputs][Outputs] = {};
    const ptrdiff_t step = shape.step;
    int y = 0;
    do {
      const Vec* pixel = shape.rows[y] + offset;
      const Register* const end = panel + shape.pixels.cols * Outputs;
      do {
        accumulate(sums, pixel, 1, panel);
        pixel += step;
      } while ((panel += Outputs) != end);
    } while (++y < shape.pixels.rows);

#ifdef ROTSYM_ONE_LANE
    store_tile(sums, outputs, out, shape.out_pitch, [](Register x, Register old) { return old + x; });
#else
    Register totals[Inputs * Outputs];
    ROTSYM_UNROLL for (int i = 0; i < Inputs * Outputs; ++i) totals[i] = sums[i / Outputs][i % Outputs];
    sum_each<Inputs * Outputs>(totals);
    Real values[ceil_div(Inputs * Outputs, kLanes) * kLanes];
    std::memcpy(values, totals, sizeof values);
    ROTSYM_UNROLL for (int d = 0; d < Inputs; ++d, out += shape.out_pitch) {
      ROTSYM_UNROLL for (int o = 0; o < Outputs; ++o) out[o] += values[d * Outputs + o];
    }
#endif
  }
};

// The rows of `cols` that fill a panel.
inline int panel_rows(int cols) { return std::max(1, kPanelPixels / cols); }

// Adds the weights' gradient from at most panel_rows() `rows` to `out`, as [ky][d of the run][output].
inline void add_weight_gradient(const Layer& layer, int run, const Rows& grad, Span rows, Columns cols, const Rows& in,
                                Real* out) {
  const EvenSplit pieces(cols.count, kPanelPixels), outputs = output_blocks(layer.outputs);
  const EvenSplit inputs(run, tile_pixels(outputs.size(0)));
  const ptrdiff_t step = static_cast<ptrdiff_t>(cols.stride) * in.channels;
  Register panel[kPanelPixels * kTileOutputs];
  for (int piece = 0, x = 0; piece < pieces.parts; x += pieces.size(piece++))
    for (int block = 0, o = 0; block < outputs.parts; o += outputs.size(block++) * kPerRegister) {
      const int width = pieces.size(piece), count = outputs.size(block);
      Register* next = panel;
      for (int y = rows.begin; y < rows.end; ++y) {
        const Vec* pixel = grad.at(y, cols.first_out + x) + o;
        for (int i = 0; i < width; ++i, pixel += layer.outputs, next += count)
          ROTSYM_UNROLL for (int c = 0; c < kTileOutputs; ++c) if (c < count) next[c] = load(pixel + c * kPerRegister);
      }
      for (int ky = 0; ky < layer.kernel; ++ky) {
        // The output rows for which this kernel row does not fall on padding.
        const Span some = Layer{0, 0, 1, layer.stride}.readers(in.rows.shifted(layer.before() - ky)).clipped(rows);
        if (some.empty()) continue;
        const Vec* in_rows[kPanelPixels];
        in.list(layer.reads(some).begin + ky, layer.stride, some.size(), cols.first_in, in_rows);
        const Correlation shape{{some.size(), width}, in_rows, step, layer.outputs};
        for (int i = 0, d = 0; i < inputs.parts; d += inputs.size(i++))
          tile_function<CorrelationTile>(inputs.size(i), count)(
              shape, panel + (some.begin - rows.begin) * width * count, x * step + d, layer.outputs - o,
              out + (static_cast<ptrdiff_t>(ky) * run + d) * layer.outputs + o);
      }
    }
}

// The gradient of a layer's bias, summed in each lane.
class BiasGradient {
 public:
  BiasGradient() = default;
  BiasGradient(Scratch& scratch, int channels) : channels_(channels) {
    const int padded = registers_of(channels) * kPerRegister;
    std::fill_n(lanes_ = scratch.take<Vec>(padded), padded, Vec{});
  }

  // Takes row y of `grad` back through the ReLU that made `map`, and adds it.
  void gate(const Rows& map, const Rows& grad, int y, Span cols) const {
    const ptrdiff_t channels = channels_, end = cols.size() * channels;
    const Vec* const values = map.at(y, cols.begin);
    Vec* const grads = grad.at(y, cols.begin);
    // 1. As one run, whatever the channels.
    for_each_register(end, [&](ptrdiff_t i, auto store) ROTSYM_INLINED {
      store(grads + i, load(values + i) <= 0 ? Register{} : load(grads + i));
    });
    // 2. The sums.
    for (ptrdiff_t c = 0; c < channels; c += kPerRegister) {
      Register total = load(lanes_ + c);
      for (ptrdiff_t i = c; i < end; i += channels) total += load(grads + i);
      Whole()(lanes_ + c, total);
    }
  }

  void add_to(Real* sums) const {
    for (int c = 0; c < channels_; ++c) sums[c] += sum(lanes_[c]);
  }

 private:
  int channels_ = 0;
  Vec* lanes_ = nullptr;
};

}  // namespace rotsym::ROTSYM_TARGET
