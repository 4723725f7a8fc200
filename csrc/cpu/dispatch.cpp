// Chooses at run time among the instruction sets that target.cpp and sampling.cpp were compiled for.
#include <atomic>
#include <stdexcept>

#include "cpu/kernels.h"

namespace rotsym {

#define ROTSYM_DECLARE_BUILD(name)                      \
  namespace name {                                      \
  extern const Kernels kKernels;                        \
  extern const SamplingKernels kSamplingKernels;        \
  constexpr Build kBuild{&kKernels, &kSamplingKernels}; \
  }
#define ROTSYM_DECLARE(target) ROTSYM_DECLARE_BUILD(target##_float) ROTSYM_DECLARE_BUILD(target##_double)

// One instruction set and one dtype.
struct Build {
  const Kernels* kernels;
  const SamplingKernels* sampling;
};

#ifdef ROTSYM_WITH_BASELINE
ROTSYM_DECLARE(baseline)
#endif
#ifdef ROTSYM_WITH_AVX2
ROTSYM_DECLARE(avx2)
#endif
#ifdef ROTSYM_WITH_AVX512
ROTSYM_DECLARE(avx512)
#endif

namespace {

struct Target {
  const char* name;
  Build floats, doubles;
};

const std::vector<Target>& targets() {
  static const std::vector<Target> runnable = [] {
    std::vector<Target> found;
#ifdef ROTSYM_WITH_AVX512
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
      found.push_back({"avx512", avx512_float::kBuild, avx512_double::kBuild});
#endif
#ifdef ROTSYM_WITH_AVX2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
      found.push_back({"avx2", avx2_float::kBuild, avx2_double::kBuild});
#endif
#ifdef __aarch64__
    found.push_back({"neon", baseline_float::kBuild, baseline_double::kBuild});
#elif defined(ROTSYM_WITH_BASELINE)
    found.push_back({"baseline", baseline_float::kBuild, baseline_double::kBuild});
#endif
    if (found.empty())
      throw std::runtime_error("rotsym_ext was built for another CPU; `make kernels` builds it for every CPU");
    return found;
  }();
  return runnable;
}

std::atomic<size_t> chosen{0};

const Build& chosen_build(bool doubles) {
  const Target& target = targets()[chosen];
  return doubles ? target.doubles : target.floats;
}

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

const Kernels& cpu_kernels(bool doubles) { return *chosen_build(doubles).kernels; }

const SamplingKernels& cpu_sampling_kernels(bool doubles) { return *chosen_build(doubles).sampling; }

}  // namespace rotsym
