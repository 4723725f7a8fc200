// Convolution and its gradients as TF32 matrix products on the tensor cores, with float32 sums.
// Weights come from global memory, in the fragment layouts. `Shared` says where the arena is.
#pragma once

#include "cuda/tensor_products.cuh"

namespace rotsym::cuda {

template <bool Shared>
struct TensorEngine {
  using Scalar = float;
  static constexpr bool kTensorCores = true;

  // The tensor cores would truncate, which biases every sum.
  __device__ static float operand(float value) { return round_to_tf32(value); }

  __device__ static void share_out(const Window&, Tile&) {}

  // out = relu(conv(in)), over the live part of `out`.
  template <bool Backward>
  __device__ static void convolve(const Tile& in, const Tile& out, const Quad<float>* weights, Quad<float>* arena,
                                  Dealer& dealer) {
    multiply<Backward>(Convolution<Shared>(in, out, weights), arena, dealer);
  }

  // grads += the parameters' gradient, from the activations in `in` and the gradient in `out`.
  __device__ static void add_weight_grads(const Tile& in, const Tile& out, const Quad<float>* arena,
                                          Quad<float>* grads) {
    if (gradient_octets(in.layer) == 1) return add_outer_products<1>(in, out, arena, grads);
    add_outer_products<2>(in, out, arena, grads);
  }

  // Replaces the activations in `in` by their gradient, from the gradient in `out`.
  __device__ static void propagate(const Tile& in, const Tile& out, const Quad<float>* packed, bool after_relu,
                                   Quad<float>* arena) {
    Dealer dealer;
#pragma unroll 1
    for (int row = 0; row < min(in.layer.stride, in.live.rows.size()); ++row)
#pragma unroll 1
      for (int col = 0; col < min(in.layer.stride, in.live.cols.size()); ++col)
        multiply<true>(Transposed<Shared>(in, out, packed + in.places.transposed, row, col, after_relu), arena, dealer);
  }

 private:
  __device__ __forceinline__ static void load_rows(float (&elements)[4], int row, const Quad<float>* arena) {
    if constexpr (Shared) {
      load_matrices(elements, row);
    } else {
#pragma unroll
      for (int m = 0; m < 4; ++m)
        elements[m] = arena[unsigned(__shfl_sync(kWholeWarp, row, 8 * m + lane() / 4)) / kQuadBytes].v[lane() % 4];
    }
  }

  template <bool Backward, class Product>
  __device__ __forceinline__ static void multiply(const Product& product, Quad<float>* arena, Dealer& dealer) {
    const Size shape = warp_shape(product.pixels, octets(product.channels), warps(), Backward);
    if (shape.rows == 1) return multiply_in_shape<1, 1>(product, arena, dealer);
    if (shape.rows == 2) return multiply_in_shape<2, 2>(product, arena, dealer);
    if (shape.cols == 1) return multiply_in_shape<4, 1>(product, arena, dealer);
    if (shape.cols == 2) return multiply_in_shape<4, 2>(product, arena, dealer);
    if constexpr (!Backward) multiply_in_shape<4, 4>(product, arena, dealer);
  }

