// The CPU kernels' entry points, and the choice among their instruction sets.
#pragma once

#include <string>
#include <vector>

#include "core/plan.h"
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
  int64_t multiplications;       // of weights
  std::vector<int64_t> inexact;  // the rows that need direct convolution, as recompute.h takes them
};

// For one instruction set and one dtype.
struct Kernels {
  int64_t (*forward)(const Plan&, const Arguments&,
                     const Threads&);  // returns the multiplications of weights that it did
  void (*backward)(const Plan&, const Arguments&, const Threads&);
  void (*rotate)(const Rotation&, const Threads&);
  void (*rotate_backward)(const Rotation&, const Threads&);
};

// The instruction sets that this CPU can run, best first.
std::vector<std::string> cpu_targets();
std::string cpu_target();
void set_cpu_target(const std::string& name);
const Kernels& cpu_kernels(bool doubles);

}  // namespace rotsym
