// The test that lets Winograd's method compute scores that are all stored.
//
// That method rounds an output in proportion to the peaks of its inputs (winograd_guards.h), and direct convolution in
// proportion to the output's own terms. This guard bounds the ratio of the two, at every position of a tile and for
// each output o of each layer:
//
//     sum over inputs i of gain(o, i) peak(i)^2 <= kRange^2 (bias(o)^2 + sum over i of gain(o, i) mean square(i))
//
// where a gain is the sum of a kernel's squared weights, and the mean is over the pixels under the kernel. Later layers
// carry both methods' errors on alike, so the ratio holds for the scores too. On a blank canvas only the bias is left,
// and chance makes some biases tiny, so each counts as at least the layer's median.
//
// The right side would cost a convolution. Instead each input counts by the least share that it has of any output's
// gains, which gives a lower bound from one number a pixel: its energy. Any value that is not finite fails the test.
#pragma once

#include <vector>

#include "cpu/conv/packed_weights.h"
#include "cpu/runtime/bundle.h"

namespace rotsym::ROTSYM_TARGET {

class RangeGuard {
 public:
  RangeGuard(const Plan& plan, const Bundle& bundle, const PackedLayer* packed)
      : plan_(plan), bundle_(bundle), packed_(packed), layers_(plan.depth()) {}

  // Before the first row, for each layer that uses Winograd's method. `input` holds the map that it reads.
  void watch(int l, const RowBuffer& input, Scratch& scratch) {
    const Layer& layer = plan_.layers[l];
    LayerState& state = layers_[l];
    const int padded = registers_of(layer.inputs) * kPerRegister;
    state.shares = scratch.take<Real>(padded);
    std::fill_n(state.shares, padded, Real{0});
    const Real* gains = packed_[l].gains.data();
    for (int i = 0; i < layer.inputs; ++i, gains += layer.outputs) {
      Real least = 1;
      for (int o = 0; o < layer.outputs; ++o) least = smaller(gains[o] / packed_[l].output_gains[o], least);
      state.shares[i] = least / static_cast<Real>(layer.kernel * layer.kernel);
    }
    state.biases = squared_biases(l, scratch);
    const Span cols{input.cols.begin, input.cols.end + 2 * kPerRegister};
    state.energies = RowBuffer(scratch, input.rows, cols, 1, layer.kernel);
    state.energies.zero();
    state.columns = scratch.take<Vec>(cols.size());
  }

  // The columns `cols` of row y of layer l's input.
  ROTSYM_NOINLINE void add_input(int l, int y, Span cols, const Vec* pixels) {
    LayerState& state = layers_[l];
    const ptrdiff_t channels = plan_.layers[l].inputs, whole = channels / kPerRegister * kPerRegister;
    const RegisterInts rest = first_lanes(static_cast<int>(channels - whole));
    const Real* const shares = state.shares;
    Vec* const out = state.energies.at(y, cols.begin);
    constexpr int kPixels = kLanes > 1 ? 4 : kWidth;  // at once
    Register total = state.total;
    for (int x = 0; x < cols.size(); x += kPixels) {
      const auto pixel = [&](int i) ROTSYM_INLINED { return std::min(x + i, cols.size() - 1); };
      Register sums[kPixels] = {};
      const auto add = [&](ptrdiff_t c, auto select) ROTSYM_INLINED {
        const Register share = operand(shares + c, 0);
        ROTSYM_UNROLL for (int i = 0; i < kPixels; ++i) {
          const Register value = select(load(pixels + pixel(i) * channels + c));
          sums[i] += share * value * value;
        }
      };
      for (ptrdiff_t c = 0; c < whole; c += kPerRegister) add(c, [](Register value) { return value; });
      if constexpr (kLanes == 1) {
        if (whole < channels) add(whole, [=](Register value) { return rest ? value : Register{}; });
        horizontal_sums<kPixels>(sums);
      }
      ROTSYM_UNROLL for (int i = 0; i < kPixels / kPerRegister; ++i) {
        StoreFull()(out + pixel(i), sums[i]);
        total += sums[i];
      }
    }
    state.total = total;
  }

