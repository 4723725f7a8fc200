// Convolution and its gradients in full precision, on the FMA units. Weights are in the direct layout.
//
// Every output is summed in one order, whichever thread and strip computes it, so equal inputs tie exactly.
#pragma once

#include "cuda/tiles.cuh"

namespace rotsym::cuda {

// What the compiler knows of a tile's layer.
struct AnyLayer {
  static constexpr bool kKnown = false;
  __device__ static const Layer& of(const Tile& tile) { return tile.layer; }
};
template <int Inputs, int Kernel>
struct KnownLayer {
  static constexpr bool kKnown = true;
  __device__ static Layer of(const Tile&) { return {Inputs, kQuad, Kernel, 1}; }
};

template <class T>
struct FmaEngine {
  using Scalar = T;
  static constexpr bool kTensorCores = false;
  static constexpr int kTall = kTallStrip<T>;
  static constexpr int kMostTaps = sizeof(T) == 4 ? 5 : 3;  // bounded by registers

  __device__ static T operand(T value) { return value; }

  // Cuts the outputs of a tile's layer into strips.
  __device__ static void share_out(const Window& outputs, Tile& tile) {
    const int rows = outputs.rows.size(), columns = outputs.cols.size() * quads(tile.layer.outputs);
    const Strips strips = tile.strips = Strips(rows, columns, kTall, tile.places.tall_strips, blockDim.x);
    tile.tall_strips = small_divider(max(1, blocks_of(strips.tall_rows, kTall)));
    tile.short_strips =
        small_divider(strips.short_height == 1 ? rows : max(1, blocks_of(rows - strips.tall_rows, kTall / 2)));
  }

  // out = relu(conv(in)), over the live part of `out`.
  template <bool Backward>
  __device__ static void convolve(const Tile& in, const Tile& out, const Quad<T>* weights, Quad<T>* arena,
                                  Dealer& dealer) {
    if constexpr (!Backward && sizeof(T) == 4) {
      // The paper's layers are so small that finding one's way through any layer would take a tenth of their time.
      const Layer layer = in.layer;
      if (layer.outputs <= kQuad && layer.stride == 1 && in.strips.short_height > 1) {
        const auto is = [&](int inputs, int kernel) { return layer.inputs == inputs && layer.kernel == kernel; };
        if (is(4, 3)) return take_turns<KnownLayer<4, 3>, true>(in, out, weights, arena, dealer);
        if (is(4, 5)) return take_turns<KnownLayer<4, 5>, true>(in, out, weights, arena, dealer);
        if (is(1, 3)) return take_turns<KnownLayer<1, 3>, true>(in, out, weights, arena, dealer);
        if (is(2, 3)) return take_turns<KnownLayer<2, 3>, true>(in, out, weights, arena, dealer);
        if (is(2, 5)) return take_turns<KnownLayer<2, 5>, true>(in, out, weights, arena, dealer);
      }
    }
    take_turns<AnyLayer, !Backward>(in, out, weights, arena, dealer);  // backward has no registers for tall strips
  }

  // grads += the parameters' gradient, from the activations in `in` and the gradient in `out`.
  __device__ static void add_weight_grads(const Tile& in, const Tile& out, const Quad<T>* arena, Quad<T>* grads) {
    const int items = quads(in.layer.outputs) * (units(in.layer) + 1);
    if (out.live.area() > 4 * kQuad && 8 * items <= int(blockDim.x))
      return add_outer_products<16>(in, out, arena, grads);
    add_outer_products<kQuad>(in, out, arena, grads);
  }

  // Replaces the activations in `in` by their gradient, from the gradient in `out`.
  __device__ static void propagate(const Tile& in, const Tile& out, const Quad<T>* packed, bool after_relu,
                                   Quad<T>* arena) {
    const Layer layer = in.layer;
    const int pixels = in.live.area();
    for (int item = threadIdx.x; item < pixels * quads(layer.inputs); item += blockDim.x) {
      const auto [quad, pixel] = divide(item, small_divider(pixels));
      const auto [row, col] = divide(pixel, in.live_cols);
      const int y = in.live.rows.begin + row, x = in.live.cols.begin + col;
      const Span rows = layer.readers({y, y + 1}).clipped(out.live.rows);
      const Span cols = layer.readers({x, x + 1}).clipped(out.live.cols);
      Quad<T> sum = {};
#pragma unroll 1
      for (int out_quad = 0; out_quad < quads(layer.outputs); ++out_quad) {
        const Quad<T>* weights = packed + in.places.weights + out_quad * direct_stride(layer);
        const Quad<T>* grads = arena + out.live_origin + out_quad * out.plane;
#pragma unroll 1
        for (int j = cols.begin; j < cols.end; ++j) {
          const int column = quad * layer.kernel + x + layer.before() - j * layer.stride;
#pragma unroll 3
          for (int i = rows.begin; i < rows.end; ++i) {
            const Quad<T> grad = grads[(i - out.live.rows.begin) * out.pitch + j - out.live.cols.begin];
            const int unit = column * layer.kernel + y + layer.before() - i * layer.stride;
#pragma unroll
            for (int c = 0; c < kQuad; ++c) {
              const Quad<T> weight = weights[unit * kQuad + c];
#pragma unroll
              for (int o = 0; o < kQuad; ++o) sum.v[c] = fma(weight.v[o], grad.v[o], sum.v[c]);
            }
          }
        }
      }
      Quad<T>& target = arena[in.live_origin + quad * in.plane + row * in.pitch + col];
      const Quad<T> activation = target;
#pragma unroll
      for (int c = 0; c < kQuad; ++c) sum.v[c] = after_relu ? through_relu(activation.v[c], sum.v[c]) : sum.v[c];
      target = sum;
    }
  }

