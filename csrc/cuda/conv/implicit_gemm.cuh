// fprop and dgrad as implicit GEMMs, with M = pixels, N = channels, and K in steps of 8 (two quads).
//
// B is the packed weight fragments. A, the im2col matrix, is never formed: `source(pixel(m), tap(step, half))` is the
// address of the quad that it would hold, or of the zero quad. `initial` starts the accumulators, `epilogue` and
// `result` finish them, and `target(m)` is where row m of the result goes.
#pragma once

#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/tile_index.cuh"

namespace rotsym::cuda {

constexpr int kQuadBytes = sizeof(Quad<float>);
constexpr int kOutOfRange = kMaxMmaArena * kQuadBytes;

// A shared-space address if `Shared`, or else a byte offset from the start of the arena.
template <bool Shared>
__device__ __forceinline__ int address_of(int quad) {
  return (Shared ? shared_address() : 0) + quad * kQuadBytes;
}

template <bool Shared>
struct FpropGemm {
  using Pixel = int;
  using Tap = int;
  static constexpr bool kForward = true;

  const Tile &in, &out;
  const float2* fragments;
  KQuadOffsets k_offset;
  int pixels, channels, steps;

  __device__ FpropGemm(const Tile& in, const Tile& out, const Quad<float>* weights)
      : in(in),
        out(out),
        fragments(reinterpret_cast<const float2*>(weights)),
        k_offset(in),
        pixels(out.valid.area()),
        channels(in.layer.outputs),
        steps(fprop_steps(in.layer)) {}

  __device__ float2 initial(int channel) const { return __ldg(fragments + 2 * bias_offset(in.layer) + channel / 2); }
  __device__ Pixel pixel(int index) const {
    const auto [row, col] = divmod(index, out.valid_cols);
    return address_of<Shared>(in.placement.input + (row * in.pitch + col) * in.layer.stride);
  }
  // A byte offset to add to a `Pixel`. Past the end of K it is so negative that `source` clamps to the zero quad.
  __device__ Tap tap(int step, int half) const {
    const int k = 2 * step + half;
    return k < k_quads(in.layer) ? k_offset(k) * kQuadBytes : -kOutOfRange;
  }
  __device__ static Tap tap_of(int lane, Tap tap) { return __shfl_sync(kFullMask, tap, lane); }
  __device__ int source(Pixel pixel, Tap tap) const { return max(pixel + tap, address_of<Shared>(kZeroQuad)); }
  __device__ int target(int index) const { return valid_offset(out, index); }
  __device__ int target_plane() const { return out.plane; }
  __device__ Epilogue<float> epilogue() const { return Epilogue<float>(in.layer); }
  __device__ float result(Epilogue<float>, float activation, float) const { return round_to_tf32(activation); }
};

// Strided dgrad splits into stride x stride dense problems, the phases. Along one axis, a phase is every stride-th
// input from the `first` valid one. Its i-th input is read by tap `tap + stride * j` of valid output `output + i - j`.
struct Phase {
  int count, tap, output;

  __device__ Phase(const Layer& layer, Span inputs, Span outputs, int first) {
    const FastDivmod stride = small_divmod(layer.stride);
    const QuotRem reader = divmod(inputs.begin + first + layer.before(), stride);
    count = divmod(inputs.size() - first + layer.stride - 1, stride).quotient;
    tap = reader.remainder;
    output = reader.quotient - outputs.begin;
  }
};

// One phase of dgrad: A is the output gradient, and N the input channels.
template <bool Shared>
struct DgradGemm {
  // `place` packs the row in its high half and the column in its low half, so one subtraction shifts both.
  struct Pixel {
    int place, offset;
  };
  using Tap = Pixel;
  static constexpr bool kForward = false;
  static constexpr int kRow = 1 << 16;

  const Tile &in, &out;
  Phase rows, cols;
  const float2* fragments;
  int row_taps, col_taps, origin, pixels, channels, steps;
  unsigned out_rows, out_cols;
  bool has_epilogue;

  __device__ DgradGemm(const Tile& in, const Tile& out, const Quad<float>* weights, int row, int col, bool has_epilogue)
      : in(in),
        out(out),
        rows(in.layer, in.valid.rows, out.valid.rows, row),
        cols(in.layer, in.valid.cols, out.valid.cols, col),
        origin(in.valid_origin + row * in.pitch + col),
        pixels(rows.count * cols.count),
        channels(in.layer.inputs),
        out_rows(out.valid.rows.size() * kRow),
        out_cols(out.valid.cols.size()),
        has_epilogue(has_epilogue) {
    const auto [each, extra] = divmod(in.layer.kernel, small_divmod(in.layer.stride));
    const PhaseTaps taps{each, extra};
    row_taps = taps.in(rows.tap), col_taps = taps.in(cols.tap);
    steps = octets(in.layer.outputs) * row_taps * col_taps;
    fragments = reinterpret_cast<const float2*>(weights) +
                taps.first_step(in.layer, rows.tap, cols.tap) * octets(in.layer.inputs) * kWarpSize;
  }

  __device__ float2 initial(int) const { return {0, 0}; }
  __device__ Pixel pixel(int index) const {
    const auto [i, j] = divmod(index, small_divmod(cols.count));
    const int row = rows.output + i, col = cols.output + j;
    return {row * kRow + col, address_of<Shared>(out.valid_origin + row * out.pitch + col)};
  }
  __device__ Tap tap(int step, int half) const {
    const auto [column, row] = divmod(step, small_divmod(max(row_taps, 1)));
    const auto [octet, col] = divmod(column, small_divmod(max(col_taps, 1)));
    const int quad = 2 * octet + half;
    if (quad >= quads(in.layer.outputs)) return {kRow / 2, 0};  // out of bounds for every pixel
    return {row * kRow + col, (quad * out.plane - row * out.pitch - col) * kQuadBytes};
  }
  __device__ static Tap tap_of(int lane, Tap tap) {
    return {__shfl_sync(kFullMask, tap.place, lane), __shfl_sync(kFullMask, tap.offset, lane)};
  }
  __device__ int source(Pixel pixel, Tap tap) const {
    const unsigned place = pixel.place - tap.place;
    return (place < out_rows) & (place % kRow < out_cols) ? pixel.offset + tap.offset : address_of<Shared>(kZeroQuad);
  }
  __device__ int target(int index) const {
    const auto [i, j] = divmod(index, small_divmod(cols.count));
    return origin + (i * in.pitch + j) * in.layer.stride;
  }
  __device__ int target_plane() const { return in.plane; }
  __device__ Epilogue<float> epilogue() const { return Epilogue<float>::of_producer(in, has_epilogue); }
  __device__ float result(Epilogue<float> epilogue, float sum, float activation) const {
    return has_epilogue ? round_to_tf32(epilogue.backward(activation, sum)) : sum;
  }
};

}  // namespace rotsym::cuda
