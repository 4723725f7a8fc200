// Queries a device, and checks that the build holds code for it.
#include "cuda/runtime/platform.cuh"

namespace rotsym::cuda {
namespace {

__global__ void probe_kernel() {}

}  // namespace

DeviceInfo query_device(int device) {
  DeviceInfo info{};
  cudaFuncAttributes code{};
  check(cudaSetDevice(device), "selecting the device");
  check(cudaFuncGetAttributes(&code, probe_kernel), "finding code for this GPU (see TORCH_CUDA_ARCH_LIST)");
  check(cudaDeviceGetAttribute(&info.multiprocessors, cudaDevAttrMultiProcessorCount, device), "reading the device");
  check(cudaDeviceGetAttribute(&info.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "reading the device");
  info.tensor_cores = code.ptxVersion >= 80;
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "reading the driver's version");
  info.pdl = code.ptxVersion >= 90 && std::min(driver, CUDART_VERSION) >= 12030;
  return info;
}

}  // namespace rotsym::cuda
