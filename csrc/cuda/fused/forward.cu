// The fused forward kernel. A block takes one output tile of one (image, view, group) through every layer in shared
// memory, recomputing the halo that it shares with its neighbours, and reduces the tile's scores into the argmax.
#include "cuda/conv/fma_engine.cuh"
#include "cuda/conv/mma_engine.cuh"
#include "cuda/fused/arena.cuh"
#include "cuda/kernels.h"
#include "cuda/output/argmax.cuh"

namespace rotsym::cuda {
namespace {

struct ForwardParams {
  Problem problem;
  AtomicArgmax argmax;
  LayerInfo first_layer;
  int64_t first_job;
};

__device__ Job find_job(const ForwardParams& p) {
  const Problem& problem = p.problem;
  const int64_t job = p.first_job + blockIdx.x, image_view_group = job / problem.tile_count();
  const int64_t image_view = image_view_group / problem.groups, image = image_view / problem.view_count;
  const int group = image_view_group - image_view * problem.groups, view = image_view - image * problem.view_count;
  wait_for_prior_grid();
  return {image, problem.first_result(image, view, group), view, group,
          scored_box(problem, p.first_layer, problem.views[view], job - image_view_group * problem.tile_count())};
}

// The readout (a 1 x 1 convolution) fused with the argmax. A warp scores `Heads` heads on its share of the last tile.
template <int Heads, class T>
__device__ void readout_argmax(const ForwardParams& p, const Quad<T>* packed, Quad<T>* arena) {
  const Job& job = job_in(arena);
  const Tile& tile = tiles_in(arena)[p.problem.depth];
  using Key = decltype(to_key(T{}));
  constexpr int kPixels = 4;  // per lane; they share each load of weights
  const int head_quads = quads(p.problem.heads), pixels = tile.valid.area(), channels = tile.layer.inputs;
  const int rounds = div_up(pixels, kPixels * kWarpSize);
  const int shares = max(1, min(divmod(warps(), small_divmod(head_quads)).quotient, rounds));
#pragma unroll 1
  for (int item = warp(); item < head_quads * shares; item += warps()) {
    const auto [head_quad, share] = divmod(item, small_divmod(shares));
    const int first_head = head_quad * kQuad;
    const Quad<T>* weights = packed + tile.placement.weights + head_quad * direct_stride(tile.layer);
    T best[Heads];
    int where[Heads];
#pragma unroll
    for (int h = 0; h < Heads; ++h) best[h] = -INFINITY, where[h] = 0;  // if nothing is higher, pixel 0 wins
#pragma unroll 1
    for (int round = share; round < rounds; round += shares) {
      int pixel[kPixels];
      T scores[kPixels][Heads] = {};
#pragma unroll
      for (int i = 0; i < kPixels; ++i) pixel[i] = min((round * kPixels + i) * kWarpSize + lane(), pixels - 1);
      const Quad<T>* plane = arena + tile.placement.input;
#pragma unroll 2
      for (int first = 0; first < channels; first += kQuad, plane += tile.plane) {
        Quad<T> inputs[kPixels], weight[kQuad];
#pragma unroll
        for (int i = 0; i < kPixels; ++i) inputs[i] = plane[pixel[i]];
#pragma unroll
        for (int c = 0; c < kQuad; ++c) weight[c] = weights[first + c];
#pragma unroll
        for (int i = 0; i < kQuad * kPixels * Heads; ++i) {
          const int c = i / (kPixels * Heads), at = i / Heads % kPixels, h = i % Heads;
          if (c == 0 || first + c < channels) scores[at][h] = fma(inputs[at].v[c], weight[c].v[h], scores[at][h]);
        }
      }
#pragma unroll
      for (int i = 0; i < kPixels * Heads; ++i) {
        const int at = i / Heads, h = i % Heads;
        const bool higher = !(scores[at][h] <= best[h]) & (best[h] == best[h]);  // the first NaN stays
        best[h] = higher ? scores[at][h] : best[h];
        where[h] = higher ? pixel[at] : where[h];
      }
    }
    Key my_key = 0;
    int my_pixel = 0;
#pragma unroll
    for (int h = 0; h < Heads; ++h) {
      const Key top = warp_max(to_key(best[h]));
      const int first = ~warp_max(to_key(best[h]) == top ? ~unsigned(where[h]) : 0u);
      if (lane() == h) my_key = top, my_pixel = first;
    }
    if (lane() < min(Heads, p.problem.heads - first_head)) {
      const auto [row, col] = divmod(my_pixel, tile.valid_cols);
      p.argmax.update(job.first_result + first_head + lane(), my_key, job.view, tile.valid.rows.begin + row,
                      tile.valid.cols.begin + col);
    }
  }
}

template <class Engine>
__global__ void __launch_bounds__(kMaxThreads * sizeof(float) / sizeof(typename Engine::Scalar), 1)
    forward_kernel(const __grid_constant__ ForwardParams p) {
  using T = typename Engine::Scalar;
  const Problem& problem = p.problem;
  Quad<T>* arena = shared_memory<Quad<T>>();

  // 1. Decode the job, overlapping the weight packing that precedes this kernel.
  launch_dependent_grids();
  if (warp() == 0) init_arena<Engine>(problem, find_job(p), arena);
  wait_for_prior_grid();
  __syncthreads();

  // 2. Run the layers.
  const Quad<T>* weights = group_weights<T>(problem, job_in(arena).group);
  if constexpr (!Engine::kTensorCores) {
    copy_quads_async(weights, problem.packed_size, arena + problem.staged_weights);
    weights = arena + problem.staged_weights;
  }
  run_layers<Engine, false>(problem, [=](int) { return weights; }, arena);

  // 3. The readout and the argmax.
  if (problem.heads == 1) return readout_argmax<1>(p, weights, arena);
  readout_argmax<kQuad>(p, weights, arena);
}

}  // namespace

void forward(const Schedule& schedule, const Arguments& arguments, char* workspace, const Stream& stream) {
  const bool doubles = schedule.request.doubles, pdl = schedule.request.device.pdl;
  const AtomicArgmax argmax{schedule.argmax_format, reinterpret_cast<Word*>(workspace + schedule.workspace.argmax)};
  const auto kernel = doubles                 ? forward_kernel<FmaEngine<double>>
                      : schedule.tensor_cores ? forward_kernel<MmaEngine<true>>
                                              : forward_kernel<FmaEngine<float>>;
  ForwardParams p{pack_weights(schedule, arguments.inputs, workspace, stream), argmax, schedule.layers[0], 0};
  while (p.first_job < schedule.jobs) {
    const LaunchConfig config{schedule.jobs - p.first_job, schedule.threads, schedule.shared_bytes(), pdl};
    launch(kernel, "the forward pass", config, stream, p);
    p.first_job += config.clamped_blocks();
  }
  read_argmax(argmax.format, argmax.words, schedule.results(), arguments.values, arguments.indices, doubles, pdl,
              stream);
}

}  // namespace rotsym::cuda
