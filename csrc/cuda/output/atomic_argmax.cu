// Reduces stored score maps (from cuDNN) into the argmax, and decodes the argmax into `values` and `indices`.
#include "cuda/kernels.h"
#include "cuda/output/atomic_argmax.cuh"
#include "cuda/runtime/warps.cuh"

namespace rotsym::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWantedWarps = 4096;  // enough to saturate memory; more only contend on the atomics
constexpr int kInFlight = 8;

// A warp takes one of a map's `parts` (`part_size` pixels) and one of its `slices` (`width` channels).
struct UpdateParams {
  ScoreMaps scores;
  AtomicArgmax argmax;
  int width, slices, parts, part_size;

  ROTSYM_SHARED int64_t items() const { return scores.batch * scores.views.size() * parts * slices; }
};

template <class T>
__global__ void __launch_bounds__(kThreads) update_argmax_kernel(const UpdateParams p) {
  const ScoreMaps& scores = p.scores;
  const int stride = round_to_quads(scores.results.heads), channels = scores.groups.size() * stride;
  const int area = scores.box.area(), step = kWarpSize / p.width;
  for (int64_t item = int64_t{blockIdx.x} * warps() + warp(); item < p.items(); item += int64_t{gridDim.x} * warps()) {
    const int64_t map = item / p.slices / p.parts;
    const int channel = item % p.slices * p.width + lane() % p.width;
    const int begin = item / p.slices % p.parts * p.part_size, end = min(area, begin + p.part_size);
    const T* column = static_cast<const T*>(scores.data) + map * area * channels + min(channel, channels - 1);
    Candidate best{0, 0};
    for (int first = begin + lane() / p.width; first < end; first += kInFlight * step) {
      T values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) values[i] = column[int64_t{min(first + i * step, end - 1)} * channels];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        if (to_key(values[i]) > best.key) best = {to_key(values[i]), Word(min(first + i * step, end - 1))};
    }
    for (int distance = p.width; distance < kWarpSize; distance *= 2) {
      const Candidate other{__shfl_xor_sync(kFullMask, best.key, distance),
                            __shfl_xor_sync(kFullMask, best.position, distance)};
      if (other.beats(best)) best = other;
    }
    if (lane() >= p.width || channel >= channels || channel % stride >= scores.results.heads) continue;
    const int view = scores.views.begin + map % scores.views.size(), pixel = best.position;
    const int64_t image = scores.first_image + map / scores.views.size();
    const Box& box = scores.box;
    p.argmax.update(scores.results.first_result(image, view, scores.groups.begin + channel / stride) + channel % stride,
                    best.key, view, box.rows.begin + pixel / box.cols.size(), box.cols.begin + pixel % box.cols.size());
  }
}

struct ReadParams {
  AtomicArgmax argmax;
  int64_t results;
  void* values;      // (results)
  int64_t* indices;  // (results, kIndexSize)
};

template <class T>
__global__ void __launch_bounds__(kThreads) read_argmax_kernel(const ReadParams p) {
  wait_for_prior_grid();
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < p.results; i += int64_t{gridDim.x} * kThreads)
    p.argmax.read(i, static_cast<T*>(p.values)[i], p.indices + kIndexSize * i);
}

}  // namespace

void update_argmax(const ScoreMaps& scores, const ArgmaxFormat& format, void* argmax, bool doubles,
                   const Stream& stream) {
  const int channels = scores.groups.size() * round_to_quads(scores.results.heads), area = scores.box.area();
  UpdateParams p{scores, {format, static_cast<Word*>(argmax)}, kQuad, 0, 1, 0};
  while (p.width < std::min(channels, kWarpSize)) p.width *= 2;
  p.slices = div_up(channels, p.width);
  const int round = kInFlight * kWarpSize / p.width;
  p.part_size = div_up(div_up(area, int(ceil_div<int64_t>(kWantedWarps, p.items()))), round) * round;
  p.parts = div_up(area, p.part_size);
  launch(doubles ? update_argmax_kernel<double> : update_argmax_kernel<float>, "reducing the scores",
         {ceil_div<int64_t>(p.items(), kThreads / kWarpSize), kThreads}, stream, p);
}

void read_argmax(const ArgmaxFormat& format, void* argmax, int64_t results, void* values, int64_t* indices,
                 bool doubles, bool pdl, const Stream& stream) {
  launch(doubles ? read_argmax_kernel<double> : read_argmax_kernel<float>, "reading the argmax",
         {ceil_div<int64_t>(results, kThreads), kThreads, 0, pdl}, stream,
         ReadParams{{format, static_cast<Word*>(argmax)}, results, values, indices});
}

}  // namespace rotsym::cuda
