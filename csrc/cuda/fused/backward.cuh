// The fused backward kernel. The forward pass saves no activations, so a job recomputes the receptive field of one
// winner, or of all winners in one output tile, and then runs wgrad and dgrad back through it.
//
// Blocks are persistent. Each worker takes a fixed list of jobs and accumulates their parameter gradients in a buffer
// of its own. It uses atomics only because they do not stall: between two barriers one thread adds to each element, so
// the sums are deterministic.
#pragma once

#include "cuda/conv/fma_engine.cuh"
#include "cuda/conv/mma_engine.cuh"
#include "cuda/fused/arena.cuh"
#include "cuda/kernels.h"

namespace rotsym::cuda {

struct BackwardParams {
  Problem problem;
  int64_t jobs;  // of each group
  bool by_winner;
  int workers, partial_size, winners, scratch_size, canvas_tile_area;
  int lowest_layer;        // the first layer with a parameter that needs a gradient
  const void* grad;        // (results)
  const int64_t* indices;  // (results, 3)
  void* partials;          // (groups, workers, partial_size) quads
  Storage storage;
  void* scratch;     // (blocks, scratch_size) quads
  void* image_grad;  // may be null
  ImageGradTerms terms;
};

// The indices come from the caller, so one that is out of range is ignored.
template <class T>
__device__ bool wins_in(const BackwardParams& p, int64_t result, int view, const Box& box) {
  const int64_t* index = p.indices + 3 * result;
  return (index[0] == view) & (index[1] >= box.rows.begin) & (index[1] < box.rows.end) & (index[2] >= box.cols.begin) &
         (index[2] < box.cols.end) & (static_cast<const T*>(p.grad)[result] != 0);
}

// The job's box is the bounding box of its winners. Every warp computes it redundantly, which saves a barrier.
template <class T>
__device__ Job find_job(const BackwardParams& p, int64_t number, int worker) {
  const Problem& problem = p.problem;
  Job job;
  job.number = number;
  job.worker = worker;
  const int group = job.group = worker / p.workers;
  Box tile = problem.scored;
  if (p.by_winner) {
    const int64_t row = number / problem.heads;
    const int head = number - row * problem.heads;
    job.image = problem.per_view ? row / problem.view_count : row;
    job.first_result = (row * problem.groups + group) * problem.heads;
    job.view = unsigned(p.indices[3 * (job.first_result + head)]) % problem.view_count;
    job.heads = {head, head + 1};
  } else {
    const int64_t image_view = number / problem.tile_count();
    job.image = image_view / problem.view_count;
    job.view = image_view - job.image * problem.view_count;
    job.first_result = problem.first_result(job.image, job.view, group);
    job.heads = {0, problem.heads};
    tile = problem.output_tile(number - image_view * problem.tile_count());
  }
  unsigned top = 0, left = 0, bottom = 0, right = 0;  // top and left are complemented, so all four reduce by max
  for (int head = job.heads.begin + lane(); head < job.heads.end; head += kWarpSize) {
    const int64_t result = job.first_result + head;
    const unsigned row = p.indices[3 * result + 1], col = p.indices[3 * result + 2];
    if (!wins_in<T>(p, result, job.view, tile)) continue;
    top = max(top, ~row), bottom = max(bottom, row + 1);
    left = max(left, ~col), right = max(right, col + 1);
  }
  job.box = {{int(~warp_max(top)), int(warp_max(bottom))}, {int(~warp_max(left)), int(warp_max(right))}};
  if (job.box.rows.end == 0) job.box = {};
  return job;
}

template <class T>
__device__ void list_winners(const BackwardParams& p, const Job& job, Winner<T>* winners) {
  for (int i = blockDim.x - 1 - threadIdx.x; i < job.heads.size(); i += blockDim.x) {
    const int64_t result = job.first_result + job.heads.begin + i;
    const unsigned row = p.indices[3 * result + 1] - job.box.rows.begin;
    const unsigned col = p.indices[3 * result + 2] - job.box.cols.begin;
    const bool here = wins_in<T>(p, result, job.view, job.box);
    winners[i] = {here ? int(row * job.box.cols.size() + col) : -1, static_cast<const T*>(p.grad)[result]};
  }
}

// The readout's weight for one head and channel, as a scalar offset in the direct layout.
__device__ inline int readout_offset(const Layer& readout, unsigned head, int channel) {
  return (head / kQuad * direct_stride(readout) + channel) * kQuad + head % kQuad;
}

template <class T>
__device__ void add_readout_grads(const Job& job, const Winner<T>* winners, const Tile& last, const Quad<T>* arena,
                                  T* grads) {
  const unsigned channels = last.layer.inputs;
  for (int64_t item = threadIdx.x; item < int64_t{job.heads.size()} * channels; item += blockDim.x) {
    const unsigned head = unsigned(item) / channels, channel = unsigned(item) % channels;
    const Winner<T> winner = winners[head];
    if (winner.pixel < 0) continue;
    const T activation = arena[last.placement.input + channel / kQuad * last.plane + winner.pixel].v[channel % kQuad];
    atomicAdd(grads + readout_offset(last.layer, job.heads.begin + head, channel), winner.grad * activation);
  }
}

// The readout's dgrad, which is sparse: overwrites the last map with the gradient of its pre-activations.
template <class Engine, class T>
__device__ void write_last_map_grad(const Job& job, const Winner<T>* winners, const Tile& last, const T* readout,
                                    Quad<T>* arena) {
  const unsigned pixels = last.valid.area();
  const int heads = job.heads.size();
  for (unsigned item = threadIdx.x; item < pixels * quads(last.layer.inputs); item += blockDim.x) {
    const auto [quad, pixel] = divmod(item, small_divmod(pixels));
    Quad<T> sum = {};
    // Collect this pixel's winners in a bit mask first, so that the lanes' weight loads do not diverge.
    for (int first = 0; first < heads; first += 32) {
      unsigned here = 0;
#pragma unroll 8
      for (int i = 0; i < min(32, heads - first); ++i) here |= unsigned(winners[first + i].pixel == pixel) << i;
      for (; here; here &= here - 1) {
        const int next = first + __ffs(here) - 1;
        const T* weights = readout + readout_offset(last.layer, job.heads.begin + next, quad * kQuad);
#pragma unroll
        for (int c = 0; c < kQuad; ++c) sum.v[c] = fma(winners[next].grad, weights[c * kQuad], sum.v[c]);
      }
    }
    Quad<T>& target = arena[last.placement.input + quad * last.plane + pixel];
    const Quad<T> activation = target;
#pragma unroll
    for (int c = 0; c < kQuad; ++c) sum.v[c] = Engine::to_operand(relu_backward(activation.v[c], sum.v[c]));
    target = sum;
  }
}

// The adjoint of `gather`: adds the first tile's gradient to the image pixels that it was sampled from.
template <class T>
__device__ void scatter(const BackwardParams& p, const Job& job, const Tile& tile, Quad<T>* arena) {
  const Canvas& canvas = p.problem.canvas;
  const View view = source_in(arena).view;
  for (int pixel = threadIdx.x; pixel < tile.valid.area(); pixel += blockDim.x) {
    const auto [row, col] = divmod(pixel, tile.valid_cols);
    const int source = canvas.source(view, row, col);
    if (source < 0) continue;
    for (int channel = 0; channel < canvas.channels; ++channel) {
      const T value = arena[valid_offset(tile, pixel) + channel / kQuad * tile.plane].v[channel % kQuad];
      const int64_t offset = (job.image * canvas.channels + channel) * canvas.plane() + source;
      if (value == 0) continue;
      if (p.terms.values) {
        const int64_t term =
            ((job.number * p.problem.groups + job.group) * canvas.channels + channel) * p.canvas_tile_area + pixel;
        static_cast<T*>(p.terms.values)[term] = value;
        p.terms.offsets[term] = offset;
      } else {
        atomicAdd(static_cast<T*>(p.image_grad) + offset, value);
      }
    }
  }
}

template <class T>
__device__ __forceinline__ Quad<T>* worker_grads(const BackwardParams& p, int worker) {
  return static_cast<Quad<T>*>(p.partials) + int64_t{worker} * p.partial_size;
}

template <class T>
__device__ __forceinline__ Quad<T>* block_scratch(const BackwardParams& p) {
  return static_cast<Quad<T>*>(p.scratch) + int64_t{blockIdx.x} * p.scratch_size;
}

template <class Engine, class T>
__device__ __forceinline__ void run_job(const BackwardParams& p, const Job& found, Quad<T>* arena) {
  const int depth = p.problem.depth;
  const Job& job = job_in(arena);
  const Tile* tiles = tiles_in(arena);
  const auto weights = [&]() -> const Quad<T>* {
    return !Engine::kTensorCores && p.problem.staged_weights ? arena + p.problem.staged_weights
                                                             : group_weights<T>(p.problem, job.group);
  };
  const auto grads = [&](int l) { return worker_grads<T>(p, job.worker) + tiles[l].placement.grads; };
  // The last two tiles are never swapped out.
  const auto swapped = [&](int l) { return p.storage == Storage::swapped && 0 <= l && l < depth - 1; };
  const auto swap_space = [&](int l) { return block_scratch<T>(p) + tiles[l].placement.swapped; };
  const auto size = [&](int l) { return tiles[l].plane * quads(tiles[l].layer.inputs); };

  // 1. Recompute the activations, keeping all of them.
  Winner<T>* winners = reinterpret_cast<Winner<T>*>(arena + p.winners);
  list_winners(p, found, winners);
  if (warp() == 0) init_arena<Engine>(p.problem, found, arena);
  __syncthreads();
  const auto read_layer = [&](int l) {
    if (swapped(l)) copy_quads(arena + tiles[l].placement.input, size(l), swap_space(l));
    return weights();
  };
  run_layers<Engine, true>(p.problem, read_layer, arena);

  // 2. The readout's wgrad and dgrad.
  add_readout_grads(job, winners, tiles[depth], arena, grads(depth)->v);
  __syncthreads();
  write_last_map_grad<Engine>(job, winners, tiles[depth], weights()[tiles[depth].placement.weights].v, arena);

  // 3. Each layer's wgrad and dgrad, as far down as any gradient is needed.
#pragma unroll 1
  for (int l = depth - 1;; --l) {
    __syncthreads();
    if (swapped(l)) {
      copy_quads_async(swap_space(l), size(l), arena + tiles[l].placement.input);
      cp_async_wait_all();
      __syncthreads();
    }
    if (l >= p.lowest_layer) Engine::wgrad(tiles[l], tiles[l + 1], arena, grads(l));
    if (l < (p.image_grad ? 0 : p.lowest_layer + 1)) break;
    __syncthreads();
    Engine::dgrad(tiles[l], tiles[l + 1], weights(), l > 0, arena);
  }

  // 4. The image gradient.
  if (p.image_grad) scatter(p, job, tiles[0], arena);
}

// With `Shared` the arena is known to be in shared memory; without, its pointer is generic.
template <class Engine, bool Shared>
__global__ void __launch_bounds__(kMaxThreads * sizeof(float) / sizeof(typename Engine::Scalar), 1)
    backward_kernel(const __grid_constant__ BackwardParams p) {
  using T = typename Engine::Scalar;
  const Problem& problem = p.problem;
  Quad<T>* arena = shared_memory<Quad<T>>();
  launch_dependent_grids();
  wait_for_prior_grid();
  if constexpr (!Shared)
    if (p.storage == Storage::global) arena = block_scratch<T>(p);

#pragma unroll 1
  for (unsigned worker = blockIdx.x; worker < unsigned(problem.groups) * p.workers; worker += gridDim.x) {
    for (int i = threadIdx.x; i < p.partial_size; i += blockDim.x) worker_grads<T>(p, worker)[i] = {};
    if (problem.staged_weights)
      copy_quads(group_weights<T>(problem, worker / p.workers), problem.packed_size, arena + problem.staged_weights);
#pragma unroll 1
    for (int64_t number = worker % p.workers; number < p.jobs; number += p.workers) {
      const Job job = find_job<T>(p, number, worker);
      if (job.box.rows.empty()) continue;
      run_job<Engine>(p, job, arena);
      number = job_in(arena).number,
      worker = job_in(arena).worker;  // reloaded, so that they are not live across the job
      __syncthreads();
    }
  }
}

// For float64, and for receptive fields too large for shared memory.
void launch_general_backward(const Schedule& schedule, const LaunchConfig& config, const Stream& stream,
                             const BackwardParams& p);

}  // namespace rotsym::cuda
