// Turns maps back and pools them over the views, and the adjoint of that. A thread takes a few channels of one pixel of
// the results through all views, so no view is stored.
#include "cuda/kernels.h"
#include "cuda/sampling/sample.cuh"
#include "cuda/sampling/upload.cuh"

namespace rotsym::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChannels = 4;  // of one thread, which share their taps

struct UnrotateParams {
  Canvas canvas;
  const View* views;  // (view_count)
  int view_count;
  Span chunk;
  Reduce reduce;
  int64_t batch;
  const void* maps;
  void* results;
  int32_t* winners;
  SourceGrad maps_grad;

  ROTSYM_SHARED int64_t area() const { return int64_t{canvas.rows} * canvas.cols; }
  ROTSYM_SHARED int64_t items() const { return batch * div_up(canvas.channels, kChannels) * area(); }
};

// One thread's pixel and channels.
class Item {
 public:
  __device__ Item(const UnrotateParams& p, int64_t index) : p_(p), pixel_(index % p.area()) {
    const int blocks = div_up(p.canvas.channels, kChannels);
    image_ = index / p.area() / blocks;
    first_ = index / p.area() % blocks * kChannels;
    row_ = pixel_ / p.canvas.cols;
    col_ = pixel_ % p.canvas.cols;
    for (int view = 0; view < p.view_count && p.reduce != Reduce::kNone; ++view) covering_ += covered_by(view);
  }

  __device__ bool has(int c) const { return first_ + c < p_.canvas.channels; }
  // The views whose canvas covers the pixel count, or all where none does.
  __device__ bool counts(int view) const { return covering_ == 0 || covered_by(view); }
  __device__ int counted() const { return covering_ ? covering_ : p_.view_count; }

  template <class T>
  __device__ Sample<T> sample(int view) const {
    return {p_.canvas, p_.views[view], Frame::kCanvas, row_, col_};
  }

  // Offsets: of a view's plane in the maps, and of the pixel in results that keep the views, or that pool them.
  __device__ int64_t plane(int view, int c) const { return map(view, c) * p_.canvas.plane(); }
  __device__ int64_t each(int view, int c) const { return map(view, c) * p_.area() + pixel_; }
  __device__ int64_t pooled(int c) const { return (image_ * p_.canvas.channels + first_ + c) * p_.area() + pixel_; }

 private:
  __device__ bool covered_by(int view) const {
    const View& maps = p_.views[view];
    return unsigned(maps.row.at(row_, col_)) < unsigned(p_.canvas.image_rows) &&
           unsigned(maps.col.at(row_, col_)) < unsigned(p_.canvas.image_cols);
  }
  __device__ int64_t map(int view, int c) const {
    return (image_ * p_.chunk.size() + view - p_.chunk.begin) * p_.canvas.channels + first_ + c;
  }

  const UnrotateParams& p_;
  int64_t image_;
  int pixel_, first_, row_, col_, covering_ = 0;
};

template <class T>
__global__ void __launch_bounds__(kThreads) unrotate_kernel(const __grid_constant__ UnrotateParams p) {
  T* results = static_cast<T*>(p.results);
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < p.items(); i += int64_t{gridDim.x} * kThreads) {
    const Item item(p, i);
    T pooled[kChannels];
    int winners[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) pooled[c] = p.reduce == Reduce::kMax ? -INFINITY : 0, winners[c] = -1;
    for (int view = p.chunk.begin; view < p.chunk.end; ++view) {
      if (!item.counts(view)) continue;
      const Sample<T> sample = item.sample<T>(view);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (!item.has(c)) continue;
        const T value = sample.read(static_cast<const T*>(p.maps) + item.plane(view, c), 0);
        if (p.reduce == Reduce::kNone) {
          results[item.each(view, c)] = value;
        } else if (p.reduce == Reduce::kMean) {
          pooled[c] += value;
        } else if (winners[c] < 0 || (!(value <= pooled[c]) && pooled[c] == pooled[c])) {  // the first NaN stays
          pooled[c] = value, winners[c] = view;
        }
      }
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (!item.has(c) || p.reduce == Reduce::kNone) continue;
      results[item.pooled(c)] = p.reduce == Reduce::kMean ? pooled[c] / item.counted() : pooled[c];
      if (p.reduce == Reduce::kMax) p.winners[item.pooled(c)] = winners[c];
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) unrotate_adjoint_kernel(const __grid_constant__ UnrotateParams p) {
  const T* grads = static_cast<const T*>(p.results);
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < p.items(); i += int64_t{gridDim.x} * kThreads) {
    const Item item(p, i);
    for (int view = p.chunk.begin; view < p.chunk.end; ++view) {
      if (!item.counts(view)) continue;
      const Sample<T> sample = item.sample<T>(view);
      for (int c = 0; c < kChannels && item.has(c); ++c) {
        if (p.reduce == Reduce::kMax && p.winners[item.pooled(c)] != view) continue;
        const T grad = grads[p.reduce == Reduce::kNone ? item.each(view, c) : item.pooled(c)];
        sample.add(p.reduce == Reduce::kMean ? grad / item.counted() : grad, item.plane(view, c), item.each(view, c),
                   p.maps_grad);
      }
    }
  }
}

}  // namespace

void unrotate(const Unrotation& job, const SourceGrad& maps_grad, bool doubles, void* room, const Stream& stream) {
  const int count = job.views.size();
  const UnrotateParams p{job.canvas,  upload(job.views.data(), count, room, stream),
                         count,       job.chunk,
                         job.reduce,  job.batch,
                         job.maps,    job.results,
                         job.winners, maps_grad};
  const auto forward = doubles ? unrotate_kernel<double> : unrotate_kernel<float>;
  const auto adjoint = doubles ? unrotate_adjoint_kernel<double> : unrotate_adjoint_kernel<float>;
  launch(maps_grad.values ? adjoint : forward, "turning the maps back",
         {ceil_div<int64_t>(p.items(), kThreads), kThreads}, stream, p);
}

}  // namespace rotsym::cuda
