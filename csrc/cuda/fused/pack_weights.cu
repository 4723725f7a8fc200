// Converts between the caller's tensors and the layouts of layout/weights.h: packs the weights before a pass, and
// reduces and unpacks their gradients after the backward pass.
#include "cuda/kernels.h"
#include "cuda/runtime/divmod.cuh"
#include "cuda/runtime/param_table.h"
#include "cuda/runtime/warps.cuh"
#include "cuda/sampling/upload.cuh"

namespace rotsym::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxBlocksPerLayer = 512;

struct LayerEntry {
  LayerInfo info;
  void *weight, *bias;  // or their gradients; may be null
  int packed_end;
  bool fragments;
};
using LayerTable = ParamTable<LayerEntry, 12>;

LayerTable layer_table(const Schedule& schedule, const Tensors& tensors, int part) {
  const int depth = schedule.problem.depth;
  return make_table<LayerTable>(part, depth + 1, [&](int l) -> LayerEntry {
    if (l == depth) return {schedule.layers[l], tensors.readout, nullptr, schedule.problem.packed_size, false};
    const int tensor = schedule.tensor_of[l], end = schedule.layers[l + 1].placement.weights;
    if (tensor == kNoTensor) return {schedule.layers[l], nullptr, nullptr, end, false};
    return {schedule.layers[l], tensors.weights[tensor], tensors.biases[tensor], end, schedule.tensor_cores};
  });
}

// The address in the caller's tensors for one output and one channel of k-quad k; null for padding.
template <class T>
__device__ T* element(const LayerEntry& entry, int64_t group, int output, int k, int channel) {
  const Layer layer = entry.info.layer;
  const int taps = layer.kernel * layer.kernel, input = k / taps * kQuad + channel;
  const int64_t filter = group * layer.outputs + output;
  if (output >= layer.outputs) return nullptr;
  if (k == k_quads(layer)) return channel == 0 && entry.bias ? static_cast<T*>(entry.bias) + filter : nullptr;
  if (input >= layer.inputs || !entry.weight) return nullptr;
  const int tap = k % layer.kernel * layer.kernel + k % taps / layer.kernel;
  return static_cast<T*>(entry.weight) + (filter * layer.inputs + input) * taps + tap;
}

// `index` counts scalars from the start of the direct layout.
template <class T>
__device__ T* direct_element(const LayerEntry& entry, int64_t group, unsigned index) {
  const unsigned stride = direct_stride(entry.info.layer), quad = index / kQuad;
  return element<T>(entry, group, quad / stride * kQuad + index % kQuad, quad % stride / kQuad, quad % kQuad);
}

// Writes one scalar of a layer's packed weights: the direct layout, or fprop fragments, biases and dgrad fragments.
template <class T>
__device__ void pack(const LayerEntry& entry, int64_t group, unsigned index, T* packed) {
  const auto value = [](const T* address) { return address ? *address : T{0}; };
  const Layer layer = entry.info.layer;
  const unsigned biases = bias_offset(layer) * kQuad, dgrad_start = fprop_fragments_size(layer) * kQuad;
  if (!entry.fragments || (index >= biases && index < dgrad_start)) {
    packed[index] = value(entry.fragments ? element<T>(entry, group, index - biases, k_quads(layer), 0)
                                          : direct_element<T>(entry, group, index));
    return;
  }
  const unsigned within = index < biases ? index : index - dgrad_start;
  const int half = within % 2, t = within / 2 % 4, g = within / 8 % 8, fragment = within / (kFragment * kQuad);
  int output, k, channel;
  if (index < biases) {
    output = fragment % octets(layer.outputs) * 8 + g;
    k = fragment / octets(layer.outputs) * 2 + half;
    channel = t;
  } else {
    const int taps = layer.kernel * layer.kernel, step = fragment / octets(layer.inputs), octet = step / taps;
    output = octet * 8 + half * kQuad + t;
    k = (fragment % octets(layer.inputs) * 2 + g / kQuad) * taps + step % taps;
    channel = g % kQuad;
    // Reorder the k-steps by phase.
    const int y = step % layer.kernel, x = step % taps / layer.kernel, stride = layer.stride;
    const PhaseTaps phases{layer.kernel / stride, layer.kernel % stride};
    const int place = phases.first_step(layer, y % stride, x % stride) +
                      (octet * phases.in(x % stride) + x / stride) * phases.in(y % stride) + y / stride;
    index += (place - step) * octets(layer.inputs) * kFragment * kQuad;
  }
  packed[index] = k < k_quads(layer) ? round_to_tf32(value(element<T>(entry, group, output, k, channel))) : 0;
}

struct PackParams {
  LayerTable layers;
  ViewTable views;
  LayerInfo* device_layers;
  View* device_views;
  void* packed;
  int groups, packed_size;
  uint64_t* argmax;
  int64_t argmax_words;
};

template <class T>
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ PackParams p) {
  launch_dependent_grids();
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  for (int64_t i = thread; i < p.argmax_words; i += int64_t{gridDim.x} * kThreads) p.argmax[i] = 0;
  if (blockIdx.x == 0 && threadIdx.x >= kThreads - kWarpSize && lane() < p.views.count)
    p.device_views[p.views.first + lane()] = p.views.entries[lane()];
  if (p.layers.count == 0) return;

  const int info = blockIdx.x % p.layers.count, block = blockIdx.x / p.layers.count;
  const LayerEntry& entry = p.layers.entries[info];
  if (block == 0 && threadIdx.x == 0) p.device_layers[p.layers.first + info] = entry.info;
  const int start = entry.info.placement.weights, size = (entry.packed_end - start) * kQuad;
  for (int64_t i = block * kThreads + threadIdx.x; i < int64_t{p.groups} * size;
       i += gridDim.x / p.layers.count * kThreads) {
    const int64_t group = i / size;
    pack(entry, group, i % size, static_cast<T*>(p.packed) + (group * p.packed_size + start) * kQuad);
  }
}

