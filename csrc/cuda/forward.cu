// The forward pass. A block takes one cell of one view through one group's whole network, in shared memory, and
// offers each head's best score.
#include "cuda/fma_engine.cuh"
#include "cuda/kernels.h"
#include "cuda/keys.cuh"
#include "cuda/tensor_engine.cuh"

namespace rotsym::cuda {
namespace {

struct Forward {
  Problem problem;
  Keys keys;
  Stage first_stage;
  int64_t first_job;
};

__device__ Job find_job(const Forward& p) {
  const Problem& problem = p.problem;
  const int64_t job = p.first_job + blockIdx.x, network = job / problem.cell_count();
  const int64_t turned = network / problem.groups, image = turned / problem.view_count;
  const int group = network - turned * problem.groups, view = turned - image * problem.view_count;
  await_previous_grid();
  return {image, problem.first_result(image, view, group), view, group,
          scored_window(problem, p.first_stage, problem.views[view], job - network * problem.cell_count())};
}

// A warp scores `Heads` heads on its share of the last tile.
template <int Heads, class T>
__device__ void read_out(const Forward& p, const Quad<T>* packed, Quad<T>* arena) {
  const Job& job = job_in(arena);
  const Tile& tile = tiles_in(arena)[p.problem.depth];
  using Rank = decltype(rank(T{}));
  constexpr int kPixels = 4;  // of a lane, which share each load of weights
  const int head_quads = quads(p.problem.heads), pixels = tile.live.area(), channels = tile.layer.inputs;
  const int rounds = blocks_of(pixels, kPixels * kWarp);
  const int shares = max(1, min(divide(warps(), small_divider(head_quads)).quotient, rounds));
#pragma unroll 1
  for (int item = warp(); item < head_quads * shares; item += warps()) {
    const auto [head_quad, share] = divide(item, small_divider(shares));
    const int first_head = head_quad * kQuad;
    const Quad<T>* weights = packed + tile.places.weights + head_quad * direct_stride(tile.layer);
    T best[Heads];
    int where[Heads];
#pragma unroll
    for (int h = 0; h < Heads; ++h) best[h] = -INFINITY, where[h] = 0;  // if nothing is higher, pixel 0 wins
#pragma unroll 1
    for (int round = share; round < rounds; round += shares) {
      int pixel[kPixels];
      T scores[kPixels][Heads] = {};
#pragma unroll
      for (int i = 0; i < kPixels; ++i) pixel[i] = min((round * kPixels + i) * kWarp + lane(), pixels - 1);
      const Quad<T>* plane = arena + tile.places.input;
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
    Rank my_best = 0;
    int my_pixel = 0;
#pragma unroll
    for (int h = 0; h < Heads; ++h) {
      const Rank top = warp_max(rank(best[h]));
      const int first = ~warp_max(rank(best[h]) == top ? ~unsigned(where[h]) : 0u);
      if (lane() == h) my_best = top, my_pixel = first;
    }
    if (lane() < min(Heads, p.problem.heads - first_head)) {
      const auto [row, col] = divide(my_pixel, tile.live_cols);
      p.keys.offer(job.first_result + first_head + lane(), my_best, job.view, tile.live.rows.begin + row,
                   tile.live.cols.begin + col);
    }
  }
}

template <class Engine>
__global__ void __launch_bounds__(kMaxThreads * sizeof(float) / sizeof(typename Engine::Scalar), 1)
    forward_kernel(const __grid_constant__ Forward p) {
  using T = typename Engine::Scalar;
  const Problem& problem = p.problem;
  Quad<T>* arena = shared_memory<Quad<T>>();

  // 1. Find the job.
  release_next_grid();
  if (warp() == 0) lay_out_arena<Engine>(problem, find_job(p), arena);
  await_previous_grid();
  __syncthreads();

  // 2. Run the layers.
  const Quad<T>* weights = group_weights<T>(problem, job_in(arena).group);
  if constexpr (!Engine::kTensorCores) {
    start_copying(weights, problem.packed_size, arena + problem.staged_weights);
    weights = arena + problem.staged_weights;
  }
  run_network<Engine, false>(problem, [=](int) { return weights; }, arena);

  // 3. Score.
  if (problem.heads == 1) return read_out<1>(p, weights, arena);
  read_out<kQuad>(p, weights, arena);
}

}  // namespace

void forward(const Schedule& schedule, const Arguments& arguments, char* workspace, const Queue& queue) {
  const bool doubles = schedule.request.doubles, early = schedule.request.card.early_starts;
  const Keys keys{schedule.key_format, reinterpret_cast<Word*>(workspace + schedule.workspace.keys)};
  const auto kernel = doubles                 ? forward_kernel<FmaEngine<double>>
                      : schedule.tensor_cores ? forward_kernel<TensorEngine<true>>
                                              : forward_kernel<FmaEngine<float>>;
  Forward p{prepare(schedule, arguments.inputs, workspace, queue), keys, schedule.stages[0], 0};
  while (p.first_job < schedule.jobs) {
    const Grid grid{schedule.jobs - p.first_job, schedule.threads, schedule.shared_bytes(), early};
    launch(kernel, "the forward pass", grid, queue, p);
    p.first_job += grid.clamped_blocks();
  }
  read_maxima(keys.format, keys.words, schedule.results(), arguments.values, arguments.indices, doubles, early, queue);
}

}  // namespace rotsym::cuda
