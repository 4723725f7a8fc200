// The `cuda` submodule. Its classes are local to the module, so the emulator's build can be loaded beside it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstring>
#include <functional>
#include <tuple>

#include "cuda/kernels.h"
#include "cuda/planner/cost.h"

namespace py = pybind11;

namespace rotsym {
namespace {

using namespace cuda;
using Addresses = std::vector<uintptr_t>;
using Pair = std::pair<int, int>;
using DeviceAndStream = std::pair<int, uintptr_t>;
using GradAddresses = std::tuple<uintptr_t, uintptr_t, int>;  // the fields of a SourceGrad
using Padding = std::array<int, 4>;                           // left, right, top, bottom

template <class T = void>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

Span span(Pair ends) { return {ends.first, ends.second}; }
SourceGrad source_grad(GradAddresses at) {
  return {pointer(std::get<0>(at)), pointer<int64_t>(std::get<1>(at)), std::get<2>(at)};
}
Stream as_stream(DeviceAndStream where) { return {where.first, where.second}; }

// For a band of scored rows of the last map: the box of the canvas that it reads, and each layer's zero padding.
std::pair<Box, std::vector<Padding>> band(const Plan& plan, Pair rows) {
  Box valid{span(rows), plan.scored_cols()};
  std::vector<Padding> paddings(plan.depth());
  for (int l = plan.depth() - 1; l >= 0; --l) {
    const Box padded = plan.layers[l].input_box(valid);
    valid = padded.clipped(plan.maps[l]);
    paddings[l] = {valid.cols.begin - padded.cols.begin, padded.cols.end - valid.cols.end,
                   valid.rows.begin - padded.rows.begin, padded.rows.end - valid.rows.end};
  }
  return {valid, paddings};
}

void bind_schedules(py::module_& module) {
  py::class_<DeviceInfo>(module, "DeviceInfo", py::module_local())
      .def(py::init<int, int, bool, bool>(), py::arg("multiprocessors"), py::arg("shared_bytes"),
           py::arg("tensor_cores"), py::arg("pdl") = false)
      .def_readonly("tensor_cores", &DeviceInfo::tensor_cores);
  module.def("query_device", &query_device);

  py::enum_<Storage>(module, "Storage", py::module_local())
      .value("SHARED", Storage::shared)
      .value("SWAPPED", Storage::swapped)
      .value("GLOBAL", Storage::global);
  py::class_<Overrides>(module, "Overrides", py::module_local())
      .def(py::init([](Pair tile_shape, int threads, std::optional<bool> tensor_cores, std::optional<bool> by_winner,
                       std::optional<Storage> storage, bool wide_argmax) {
             return Overrides{
                 {tile_shape.first, tile_shape.second}, threads, tensor_cores, by_winner, storage, wide_argmax};
           }),
           py::arg("tile_shape") = Pair{0, 0}, py::arg("threads") = 0, py::arg("tensor_cores") = py::none(),
           py::arg("by_winner") = py::none(), py::arg("storage") = py::none(), py::arg("wide_argmax") = false);
  py::class_<Request>(module, "Request", py::module_local())
      .def(py::init<DeviceInfo, int64_t, bool, bool, Overrides>());

  py::class_<Schedule>(module, "Schedule", py::module_local())
      .def_readonly("cycles", &Schedule::cycles)
      .def_readonly("threads", &Schedule::threads)
      .def_readonly("tensor_cores", &Schedule::tensor_cores)
      .def_readonly("by_winner", &Schedule::by_winner)
      .def_readonly("storage", &Schedule::storage)
      .def_property_readonly(
          "tile_shape", [](const Schedule& s) { return Pair{s.problem.tile_shape.rows, s.problem.tile_shape.cols}; })
      .def_property_readonly("shared_bytes", &Schedule::shared_bytes)
      .def_property_readonly("workspace_bytes", [](const Schedule& s) { return s.workspace.size; })
      .def_property_readonly(
          "image_samples",
          [](const Schedule& s) { return s.jobs * s.problem.groups * s.problem.canvas.channels * s.canvas_tile_area; })
      .def("multiplications", &count_multiplications);
  module.def("schedule_forward", &schedule_forward);
  module.def("schedule_backward", &schedule_backward);
  module.def("uses_tf32", &uses_tf32);
  module.def("cudnn_cycles", [](const Plan& plan, const Request& request) { return cudnn_cycles(plan, request); });
}

// Calls that the cost model can estimate again and again, without planning them anew.
struct CostSamples {
  std::vector<std::function<double(const Coefficients&)>> estimates;
};

// For benchmarks/op/fit_gpu_cost.py: the estimates under other coefficients, given in the order of their declaration.
void bind_cost_model(py::module_& module) {
  using Values = std::array<double, sizeof(Coefficients) / sizeof(double)>;
  static_assert(sizeof(Values) == sizeof(Coefficients));
  static const auto coefficients = [](const Values& values) {
    Coefficients c;
    std::memcpy(static_cast<void*>(&c), &values, sizeof c);
    return c;
  };
  const Coefficients defaults;
  Values values;
  std::memcpy(&values, &defaults, sizeof values);
  module.attr("COEFFICIENTS") = values;
  py::class_<CostSamples>(module, "CostSamples", py::module_local())
      .def(py::init())
      .def("add_schedule",
           [](CostSamples& all, const Schedule& schedule) {
             all.estimates.push_back([=](const Coefficients& c) { return estimate_cycles(schedule, c); });
           })
      .def("add_cudnn",
           [](CostSamples& all, const Plan& plan, const Request& request) {
             all.estimates.push_back([=](const Coefficients& c) { return cudnn_cycles(plan, request, c); });
           })
      .def("cycles", [](const CostSamples& all, const Values& values) {
        std::vector<double> cycles;
        for (const auto& estimate : all.estimates) cycles.push_back(estimate(coefficients(values)));
        return cycles;
      });
}

void bind_launches(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def(
      "forward",
      [](const Schedule& schedule, const Addresses& inputs, uintptr_t values, uintptr_t indices, uintptr_t workspace,
         DeviceAndStream where) {
        forward(schedule, {schedule.request.batch, Tensors(inputs), pointer(values), pointer<int64_t>(indices), {}},
                pointer<char>(workspace), as_stream(where));
      },
      without_gil);
  module.def(
      "backward",
      [](const Schedule& schedule, const Addresses& inputs, uintptr_t grad, uintptr_t indices, const Addresses& grads,
         GradAddresses image_grad, uintptr_t workspace, DeviceAndStream where) {
        backward(schedule,
                 {schedule.request.batch, Tensors(inputs), pointer(grad), pointer<int64_t>(indices), Tensors(grads)},
                 source_grad(image_grad), pointer<char>(workspace), as_stream(where));
      },
      without_gil);
}

void bind_sampling(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<Box>(module, "Box", py::module_local())
      .def(py::init([](int rows, int cols) { return Box{{0, rows}, {0, cols}}; }))
      .def_property_readonly("shape", [](const Box& box) { return Pair{box.rows.size(), box.cols.size()}; });
  module.attr("VIEW_BYTES") = sizeof(View);
  module.def(
      "rotate",
      [](const Canvas& canvas, const std::vector<View>& all, Pair views, const Box& box, int64_t batch, bool doubles,
         bool nhwc, uintptr_t images, uintptr_t rotated, uintptr_t room, DeviceAndStream where) {
        const RotateMode mode = nhwc ? RotateMode::to_nhwc : RotateMode::to_nchw;
        rotate({mode, canvas, span(views), box, batch, pointer(images), pointer(rotated), {}}, all, doubles,
               pointer(room), as_stream(where));
      },
      without_gil);
  module.def(
      "rotate_backward",
      [](const Canvas& canvas, const std::vector<View>& all, Pair views, const Box& box, int64_t batch, bool doubles,
         uintptr_t grad, GradAddresses image_grad, DeviceAndStream where) {
        rotate({RotateMode::adjoint, canvas, span(views), box, batch, nullptr, pointer(grad), source_grad(image_grad)},
               all, doubles, nullptr, as_stream(where));
      },
      without_gil);
  module.def(
      "unrotate",
      [](const Canvas& canvas, std::vector<View> views, int angles, int first, int count, Reduce reduce, int64_t batch,
         bool doubles, uintptr_t maps, uintptr_t results, uintptr_t winners, uintptr_t room, GradAddresses maps_grad,
         DeviceAndStream where) {
        const Span chunk{first, first + count};
        unrotate({canvas, std::move(views), angles, chunk, reduce, batch, pointer(maps), pointer(results),
                  pointer<int32_t>(winners)},
                 source_grad(maps_grad), doubles, pointer(room), as_stream(where));
      },
      without_gil);
}

void bind_cudnn_route(py::module_& module) {
  module.def("round_to_quads", &round_to_quads);
  module.def("last_map", [](const Plan& plan) { return Pair{plan.maps.back().rows, plan.maps.back().cols}; });
  module.def("band", &band);
  module.def("pad_filters", [](const Plan& plan, bool doubles, const Addresses& inputs, const Addresses& padded,
                               DeviceAndStream where) {
    pad_filters(plan, Tensors(inputs), Tensors(padded), doubles, as_stream(where));
  });
  module.def("apply_epilogue", [](const Plan& plan, bool doubles, int l, int64_t pixels, uintptr_t maps, uintptr_t bias,
                                  DeviceAndStream where) {
    const Layer& layer = plan.layers.at(l);
    apply_epilogue({pixels, plan.groups * round_to_quads(layer.outputs), pointer(maps), pointer(bias), layer}, doubles,
                   as_stream(where));
  });
  module.def("argmax_words", [](const Plan& plan, bool doubles) { return ArgmaxFormat::of(plan, doubles).words; });
  module.def("update_argmax", [](const Plan& plan, bool doubles, std::pair<int64_t, int64_t> images, Pair views,
                                 Pair groups, Pair rows, uintptr_t scores, uintptr_t argmax, DeviceAndStream where) {
    update_argmax({plan.results(),
                   images.first,
                   images.second - images.first,
                   span(views),
                   span(groups),
                   {span(rows), plan.scored_cols()},
                   pointer(scores)},
                  ArgmaxFormat::of(plan, doubles), pointer(argmax), doubles, as_stream(where));
  });
  module.def("read_argmax", [](const Plan& plan, bool doubles, int64_t results, uintptr_t argmax, uintptr_t values,
                               uintptr_t indices, DeviceAndStream where) {
    read_argmax(ArgmaxFormat::of(plan, doubles), pointer(argmax), results, pointer(values), pointer<int64_t>(indices),
                doubles, false, as_stream(where));
  });
}

}  // namespace

void bind_cuda(py::module_& parent) {
  parent.attr("cuda_architectures") = ROTSYM_CUDA_ARCHITECTURES;
  py::module_ module = parent.def_submodule("cuda");
  bind_schedules(module);
  bind_cost_model(module);
  bind_launches(module);
  bind_sampling(module);
  bind_cudnn_route(module);
}

}  // namespace rotsym
