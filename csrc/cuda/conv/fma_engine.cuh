// The SIMT engine: fprop, dgrad and wgrad by direct convolution on the FMA pipes, in float32 or float64. Weights are in
// the direct layout. `MmaEngine` has the same public members, which are the interface that the fused kernels use.
//
// Every output is summed in one order, whichever thread and strip computes it, so equal inputs tie exactly.
#pragma once

#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/tile_index.cuh"
#include "cuda/runtime/warps.cuh"

namespace rotsym::cuda {

// A tile's layer shape, either read at run time or fixed at compile time.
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
  static constexpr int kMaxTaps = sizeof(T) == 4 ? 5 : 3;  // bounded by registers

  // Converts a value on its way into a tile.
  __device__ static T to_operand(T value) { return value; }

  // Divides the outputs of a tile's layer into strips.
  __device__ static void partition(const Box& outputs, Tile& tile) {
    const int rows = outputs.rows.size(), columns = outputs.cols.size() * quads(tile.layer.outputs);
    const Strips strips = tile.strips = Strips(rows, columns, kTall, tile.placement.tall_strips, blockDim.x);
    tile.tall_strips = small_divmod(max(1, div_up(strips.tall_rows, kTall)));
    tile.short_strips =
        small_divmod(strips.short_height == 1 ? rows : max(1, div_up(rows - strips.tall_rows, kTall / 2)));
  }

  // out = epilogue(conv(in)), over the valid part of `out`.
  template <bool Backward>
  __device__ static void fprop(const Tile& in, const Tile& out, const Quad<T>* weights, Quad<T>* arena,
                               RoundRobin& round_robin) {
    if constexpr (!Backward && sizeof(T) == 4) {
      // The paper's layers are so small that generic indexing would take a tenth of their time.
      const Layer layer = in.layer;
      if (layer.outputs <= kQuad && layer.stride == 1 && layer.slope == 0 && in.strips.short_height > 1) {
        const auto is = [&](int inputs, int kernel) { return layer.inputs == inputs && layer.kernel == kernel; };
        if (is(4, 3)) return fprop_strips<KnownLayer<4, 3>, true>(in, out, weights, arena, round_robin);
        if (is(4, 5)) return fprop_strips<KnownLayer<4, 5>, true>(in, out, weights, arena, round_robin);
        if (is(1, 3)) return fprop_strips<KnownLayer<1, 3>, true>(in, out, weights, arena, round_robin);
        if (is(2, 3)) return fprop_strips<KnownLayer<2, 3>, true>(in, out, weights, arena, round_robin);
        if (is(2, 5)) return fprop_strips<KnownLayer<2, 5>, true>(in, out, weights, arena, round_robin);
      }
    }
    fprop_strips<AnyLayer, !Backward>(in, out, weights, arena,
                                      round_robin);  // backward has no registers for tall strips
  }

  // Accumulates the weight and bias gradients into `grads`, from the activations in `in` and the gradient in `out`.
  __device__ static void wgrad(const Tile& in, const Tile& out, const Quad<T>* arena, Quad<T>* grads) {
    const int items = quads(in.layer.outputs) * (k_quads(in.layer) + 1);
    if (out.valid.area() > 4 * kQuad && 8 * items <= int(blockDim.x))
      return add_outer_products<16>(in, out, arena, grads);
    add_outer_products<kQuad>(in, out, arena, grads);
  }

