// The backward kernels that may spill registers: those with generic pointers or float64.
#include "cuda/fused/backward.cuh"

namespace rotsym::cuda {

void launch_general_backward(const Schedule& schedule, const LaunchConfig& config, const Stream& stream,
                             const BackwardParams& p) {
  const auto kernel = schedule.request.doubles ? backward_kernel<FmaEngine<double>, ArgmaxGradient, false>
                      : schedule.tensor_cores  ? backward_kernel<MmaEngine<false>, ArgmaxGradient, false>
                                               : backward_kernel<FmaEngine<float>, ArgmaxGradient, false>;
  launch(kernel, "the backward pass", config, stream, p);
}

}  // namespace rotsym::cuda
