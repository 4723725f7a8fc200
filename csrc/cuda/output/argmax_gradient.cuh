// The gradient of `ArgmaxOutput`, which is sparse: one pixel for each result.
//
// A gradient source tells the backward kernel what to recompute (`find_job`), may keep data in the arena meanwhile
// (`stage`), and then runs the readout backward (`wgrad`, `dgrad`).
#pragma once

#include "cuda/conv/epilogue.cuh"
#include "cuda/layout/arena.cuh"
#include "cuda/layout/backward_params.h"
#include "cuda/runtime/divmod.cuh"
#include "cuda/runtime/warps.cuh"

namespace rotsym::cuda {

class ArgmaxGradient {
 public:
  // The job's box is the bounding box of its winners. Every warp computes it redundantly, which saves a barrier.
  // It is empty if the job has nothing to do.
  template <class T>
  __device__ static Job find_job(const BackwardParams& p, int64_t number, int worker) {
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
      job.first_result = problem.first_in_row(row, group);
      job.view = unsigned(p.indices[kIndexSize * (job.first_result + head) + kIndexView]) % problem.view_count;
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
      const unsigned row = p.indices[kIndexSize * result + kIndexRow], col = p.indices[kIndexSize * result + kIndexCol];
      if (!wins_in<T>(p, result, job.view, tile)) continue;
      top = max(top, ~row), bottom = max(bottom, row + 1);
      left = max(left, ~col), right = max(right, col + 1);
    }
    job.box = {{int(~warp_max(top)), int(warp_max(bottom))}, {int(~warp_max(left)), int(warp_max(right))}};
    if (job.box.rows.end == 0) job.box = {};
    return job;
  }

  // Lists the winners, the last threads first, since warp 0 is setting up the arena. Returns what `wgrad` and `dgrad`
  // read.
  template <class T>
  __device__ static const Winner<T>* stage(const BackwardParams& p, const Job& job, Quad<T>* arena) {
    Winner<T>* winners = reinterpret_cast<Winner<T>*>(arena + p.winners);
    for (int i = blockDim.x - 1 - threadIdx.x; i < job.heads.size(); i += blockDim.x) {
      const int64_t result = job.first_result + job.heads.begin + i;
      const unsigned row = p.indices[kIndexSize * result + kIndexRow] - job.box.rows.begin;
      const unsigned col = p.indices[kIndexSize * result + kIndexCol] - job.box.cols.begin;
      const bool here = wins_in<T>(p, result, job.view, job.box);
      winners[i] = {here ? int(row * job.box.cols.size() + col) : -1, static_cast<const T*>(p.grad)[result]};
    }
    return winners;
  }

  // Accumulates the readout's gradient into `grads`.
  template <class T>
  __device__ static void wgrad(const Job& job, const Winner<T>* winners, const Tile& last, const Quad<T>* arena,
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

  // Overwrites the last map with the gradient of its pre-activations.
  template <class Engine, class T>
  __device__ static void dgrad(const Job& job, const Winner<T>* winners, const Tile& last, const T* readout,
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
      const Epilogue<T> epilogue = Epilogue<T>::of_producer(last);
#pragma unroll
      for (int c = 0; c < kQuad; ++c) sum.v[c] = Engine::to_operand(epilogue.backward(activation.v[c], sum.v[c]));
      target = sum;
    }
  }

 private:
  // The indices come from the caller, so one that is out of range is ignored.
  template <class T>
  __device__ static bool wins_in(const BackwardParams& p, int64_t result, int view, const Box& box) {
    const int64_t* index = p.indices + kIndexSize * result;
    return (index[kIndexView] == view) & (index[kIndexRow] >= box.rows.begin) & (index[kIndexRow] < box.rows.end) &
           (index[kIndexCol] >= box.cols.begin) & (index[kIndexCol] < box.cols.end) &
           (static_cast<const T*>(p.grad)[result] != 0);
  }

  // The readout's weight for one head and channel, as a scalar offset in the direct layout.
  __device__ static int readout_offset(const Layer& readout, unsigned head, int channel) {
    return (head / kQuad * direct_stride(readout) + channel) * kQuad + head % kQuad;
  }
};

}  // namespace rotsym::cuda