  // Overwrites the activations in `in` with their gradient, from the gradient in `out`. A thread takes one quad.
  // `has_epilogue` is false for the first tile, which no layer produced.
  __device__ static void dgrad(const Tile& in, const Tile& out, const Quad<T>* packed, bool has_epilogue,
                               Quad<T>* arena) {
    const Layer layer = in.layer;
    const int pixels = in.valid.area();
    for (int item = threadIdx.x; item < pixels * quads(layer.inputs); item += blockDim.x) {
      const auto [quad, pixel] = divmod(item, small_divmod(pixels));
      const auto [row, col] = divmod(pixel, in.valid_cols);
      const int y = in.valid.rows.begin + row, x = in.valid.cols.begin + col;
      const Span rows = layer.readers({y, y + 1}).clipped(out.valid.rows);
      const Span cols = layer.readers({x, x + 1}).clipped(out.valid.cols);
      Quad<T> sum = {};
#pragma unroll 1
      for (int out_quad = 0; out_quad < quads(layer.outputs); ++out_quad) {
        const Quad<T>* weights = packed + in.placement.weights + out_quad * direct_stride(layer);
        const Quad<T>* grads = arena + out.valid_origin + out_quad * out.plane;
#pragma unroll 1
        for (int j = cols.begin; j < cols.end; ++j) {
          const int column = quad * layer.kernel + x + layer.before() - j * layer.stride;
#pragma unroll 3
          for (int i = rows.begin; i < rows.end; ++i) {
            const Quad<T> grad = grads[(i - out.valid.rows.begin) * out.pitch + j - out.valid.cols.begin];
            const int k = column * layer.kernel + y + layer.before() - i * layer.stride;
#pragma unroll
            for (int c = 0; c < kQuad; ++c) {
              const Quad<T> weight = weights[k * kQuad + c];
#pragma unroll
              for (int o = 0; o < kQuad; ++o) sum.v[c] = fma(weight.v[o], grad.v[o], sum.v[c]);
            }
          }
        }
      }
      Quad<T>& target = arena[in.valid_origin + quad * in.plane + row * in.pitch + col];
      const Quad<T> activation = target;
      const Epilogue<T> epilogue = Epilogue<T>::of_producer(in, has_epilogue);
#pragma unroll
      for (int c = 0; c < kQuad; ++c) sum.v[c] = epilogue.backward(activation.v[c], sum.v[c]);
      target = sum;
    }
  }

 private:
  __device__ __forceinline__ static void add_scaled(Quad<T>& sum, T factor, const Quad<T>& quad) {
#pragma unroll
    for (int o = 0; o < kQuad; ++o) sum.v[o] = fma(factor, quad.v[o], sum.v[o]);
  }

