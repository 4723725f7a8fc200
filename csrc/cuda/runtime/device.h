// Device properties for the planner, and launch parameters. Plain C++, so that host code needs no CUDA headers.
#pragma once

#include <algorithm>
#include <cstdint>

namespace rotsym::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = 0xffffffffu;
constexpr int kDefaultSharedBytes = 48 * 1024;

struct DeviceInfo {
  int multiprocessors;
  int shared_bytes;   // the opt-in maximum per block
  bool tensor_cores;  // the device has TF32 MMA, and this build has code for it
  bool pdl;           // programmatic dependent launch works, also in a CUDA graph
};

// Throws if the build holds no code that the device can run.
DeviceInfo query_device(int device);

struct Stream {
  int device;
  uintptr_t handle;  // a cudaStream_t
};

// The grid is capped at 2^30 blocks. Kernels cover the rest with a grid-stride loop or a further launch.
struct LaunchConfig {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  bool pdl = false;

  unsigned clamped_blocks() const { return unsigned(std::clamp<int64_t>(blocks, 1, 1 << 30)); }
};

// Division by a run-time constant as a multiplication. `inverse` is a little below 2^32 / divisor.
// divmod.cuh has its operations.
struct FastDivmod {
  unsigned divisor, inverse;
};

}  // namespace rotsym::cuda
