// Launches the backward pass, and instantiates its tuned kernels: float32, with the arena in shared memory.
#include "cuda/fused/backward.cuh"

namespace rotsym::cuda {

void backward(const Schedule& schedule, const Arguments& arguments, const SourceGrad& image_grad, char* workspace,
              const Stream& stream) {
  const Tensors& grads = arguments.grads;
  const auto frozen = [&](int l) {
    const int tensor = schedule.tensor_of[l];
    return tensor == kNoTensor || (!grads.weights[tensor] && !grads.biases[tensor]);
  };
  int lowest_layer = 0;
  while (lowest_layer < schedule.problem.depth && frozen(lowest_layer)) ++lowest_layer;
  const BackwardParams p{pack_weights(schedule, arguments.inputs, workspace, stream),
                         schedule.jobs,
                         schedule.by_winner,
                         schedule.workers,
                         schedule.partial_size,
                         schedule.winners,
                         schedule.scratch_size,
                         schedule.canvas_tile_area,
                         lowest_layer,
                         arguments.values,
                         arguments.indices,
                         workspace + schedule.workspace.partials,
                         schedule.storage,
                         workspace + schedule.workspace.scratch,
                         image_grad};
  const LaunchConfig config{schedule.blocks, schedule.threads, schedule.shared_bytes(), schedule.request.device.pdl};
  if (schedule.request.doubles || schedule.storage == Storage::global) {
    launch_general_backward(schedule, config, stream, p);
  } else {
    launch(schedule.tensor_cores ? backward_kernel<MmaEngine<true>, ArgmaxGradient, true>
                                 : backward_kernel<FmaEngine<float>, ArgmaxGradient, true>,
           "the backward pass", config, stream, p);
  }
  if (lowest_layer < schedule.problem.depth || grads.readout) unpack_grads(schedule, grads, workspace, stream);
}

}  // namespace rotsym::cuda
