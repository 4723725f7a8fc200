// How one pass runs on one device: the engine, the tile and block sizes, and the workspace.
#pragma once

#include <optional>
#include <vector>

#include "cuda/layout/backward_params.h"

namespace rotsym::cuda {

// Choices that tests and benchmarks force on the planner.
struct Overrides {
  Size tile_shape{0, 0};
  int threads = 0;
  std::optional<bool> tensor_cores, by_winner;
  std::optional<Storage> storage;
  bool wide_argmax = false;
};

struct Request {
  DeviceInfo device;
  int64_t batch;
  bool doubles;
  bool tf32;  // allowed
  Overrides overrides;
};

// Byte offsets of the parts of a workspace.
struct Workspace {
  int64_t fills, views, layers, packed;
  int64_t argmax;             // forward: the state of the AtomicArgmax
  int64_t partials, scratch;  // backward: each worker's parameter gradients, and each block's scratch
  int64_t size;
};

constexpr int kNoTensor = -1;

struct Schedule {
  Problem problem;  // without its pointers
  std::vector<LayerInfo> layers;
  std::vector<int> tensor_of;  // per layer, its place among the weights and biases, or kNoTensor for a pooling
  std::vector<View> views;
  Request request;
  std::vector<Size> tile_outputs;  // per layer, the most outputs that one tile needs, halo included
  bool backward;
  bool tensor_cores;
  int threads;
  int resident_blocks;  // on one SM
  int arena_size;       // in quads
  double cycles;        // the cost model's estimate
  int64_t jobs;         // forward: of all groups; backward: of each
  Workspace workspace;

  ArgmaxFormat argmax_format;  // forward only

  // Backward only. A job is one winner (the argmax of one result), or else all winners in one output tile of one view.
  // A worker is a fixed list of jobs with one buffer of partial gradients; a block runs one or more workers.
  bool by_winner;
  Storage storage;
  int scratch_size;  // of each block in global memory, in quads: its swap space or its whole arena
  int workers;       // of each group
  int blocks;
  int partial_size;      // of each worker, in quads
  int winners;           // the arena offset of a job's list of winners
  int canvas_tile_area;  // the most canvas pixels that a job reads

  // Layer l's input tile at its largest: in pixels, and in quads.
  Size padded_size(int l) const {
    const Layer& layer = layers[l].layer;
    return {layer.input_span({0, tile_outputs[l].rows}).size(), layer.input_span({0, tile_outputs[l].cols}).size()};
  }
  double tile_size(int l) const {
    const Size size = padded_size(l);
    return double(plane_size(int64_t{size.rows} * size.cols)) * quads(layers[l].layer.inputs);
  }

  int tall_strip() const { return request.doubles ? kTallStrip<double> : kTallStrip<float>; }
  int quad_bytes() const { return request.doubles ? sizeof(Quad<double>) : sizeof(Quad<float>); }
  int shared_bytes() const { return storage == Storage::global ? 0 : arena_size * quad_bytes(); }
  int64_t results() const { return problem.first_result(request.batch, 0, 0); }
};

// Holds for the fused kernels and for cuDNN. Networks of at most 4 channels stay in float32: an MMA would be mostly
// padding.
bool uses_tf32(const Plan& plan, const Request& request);

// Empty if the network does not fit in shared memory.
std::optional<Schedule> schedule_forward(const Plan& plan, const Request& request);
Schedule schedule_backward(const Plan& plan, const Request& request);

// The multiplications of a forward pass, counting recomputed halos but not idle lanes.
double count_multiplications(const Schedule& schedule);

}  // namespace rotsym::cuda
