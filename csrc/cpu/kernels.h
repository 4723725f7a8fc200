// The CPU kernels' entry points, and the choice among their instruction sets.
#pragma once

#include <string>
#include <vector>

#include "core/plan.h"
#include "core/unrotation.h"
#include "cpu/planner/coefficients.h"
#include "cpu/runtime/threads.h"

namespace rotsym {

struct Rotation {
  Canvas canvas;
  std::vector<View> views;
  int64_t batch;
  void* images;   // (batch, channels, image_rows, image_cols), or their gradient
  void* rotated;  // (batch, views, channels, rows, cols), or their gradient
};

struct ForwardReport {
  int64_t multiplications;       // by weights
  std::vector<int64_t> inexact;  // the rows of `values` that failed a Winograd guard, for recompute.h
};

// For one instruction set and one dtype.
struct Kernels {
  // Returns the number of multiplications by weights that it did.
  int64_t (*forward)(const Plan&, const Arguments&, const Threads&);
  void (*backward)(const Plan&, const Arguments&, const Threads&);
  // How much of `budget` bytes a batch should get as `Arguments::activations`. It is zero where recomputing is faster.
  int64_t (*activation_bytes)(const Plan&, int64_t batch, int64_t budget);
  // The cost model's estimate for a pass under `cpu_overrides`, in the many-lanes layout unless they force the other.
  // It reads only the batch size and, for the backward pass, the gradient and the indices.
  CpuEstimate (*estimate)(const Plan&, const Arguments&, bool backward);
};

// Likewise, for the ops that only sample.
struct SamplingKernels {
  void (*rotate)(const Rotation&, const Threads&);
  void (*rotate_backward)(const Rotation&, const Threads&);
  void (*unrotate)(const Unrotation&, const Threads&);
  void (*unrotate_backward)(const Unrotation&, const Threads&);
};

// The instruction sets that this CPU can run, best first.
std::vector<std::string> cpu_targets();
std::string cpu_target();
void set_cpu_target(const std::string& name);
const Kernels& cpu_kernels(bool doubles);
const SamplingKernels& cpu_sampling_kernels(bool doubles);

}  // namespace rotsym
