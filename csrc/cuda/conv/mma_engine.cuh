// The tensor-core engine: fprop, dgrad and wgrad as implicit GEMMs on mma.m16n8k8, with TF32 operands and float32
// accumulators. A comes from the arena by ldmatrix, and B from global memory as prepacked fragments.
// `FmaEngine` documents the interface. `Shared` says whether the arena is known to be in shared memory.
#pragma once

#include "cuda/conv/implicit_gemm.cuh"
#include "cuda/runtime/warps.cuh"

namespace rotsym::cuda {

template <bool Shared>
struct MmaEngine {
  using Scalar = float;
  static constexpr bool kTensorCores = true;

  // The MMA would truncate its operands to TF32, which biases every sum.
  __device__ static float to_operand(float value) { return round_to_tf32(value); }

  __device__ static void partition(const Box&, Tile&) {}

  template <bool Backward>
  __device__ static void fprop(const Tile& in, const Tile& out, const Quad<float>* weights, Quad<float>* arena,
                               RoundRobin& round_robin) {
    run_gemm<Backward>(FpropGemm<Shared>(in, out, weights), arena, round_robin);
  }

  __device__ static void wgrad(const Tile& in, const Tile& out, const Quad<float>* arena, Quad<float>* grads) {
    if (wgrad_octets(in.layer) == 1) return add_outer_products<1>(in, out, arena, grads);
    add_outer_products<2>(in, out, arena, grads);
  }

  __device__ static void dgrad(const Tile& in, const Tile& out, const Quad<float>* packed, bool has_epilogue,
                               Quad<float>* arena) {
    RoundRobin round_robin;
#pragma unroll 1
    for (int row = 0; row < min(in.layer.stride, in.valid.rows.size()); ++row)
#pragma unroll 1
      for (int col = 0; col < min(in.layer.stride, in.valid.cols.size()); ++col)
        run_gemm<true>(DgradGemm<Shared>(in, out, packed + in.placement.dgrad_weights, row, col, has_epilogue), arena,
                       round_robin);
  }

 private:
  // ldmatrix, or its equivalent by shuffles for an arena in global memory.
  __device__ __forceinline__ static void load_rows(float (&elements)[4], int row, const Quad<float>* arena) {
    if constexpr (Shared) {
      ldmatrix_x4(elements, row);
    } else {
#pragma unroll
      for (int m = 0; m < 4; ++m)
        elements[m] = arena[unsigned(__shfl_sync(kFullMask, row, 8 * m + lane() / 4)) / kQuadBytes].v[lane() % 4];
    }
  }

  template <bool Backward, class Gemm>
  __device__ __forceinline__ static void run_gemm(const Gemm& gemm, Quad<float>* arena, RoundRobin& round_robin) {
    const Size shape = warp_tile(gemm.pixels, octets(gemm.channels), warps(), Backward);
    if (shape.rows == 1) return run_warp_tiles<1, 1>(gemm, arena, round_robin);
    if (shape.rows == 2) return run_warp_tiles<2, 2>(gemm, arena, round_robin);
    if (shape.cols == 1) return run_warp_tiles<4, 1>(gemm, arena, round_robin);
    if (shape.cols == 2) return run_warp_tiles<4, 2>(gemm, arena, round_robin);
    if constexpr (!Backward) run_warp_tiles<4, 4>(gemm, arena, round_robin);
  }

