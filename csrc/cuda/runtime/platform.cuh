// The CUDA runtime calls and inline PTX that the kernels use.
// The emulator in python_tests/cuda replaces this one header, and compiles the kernels unchanged.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "cuda/runtime/device.h"

#define ROTSYM_NOINLINE __noinline__

namespace rotsym::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not inherit this error
  throw std::runtime_error(std::string("CUDA failed in ") + action + ": " + cudaGetErrorString(status));
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const char* name, const LaunchConfig& config, const Stream& stream,
            const Parameters&... arguments) {
  // This library links its own copy of the runtime, whose current device is not torch's.
  check(cudaSetDevice(stream.device), name);
  if (config.shared_bytes > kDefaultSharedBytes) {
    // Always the device's maximum: the attribute is shared with launches from other host threads.
    int most = 0;
    check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, stream.device), name);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), name);
  }
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t cuda_config{dim3(config.clamped_blocks()),
                                       dim3(config.threads),
                                       size_t(config.shared_bytes),
                                       reinterpret_cast<cudaStream_t>(stream.handle),
                                       &overlap,
                                       config.pdl ? 1u : 0u};
  check(cudaLaunchKernelEx(&cuda_config, kernel, arguments...), name);
}

// Programmatic dependent launch hides the gaps between short kernels. A grid launched with `pdl` may start once every
// block of the prior grid has called `launch_dependent_grids`. It must call `wait_for_prior_grid` before it touches
// global memory.
__device__ __forceinline__ void launch_dependent_grids() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
__device__ __forceinline__ void wait_for_prior_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Discards the old values, so it compiles to RED, which does not stall.
__device__ __forceinline__ void atomic_add_pair(float* address, float first, float second) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  atomicAdd(reinterpret_cast<float2*>(address), float2{first, second});
#else
  atomicAdd(address, first), atomicAdd(address + 1, second);
#endif
}

template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(16) unsigned char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
}

// The shared-space address of `shared_memory()`, as `ldmatrix_x4` takes it.
__device__ __forceinline__ int shared_address() { return __cvta_generic_to_shared(shared_memory<char>()); }

// An asynchronous copy of 16 bytes from global to shared memory. `cp_async_wait_all` completes a thread's own copies.
__device__ __forceinline__ void cp_async(const void* from, void* to) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(uint32_t(__cvta_generic_to_shared(to))),
               "l"(__cvta_generic_to_global(from))
               : "memory");
#else
  *static_cast<float4*>(to) = *static_cast<const float4*>(from);
#endif
}
__device__ __forceinline__ void cp_async_wait_all() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Unlike fmax(value, 0), these propagate NaN.
__device__ __forceinline__ double relu(double value) { return value < 0 ? 0 : value; }
__device__ __forceinline__ float relu(float value) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
  return value;
#else
  return value < 0 ? 0 : value;
#endif
}

// The rest needs sm_80; the planner never picks it for older code.

__device__ __forceinline__ float round_to_tf32(float value) {
  uint32_t bits = __float_as_uint(value);
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return __uint_as_float(bits);
}

// Loads four 8 x 4 float matrices. Lanes 8m to 8m + 7 each pass the shared-space address of one row of matrix m. Lane l
// receives element (l / 4, l % 4) of each matrix.
__device__ __forceinline__ void ldmatrix_x4(float (&elements)[4], int row) {
#if __CUDA_ARCH__ >= 800
  uint32_t bits[4];
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits[0]), "=r"(bits[1]), "=r"(bits[2]), "=r"(bits[3])
               : "r"(row));
  for (int i = 0; i < 4; ++i) elements[i] = __uint_as_float(bits[i]);
#else
  __trap();
#endif
}

// sums (16 x 8) += a (16 x 8) b (8 x 8), across a warp. With g = lane / 4 and t = lane % 4, a lane
// holds a at (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4); b at (t, g), (t + 4, g); and sums at
// (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
__device__ __forceinline__ void mma_tf32(float (&sums)[4], const float (&a)[4], float2 b) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])),
        "r"(__float_as_uint(b.x)), "r"(__float_as_uint(b.y)));
#else
  __trap();
#endif
}

}  // namespace rotsym::cuda