 private:
  __device__ __forceinline__ static void add_scaled(Quad<T>& sum, T factor, const Quad<T>& quad) {
#pragma unroll
    for (int o = 0; o < kQuad; ++o) sum.v[o] = fma(factor, quad.v[o], sum.v[o]);
  }

  // Two lanes each keep one half of their `Count` sums, and add the other lane's.
  template <int Count>
  __device__ __forceinline__ static void halve(T (&sums)[kQuad * kQuad], int distance) {
    const bool upper = lane() & distance;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const T lower_sum = sums[i], upper_sum = sums[i + Count / 2];
      sums[i] = (upper ? upper_sum : lower_sum) + __shfl_xor_sync(kWholeWarp, upper ? lower_sum : upper_sum, distance);
    }
  }

  // `Sharers` lanes split the pixels of one item: the 4 x 4 weights between a unit and an output quad.
  template <int Sharers>
  __device__ __forceinline__ static void add_outer_products(const Tile& in, const Tile& out, const Quad<T>* arena,
                                                            Quad<T>* grads) {
    constexpr int kItemsPerWarp = kWarp / Sharers, kKept = kQuad * kQuad / Sharers;
    const int bias_unit = units(in.layer), items = quads(in.layer.outputs) * (bias_unit + 1), pixels = out.live.area();
    const int share = lane() % Sharers;
#pragma unroll 1
    for (int first = warp() * kItemsPerWarp; first < items; first += warps() * kItemsPerWarp) {
      const int item = first + lane() / Sharers;
      const auto [quad, unit] = divide(min(item, items - 1), small_divider(bias_unit + 1));
      const Quad<T>* inputs = arena + (unit < bias_unit ? in.places.input + UnitOffsets(in)(unit) : kOneQuad);
      const Quad<T>* outputs = arena + out.live_origin + quad * out.plane;
      const int step = unit < bias_unit ? in.layer.stride : 0;
      T sums[kQuad * kQuad] = {};
#pragma unroll 2
      for (int pixel = share; pixel < pixels; pixel += Sharers) {
        const auto [row, col] = divide(pixel, out.live_cols);
        const Quad<T> input = inputs[(row * in.pitch + col) * step], grad = outputs[row * out.pitch + col];
#pragma unroll
        for (int i = 0; i < kQuad * kQuad; ++i) sums[i] = fma(input.v[i / kQuad], grad.v[i % kQuad], sums[i]);
      }
      halve<16>(sums, Sharers / 2), halve<8>(sums, Sharers / 4);
      if constexpr (Sharers == 16) halve<4>(sums, 2), halve<2>(sums, 1);
      T* target = reinterpret_cast<T*>(grads + item * kQuad) + share * kKept;
#pragma unroll
      for (int i = 0; i < kKept; ++i)
        if (item < items) atomicAdd(target + i, sums[i]);
    }
  }

  // Adds `Taps` rows of one column of the kernel, for one input channel, to a strip. A pixel serves up to `Taps` rows.
  template <int Rows, int Taps, class Pixel>
  __device__ __forceinline__ static void add_channel(Quad<T> (&sums)[Rows], Pixel pixel, const Quad<T>* weights) {
    Quad<T> taps[Taps];
#pragma unroll
    for (int tap = 0; tap < Taps; ++tap) taps[tap] = weights[tap * kQuad];
    // Consecutive FMAs share an operand, which spares the register banks.
#pragma unroll
    for (int i = 0; i < Taps * Rows * kQuad; ++i) {
      const int tap = i / (Rows * kQuad), r = i / kQuad % Rows, o = r % 2 ? kQuad - 1 - i % kQuad : i % kQuad;
      sums[r].v[o] = fma(pixel(r + tap), taps[tap].v[o], sums[r].v[o]);
    }
  }

  template <int Rows, int Taps>
  __device__ __forceinline__ static void add_quad(Quad<T> (&sums)[Rows], int channels, int kernel, int step,
                                                  const Quad<T>* source, const Quad<T>* weights) {
    int cols = kernel;
#pragma unroll 1
    do {
      Quad<T> pixels[Rows + Taps - 1];
#pragma unroll
      for (int i = 0; i < Rows + Taps - 1; ++i) pixels[i] = source[i * step];
#pragma unroll
      for (int c = 0; c < kQuad; ++c)
        if (c < 2 || c < channels) add_channel<Rows, Taps>(sums, [&](int i) { return pixels[i].v[c]; }, weights + c);
      ++source, weights += kernel * kQuad;
    } while (--cols);
  }

