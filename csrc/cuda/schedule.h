// How one pass runs on one card: the engine, the cell and block sizes, and the workspace.
#pragma once

#include <optional>
#include <vector>

#include "cuda/layout.h"

namespace rotsym::cuda {

constexpr int kMaxThreads = 512;  // with 128 registers each; half as many in float64

// Where the backward pass keeps a job's tiles.
enum class Storage {
  shared,   // all of them in shared memory
  swapped,  // two at a time there, as in the forward pass, and the rest in global memory meanwhile
  global,
};

// Choices that tests and tuning take away from the planner.
struct Overrides {
  Size cell{0, 0};
  int threads = 0;
  std::optional<bool> tensor_cores, by_winner;
  std::optional<Storage> storage;
  bool wide_keys = false;
};

struct Request {
  Card card;
  int64_t batch;
  bool doubles;
  bool tf32;  // allowed
  Overrides overrides;
};

// Byte offsets of the parts of a workspace.
struct Workspace {
  int64_t views, stages, packed;
  int64_t keys;               // forward: the best score so far of each result
  int64_t partials, scratch;  // backward: each worker's parameter gradients, and each block's scratch
  int64_t size;
};

struct Schedule {
  Problem problem;  // without its pointers
  std::vector<Stage> stages;
  std::vector<View> views;
  Request request;
  bool tensor_cores;
  int threads;
  int arena_size;  // in quads
  double clocks;   // the estimate that chose this schedule
  int64_t jobs;    // forward: of all groups; backward: of each
  Workspace workspace;

  KeyFormat key_format;  // forward only

  // Backward only. A job is one winner, or else all the winners in one cell of one view.
  bool by_winner;
  Storage storage;
  int scratch_size;  // of each block in global memory, in quads: its swap space or its whole arena
  int workers;       // of each group
  int blocks;
  int partial_size;  // of each worker, in quads
  int winners;       // where the arena lists a job's winners
  int patch_area;    // the most canvas pixels that a job reads

  int quad_bytes() const { return request.doubles ? sizeof(Quad<double>) : sizeof(Quad<float>); }
  int shared_bytes() const { return storage == Storage::global ? 0 : arena_size * quad_bytes(); }
  int64_t results() const { return problem.first_result(request.batch, 0, 0); }
};

// On either route. Narrow networks stay in full precision: they would fill little of a matrix.
bool uses_tf32(const Plan& plan, const Request& request);

// Empty if the network does not fit in shared memory.
std::optional<Schedule> schedule_forward(const Plan& plan, const Request& request);
Schedule schedule_backward(const Plan& plan, const Request& request);

// The multiplications of a forward pass: with the overlap of cells, but without idle lanes.
double count_products(const Schedule& schedule);

// An estimate for the forward pass through cuDNN, to set beside `Schedule::clocks`.
double cudnn_clocks(const Plan& plan, const Request& request);

}  // namespace rotsym::cuda
