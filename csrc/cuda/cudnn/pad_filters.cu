// Repacks the parameters as cuDNN's fast kernels need them: KRSC, with each group's channels padded to a multiple of 4.
//
// Zero weights would turn an infinite activation into NaN. So a layer's padding outputs repeat its last channel, and
// the next layer splits that channel's weights among the repeats. Only the images' padding channels are zeros.
#include "cuda/kernels.h"
#include "cuda/runtime/param_table.h"
#include "cuda/runtime/platform.cuh"

namespace rotsym::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxBlocksPerLayer = 512;

struct FilterEntry {
  Layer layer;
  const void *weight, *bias;  // the readout has no bias
  void* padded_weight;        // (groups, outputs, kernel, kernel, inputs)
  void* padded_bias;          // (groups, outputs)

  ROTSYM_SHARED int64_t filter_size() const { return int64_t{k_quads(layer)} * kQuad; }
};
using FilterTable = ParamTable<FilterEntry, 32>;

// A half, a quarter and so on, with the last share twice: all are exact, and they add up to 1.
__device__ float share_of(int repeat, int repeats) { return 1.0f / (1 << min(repeat + 1, repeats - 1)); }

template <class T>
__global__ void __launch_bounds__(kThreads)
    pad_filters_kernel(const __grid_constant__ FilterTable table, const int groups) {
  const int l = blockIdx.x % table.count;
  const FilterEntry& entry = table.entries[l];
  const Layer layer = entry.layer;
  const int inputs = round_to_quads(layer.inputs), outputs = round_to_quads(layer.outputs), last = layer.inputs - 1;
  for (int64_t i = blockIdx.x / table.count * kThreads + threadIdx.x; i < entry.filter_size() * outputs * groups;
       i += gridDim.x / table.count * kThreads) {
    const int64_t padded = i / entry.filter_size();
    const int64_t filter = padded / outputs * layer.outputs + min(int(padded % outputs), layer.outputs - 1);
    const unsigned within = i - padded * entry.filter_size();
    const int input = within % inputs, tap = within / inputs;
    T weight = static_cast<const T*>(
        entry.weight)[(filter * layer.inputs + min(input, last)) * layer.kernel * layer.kernel + tap];
    if (table.first + l == 0) {
      if (input > last) weight = 0;
    } else if (input >= last) {
      weight *= share_of(input - last, inputs - last);
    }
    static_cast<T*>(entry.padded_weight)[i] = weight;
    if (within == 0 && entry.bias)
      static_cast<T*>(entry.padded_bias)[padded] = static_cast<const T*>(entry.bias)[filter];
  }
}

}  // namespace

void pad_filters(const Plan& plan, const Tensors& inputs, const Tensors& padded, bool doubles, const Stream& stream) {
  for (int part = 0; part * FilterTable::kCapacity <= plan.depth(); ++part) {
    int64_t most = 1;
    const auto table = make_table<FilterTable>(part, plan.depth() + 1, [&](int l) {
      const FilterEntry entry =
          l == plan.depth()
              ? FilterEntry{plan.readout(), inputs.readout, nullptr, padded.readout, nullptr}
              : FilterEntry{plan.layers[l], inputs.weights[l], inputs.biases[l], padded.weights[l], padded.biases[l]};
      most = std::max(most, entry.filter_size() * round_to_quads(entry.layer.outputs) * plan.groups);
      return entry;
    });
    const int64_t each = std::min<int64_t>(ceil_div<int64_t>(most, kThreads), kMaxBlocksPerLayer);
    launch(doubles ? pad_filters_kernel<double> : pad_filters_kernel<float>, "padding the filters",
           {each * table.count, kThreads}, stream, table, plan.groups);
  }
}

}  // namespace rotsym::cuda