  // The columns `cols` of row y of layer l's convolution, whose inputs have been added.
  ROTSYM_NOINLINE void add_output(int l, int y, Span cols) {
    const Layer& layer = plan_.layers[l];
    cols = cols.clipped(layer.unpooled(bundle_.tiles[l + 1].valid.cols));
    LayerState& state = layers_[l];
    const Box read{layer.reads({y, y + 1}).clipped(state.energies.rows), layer.reads(cols)};
    // 1. The sums down the kernel's rows.
    const Vec* rows[kMaxKernel];
    state.energies.list(read.rows.begin, 1, read.rows.size(), read.cols.begin, rows);
    for (int x = 0; x < read.cols.size() + kPerRegister - 1; x += kPerRegister) {
      Register column{};
      for (int i = 0; i < read.rows.size(); ++i) column += load(rows[i] + x);
      StoreFull()(state.columns + x, column);
    }
    // 2. The sums along them. In the one-lane layout these include the positions that a stride steps over.
    const int positions = read.cols.size() - layer.kernel + 1;
    Register least = state.least;
    for (int x = 0; x < positions; x += kLanes > 1 ? layer.stride : kWidth) {
      Register window{};
      for (int i = 0; i < layer.kernel; ++i) window += load(state.columns + x + i);
#ifdef ROTSYM_ONE_LANE
      const RegisterInts counts = first_lanes(positions - x);
#else
      const Tile& tile = bundle_.tiles[l];
      const Ints row = tile.row + y * layer.stride, col = tile.col + cols.begin * layer.stride + x;
      const Ints counts = (row >= 0) & (row < tile.map.rows) & (col >= 0) & (col < tile.map.cols);
#endif
      least = counts ? smaller(window, least) : least;
    }
    state.least = least;
  }

  // The lanes that have failed so far. peaks(l) gives RowPipeline::peaks.
  template <class Peaks>
  Ints failures(Peaks peaks) const {
    Ints failed{};
    for (int l = 0; l < plan_.depth(); ++l)
      if (layers_[l].shares) failed |= fails(l, peaks(l));
    return failed;
  }

 private:
  static constexpr Real kRange = 512;

  struct LayerState {
    Real* shares = nullptr;  // of each input, per pixel under the kernel; null if the layer is direct
    RowBuffer energies;      // the rows that the kernel spans
    Vec* columns;
    const Real* biases;                       // squared
    Register least = Register{} + kInfinity;  // energy under the kernel
    Register total{};                         // of all energies, in which a NaN shows
  };

  // Each is raised to the layer's median, or to the median in proportion to the gains if that is lower.
  const Real* squared_biases(int l, Scratch& scratch) const {
    const int outputs = plan_.layers[l].outputs;
    const Real *const bias = packed_[l].bias, *const gains = packed_[l].output_gains.data();
    Real* const values = scratch.take<Real>(outputs);
    const auto median = [&](bool per_gain) {
      for (int o = 0; o < outputs; ++o) values[o] = smaller(bias[o] * bias[o] / (per_gain ? gains[o] : 1), kInfinity);
      std::nth_element(values, values + (outputs - 1) / 2, values + outputs);
      return values[(outputs - 1) / 2];
    };
    const Real plain = median(false), per_gain = median(true);
    for (int o = 0; o < outputs; ++o) values[o] = larger(smaller(plain, per_gain * gains[o]), bias[o] * bias[o]);
    return values;
  }

  Ints fails(int l, const Vec* peaks) const {
    const Layer& layer = plan_.layers[l];
    const LayerState& state = layers_[l];
    const PackedLayer& packed = packed_[l];
#ifdef ROTSYM_ONE_LANE
    Vec least = kInfinity;
    for (int i = 0; i < kWidth; ++i) least = smaller(state.least[i], least);
    const Vec total = sum(state.total);
#else
    const Vec least = state.least, total = state.total;
#endif
    Scratch scratch;
    Vec* const errors = scratch.take<Vec>(layer.outputs);
    std::fill_n(errors, layer.outputs, Vec{});
    const Real* gains = packed.gains.data();
    for (int i = 0; i < layer.inputs; ++i, gains += layer.outputs) {
      Vec peak{};
      for (int phase = 0; phase < layer.stride; ++phase) peak = larger(peaks[phase * layer.inputs + i], peak);
      for (int o = 0; o < layer.outputs; ++o) errors[o] += gains[o] * (peak * peak + kLeastSquare);
    }
    Ints passes = total < kInfinity;
    for (int o = 0; o < layer.outputs; ++o) {
      const Vec terms = state.biases[o] + packed.output_gains[o] * least;
      passes &= (errors[o] < kInfinity) & (errors[o] <= kRange * kRange * terms);
    }
    return passes == 0;
  }

  const Plan& plan_;
  const Bundle& bundle_;
  const PackedLayer* const packed_;
  std::vector<LayerState> layers_;
};

}  // namespace rotsym::ROTSYM_TARGET
