// Materialises rotated views, for `rotate`, its adjoint and the cuDNN route. A thread takes one pixel of one view.
#include "cuda/kernels.h"
#include "cuda/sampling/sample.cuh"
#include "cuda/sampling/upload.cuh"

namespace rotsym::cuda {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads)
    rotate_kernel(const __grid_constant__ RotateParams p, const __grid_constant__ ViewTable views) {
  const int cols = p.box.cols.size(), channels = p.canvas.channels;
  const int64_t area = int64_t{p.box.rows.size()} * cols, plane = p.canvas.plane();
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < p.batch * views.count * area;
       i += int64_t{gridDim.x} * kThreads) {
    const int64_t image = i / area / views.count, first_plane = image * channels * plane;
    const int view = i / area % views.count;
    const unsigned pixel = i % area;
    const Sample<T> sample(p.canvas, views.entries[view], Frame::kImage, p.box.rows.begin + pixel / cols,
                           p.box.cols.begin + pixel % cols);
    const int64_t map = image * p.views.size() + views.first + view;
    const auto read = [&](int channel) {
      return sample.read(static_cast<const T*>(p.images) + first_plane + channel * plane, p.canvas.fill_of(channel));
    };
    if (p.mode == RotateMode::to_nhwc) {
      Quad<T>* target = static_cast<Quad<T>*>(p.rotated) + (map * area + pixel) * quads(channels);
      for (int first = 0; first < channels; first += kQuad) {
        Quad<T> value;
#pragma unroll
        for (int c = 0; c < kQuad; ++c) value.v[c] = first + c < channels ? read(first + c) : 0;
        *target++ = value;
      }
      continue;
    }
    for (int channel = 0; channel < channels; ++channel) {
      const int64_t number = (map * channels + channel) * area + pixel;
      T& rotated = static_cast<T*>(p.rotated)[number];
      if (p.mode == RotateMode::to_nchw) {
        rotated = read(channel);
      } else {
        sample.add(rotated, first_plane + channel * plane, number, p.image_grad);
      }
    }
  }
}

}  // namespace

void rotate(RotateParams params, const std::vector<View>& views, bool doubles, void* room, const Stream& stream) {
  if (params.mode != RotateMode::adjoint) params.canvas = with_device_fills(params.canvas, room, stream);
  const auto view = [&](int i) { return views.at(params.views.begin + i); };
  for (int part = 0; part * ViewTable::kCapacity < params.views.size(); ++part) {
    const ViewTable table = make_table<ViewTable>(part, params.views.size(), view);
    const int64_t pixels = params.batch * table.count * params.box.rows.size() * params.box.cols.size();
    launch(doubles ? rotate_kernel<double> : rotate_kernel<float>, "rotating the images",
           {ceil_div<int64_t>(pixels, kThreads), kThreads}, stream, params, table);
  }
}

}  // namespace rotsym::cuda
