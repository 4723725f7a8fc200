// Between the caller's tensors and the packed layouts: parameters on the way in, their gradients on the way out.
#include "cuda/kernels.h"
#include "cuda/rows.h"
#include "cuda/warps.cuh"

namespace rotsym::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMostBlocksPerStage = 512;

struct StageRow {
  Stage stage;
  void *weight, *bias;  // or their gradients; may be null
  int packed_end;
  bool fragments;
};
using StageRows = Rows<StageRow, 12>;

StageRows stage_rows(const Schedule& schedule, const Tensors& tensors, int batch) {
  const int depth = schedule.problem.depth;
  return take_rows<StageRows>(batch, depth + 1, [&](int l) -> StageRow {
    if (l == depth) return {schedule.stages[l], tensors.readout, nullptr, schedule.problem.packed_size, false};
    return {schedule.stages[l], tensors.weights[l], tensors.biases[l], schedule.stages[l + 1].places.weights,
            schedule.tensor_cores};
  });
}

// The element of the caller's tensors for one output and one channel of a unit; null for padding.
template <class T>
__device__ T* element(const StageRow& row, int64_t group, int output, int unit, int channel) {
  const Layer layer = row.stage.layer;
  const int taps = layer.kernel * layer.kernel, input = unit / taps * kQuad + channel;
  const int64_t filter = group * layer.outputs + output;
  if (output >= layer.outputs) return nullptr;
  if (unit == units(layer)) return channel == 0 && row.bias ? static_cast<T*>(row.bias) + filter : nullptr;
  if (input >= layer.inputs || !row.weight) return nullptr;
  const int tap = unit % layer.kernel * layer.kernel + unit % taps / layer.kernel;
  return static_cast<T*>(row.weight) + (filter * layer.inputs + input) * taps + tap;
}

// `index` counts scalars from the start of the direct layout.
template <class T>
__device__ T* direct_element(const StageRow& row, int64_t group, unsigned index) {
  const unsigned stride = direct_stride(row.stage.layer), quad = index / kQuad;
  return element<T>(row, group, quad / stride * kQuad + index % kQuad, quad % stride / kQuad, quad % kQuad);
}

// Writes one scalar of a stage's packed parameters.
template <class T>
__device__ void pack(const StageRow& row, int64_t group, unsigned index, T* packed) {
  const auto value = [](const T* address) { return address ? *address : T{0}; };
  const Layer layer = row.stage.layer;
  const unsigned biases = bias_offset(layer) * kQuad, transposed = fragments_size(layer) * kQuad;
  if (!row.fragments || (index >= biases && index < transposed)) {
    packed[index] = value(row.fragments ? element<T>(row, group, index - biases, units(layer), 0)
                                        : direct_element<T>(row, group, index));
    return;
  }
  const unsigned within = index < biases ? index : index - transposed;
  const int half = within % 2, t = within / 2 % 4, g = within / 8 % 8, fragment = within / (kFragment * kQuad);
  int output, unit, channel;
  if (index < biases) {
    output = fragment % octets(layer.outputs) * 8 + g;
    unit = fragment / octets(layer.outputs) * 2 + half;
    channel = t;
  } else {
    const int taps = layer.kernel * layer.kernel, step = fragment / octets(layer.inputs), octet = step / taps;
    output = octet * 8 + half * kQuad + t;
    unit = (fragment % octets(layer.inputs) * 2 + g / kQuad) * taps + step % taps;
    channel = g % kQuad;
    // Move the step to its place among those of its phase.
    const int y = step % layer.kernel, x = step % taps / layer.kernel, stride = layer.stride;
    const PhaseTaps phases{layer.kernel / stride, layer.kernel % stride};
    const int place = phases.first_step(layer, y % stride, x % stride) +
                      (octet * phases.in(x % stride) + x / stride) * phases.in(y % stride) + y / stride;
    index += (place - step) * octets(layer.inputs) * kFragment * kQuad;
  }
  packed[index] = unit < units(layer) ? round_to_tf32(value(element<T>(row, group, output, unit, channel))) : 0;
}

struct Preparation {
  StageRows stages;
  ViewRows views;
  Stage* stage_table;
  View* view_table;
  void* packed;
  int groups, packed_size;
  uint64_t* keys;
  int64_t key_words;
};

template <class T>
__global__ void __launch_bounds__(kThreads) prepare_kernel(const __grid_constant__ Preparation p) {
  release_next_grid();
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  for (int64_t i = thread; i < p.key_words; i += int64_t{gridDim.x} * kThreads) p.keys[i] = 0;
  if (blockIdx.x == 0 && threadIdx.x >= kThreads - kWarp && lane() < p.views.count)
    p.view_table[p.views.first + lane()] = p.views.rows[lane()];
  if (p.stages.count == 0) return;

  const int stage = blockIdx.x % p.stages.count, block = blockIdx.x / p.stages.count;
  const StageRow& row = p.stages.rows[stage];
  if (block == 0 && threadIdx.x == 0) p.stage_table[p.stages.first + stage] = row.stage;
  const int start = row.stage.places.weights, size = (row.packed_end - start) * kQuad;
  for (int64_t i = block * kThreads + threadIdx.x; i < int64_t{p.groups} * size;
       i += gridDim.x / p.stages.count * kThreads) {
    const int64_t group = i / size;
    pack(row, group, i % size, static_cast<T*>(p.packed) + (group * p.packed_size + start) * kQuad);
  }
}

