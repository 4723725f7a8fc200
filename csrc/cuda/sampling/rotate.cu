// Materialises rotated views, for `rotate`, its adjoint and the cuDNN route. A thread takes one pixel of one view.
#include "cuda/kernels.h"
#include "cuda/runtime/param_table.h"
#include "cuda/runtime/platform.cuh"

namespace rotsym::cuda {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads)
    rotate_kernel(const RotateParams p, const __grid_constant__ ViewTable views) {
  const int cols = p.box.cols.size(), channels = p.canvas.channels;
  const int64_t area = int64_t{p.box.rows.size()} * cols, plane = p.canvas.plane();
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < p.batch * views.count * area;
       i += int64_t{gridDim.x} * kThreads) {
    const int64_t image = i / area / views.count;
    const int view = i / area % views.count;
    const unsigned pixel = i % area;
    const int source =
        p.canvas.source(views.entries[view], p.box.rows.begin + pixel / cols, p.box.cols.begin + pixel % cols);
    const int64_t map = image * p.views.size() + views.first + view;
    T* planes = static_cast<T*>(p.images) + image * channels * plane;
    const auto read = [&](int channel) { return source < 0 ? T(p.canvas.fill) : planes[channel * plane + source]; };
    if (p.mode == RotateMode::to_nhwc) {
      Quad<T>* target = static_cast<Quad<T>*>(p.rotated) + (map * area + pixel) * quads(channels);
      for (int first = 0; first < channels; first += kQuad) {
        Quad<T> value;
#pragma unroll
        for (int c = 0; c < kQuad; ++c) value.v[c] = first + c < channels ? read(first + c) : 0;
        *target++ = value;
      }
    } else {
      T* rotated = static_cast<T*>(p.rotated) + map * channels * area + pixel;
      for (int channel = 0; channel < channels; ++channel) {
        if (p.mode == RotateMode::to_nchw) {
          rotated[channel * area] = read(channel);
        } else if (source >= 0) {
          atomicAdd(planes + channel * plane + source, rotated[channel * area]);
        }
      }
    }
  }
}

}  // namespace

void rotate(const RotateParams& params, const std::vector<View>& views, bool doubles, const Stream& stream) {
  const auto view = [&](int i) { return views.at(params.views.begin + i); };
  for (int part = 0; part * ViewTable::kCapacity < params.views.size(); ++part) {
    const ViewTable table = make_table<ViewTable>(part, params.views.size(), view);
    const int64_t pixels = params.batch * table.count * params.box.rows.size() * params.box.cols.size();
    launch(doubles ? rotate_kernel<double> : rotate_kernel<float>, "rotating the images",
           {ceil_div<int64_t>(pixels, kThreads), kThreads}, stream, params, table);
  }
}

}  // namespace rotsym::cuda
