# Adds the CUDA kernels to `_native` where nvcc can build them.
#   ROTSYM_FORBID_SPILLS=1  in the environment: fail if ptxas reports that a tuned kernel spills registers

include("${CMAKE_CURRENT_LIST_DIR}/toolchain.cmake")
if(NOT cuda_codes)
  return()
endif()

set(CMAKE_CUDA_COMPILER "${nvcc}")
set(CMAKE_CUDA_ARCHITECTURES OFF)  # an older CMake refuses some that nvcc knows
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

set(tuned csrc/cuda/fused/forward.cu csrc/cuda/fused/backward.cu)
add_library(cuda_kernels STATIC ${tuned} csrc/cuda/fused/backward_general.cu csrc/cuda/fused/pack_weights.cu
                                csrc/cuda/sampling/rotate.cu csrc/cuda/sampling/unrotate.cu
                                csrc/cuda/output/atomic_argmax.cu
                                csrc/cuda/cudnn/pad_filters.cu csrc/cuda/cudnn/epilogue.cu csrc/cuda/runtime/device.cu)
target_compile_options(cuda_kernels PRIVATE ${gencode} --threads=0 -Xfatbin=-compress-all)
if("$ENV{ROTSYM_FORBID_SPILLS}")
  set_source_files_properties(${tuned} PROPERTIES COMPILE_OPTIONS "-Xptxas=--warn-on-spills,--warning-as-error")
endif()
set_target_properties(cuda_kernels PROPERTIES CUDA_RUNTIME_LIBRARY Static)

target_sources(_native PRIVATE csrc/cuda/bindings.cpp csrc/cuda/planner/schedule.cpp csrc/cuda/planner/cost.cpp)
set_source_files_properties(csrc/cuda/planner/schedule.cpp PROPERTIES COMPILE_OPTIONS -Wno-missing-field-initializers)
target_compile_definitions(_native PRIVATE ROTSYM_WITH_CUDA ROTSYM_CUDA_ARCHITECTURES="${cuda_code_names}")
target_link_libraries(_native PRIVATE cuda_kernels)
# The runtime's symbols stay private, so they cannot clash with torch's copy of another version.
target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")
