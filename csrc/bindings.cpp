// The Python module. It knows addresses and plans, not tensors, so it does not link libtorch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstring>
#include <memory>

#include "core/plan.h"
#include "cpu/kernels.h"
#include "cpu/planner/overrides.h"

namespace py = pybind11;

namespace rotsym {

void bind_cuda(py::module_& module);

namespace {

using Addresses = std::vector<uintptr_t>;
using Memory = std::pair<uintptr_t, int64_t>;  // an address and a size in bytes

unsigned long main_thread;  // Python's, the only one on which it handles signals

// Runs Python's signal handlers. What one raises stays with the thread until the kernels have unwound.
bool signal_raised() {
  const py::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

// Runs one dtype's kernels on torch's threads.
class CpuRunner {
 public:
  CpuRunner(uintptr_t parallel_for, int count, bool doubles)
      : threads_{reinterpret_cast<Threads::ParallelFor>(parallel_for), count},
        kernels_(cpu_kernels(doubles)),
        sampling_(cpu_sampling_kernels(doubles)) {}

  int64_t forward(const Plan& plan, int64_t batch, const Addresses& inputs, uintptr_t values, uintptr_t indices,
                  Memory activations) const {
    const Arguments arguments{batch,
                              Tensors(inputs),
                              pointer(values),
                              static_cast<int64_t*>(pointer(indices)),
                              {},
                              {pointer(activations.first), activations.second}};
    int64_t multiplications = 0;
    run([&](const Threads& threads) { multiplications = kernels_.forward(plan, arguments, threads); });
    return multiplications;
  }
  void backward(const Plan& plan, int64_t batch, const Addresses& inputs, uintptr_t grad, uintptr_t indices,
                const Addresses& grads, Memory activations) const {
    const Arguments arguments{batch,          Tensors(inputs),
                              pointer(grad),  static_cast<int64_t*>(pointer(indices)),
                              Tensors(grads), {pointer(activations.first), activations.second}};
    run([&](const Threads& threads) { kernels_.backward(plan, arguments, threads); });
  }
  int64_t activation_bytes(const Plan& plan, int64_t batch, int64_t budget) const {
    return kernels_.activation_bytes(plan, batch, budget);
  }
  void rotate(Canvas canvas, std::vector<View> views, int64_t batch, uintptr_t images, uintptr_t rotated) const {
    const Rotation job{canvas, std::move(views), batch, pointer(images), pointer(rotated)};
    run([&](const Threads& threads) { sampling_.rotate(job, threads); });
  }
  void rotate_backward(Canvas canvas, std::vector<View> views, int64_t batch, uintptr_t grad, uintptr_t images) const {
    const Rotation job{canvas, std::move(views), batch, pointer(images), pointer(grad)};
    run([&](const Threads& threads) { sampling_.rotate_backward(job, threads); });
  }
  void unrotate(Canvas canvas, std::vector<View> views, int angles, int first, int count, Reduce reduce, bool backward,
                int64_t batch, uintptr_t maps, uintptr_t results, uintptr_t winners) const {
    const Unrotation job{canvas,
                         std::move(views),
                         angles,
                         {first, first + count},
                         reduce,
                         batch,
                         pointer(maps),
                         pointer(results),
                         static_cast<int32_t*>(pointer(winners))};
    run([&](const Threads& threads) { (backward ? sampling_.unrotate_backward : sampling_.unrotate)(job, threads); });
  }

  CpuEstimate estimate_forward(const Plan& plan, int64_t batch) const {
    return kernels_.estimate(plan, {batch, {}, nullptr, nullptr, {}}, false);
  }
  CpuEstimate estimate_backward(const Plan& plan, int64_t batch, uintptr_t grad, uintptr_t indices) const {
    return kernels_.estimate(plan, {batch, {}, pointer(grad), static_cast<int64_t*>(pointer(indices)), {}}, true);
  }

 private:
  static void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

  // Calls kernel(threads) without the GIL.
  template <class Kernel>
  void run(Kernel kernel) const {
    const bool interruptible = PyThread_get_thread_ident() == main_thread;
    Interrupt interrupt(signal_raised);
    try {
      const py::gil_scoped_release without_gil;
      kernel(Threads{threads_.parallel_for, threads_.count, interruptible ? &interrupt : nullptr});
    } catch (...) {
      if (!interrupt.stopped()) throw;
    }
    if (interrupt.stopped()) throw py::error_already_set();
  }

  const Threads threads_;
  const Kernels& kernels_;
  const SamplingKernels& sampling_;
};

// `fills` holds one number, or one for each channel. The canvas owns them, so it must outlive its copies.
std::shared_ptr<Canvas> make_canvas(int channels, int height, int width, int rows, int cols, Boundary boundary,
                                    std::vector<double> fills, bool bilinear) {
  struct Owner {
    Canvas canvas;
    std::vector<double> fills;
  };
  const auto owner = std::make_shared<Owner>(Owner{{}, std::move(fills)});
  const double* const each = owner->fills.size() > 1 ? owner->fills.data() : nullptr;
  owner->canvas = {channels, height, width, rows, cols, boundary, bilinear, owner->fills.at(0), each};
  return {owner, &owner->canvas};
}

void bind_plan(py::module_& module) {
  module.attr("FRACTION_BITS") = kFractionBits;
  module.attr("MAX_KERNEL") = kMaxKernel;
  py::class_<View>(module, "View")
      .def(py::init(
          [](int64_t row, int64_t row_per_row, int64_t row_per_col, int64_t col, int64_t col_per_row,
             int64_t col_per_col) { return View{{row, row_per_row, row_per_col}, {col, col_per_row, col_per_col}}; }));
  py::enum_<Boundary>(module, "Boundary")
      .value("constant", Boundary::kConstant)
      .value("edge", Boundary::kEdge)
      .value("reflect", Boundary::kReflect);
  py::class_<Canvas, std::shared_ptr<Canvas>>(module, "Canvas").def(py::init(&make_canvas));
  py::enum_<Reduce>(module, "Reduce")
      .value("none", Reduce::kNone)
      .value("mean", Reduce::kMean)
      .value("max", Reduce::kMax);
  py::enum_<Pool>(module, "Pool").value("none", Pool::kNone).value("max", Pool::kMax).value("avg", Pool::kAverage);
  py::class_<Layer>(module, "Layer").def(py::init<int, int, int, int, double, Pool>());
  py::enum_<Output>(module, "Output").value("maximum", Output::kMaximum).value("maps", Output::kMaps);
  py::class_<Plan>(module, "Plan")
      .def(py::init<Canvas, std::vector<View>, std::vector<Layer>, int, int, int, bool, Output>(),
           py::keep_alive<1, 2>());
}

void bind_cpu(py::module_& module) {
  main_thread = py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  py::module_::import("os").attr("register_at_fork")(
      py::arg("after_in_child") = py::cpp_function([] { main_thread = PyThread_get_thread_ident(); }));
  py::class_<CpuRunner>(module, "CpuRunner")
      .def(py::init<uintptr_t, int, bool>())
      .def("forward", &CpuRunner::forward, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg() = Memory())
      .def("backward", &CpuRunner::backward)
      .def("activation_bytes", &CpuRunner::activation_bytes)
      .def("rotate", &CpuRunner::rotate)
      .def("rotate_backward", &CpuRunner::rotate_backward)
      .def("unrotate", &CpuRunner::unrotate);
  module.def("cpu_targets", &cpu_targets);
  module.def("cpu_target", &cpu_target);
  module.def("set_cpu_target", &set_cpu_target);
  py::enum_<Layout>(module, "Layout")
      .value("cheapest", Layout::kCheapest)
      .value("many_lanes", Layout::kManyLanes)
      .value("one_lane", Layout::kOneLane);
  py::enum_<BackwardTiles>(module, "BackwardTiles")
      .value("cheapest", BackwardTiles::kCheapest)
      .value("by_winner", BackwardTiles::kByWinner)
      .value("dense_boxes", BackwardTiles::kDenseBoxes)
      .value("sparse_boxes", BackwardTiles::kSparseBoxes)
      .value("sparse_bands", BackwardTiles::kSparseBands);
  py::enum_<Algorithm>(module, "Algorithm")
      .value("cheapest", Algorithm::kCheapest)
      .value("direct", Algorithm::kDirect)
      .value("winograd", Algorithm::kWinograd)
      .value("row_pairs", Algorithm::kRowPairs);
  py::enum_<Saves>(module, "Saves")
      .value("cheapest", Saves::kCheapest)
      .value("never", Saves::kNever)
      .value("always", Saves::kAlways);
  module.def(
      "override_cpu",
      [](Layout layout, BackwardTiles backward_tiles, Algorithm algorithm, Saves saves) {
        cpu_overrides = {layout, backward_tiles, algorithm, saves};
      },
      py::arg(), py::arg(), py::arg(), py::arg() = Saves::kCheapest);
}

// Passes that the cost model can estimate again and again, without planning them anew.
struct CpuCostSamples {
  std::vector<CpuEstimate> estimates;
};

// For benchmarks/op/fit_cpu_cost.py: the estimates under other coefficients, given in the order of their declaration.
void bind_cpu_cost_model(py::module_& module) {
  using Values = std::array<double, sizeof(CpuCoefficients) / sizeof(double)>;
  static_assert(sizeof(Values) == sizeof(CpuCoefficients));
  Values defaults;
  std::memcpy(&defaults, &kCpuCoefficients, sizeof defaults);
  module.attr("CPU_COEFFICIENTS") = defaults;
  py::class_<CpuCostSamples>(module, "CpuCostSamples")
      .def(py::init())
      .def("add_forward", [](CpuCostSamples& all, const CpuRunner& runner, const Plan& plan,
                             int64_t batch) { all.estimates.push_back(runner.estimate_forward(plan, batch)); })
      .def("add_backward",
           [](CpuCostSamples& all, const CpuRunner& runner, const Plan& plan, int64_t batch, uintptr_t grad,
              uintptr_t indices) { all.estimates.push_back(runner.estimate_backward(plan, batch, grad, indices)); })
      .def("costs", [](const CpuCostSamples& all, const Values& values) {
        CpuCoefficients coefficients;
        std::memcpy(static_cast<void*>(&coefficients), &values, sizeof coefficients);
        std::vector<double> costs;
        for (const CpuEstimate& estimate : all.estimates) costs.push_back(estimate(coefficients));
        return costs;
      });
}

}  // namespace
}  // namespace rotsym

PYBIND11_MODULE(_native, module) {
  module.attr("compiler") = ROTSYM_COMPILER;
  module.attr("cuda_architectures") = "";  // separated by spaces; bind_cuda sets them
  rotsym::bind_plan(module);
  rotsym::bind_cpu(module);
  rotsym::bind_cpu_cost_model(module);
#ifdef ROTSYM_WITH_CUDA
  rotsym::bind_cuda(module);
#endif
}
