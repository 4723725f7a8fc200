// Chooses at run time among the instruction sets that target.cpp was compiled for.
#include <atomic>
#include <stdexcept>

#include "cpu/kernels.h"

namespace rotsym {

#define ROTSYM_DECLARE(target)     \
  namespace target##_float {       \
    extern const Kernels kKernels; \
  }                                \
  namespace target##_double {      \
    extern const Kernels kKernels; \
  }

ROTSYM_DECLARE(baseline)
ROTSYM_DECLARE(avx2)
ROTSYM_DECLARE(avx512)

namespace {

struct Target {
  const char* name;
  const Kernels *floats, *doubles;
};

const std::vector<Target>& targets() {
  static const std::vector<Target> runnable = [] {
    std::vector<Target> found;
#ifdef ROTSYM_WITH_AVX512
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
      found.push_back({"avx512", &avx512_float::kKernels, &avx512_double::kKernels});
#endif
#ifdef ROTSYM_WITH_AVX2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
      found.push_back({"avx2", &avx2_float::kKernels, &avx2_double::kKernels});
#endif
#ifdef __aarch64__
    found.push_back({"neon", &baseline_float::kKernels, &baseline_double::kKernels});
#elif defined(ROTSYM_WITH_BASELINE)
    found.push_back({"baseline", &baseline_float::kKernels, &baseline_double::kKernels});
#endif
    if (found.empty())
      throw std::runtime_error("rotsym_ext was built for another CPU; `make kernels` builds it for every CPU");
    return found;
  }();
  return runnable;
}

std::atomic<size_t> chosen{0};

}  // namespace

std::vector<std::string> cpu_targets() {
  std::vector<std::string> names;
  for (const Target& target : targets()) names.push_back(target.name);
  return names;
}

std::string cpu_target() { return targets()[chosen].name; }

void set_cpu_target(const std::string& name) {
  std::string known;
  for (size_t i = 0; i < targets().size(); ++i) {
    if (name == targets()[i].name) return chosen.store(i);
    known += (i ? ", " : "") + std::string(targets()[i].name);
  }
  throw std::invalid_argument("the CPU target must be one that this build holds and this machine runs (" + known +
                              "), got '" + name + "'");
}

const Kernels& cpu_kernels(bool doubles) {
  const Target& target = targets()[chosen];
  return doubles ? *target.doubles : *target.floats;
}

}  // namespace rotsym
