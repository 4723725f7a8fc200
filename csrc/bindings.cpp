// The Python module. It knows addresses and plans, not tensors, so it does not link libtorch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "core/plan.h"
#include "cpu/kernels.h"
#include "cpu/overrides.h"

namespace py = pybind11;

namespace rotsym {

void bind_cuda(py::module_& module);

namespace {

using Addresses = std::vector<uintptr_t>;

// Runs one dtype's kernels on torch's threads.
struct CpuRunner {
  Threads threads;
  const Kernels& kernels;

  CpuRunner(uintptr_t parallel_for, int count, bool doubles)
      : threads{reinterpret_cast<Threads::ParallelFor>(parallel_for), count}, kernels(cpu_kernels(doubles)) {}

  static void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

  int64_t forward(const Plan& plan, int64_t batch, const Addresses& inputs, uintptr_t values, uintptr_t indices) const {
    return kernels.forward(plan, {batch, Tensors(inputs), pointer(values), static_cast<int64_t*>(pointer(indices)), {}},
                           threads);
  }
  void backward(const Plan& plan, int64_t batch, const Addresses& inputs, uintptr_t grad, uintptr_t indices,
                const Addresses& grads) const {
    kernels.backward(plan,
                     {batch, Tensors(inputs), pointer(grad), static_cast<int64_t*>(pointer(indices)), Tensors(grads)},
                     threads);
  }
  void rotate(Canvas canvas, std::vector<View> views, int64_t batch, uintptr_t images, uintptr_t turned) const {
    kernels.rotate({canvas, std::move(views), batch, pointer(images), pointer(turned)}, threads);
  }
  void rotate_backward(Canvas canvas, std::vector<View> views, int64_t batch, uintptr_t grad, uintptr_t images) const {
    kernels.rotate_backward({canvas, std::move(views), batch, pointer(images), pointer(grad)}, threads);
  }
};

void bind_plan(py::module_& module) {
  py::class_<View>(module, "View")
      .def(py::init(
          [](int64_t row, int64_t row_per_row, int64_t row_per_col, int64_t col, int64_t col_per_row,
             int64_t col_per_col) { return View{{row, row_per_row, row_per_col}, {col, col_per_row, col_per_col}}; }));
  py::class_<Canvas>(module, "Canvas")
      .def(py::init([](int channels, int height, int width, int rows, int cols, std::optional<double> fill) {
        return Canvas{channels, height, width, rows, cols, !fill, fill.value_or(0)};
      }));
  py::class_<Layer>(module, "Layer").def(py::init<int, int, int, int>());
  py::class_<Plan>(module, "Plan").def(py::init<Canvas, std::vector<View>, std::vector<Layer>, int, int, int, bool>());
}

void bind_cpu(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<CpuRunner>(module, "CpuRunner")
      .def(py::init<uintptr_t, int, bool>())
      .def("forward", &CpuRunner::forward, without_gil)
      .def("backward", &CpuRunner::backward, without_gil)
      .def("rotate", &CpuRunner::rotate, without_gil)
      .def("rotate_backward", &CpuRunner::rotate_backward, without_gil);
  module.def("cpu_targets", &cpu_targets);
  module.def("cpu_target", &cpu_target);
  module.def("set_cpu_target", &set_cpu_target);
  py::enum_<Layout>(module, "Layout")
      .value("cheapest", Layout::kCheapest)
      .value("many_lanes", Layout::kManyLanes)
      .value("one_lane", Layout::kOneLane);
  py::enum_<Windowing>(module, "Windowing")
      .value("cheapest", Windowing::kCheapest)
      .value("fields", Windowing::kFields)
      .value("dense_boxes", Windowing::kDenseBoxes)
      .value("sparse_boxes", Windowing::kSparseBoxes)
      .value("sparse_bands", Windowing::kSparseBands);
  module.def("override_cpu",
             [](Layout layout, Windowing windowing, bool winograd) { cpu_overrides = {layout, windowing, winograd}; });
}

}  // namespace
}  // namespace rotsym

PYBIND11_MODULE(_native, module) {
  module.attr("compiler") = ROTSYM_COMPILER;
  module.attr("cuda_architectures") = "";  // separated by spaces; bind_cuda sets them
  rotsym::bind_plan(module);
  rotsym::bind_cpu(module);
#ifdef ROTSYM_WITH_CUDA
  rotsym::bind_cuda(module);
#endif
}
