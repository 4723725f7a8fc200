#include "cuda/backward.cuh"

namespace rotsym::cuda {

void backward(const Schedule& schedule, const Arguments& arguments, const Terms& terms, char* workspace,
              const Queue& queue) {
  const Tensors& grads = arguments.grads;
  int lowest_layer = 0;
  while (lowest_layer < schedule.problem.depth && !grads.weights[lowest_layer] && !grads.biases[lowest_layer])
    ++lowest_layer;
  const Backward p{prepare(schedule, arguments.inputs, workspace, queue),
                   schedule.jobs,
                   schedule.by_winner,
                   schedule.workers,
                   schedule.partial_size,
                   schedule.winners,
                   schedule.scratch_size,
                   schedule.patch_area,
                   lowest_layer,
                   arguments.values,
                   arguments.indices,
                   workspace + schedule.workspace.partials,
                   schedule.storage,
                   workspace + schedule.workspace.scratch,
                   grads.images,
                   terms};
  const Grid grid{schedule.blocks, schedule.threads, schedule.shared_bytes(), schedule.request.card.early_starts};
  if (schedule.request.doubles || schedule.storage == Storage::global) {
    launch_general_backward(schedule, grid, queue, p);
  } else {
    launch(schedule.tensor_cores ? backward_kernel<TensorEngine<true>, true> : backward_kernel<FmaEngine<float>, true>,
           "the backward pass", grid, queue, p);
  }
  if (lowest_layer < schedule.problem.depth || grads.readout) collect_grads(schedule, grads, workspace, queue);
}

}  // namespace rotsym::cuda