  // For a channel that is alone in its quad. Where it is repeated, lanes read copies that lie in different banks, at a
  // quarter of the cost.
  template <int Rows, int Taps>
  __device__ __forceinline__ static void add_lone(Quad<T> (&sums)[Rows], bool repeated, int kernel, int step,
                                                  const Quad<T>* source, const Quad<T>* weights) {
    const int copy = repeated ? lane() / (kWarp / kQuad) : 0;
    int cols = kernel;
#pragma unroll 1
    do {
      add_channel<Rows, Taps>(sums, [&](int i) { return source[i * step].v[copy]; }, weights);
      ++source, weights += kernel * kQuad;
    } while (--cols);
  }

  // Adds `taps` rows of the kernel, for all inputs.
  template <class Shape, int Rows, int Taps = kMostTaps>
  __device__ __forceinline__ static void add_taps(int taps, Quad<T> (&sums)[Rows], const Tile& in,
                                                  const Quad<T>* source, const Quad<T>* weights) {
    if constexpr (Taps > 1)
      if (taps < Taps) return add_taps<Shape, Rows, Taps - 1>(taps, sums, in, source, weights);
    const Layer& layer = Shape::of(in);
    const int kernel = layer.kernel, step = in.pitch * layer.stride;
    int channels = layer.inputs;
#pragma unroll 1
    for (; channels >= kQuad; channels -= kQuad, source += in.plane, weights += kernel * kernel * kQuad)
      add_quad<Rows, Taps>(sums, kQuad, kernel, step, source, weights);
    if (channels > 1) {
      add_quad<Rows, Taps>(sums, channels, kernel, step, source, weights);
    } else if (channels == 1) {
      add_lone<Rows, Taps>(sums, in.gathered, kernel, step, source, weights);
    }
  }

  // A thread computes one quad of outputs down one column; a warp's loads are then contiguous.
  template <class Shape, int Rows>
  __device__ __forceinline__ static void convolve_strip(const Tile& in, const Tile& out, const Quad<T>* packed,
                                                        Quad<T>* arena, Span rows, Divider strips, int turn) {
    const Layer& layer = Shape::of(in);
    const auto [line, col] = divide(turn * kWarp + lane(), out.live_cols);
    const auto [any_quad, strip] = Shape::kKnown ? Division{0, line} : divide(line, strips);
    const int quad = min(any_quad, quads(layer.outputs) - 1), first = rows.begin + strip * Rows;
    const int top = min(first, rows.end - Rows);                // the last strip moves up to fit
    const int overlap = quad == any_quad ? first - top : Rows;  // rows that another thread stores
    const Quad<T>* weights = packed + quad * direct_stride(layer);
    const Quad<T>* source = arena + in.places.input + (top * in.pitch + col) * layer.stride;
    Quad<T>* target = arena + out.live_origin + quad * out.plane + top * out.pitch + col;
    Quad<T> sums[Rows];
#pragma unroll
    for (int r = 0; r < Rows; ++r) sums[r] = weights[units(layer) * kQuad];
    int left = layer.kernel;
#pragma unroll 1
    do {  // the last two batches of taps are about equal
      const int taps = layer.stride > 1 ? 1 : left <= kMostTaps ? left : min(int{kMostTaps}, (left + 1) >> 1);
      add_taps<Shape>(taps, sums, in, source, weights);
      source += taps * in.pitch, weights += taps * kQuad, left -= taps;
    } while (!Shape::kKnown && left > 0);
    const int pitch = out.pitch;
#pragma unroll
    for (int r = 0; r < Rows; ++r, target += pitch) {
#pragma unroll
      for (int o = 0; o < kQuad; ++o) sums[r].v[o] = relu(sums[r].v[o]);
      if (r >= overlap) *target = sums[r];
    }
  }

  template <class Shape, bool Tall>
  __device__ __forceinline__ static void take_turns(const Tile& in, const Tile& out, const Quad<T>* weights,
                                                    Quad<T>* arena, Dealer& dealer) {
    const int count = in.strips.warps;
#pragma unroll 1
    for (int turn = dealer.first_item(count); turn < count; turn += warps()) {
      const Strips strips = in.strips;
      const int later = turn - strips.tall_warps;
      if (Tall && later < 0) {
        convolve_strip<Shape, kTall>(in, out, weights, arena, {0, strips.tall_rows}, in.tall_strips, turn);
        continue;
      }
      const Span rest{strips.tall_rows, out.live.rows.end - out.live.rows.begin};
      if (Shape::kKnown || strips.short_height > 1) {
        convolve_strip<Shape, kTall / 2>(in, out, weights, arena, rest, in.short_strips, later);
      } else {
        convolve_strip<Shape, 1>(in, out, weights, arena, rest, in.short_strips, later);
      }
    }
  }
};

}  // namespace rotsym::cuda