  // A warp takes Rows x 16 pixels and Cols x 8 channels. Past the end of either it stores nothing.
  template <int Rows, int Cols, class Product>
  __device__ __forceinline__ static void multiply_in_shape(const Product& product, Quad<float>* arena, Dealer& dealer) {
    // Steps of weights that are on their way from global memory: as many as the registers allow.
    constexpr int kAhead = Rows == 1 ? 4 : Cols == 4 ? 1 : 2;
    constexpr int kBatch = kWarp / 2;  // steps whose taps the lanes work out at once
    const int octet_count = octets(product.channels), steps = product.steps;
    const int pixel_blocks = blocks_of(product.pixels, 16 * Rows), items = pixel_blocks * blocks_of(octet_count, Cols);
#pragma unroll 1
    for (int item = dealer.first_item(items); item < items; item += warps()) {
      const auto [channel_block, pixel_block] = divide(item, small_divider(pixel_blocks));
      const int first_pixel = pixel_block * 16 * Rows, first_octet = channel_block * Cols;

      float2 weights[kAhead][Cols];
      const float2* fragments = product.fragments + first_octet * kWarp;
      const auto fetch = [&](float2(&slot)[Cols], int step) {
        const float2* first = fragments + unsigned(min(step, steps - 1) * octet_count * kWarp + lane());
#pragma unroll
        for (int n = 0; n < Cols; ++n) slot[n] = __ldg(first + n * kWarp);
      };
      if (steps > 0) {
#pragma unroll
        for (int slot = 0; slot < kAhead; ++slot) fetch(weights[slot], slot);
      }

      typename Product::Pixel pixels[Rows];
      float sums[Rows][Cols][4];
#pragma unroll
      for (int m = 0; m < Rows; ++m)
        pixels[m] = product.pixel(min(first_pixel + 16 * m + lane() % 16, product.pixels - 1));
#pragma unroll
      for (int n = 0; n < Cols; ++n) {
        const float2 start = product.start(8 * min(first_octet + n, octet_count - 1) + 2 * (lane() % 4));
#pragma unroll
        for (int i = 0; i < 4 * Rows; ++i) sums[i / 4][n][i % 4] = i % 2 ? start.y : start.x;
      }

      typename Product::Tap taps = {};
      const auto run_step = [&](int step, const float2(&slot)[Cols]) {
        const typename Product::Tap tap = Product::tap_of(lane() / kBatch * kBatch + unsigned(step) % kBatch, taps);
        float inputs[Rows][4];
#pragma unroll
        for (int m = 0; m < Rows; ++m) load_rows(inputs[m], product.source(pixels[m], tap), arena);
#pragma unroll
        for (int i = 0; i < Rows * Cols; ++i) multiply_add(sums[i / Cols][i % Cols], inputs[i / Cols], slot[i % Cols]);
      };
      int step = 0;
#pragma unroll 1
      for (;; step += kAhead) {
        if (step % kBatch == 0) taps = product.tap(step + lane() % kBatch, lane() / kBatch);
        if (step + kAhead > steps) break;
#pragma unroll
        for (int slot = 0; slot < kAhead; ++slot) {
          run_step(step + slot, weights[slot]);
          fetch(weights[slot], step + slot + kAhead);
        }
      }
#pragma unroll
      for (int slot = 0; slot < kAhead - 1; ++slot)
        if (step + slot < steps) run_step(step + slot, weights[slot]);
      store(product, sums, first_pixel, first_octet, arena);
    }
  }

  template <int Rows, int Cols, class Product>
  __device__ __forceinline__ static void store(const Product& product, float (&sums)[Rows][Cols][4], int first_pixel,
                                               int first_octet, Quad<float>* arena) {
    const int first_channel = 8 * first_octet + 2 * (lane() % 4), plane = product.target_plane();
    // The unused channels of a last quad are zeroed: zero weights alone would turn an infinite input into NaN.
    if (product.channels % kQuad) {
#pragma unroll
      for (int i = 0; i < Rows * Cols * 4; ++i)
        if (first_channel + 8 * (i / 4 % Cols) + i % 2 >= product.channels) sums[i / 4 / Cols][i / 4 % Cols][i % 4] = 0;
    }
    float2* first = reinterpret_cast<float2*>(arena + unsigned(first_channel) / kQuad * plane) + lane() % 2;
    const int channels_left = quads(product.channels) * kQuad - first_channel;
    const int pixels_left = product.pixels - first_pixel - lane() / 4;
    int targets = 0;  // of 32 pixels, one in each lane
#pragma unroll
    for (int i = 0; i < 2 * Rows; ++i) {
      if (i % 4 == 0) targets = product.target(first_pixel + 8 * i + lane());
      const int offset = __shfl_sync(kWholeWarp, targets, 8 * (i % 4) + lane() / 4);
#pragma unroll
      for (int n = 0; n < Cols; ++n) {
        float2* target = first + 2 * (offset + 2 * n * plane);
        const bool stores = (8 * i < pixels_left) & (8 * n < channels_left);
        const float2 old = stores ? *target : float2{0, 0};
        const float* pair = sums[i / 2][n] + 2 * (i % 2);
        const float2 results{product.result(pair[0], old.x), product.result(pair[1], old.y)};
        if (stores) *target = results;
      }
    }
  }