struct Collection {
  StageRows stages;
  const void* partials;  // (groups, workers, partial_size) quads
  int groups, workers, partial_size;
};

constexpr int kCollectors = 16;  // lanes that share the sum of one quad

template <class T>
__global__ void __launch_bounds__(kThreads) collect_kernel(const __grid_constant__ Collection p) {
  constexpr int kQuadsPerWarp = kWarp / kCollectors;
  const StageRow& row = p.stages.rows[blockIdx.x % p.stages.count];
  await_previous_grid();
  if (!row.weight && !row.bias) return;
  const int size = direct_size(row.stage.layer), copies = row.stage.places.copies, share = lane() / kQuadsPerWarp;
  // Sizes are multiples of four quads, so a warp's lanes leave this loop together.
  for (int64_t i = (blockIdx.x / p.stages.count * warps() + warp()) * kQuadsPerWarp + lane() % kQuadsPerWarp;
       i < int64_t{p.groups} * size; i += gridDim.x / p.stages.count * warps() * kQuadsPerWarp) {
    const int64_t group = i / size;
    const int quad = i % size;
    const Quad<T>* first =
        static_cast<const Quad<T>*>(p.partials) + group * p.workers * p.partial_size + row.stage.places.grads + quad;
    const Divider by_copies = small_divider(copies);
    Quad<T> sum = {};
#pragma unroll 4
    for (int part = share; part < p.workers * copies; part += kCollectors) {
      const auto [worker, copy] = divide(part, by_copies);
      const Quad<T> term = first[int64_t{worker} * p.partial_size + copy * size];
      for (int o = 0; o < kQuad; ++o) sum.v[o] += term.v[o];
    }
    T mine = 0;
#pragma unroll
    for (int o = 0; o < kQuad; ++o) {
      for (int distance = kWarp / 2; distance >= kQuadsPerWarp; distance /= 2)
        sum.v[o] += __shfl_xor_sync(kWholeWarp, sum.v[o], distance);
      if (o == share) mine = sum.v[o];
    }
    if (share < kQuad)
      if (T* target = direct_element<T>(row, group, quad * kQuad + share)) *target = mine;
  }
}

// Equally many blocks for each stage, enough for the largest to have `threads_per_quad`.
Grid stage_grid(const StageRows& stages, int64_t groups, int threads_per_quad, int64_t least_threads) {
  int64_t threads = least_threads;
  for (int i = 0; i < stages.count; ++i) {
    const StageRow& row = stages.rows[i];
    threads = std::max(threads, groups * (row.packed_end - row.stage.places.weights) * threads_per_quad);
  }
  const int64_t each = std::clamp<int64_t>(ceil_div<int64_t>(threads, kThreads), 1, kMostBlocksPerStage);
  return {each * std::max(stages.count, 1), kThreads};
}

}  // namespace

Problem prepare(const Schedule& schedule, const Tensors& inputs, char* workspace, const Queue& queue) {
  const Workspace& parts = schedule.workspace;
  Problem problem = schedule.problem;
  Preparation p{{},
                {},
                reinterpret_cast<Stage*>(workspace + parts.stages),
                reinterpret_cast<View*>(workspace + parts.views),
                workspace + parts.packed,
                problem.groups,
                problem.packed_size,
                reinterpret_cast<uint64_t*>(workspace + parts.keys),
                (parts.partials - parts.keys) / int64_t{sizeof(uint64_t)}};
  for (int batch = 0;; ++batch, p.key_words = 0) {
    p.stages = stage_rows(schedule, inputs, batch);
    p.views = take_rows<ViewRows>(batch, problem.view_count, [&](int view) { return schedule.views[view]; });
    if (p.stages.count == 0 && p.views.count == 0) break;
    launch(schedule.request.doubles ? prepare_kernel<double> : prepare_kernel<float>, "packing the parameters",
           stage_grid(p.stages, problem.groups, kQuad, p.key_words / 16), queue, p);
  }
  problem.images = inputs.images;
  problem.views = p.view_table;
  problem.stages = p.stage_table;
  problem.packed = p.packed;
  return problem;
}

void collect_grads(const Schedule& schedule, const Tensors& grads, const char* workspace, const Queue& queue) {
  const int groups = schedule.problem.groups;
  for (int batch = 0; batch * StageRows::kCapacity <= schedule.problem.depth; ++batch) {
    const Collection p{stage_rows(schedule, grads, batch), workspace + schedule.workspace.partials, groups,
                       schedule.workers, schedule.partial_size};
    Grid grid = stage_grid(p.stages, groups, kCollectors, 1);
    grid.starts_early = schedule.request.card.early_starts;
    launch(schedule.request.doubles ? collect_kernel<double> : collect_kernel<float>, "summing the gradients", grid,
           queue, p);
  }
}

}  // namespace rotsym::cuda