  // One butterfly step: each of two lanes keeps half of its `Count` sums, and adds the other lane's values of that
  // half.
  template <int Count>
  __device__ __forceinline__ static void reduce_scatter(T (&sums)[kQuad * kQuad], int distance) {
    const bool upper = lane() & distance;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const T lower_sum = sums[i], upper_sum = sums[i + Count / 2];
      sums[i] = (upper ? upper_sum : lower_sum) + __shfl_xor_sync(kFullMask, upper ? lower_sum : upper_sum, distance);
    }
  }

  // A work item is the 4 x 4 weights between one k-quad and one output quad. `Lanes` lanes split its sum over pixels.
  template <int Lanes>
  __device__ __forceinline__ static void add_outer_products(const Tile& in, const Tile& out, const Quad<T>* arena,
                                                            Quad<T>* grads) {
    constexpr int kItemsPerWarp = kWarpSize / Lanes, kKept = kQuad * kQuad / Lanes;
    const int bias_k = k_quads(in.layer), items = quads(in.layer.outputs) * (bias_k + 1), pixels = out.valid.area();
    const int share = lane() % Lanes;
#pragma unroll 1
    for (int first = warp() * kItemsPerWarp; first < items; first += warps() * kItemsPerWarp) {
      const int item = first + lane() / Lanes;
      const auto [quad, k] = divmod(min(item, items - 1), small_divmod(bias_k + 1));
      const Quad<T>* inputs = arena + (k < bias_k ? in.placement.input + KQuadOffsets(in)(k) : kOneQuad);
      const Quad<T>* outputs = arena + out.valid_origin + quad * out.plane;
      const int step = k < bias_k ? in.layer.stride : 0;
      T sums[kQuad * kQuad] = {};
#pragma unroll 2
      for (int pixel = share; pixel < pixels; pixel += Lanes) {
        const auto [row, col] = divmod(pixel, out.valid_cols);
        const Quad<T> input = inputs[(row * in.pitch + col) * step], grad = outputs[row * out.pitch + col];
#pragma unroll
        for (int i = 0; i < kQuad * kQuad; ++i) sums[i] = fma(input.v[i / kQuad], grad.v[i % kQuad], sums[i]);
      }
      reduce_scatter<16>(sums, Lanes / 2), reduce_scatter<8>(sums, Lanes / 4);
      if constexpr (Lanes == 16) reduce_scatter<4>(sums, 2), reduce_scatter<2>(sums, 1);
      T* target = reinterpret_cast<T*>(grads + item * kQuad) + share * kKept;
#pragma unroll
      for (int i = 0; i < kKept; ++i)
        if (item < items) atomicAdd(target + i, sums[i]);
    }
  }

  // The microkernel: adds `Taps` rows of one kernel column, for one input channel, to a strip. The input slides down
  // the strip in registers, so each pixel feeds up to `Taps` output rows.
  template <int Rows, int Taps, class Pixel>
  __device__ __forceinline__ static void add_channel(Quad<T> (&sums)[Rows], Pixel pixel, const Quad<T>* weights) {
    Quad<T> taps[Taps];
#pragma unroll
    for (int tap = 0; tap < Taps; ++tap) taps[tap] = weights[tap * kQuad];
    // Serpentine order: consecutive FMAs share an operand, which avoids register bank conflicts.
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

  // For a channel that is alone in its quad. The gather broadcasts it over the quad (`repeated`), so each quarter-warp
  // can read its own copy: one shared-memory wavefront instead of four.
  template <int Rows, int Taps>
  __device__ __forceinline__ static void add_single_channel(Quad<T> (&sums)[Rows], bool repeated, int kernel, int step,
                                                            const Quad<T>* source, const Quad<T>* weights) {
    const int copy = repeated ? lane() / (kWarpSize / kQuad) : 0;
    int cols = kernel;
#pragma unroll 1
    do {
      add_channel<Rows, Taps>(sums, [&](int i) { return source[i * step].v[copy]; }, weights);
      ++source, weights += kernel * kQuad;
    } while (--cols);
  }

  // Adds `taps` rows of the kernel, for all inputs.
  template <class Shape, int Rows, int Taps = kMaxTaps>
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
      add_single_channel<Rows, Taps>(sums, in.gathered, kernel, step, source, weights);
    }
  }

  // A thread computes one quad of outputs down `Rows` rows of one column, so a warp's loads are contiguous.
  template <class Shape, int Rows>
  __device__ __forceinline__ static void fprop_strip(const Tile& in, const Tile& out, const Quad<T>* packed,
                                                     Quad<T>* arena, Span rows, FastDivmod strips, int item) {
    const Layer& layer = Shape::of(in);
    const auto [line, col] = divmod(item * kWarpSize + lane(), out.valid_cols);
    const auto [any_quad, strip] = Shape::kKnown ? QuotRem{0, line} : divmod(line, strips);
    const int quad = min(any_quad, quads(layer.outputs) - 1), first = rows.begin + strip * Rows;
    const int top = min(first, rows.end - Rows);                // the last strip shifts up to fit
    const int overlap = quad == any_quad ? first - top : Rows;  // rows that another thread stores
    const Quad<T>* weights = packed + quad * direct_stride(layer);
    const Quad<T>* source = arena + in.placement.input + (top * in.pitch + col) * layer.stride;
    Quad<T>* target = arena + out.valid_origin + quad * out.plane + top * out.pitch + col;
    Quad<T> sums[Rows];
#pragma unroll
    for (int r = 0; r < Rows; ++r) sums[r] = weights[k_quads(layer) * kQuad];
    int left = layer.kernel;
#pragma unroll 1
    do {  // the last two batches of taps are about equal
      const int taps = layer.stride > 1 ? 1 : left <= kMaxTaps ? left : min(int{kMaxTaps}, (left + 1) >> 1);
      add_taps<Shape>(taps, sums, in, source, weights);
      source += taps * in.pitch, weights += taps * kQuad, left -= taps;
    } while (!Shape::kKnown && left > 0);
    Epilogue<T>(layer).forward([&](auto activate) {
#pragma unroll
      for (int i = 0; i < Rows * kQuad; ++i) sums[i / kQuad].v[i % kQuad] = activate(sums[i / kQuad].v[i % kQuad]);
    });
    const int pitch = out.pitch;
#pragma unroll
    for (int r = 0; r < Rows; ++r, target += pitch)
      if (r >= overlap) *target = sums[r];
  }

  template <class Shape, bool Tall>
  __device__ __forceinline__ static void fprop_strips(const Tile& in, const Tile& out, const Quad<T>* weights,
                                                      Quad<T>* arena, RoundRobin& round_robin) {
    const int count = in.strips.warps;
#pragma unroll 1
    for (int item = round_robin.first_item(count); item < count; item += warps()) {
      const Strips strips = in.strips;
      const int short_item = item - strips.tall_warps;
      if (Tall && short_item < 0) {
        fprop_strip<Shape, kTall>(in, out, weights, arena, {0, strips.tall_rows}, in.tall_strips, item);
        continue;
      }
      const Span rest{strips.tall_rows, out.valid.rows.end - out.valid.rows.begin};
      if (Shape::kKnown || strips.short_height > 1) {
        fprop_strip<Shape, kTall / 2>(in, out, weights, arena, rest, in.short_strips, short_item);
      } else {
        fprop_strip<Shape, 1>(in, out, weights, arena, rest, in.short_strips, short_item);
      }
    }
  }
};

}  // namespace rotsym::cuda
