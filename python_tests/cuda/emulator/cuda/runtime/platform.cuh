// Stands in for csrc/cuda/runtime/platform.cuh and for CUDA itself, so that a C++ compiler can build the
// kernels. Each thread of a block is a fiber, which runs until a barrier or a warp operation.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#include "cuda/runtime/device.h"

#define __host__
#define __device__
#define __global__
#define ROTSYM_NOINLINE
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __syncthreads() emulator::barrier(__FILE__, __LINE__)

struct alignas(8) float2 {
  float x, y;
};
struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct alignas(16) Parcel {
  unsigned char bytes[32];
};

void run(const rotsym::cuda::LaunchConfig& config, const std::function<void()>& kernel);
void barrier(const char* file, int line);
const Parcel* exchange(const void* bytes, size_t size);  // waits for the warp; one parcel per lane
void* shared_memory();

template <class To, class From>
To reinterpret(const From& from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline int lane() { return threadIdx.x % rotsym::cuda::kWarpSize; }

}  // namespace emulator

using std::fma;
using std::max;
using std::min;

inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline unsigned __float_as_uint(float value) { return emulator::reinterpret<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return emulator::reinterpret<float>(bits); }
inline long long __double_as_longlong(double v) { return emulator::reinterpret<long long>(v); }
inline double __longlong_as_double(long long bits) { return emulator::reinterpret<double>(bits); }
inline float __fdividef(float a, float b) { return a / b; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline void __threadfence() {}

template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return emulator::reinterpret<T>(emulator::exchange(&value, sizeof value)[lane]);
}
template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int mask) {
  return __shfl_sync(lanes, value, emulator::lane() ^ mask);
}

template <class T>
T atomicExch(T* address, T value) {
  std::swap(*address, value);
  return value;
}
template <class T>
T atomicAdd(T* address, T value) {
  return atomicExch(address, *address + value);
}
template <class T>
T atomicMax(T* address, T value) {
  return atomicExch(address, std::max(*address, value));
}

namespace rotsym::cuda {

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const char*, const LaunchConfig& config, const Stream&,
            const Parameters&... arguments) {
  emulator::run(config, [&] { kernel(arguments...); });
}

template <class T>
T* shared_memory() {
  return static_cast<T*>(emulator::shared_memory());
}

void cp_async(const void* from, void* to);
void cp_async_wait_all();
inline void launch_dependent_grids() {}
inline void wait_for_prior_grid() {}
inline void atomic_add_pair(float* address, float first, float second) { address[0] += first, address[1] += second; }

template <class T>
T relu(T value) {
  return value < 0 ? 0 : value;
}

constexpr unsigned kTf32Bits = 0xffffe000u;

inline float round_to_tf32(float value) {
  if (std::isnan(value)) return value;
  return __uint_as_float((__float_as_uint(value) + 0x1000u) & kTf32Bits);
}

inline int shared_address() { return 1024; }
void ldmatrix_x4(float (&elements)[4], int row);
void mma_tf32(float (&sums)[4], const float (&a)[4], float2 b);

}  // namespace rotsym::cuda