  // The sum runs over pixels. A step takes two rows of four columns, and the steps go down one band of columns after
  // another. A lane's quad of inputs feeds four rows of two matrices.
  template <int Cols>
  __device__ __forceinline__ static void add_outer_products(const Tile& in, const Tile& out, const Quad<float>* arena,
                                                            Quad<float>* grads) {
    const int bias_unit = units(in.layer), last_quad = quads(in.layer.outputs) - 1;
    const int items = gradient_items(in.layer), rows = out.live.rows.size(), cols = out.live.cols.size();
    const int band_steps = blocks_of(rows, 2), steps = band_steps * blocks_of(cols, 4);
    const int share = divide(steps + in.places.copies - 1, small_divider(in.places.copies)).quotient;
    const int g = lane() / 4, t = lane() % 4;
#pragma unroll 1
    for (int task = warp(); task < items * in.places.copies; task += warps()) {
      const auto [copy, item] = divide(task, small_divider(items));
      if (copy * share >= steps) break;
      const auto [octet_block, unit_block] = divide(item, small_divider(blocks_of(bias_unit + 1, 8)));
      const int number = 8 * unit_block + g, first_quad = 2 * Cols * octet_block;
      const UnitOffsets offsets(in);
      const int unit = number < bias_unit ? offsets.by_rows(number) : number;  // neighbours then use different banks
      const int first_input = unit < bias_unit ? in.places.input + offsets(unit) : kOneQuad;
      const int stride = unit < bias_unit ? in.layer.stride : 0, input_step = stride * in.pitch;
      float sums[Cols][2][4] = {};
#pragma unroll 1
      for (int step = copy * share, end = min(step + share, steps); step < end;) {
        const auto [band, first_pair] = divide(step, small_divider(band_steps));
        const int pairs = min(end - step, band_steps - first_pair), top = 2 * first_pair, col = 4 * band + t;
        // Past the last column or row the gradient is zero, and the input is that of the last.
        const Quad<float>* input = arena + first_input + top * input_step + min(col, cols - 1) * stride;
        const int grad_step = col < cols ? out.pitch * kQuad : 0;
        const float* grad[Cols];
#pragma unroll
        for (int n = 0; n < Cols; ++n) {
          const int plane = out.live_origin + min(first_quad + 2 * n + g / 4, last_quad) * out.plane;
          grad[n] = arena[col < cols ? plane + top * out.pitch + col : kZeroQuad].v + g % 4;
        }
        const auto run_step = [&](bool two_rows) {
          const Quad<float> upper = *input, lower = two_rows ? input[input_step] : upper;
          input += 2 * input_step;
#pragma unroll
          for (int n = 0; n < Cols; grad[n++] += 2 * grad_step) {
            const float2 column{*grad[n], two_rows ? grad[n][grad_step] : 0};
            multiply_add(sums[n][0], {upper.v[0], upper.v[1], lower.v[0], lower.v[1]}, column);
            multiply_add(sums[n][1], {upper.v[2], upper.v[3], lower.v[2], lower.v[3]}, column);
          }
        };
        const int whole_pairs = min(pairs, (rows - top) / 2);
#pragma unroll 4
        for (int pair = 0; pair < whole_pairs; ++pair) run_step(true);
        if (whole_pairs < pairs) run_step(false);
        step += pairs;
      }
#pragma unroll
      for (int n = 0; n < Cols; ++n) {
        const int quad = first_quad + 2 * n + t / 2;
        if (unit > bias_unit || quad > last_quad) continue;
        Quad<float>* target = grads + copy * direct_size(in.layer) + quad * direct_stride(in.layer) + unit * kQuad;
#pragma unroll
        for (int c = 0; c < kQuad; ++c)
          add_pair(target[c].v + 2 * (t % 2), sums[n][c / 2][2 * (c % 2)], sums[n][c / 2][2 * (c % 2) + 1]);
      }
    }
  }
};

}  // namespace rotsym::cuda