  // The main loop. A warp tile is (Rows x 16) pixels by (Cols x 8) channels; edge tiles clamp their loads and predicate
  // their stores.
  template <int Rows, int Cols, class Gemm>
  __device__ __forceinline__ static void run_warp_tiles(const Gemm& gemm, Quad<float>* arena, RoundRobin& round_robin) {
    // The depth of the register pipeline for B, in k-steps: as deep as the registers allow.
    constexpr int kPrefetch = Rows == 1 ? 4 : Cols == 4 ? 1 : 2;
    constexpr int kBatch = kWarpSize / 2;  // k-steps whose A offsets are computed at once, one per lane
    const int octet_count = octets(gemm.channels), steps = gemm.steps;
    const int pixel_blocks = div_up(gemm.pixels, kMmaRows * Rows), items = pixel_blocks * div_up(octet_count, Cols);
#pragma unroll 1
    for (int item = round_robin.first_item(items); item < items; item += warps()) {
      const auto [channel_block, pixel_block] = divmod(item, small_divmod(pixel_blocks));
      const int first_pixel = pixel_block * kMmaRows * Rows, first_octet = channel_block * Cols;

      float2 weights[kPrefetch][Cols];
      const float2* fragments = gemm.fragments + first_octet * kWarpSize;
      const auto fetch = [&](float2(&slot)[Cols], int step) {
        const float2* first = fragments + unsigned(min(step, steps - 1) * octet_count * kWarpSize + lane());
#pragma unroll
        for (int n = 0; n < Cols; ++n) slot[n] = __ldg(first + n * kWarpSize);
      };
      if (steps > 0) {
#pragma unroll
        for (int slot = 0; slot < kPrefetch; ++slot) fetch(weights[slot], slot);
      }

      typename Gemm::Pixel pixels[Rows];
      float sums[Rows][Cols][4];
#pragma unroll
      for (int m = 0; m < Rows; ++m)
        pixels[m] = gemm.pixel(min(first_pixel + kMmaRows * m + lane() % kMmaRows, gemm.pixels - 1));
#pragma unroll
      for (int n = 0; n < Cols; ++n) {
        const float2 initial = gemm.initial(8 * min(first_octet + n, octet_count - 1) + 2 * (lane() % 4));
#pragma unroll
        for (int i = 0; i < 4 * Rows; ++i) sums[i / 4][n][i % 4] = i % 2 ? initial.y : initial.x;
      }

      typename Gemm::Tap taps = {};
      const auto run_step = [&](int step, const float2(&slot)[Cols]) {
        const typename Gemm::Tap tap = Gemm::tap_of(lane() / kBatch * kBatch + unsigned(step) % kBatch, taps);
        float inputs[Rows][4];
#pragma unroll
        for (int m = 0; m < Rows; ++m) load_rows(inputs[m], gemm.source(pixels[m], tap), arena);
#pragma unroll
        for (int i = 0; i < Rows * Cols; ++i) mma_tf32(sums[i / Cols][i % Cols], inputs[i / Cols], slot[i % Cols]);
      };
      int step = 0;
#pragma unroll 1
      for (;; step += kPrefetch) {
        if (step % kBatch == 0) taps = gemm.tap(step + lane() % kBatch, lane() / kBatch);
        if (step + kPrefetch > steps) break;
#pragma unroll
        for (int slot = 0; slot < kPrefetch; ++slot) {
          run_step(step + slot, weights[slot]);
          fetch(weights[slot], step + slot + kPrefetch);
        }
      }
#pragma unroll
      for (int slot = 0; slot < kPrefetch - 1; ++slot)
        if (step + slot < steps) run_step(step + slot, weights[slot]);
      store(gemm, sums, first_pixel, first_octet, arena);
    }
  }

  template <int Rows, int Cols, class Gemm>
  __device__ __forceinline__ static void store(const Gemm& gemm, float (&sums)[Rows][Cols][4], int first_pixel,
                                               int first_octet, Quad<float>* arena) {
    const int first_channel = 8 * first_octet + 2 * (lane() % 4), plane = gemm.target_plane();
    const Epilogue<float> epilogue = gemm.epilogue();
    if constexpr (Gemm::kForward) {
      epilogue.forward([&](auto activate) {
#pragma unroll
        for (int i = 0; i < Rows * Cols * 4; ++i) {
          float& sum = sums[i / 4 / Cols][i / 4 % Cols][i % 4];
          sum = activate(sum);
        }
      });
    }
    // Zero the padding channels of the last quad: zero weights alone would turn an infinite input into NaN.
    if (gemm.channels % kQuad) {
#pragma unroll
      for (int i = 0; i < Rows * Cols * 4; ++i)
        if (first_channel + 8 * (i / 4 % Cols) + i % 2 >= gemm.channels) sums[i / 4 / Cols][i / 4 % Cols][i % 4] = 0;
    }
    float2* first = reinterpret_cast<float2*>(arena + unsigned(first_channel) / kQuad * plane) + lane() % 2;
    const int channels_left = quads(gemm.channels) * kQuad - first_channel;
    const int pixels_left = gemm.pixels - first_pixel - lane() / 4;
    int targets = 0;  // the offsets of 32 pixels, one in each lane
#pragma unroll
    for (int i = 0; i < 2 * Rows; ++i) {
      if (i % 4 == 0) targets = gemm.target(first_pixel + 8 * i + lane());
      const int offset = __shfl_sync(kFullMask, targets, 8 * (i % 4) + lane() / 4);
#pragma unroll
      for (int n = 0; n < Cols; ++n) {
        float2* target = first + 2 * (offset + 2 * n * plane);
        const bool stores = (8 * i < pixels_left) & (8 * n < channels_left);
        const float2 old = stores ? *target : float2{0, 0};
        const float* pair = sums[i / 2][n] + 2 * (i % 2);
        const float2 results{gemm.result(epilogue, pair[0], old.x), gemm.result(epilogue, pair[1], old.y)};
        if (stores) *target = results;
      }
    }
  }

