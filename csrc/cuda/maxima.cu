// Offers the maxima of the score maps that cuDNN made, and reads the winners of either route.
#include "cuda/kernels.h"
#include "cuda/keys.cuh"
#include "cuda/warps.cuh"

namespace rotsym::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWantedWarps = 4096;  // enough to keep memory busy; each more adds to the queue at the keys
constexpr int kInFlight = 8;

// A warp takes `width` neighbouring channels, on one of a map's `parts`.
struct Search {
  Scores scores;
  Keys keys;
  int width, slices, parts, part_size;

  ROTSYM_SHARED int64_t items() const { return scores.batch * scores.views.size() * parts * slices; }
};

template <class T>
__global__ void __launch_bounds__(kThreads) search_kernel(const Search p) {
  const Scores& scores = p.scores;
  const int stride = round_to_quads(scores.results.heads), channels = scores.groups.size() * stride;
  const int area = scores.window.area(), step = kWarp / p.width;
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
        if (rank(values[i]) > best.rank) best = {rank(values[i]), Word(min(first + i * step, end - 1))};
    }
    for (int distance = p.width; distance < kWarp; distance *= 2) {
      const Candidate other{__shfl_xor_sync(kWholeWarp, best.rank, distance),
                            __shfl_xor_sync(kWholeWarp, best.position, distance)};
      if (other.beats(best)) best = other;
    }
    if (lane() >= p.width || channel >= channels || channel % stride >= scores.results.heads) continue;
    const int view = scores.views.begin + map % scores.views.size(), pixel = best.position;
    const int64_t image = scores.first_image + map / scores.views.size();
    const Window& window = scores.window;
    p.keys.offer(scores.results.first_result(image, view, scores.groups.begin + channel / stride) + channel % stride,
                 best.rank, view, window.rows.begin + pixel / window.cols.size(),
                 window.cols.begin + pixel % window.cols.size());
  }
}

struct Reading {
  Keys keys;
  int64_t results;
  void* values;      // (results)
  int64_t* indices;  // (results, 3)
};

template <class T>
__global__ void __launch_bounds__(kThreads) read_kernel(const Reading p) {
  await_previous_grid();
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < p.results; i += int64_t{gridDim.x} * kThreads)
    p.keys.read(i, static_cast<T*>(p.values)[i], p.indices + 3 * i);
}

}  // namespace

void offer_maxima(const Scores& scores, const KeyFormat& format, void* keys, bool doubles, const Queue& queue) {
  const int channels = scores.groups.size() * round_to_quads(scores.results.heads), area = scores.window.area();
  Search p{scores, {format, static_cast<Word*>(keys)}, kQuad, 0, 1, 0};
  while (p.width < std::min(channels, kWarp)) p.width *= 2;
  p.slices = blocks_of(channels, p.width);
  const int round = kInFlight * kWarp / p.width;
  p.part_size = blocks_of(blocks_of(area, int(ceil_div<int64_t>(kWantedWarps, p.items()))), round) * round;
  p.parts = blocks_of(area, p.part_size);
  launch(doubles ? search_kernel<double> : search_kernel<float>, "searching the scores",
         {ceil_div<int64_t>(p.items(), kThreads / kWarp), kThreads}, queue, p);
}

void read_maxima(const KeyFormat& format, void* keys, int64_t results, void* values, int64_t* indices, bool doubles,
                 bool starts_early, const Queue& queue) {
  launch(doubles ? read_kernel<double> : read_kernel<float>, "reading the maxima",
         {ceil_div<int64_t>(results, kThreads), kThreads, 0, starts_early}, queue,
         Reading{{format, static_cast<Word*>(keys)}, results, values, indices});
}

}  // namespace rotsym::cuda
