// The fused backward kernel. The forward pass saves no activations, so a job recomputes the receptive field of one
// winner, or of all winners in one output tile, and then runs wgrad and dgrad back through it.
//
// Blocks are persistent. Each worker takes a fixed list of jobs and accumulates their parameter gradients in a buffer
// of its own. It uses atomics only because they do not stall: between two barriers one thread adds to each element, so
// the sums are deterministic.
#pragma once

#include "cuda/conv/fma_engine.cuh"
#include "cuda/conv/mma_engine.cuh"
#include "cuda/fused/layers.cuh"
#include "cuda/kernels.h"
#include "cuda/output/argmax_gradient.cuh"
#include "cuda/sampling/scatter.cuh"

namespace rotsym::cuda {

template <class T>
__device__ __forceinline__ Quad<T>* worker_grads(const BackwardParams& p, int worker) {
  return static_cast<Quad<T>*>(p.partials) + int64_t{worker} * p.partial_size;
}

template <class T>
__device__ __forceinline__ Quad<T>* block_scratch(const BackwardParams& p) {
  return static_cast<Quad<T>*>(p.scratch) + int64_t{blockIdx.x} * p.scratch_size;
}

template <class Engine, class Gradient, class T>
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
  const auto staged = Gradient::stage(p, found, arena);
  if (warp() == 0) init_arena<Engine>(p.problem, found, arena);
  __syncthreads();
  const auto read_layer = [&](int l) {
    if (swapped(l)) copy_quads(arena + tiles[l].placement.input, size(l), swap_space(l));
    return weights();
  };
  run_layers<Engine, true>(p.problem, read_layer, arena);

  // 2. The readout's wgrad and dgrad.
  Gradient::wgrad(job, staged, tiles[depth], arena, grads(depth)->v);
  __syncthreads();
  Gradient::template dgrad<Engine>(job, staged, tiles[depth], weights()[tiles[depth].placement.weights].v, arena);

  // 3. Each layer's wgrad and dgrad, as far down as any gradient is needed.
#pragma unroll 1
  for (int l = depth - 1;; --l) {
    __syncthreads();
    if (swapped(l)) {
      copy_quads_async(swap_space(l), size(l), arena + tiles[l].placement.input);
      cp_async_wait_all();
      __syncthreads();
    }
    if (l > 0 && tiles[l].layer.pools()) {
      pool_backward<Engine>(tiles[l], tiles[l + 1], arena);
      continue;
    }
    if (l >= p.lowest_layer) Engine::wgrad(tiles[l], tiles[l + 1], arena, grads(l));
    if (l < (p.image_grad.values ? 0 : p.lowest_layer + 1)) break;
    __syncthreads();
    Engine::dgrad(tiles[l], tiles[l + 1], weights(), l > 0, arena);
  }

  // 4. The image gradient.
  if (p.image_grad.values) scatter(p, job, tiles[0], arena);
}

// With `Shared` the arena is known to be in shared memory; without, its pointer is generic.
template <class Engine, class Gradient, bool Shared>
__global__ void __launch_bounds__(kMaxThreads<typename Engine::Scalar>, 1)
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
      const Job job = Gradient::template find_job<T>(p, number, worker);
      if (job.box.rows.empty()) continue;
      run_job<Engine, Gradient>(p, job, arena);
      // Reloaded, so that they hold no registers during the job.
      number = job_in(arena).number;
      worker = job_in(arena).worker;
      __syncthreads();
    }
  }
}

// For float64, and for receptive fields too large for shared memory.
void launch_general_backward(const Schedule& schedule, const LaunchConfig& config, const Stream& stream,
                             const BackwardParams& p);

}  // namespace rotsym::cuda
