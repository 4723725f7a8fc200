// The entry points of `rotate` and `unrotate`. Like target.cpp, this is compiled for each instruction set and dtype.
#include "cpu/kernels.h"
#include "cpu/sampling/rotate.h"
#include "cpu/sampling/unrotate.h"

namespace rotsym::ROTSYM_TARGET {
namespace {

PlaneStack<> sources(const Canvas& canvas, void* data, int64_t batch, int views) {
  return {static_cast<Real*>(data), batch, views, canvas.channels, {canvas.image_rows, canvas.image_cols}};
}

PlaneStack<> targets(const Canvas& canvas, void* data, int64_t batch, int views) {
  return {static_cast<Real*>(data), batch, views, canvas.channels, {canvas.rows, canvas.cols}};
}

Resampling resampling(const Rotation& job) {
  const int count = static_cast<int>(job.views.size());
  return {job.canvas,
          job.views.data(),
          count,
          Frame::kImage,
          sources(job.canvas, job.images, job.batch, 1),
          targets(job.canvas, job.rotated, job.batch, count)};
}

Resampling resampling(const Unrotation& job) {
  const int count = job.chunk.size();
  return {job.canvas,
          job.views.data() + job.chunk.begin,
          count,
          Frame::kCanvas,
          sources(job.canvas, job.maps, job.batch, count),
          targets(job.canvas, job.results, job.batch, job.reduce == Reduce::kNone ? count : 1)};
}

void rotate(const Rotation& job, const Threads& threads) {
  if (!job.canvas.bilinear) return rotate_nearest(job, threads);
  const Resampling views = resampling(job);
  with_pixel(views.sources.planes(), [&](auto pixel) { resample<decltype(pixel)>(views, threads); });
}

void rotate_backward(const Rotation& job, const Threads& threads) {
  if (!job.canvas.bilinear) return rotate_nearest_backward(job, threads);
  const Resampling views = resampling(job);
  with_pixel(views.sources.planes(), [&](auto pixel) { resample_backward<decltype(pixel)>(views, threads); });
}

void unrotate(const Unrotation& job, const Threads& threads) {
  const Resampling views = resampling(job);
  with_pixel(views.sources.planes(), [&](auto pixel) {
    using Pixel = decltype(pixel);
    if (job.reduce == Reduce::kNone) return resample<Pixel>(views, threads);
    pool_views<Pixel>(job, views, threads);
  });
}

void unrotate_backward(const Unrotation& job, const Threads& threads) {
  const Resampling views = resampling(job);
  with_pixel(views.sources.planes(), [&](auto pixel) {
    using Pixel = decltype(pixel);
    if (job.reduce == Reduce::kNone) return resample_backward<Pixel>(views, threads);
    if (job.reduce == Reduce::kMean) return mean_backward<Pixel>(job, views, threads);
    maximum_backward<Pixel>(job, views, threads);
  });
}

}  // namespace

extern const SamplingKernels kSamplingKernels{rotate, rotate_backward, unrotate, unrotate_backward};

}  // namespace rotsym::ROTSYM_TARGET