struct UnpackParams {
  LayerTable layers;
  const void* partials;  // (groups, workers, partial_size) quads
  int groups, workers, partial_size;
};

template <class T>
__global__ void __launch_bounds__(kThreads) unpack_grads_kernel(const __grid_constant__ UnpackParams p) {
  constexpr int kQuadsPerWarp = kWarpSize / kUnpackLanes;
  const LayerEntry& entry = p.layers.entries[blockIdx.x % p.layers.count];
  wait_for_prior_grid();
  if (!entry.weight && !entry.bias) return;
  const int size = direct_size(entry.info.layer), split_k = entry.info.placement.split_k,
            share = lane() / kQuadsPerWarp;
  // Sizes are multiples of four quads, so a warp's lanes leave this loop together.
  for (int64_t i = (blockIdx.x / p.layers.count * warps() + warp()) * kQuadsPerWarp + lane() % kQuadsPerWarp;
       i < int64_t{p.groups} * size; i += gridDim.x / p.layers.count * warps() * kQuadsPerWarp) {
    const int64_t group = i / size;
    const int quad = i % size;
    const Quad<T>* first = static_cast<const Quad<T>*>(p.partials) + group * p.workers * p.partial_size +
                           entry.info.placement.grads + quad;
    const FastDivmod by_split_k = small_divmod(split_k);
    Quad<T> sum = {};
#pragma unroll kUnpackDepth
    for (int part = share; part < p.workers * split_k; part += kUnpackLanes) {
      const auto [worker, split] = divmod(part, by_split_k);
      const Quad<T> term = first[int64_t{worker} * p.partial_size + split * size];
      for (int o = 0; o < kQuad; ++o) sum.v[o] += term.v[o];
    }
    T mine = 0;
#pragma unroll
    for (int o = 0; o < kQuad; ++o) {
      for (int distance = kWarpSize / 2; distance >= kQuadsPerWarp; distance /= 2)
        sum.v[o] += __shfl_xor_sync(kFullMask, sum.v[o], distance);
      if (o == share) mine = sum.v[o];
    }
    if (share < kQuad)
      if (T* target = direct_element<T>(entry, group, quad * kQuad + share)) *target = mine;
  }
}

// The same number of blocks for each layer, enough to give the largest `threads_per_quad`.
LaunchConfig layer_config(const LayerTable& layers, int64_t groups, int threads_per_quad, int64_t least_threads) {
  int64_t threads = least_threads;
  for (int i = 0; i < layers.count; ++i) {
    const LayerEntry& entry = layers.entries[i];
    threads = std::max(threads, groups * (entry.packed_end - entry.info.placement.weights) * threads_per_quad);
  }
  const int64_t each = std::clamp<int64_t>(ceil_div<int64_t>(threads, kThreads), 1, kMaxBlocksPerLayer);
  return {each * std::max(layers.count, 1), kThreads};
}

}  // namespace

Problem pack_weights(const Schedule& schedule, const Tensors& inputs, char* workspace, const Stream& stream) {
  const Workspace& parts = schedule.workspace;
  Problem problem = schedule.problem;
  problem.canvas = with_device_fills(problem.canvas, workspace + parts.fills, stream);
  PackParams p{{},
               {},
               reinterpret_cast<LayerInfo*>(workspace + parts.layers),
               reinterpret_cast<View*>(workspace + parts.views),
               workspace + parts.packed,
               problem.groups,
               problem.packed_size,
               reinterpret_cast<uint64_t*>(workspace + parts.argmax),
               (parts.partials - parts.argmax) / int64_t{sizeof(uint64_t)}};
  for (int part = 0;; ++part, p.argmax_words = 0) {
    p.layers = layer_table(schedule, inputs, part);
    p.views = make_table<ViewTable>(part, problem.view_count, [&](int view) { return schedule.views[view]; });
    if (p.layers.count == 0 && p.views.count == 0) break;
    launch(schedule.request.doubles ? pack_kernel<double> : pack_kernel<float>, "packing the weights",
           layer_config(p.layers, problem.groups, kQuad, p.argmax_words / 16), stream, p);
  }
  problem.images = inputs.images;
  problem.views = p.device_views;
  problem.layers = p.device_layers;
  problem.packed = p.packed;
  return problem;
}

void unpack_grads(const Schedule& schedule, const Tensors& grads, const char* workspace, const Stream& stream) {
  const int groups = schedule.problem.groups;
  for (int part = 0; part * LayerTable::kCapacity <= schedule.problem.depth; ++part) {
    const UnpackParams p{layer_table(schedule, grads, part), workspace + schedule.workspace.partials, groups,
                         schedule.workers, schedule.partial_size};
    LaunchConfig config = layer_config(p.layers, groups, kUnpackLanes, 1);
    config.pdl = schedule.request.device.pdl;
    launch(schedule.request.doubles ? unpack_grads_kernel<double> : unpack_grads_kernel<float>, "summing the gradients",
           config, stream, p);
  }
}

}  // namespace rotsym::cuda
