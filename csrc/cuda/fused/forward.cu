// The fused forward kernel. A block takes one output tile of one (image, view, group) through every layer in shared
// memory, recomputing the halo that it shares with its neighbours, and hands the last tile to an output.
#include "cuda/conv/fma_engine.cuh"
#include "cuda/conv/mma_engine.cuh"
#include "cuda/fused/layers.cuh"
#include "cuda/kernels.h"
#include "cuda/output/argmax_output.cuh"

namespace rotsym::cuda {
namespace {

template <class Output>
struct ForwardParams {
  Problem problem;
  Output output;
  LayerInfo first_layer;  // a copy of problem.layers[0], which saves a dependent load
  int64_t first_job;
};

template <class Output>
__device__ Job find_job(const ForwardParams<Output>& p) {
  const Problem& problem = p.problem;
  const int64_t job = p.first_job + blockIdx.x, image_view_group = job / problem.tile_count();
  const int64_t image_view = image_view_group / problem.groups, image = image_view / problem.view_count;
  const int group = image_view_group - image_view * problem.groups, view = image_view - image * problem.view_count;
  wait_for_prior_grid();
  return {image, problem.first_result(image, view, group), view, group,
          Output::needed(problem, p.first_layer, problem.views[view], job - image_view_group * problem.tile_count())};
}

template <class Engine, class Output>
__global__ void __launch_bounds__(kMaxThreads<typename Engine::Scalar>, 1)
    forward_kernel(const __grid_constant__ ForwardParams<Output> p) {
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

  // 3. The readout and the output.
  if (problem.heads == 1) return p.output.template consume<1>(problem, weights, arena);
  p.output.template consume<kQuad>(problem, weights, arena);
}

}  // namespace

void forward(const Schedule& schedule, const Arguments& arguments, char* workspace, const Stream& stream) {
  const bool doubles = schedule.request.doubles, pdl = schedule.request.device.pdl;
  const AtomicArgmax argmax{schedule.argmax_format, reinterpret_cast<Word*>(workspace + schedule.workspace.argmax)};
  const auto kernel = doubles                 ? forward_kernel<FmaEngine<double>, ArgmaxOutput>
                      : schedule.tensor_cores ? forward_kernel<MmaEngine<true>, ArgmaxOutput>
                                              : forward_kernel<FmaEngine<float>, ArgmaxOutput>;
  ForwardParams<ArgmaxOutput> p{
      pack_weights(schedule, arguments.inputs, workspace, stream), {argmax}, schedule.layers[0], 0};
  while (p.first_job < schedule.jobs) {
    const LaunchConfig config{schedule.jobs - p.first_job, schedule.threads, schedule.shared_bytes(), pdl};
    launch(kernel, "the forward pass", config, stream, p);
    p.first_job += config.clamped_blocks();
  }
  read_argmax(argmax.format, argmax.words, schedule.results(), arguments.values, arguments.indices, doubles, pdl,
              stream);
}

}  // namespace rotsym::cuda
