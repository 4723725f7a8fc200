// The parameters as cuDNN is fastest on them: channels last, and in whole quads in every group.
//
// A layer's spare outputs repeat its last, and the next layer splits that channel's weights among the repeats. Zero
// weights would turn an infinite activation into NaN. The images' spare channels are zeros.
#include "cuda/kernels.h"
#include "cuda/platform.cuh"
#include "cuda/rows.h"

namespace rotsym::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMostBlocksPerLayer = 512;

struct FilterRow {
  Layer layer;
  const void *weight, *bias;  // the readout has no bias
  void* padded_weight;        // (groups, outputs, kernel, kernel, inputs)
  void* padded_bias;          // (groups, outputs)

  ROTSYM_SHARED int64_t filter_size() const { return int64_t{units(layer)} * kQuad; }
};
using FilterRows = Rows<FilterRow, 32>;

// A half, a quarter and so on, with the last share twice: all are exact, and they add up to 1.
__device__ float share_of(int repeat, int repeats) { return 1.0f / (1 << min(repeat + 1, repeats - 1)); }

template <class T>
__global__ void __launch_bounds__(kThreads) filters_kernel(const __grid_constant__ FilterRows rows, const int groups) {
  const int l = blockIdx.x % rows.count;
  const FilterRow& row = rows.rows[l];
  const Layer layer = row.layer;
  const int inputs = round_to_quads(layer.inputs), outputs = round_to_quads(layer.outputs), last = layer.inputs - 1;
  for (int64_t i = blockIdx.x / rows.count * kThreads + threadIdx.x; i < row.filter_size() * outputs * groups;
       i += gridDim.x / rows.count * kThreads) {
    const int64_t padded = i / row.filter_size();
    const int64_t filter = padded / outputs * layer.outputs + min(int(padded % outputs), layer.outputs - 1);
    const unsigned within = i - padded * row.filter_size();
    const int input = within % inputs, tap = within / inputs;
    T weight = static_cast<const T*>(
        row.weight)[(filter * layer.inputs + min(input, last)) * layer.kernel * layer.kernel + tap];
    if (rows.first + l == 0) {
      if (input > last) weight = 0;
    } else if (input >= last) {
      weight *= share_of(input - last, inputs - last);
    }
    static_cast<T*>(row.padded_weight)[i] = weight;
    if (within == 0 && row.bias) static_cast<T*>(row.padded_bias)[padded] = static_cast<const T*>(row.bias)[filter];
  }
}

}  // namespace

void pad_filters(const Plan& plan, const Tensors& inputs, const Tensors& padded, bool doubles, const Queue& queue) {
  for (int batch = 0; batch * FilterRows::kCapacity <= plan.depth(); ++batch) {
    int64_t most = 1;
    const auto rows = take_rows<FilterRows>(batch, plan.depth() + 1, [&](int l) {
      const FilterRow row =
          l == plan.depth()
              ? FilterRow{plan.readout(), inputs.readout, nullptr, padded.readout, nullptr}
              : FilterRow{plan.layers[l], inputs.weights[l], inputs.biases[l], padded.weights[l], padded.biases[l]};
      most = std::max(most, row.filter_size() * round_to_quads(row.layer.outputs) * plan.groups);
      return row;
    });
    const int64_t each = std::min<int64_t>(ceil_div<int64_t>(most, kThreads), kMostBlocksPerLayer);
    launch(doubles ? filters_kernel<double> : filters_kernel<float>, "padding the filters",
           {each * rows.count, kThreads}, queue, rows, plan.groups);
  }
}

}  // namespace rotsym::cuda
