// The epilogue of a cuDNN convolution, as one pass over its output. cuDNN's own fused ReLU may drop a NaN.
#include "cuda/conv/epilogue.cuh"
#include "cuda/kernels.h"

namespace rotsym::cuda {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) epilogue_kernel(const EpilogueParams p) {
  Quad<T>* maps = static_cast<Quad<T>*>(p.maps);
  const int width = quads(p.channels);
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < p.pixels * width;
       i += int64_t{gridDim.x} * kThreads) {
    Quad<T> quad = maps[i];
    const Quad<T> bias = static_cast<const Quad<T>*>(p.bias)[i % width];
    Epilogue<T>(p.layer).forward([&](auto activate) {
#pragma unroll
      for (int c = 0; c < kQuad; ++c) quad.v[c] = activate(quad.v[c] + bias.v[c]);
    });
    maps[i] = quad;
  }
}

}  // namespace

void apply_epilogue(const EpilogueParams& params, bool doubles, const Stream& stream) {
  launch(doubles ? epilogue_kernel<double> : epilogue_kernel<float>, "the epilogue",
         {ceil_div<int64_t>(params.pixels * quads(params.channels), kThreads), kThreads}, stream, params);
}

}  // namespace rotsym::cuda