  // wgrad as a GEMM with M = (k-quad, channel), N = output channels and K = pixels. A k-step is 2 rows by 4 columns of
  // pixels, and the steps run down one band of 4 columns after another. `split_k` warps share K, each with its own copy
  // of the gradients. A lane's quad of inputs feeds four rows of two MMAs.
  template <int Cols>
  __device__ __forceinline__ static void add_outer_products(const Tile& in, const Tile& out, const Quad<float>* arena,
                                                            Quad<float>* grads) {
    const int bias_k = k_quads(in.layer), last_quad = quads(in.layer.outputs) - 1;
    const int items = wgrad_items(in.layer), rows = out.valid.rows.size(), cols = out.valid.cols.size();
    const int band_steps = div_up(rows, 2), steps = band_steps * div_up(cols, 4);
    const int share = divmod(steps + in.placement.split_k - 1, small_divmod(in.placement.split_k)).quotient;
    const int g = lane() / 4, t = lane() % 4;
#pragma unroll 1
    for (int task = warp(); task < items * in.placement.split_k; task += warps()) {
      const auto [split, item] = divmod(task, small_divmod(items));
      if (split * share >= steps) break;
      const auto [octet_block, k_block] = divmod(item, small_divmod(div_up(bias_k + 1, 8)));
      const int number = 8 * k_block + g, first_quad = 2 * Cols * octet_block;
      const KQuadOffsets offsets(in);
      const int k = number < bias_k ? offsets.by_rows(number) : number;  // avoids bank conflicts
      const int first_input = k < bias_k ? in.placement.input + offsets(k) : kOneQuad;
      const int stride = k < bias_k ? in.layer.stride : 0, input_step = stride * in.pitch;
      float sums[Cols][2][4] = {};
#pragma unroll 1
      for (int step = split * share, end = min(step + share, steps); step < end;) {
        const auto [band, first_pair] = divmod(step, small_divmod(band_steps));
        const int pairs = min(end - step, band_steps - first_pair), top = 2 * first_pair, col = 4 * band + t;
        // Past the last column or row the gradient is zero, and the input is that of the last.
        const Quad<float>* input = arena + first_input + top * input_step + min(col, cols - 1) * stride;
        const int grad_step = col < cols ? out.pitch * kQuad : 0;
        const float* grad[Cols];
#pragma unroll
        for (int n = 0; n < Cols; ++n) {
          const int plane = out.valid_origin + min(first_quad + 2 * n + g / 4, last_quad) * out.plane;
          grad[n] = arena[col < cols ? plane + top * out.pitch + col : kZeroQuad].v + g % 4;
        }
        const auto run_step = [&](bool two_rows) {
          const Quad<float> upper = *input, lower = two_rows ? input[input_step] : upper;
          input += 2 * input_step;
#pragma unroll
          for (int n = 0; n < Cols; grad[n++] += 2 * grad_step) {
            const float2 column{*grad[n], two_rows ? grad[n][grad_step] : 0};
            mma_tf32(sums[n][0], {upper.v[0], upper.v[1], lower.v[0], lower.v[1]}, column);
            mma_tf32(sums[n][1], {upper.v[2], upper.v[3], lower.v[2], lower.v[3]}, column);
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
        if (k > bias_k || quad > last_quad) continue;
        Quad<float>* target = grads + split * direct_size(in.layer) + quad * direct_stride(in.layer) + k * kQuad;
#pragma unroll
        for (int c = 0; c < kQuad; ++c)
          atomic_add_pair(target[c].v + 2 * (t % 2), sums[n][c / 2][2 * (c % 2)], sums[n][c / 2][2 * (c % 2) + 1]);
      }
    }
  }
};

}  // namespace rotsym::cuda
