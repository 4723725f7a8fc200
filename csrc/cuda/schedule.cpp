#include "cuda/schedule.h"

#include <climits>
#include <stdexcept>

#include "cuda/cost.h"

namespace rotsym::cuda {
namespace {

constexpr int kLongestCell = 256;
constexpr int kReservedSharedBytes = 1024;          // by the driver, for each block
constexpr int kStagedWeightBytes = 32 * 1024;       // backward reads larger networks from global memory
constexpr int64_t kWorkerBytes = int64_t{1} << 28;  // for all partial gradients and scratch together

int narrow(double quad_count) {
  if (quad_count > INT_MAX / 16) throw std::length_error("the network is too large for the CUDA kernels");
  return int(quad_count);
}

std::vector<Stage> make_stages(const Plan& plan) {
  constexpr int64_t kBeyondAnyCanvas = 1 << 20;
  const auto capped = [](int64_t value) { return int(std::min<int64_t>(value, +kBeyondAnyCanvas)); };
  std::vector<Stage> stages(plan.depth() + 1);
  Reach reach{1, 0, 0, plan.maps.back()};
  for (int l = plan.depth(); l >= 0; --l) {
    const Layer layer = l < plan.depth() ? plan.layers[l] : plan.readout();
    stages[l] = {layer, plan.maps[l], reach, {}};
    const int64_t stride = layer.stride;
    reach = {capped(reach.jump * stride),
             capped(reach.before * stride + layer.before()),
             capped(reach.after * stride + layer.kernel / 2),
             {std::min(layer.reads({0, reach.limit.rows}).end, plan.maps[l].rows),
              std::min(layer.reads({0, reach.limit.cols}).end, plan.maps[l].cols)}};
  }
  return stages;
}

// One way to cut an axis of the last map into cells.
struct Cut {
  int cell, cells;
  std::vector<int> outputs;  // the most that a cell needs of each stage
};

Cut make_cut(const std::vector<Stage>& stages, Span scored, int Size::* axis, int cell) {
  Cut cut{std::min(cell, scored.size()), blocks_of(scored.size(), cell), {}};
  for (const Stage& stage : stages) {
    const int limit = stage.reach.limit.*axis;
    int most = std::min(stage.reach.unclipped({0, cut.cell}).size(), limit);
    if (cut.cells <= 2) {  // each cell then meets a border, and may need less
      const auto needs = [&](Span span) { return stage.reach.unclipped(span).clipped({0, limit}).size(); };
      most = std::max(needs({scored.begin, scored.begin + cut.cell}), needs({scored.end - cut.cell, scored.end}));
    }
    cut.outputs.push_back(most);
  }
  return cut;
}

std::vector<Cut> candidate_cuts(const std::vector<Stage>& stages, Span scored, int Size::* axis, int forced) {
  if (forced) return {make_cut(stages, scored, axis, forced)};
  std::vector<Cut> cuts;
  for (int cell = 1; cell <= std::min(scored.size(), kLongestCell); ++cell) {
    const int cells = blocks_of(scored.size(), cell);
    const bool even = blocks_of(scored.size(), cells) == cell;
    if (even && (cells <= 16 || cell < 8 || cell % 4 == 0)) cuts.push_back(make_cut(stages, scored, axis, cell));
  }
  return cuts;
}

// Tries schedules one by one, for either pass.
class Planner {
 public:
  Planner(const Plan& plan, const Request& request, bool backward)
      : plan_(plan), request_(request), backward_(backward), stages_(make_stages(plan)) {
    trial_ = {};
    trial_.request = request;
    trial_.stages = stages_;
    trial_.problem = {Results::of(plan), plan.canvas, plan.depth(), {plan.scored_rows(), plan.scored_cols()}};
  }

  std::optional<Schedule> best() {
    const Overrides& forced = request_.overrides;
    const Window scored = trial_.problem.scored;
    const std::vector<Cut> row_cuts = candidate_cuts(stages_, scored.rows, &Size::rows, forced.cell.rows);
    const std::vector<Cut> col_cuts = candidate_cuts(stages_, scored.cols, &Size::cols, forced.cell.cols);
    const Cut one_row = make_cut(stages_, scored.rows, &Size::rows, 1);
    const Cut one_col = make_cut(stages_, scored.cols, &Size::cols, 1);
    for (const bool tensor_cores : {false, true}) {
      if (tensor_cores && !request_.card.tensor_cores) continue;  // even if forced: the kernel would trap
      if (tensor_cores != forced.tensor_cores.value_or(tensor_cores && uses_tf32(plan_, request_))) continue;
      for (int threads = forced.threads ? forced.threads : kWarp; threads <= most_threads(); threads *= 2) {
        trial_.tensor_cores = tensor_cores;
        trial_.threads = threads;
        place_parameters();
        if (backward_ && forced.by_winner.value_or(true)) try_backward(one_row, one_col, true);
        if (backward_ && forced.by_winner.value_or(plan_.heads == 1)) continue;
        for (const Cut& rows : row_cuts)
          for (const Cut& cols : col_cuts)
            if (!(backward_ ? try_backward(rows, cols, false) : try_forward(rows, cols))) break;
      }
    }
    if (best_) lay_out_workspace(*best_);
    return best_;
  }

 private:
  int most_threads() const { return request_.overrides.threads ? request_.overrides.threads : thread_slots(); }
  int thread_slots() const { return request_.doubles ? kMaxThreads / 2 : kMaxThreads; }
  int quads_for(double bytes) const { return narrow(std::ceil(bytes / trial_.quad_bytes())); }
  double shared_quads() const { return request_.card.shared_bytes / trial_.quad_bytes(); }

  int resident_blocks(double arena_quads) const {
    const double room = (request_.card.shared_bytes + kReservedSharedBytes) /
                        (arena_quads * trial_.quad_bytes() + kReservedSharedBytes);
    return int(std::min<double>(thread_slots() / trial_.threads, room));
  }

  void place_parameters() {
    double packed = 0, grads = 0;
    for (Stage& stage : trial_.stages) {
      const Layer& layer = stage.layer;
      narrow(double(quads(layer.inputs) + 2) * layer.kernel * layer.kernel * (layer.outputs + 8));
      const bool fragments = trial_.tensor_cores && &stage != &trial_.stages.back();
      Places& places = stage.places;
      places.weights = narrow(packed);
      places.transposed = narrow(packed += fragments ? fragments_size(layer) : direct_size(layer));
      if (fragments && backward_) packed += transposed_size(layer);
      places.copies = fragments ? std::max(1, trial_.threads / kWarp / gradient_items(layer)) : 1;
      places.grads = narrow(grads);
      grads += double(places.copies) * direct_size(layer);
    }
    trial_.problem.packed_size = narrow(packed);
    trial_.partial_size = narrow(grads);
  }

  // Sets the cells, and returns the end of the arena's constants, table of tiles and copy of the weights.
  double start_trial(const Cut& rows, const Cut& cols, bool stage_weights) {
    Problem& problem = trial_.problem;
    problem.cell = {rows.cell, cols.cell};
    problem.cells = {rows.cells, cols.cells};
    const int table_end = kTileTable + quads_for(double(stages_.size()) * sizeof(Tile));
    problem.staged_weights = stage_weights ? table_end : 0;
    return table_end + (stage_weights ? problem.packed_size : 0);
  }

  Size frame(int l, const Cut& rows, const Cut& cols) const {
    return {stages_[l].layer.reads({0, rows.outputs[l]}).size(), stages_[l].layer.reads({0, cols.outputs[l]}).size()};
  }
  double tile_size(int l, const Cut& rows, const Cut& cols) const {
    const Size size = frame(l, rows, cols);
    return double(plane_size(int64_t{size.rows} * size.cols)) * quads(stages_[l].layer.inputs);
  }

  // Also chooses the FMA engine's strips: fewer tall ones can share the work out more evenly.
  Cost strips_cost(Stage& stage, Size size) const {
    const auto cost = [&](int strips) { return fma_cost(stage.layer, size, strips, trial_.threads, request_.doubles); };
    const int most = backward_ ? 0 : blocks_of(size.rows, request_.doubles ? kTallStrip<double> : kTallStrip<float>);
    Cost best = cost(stage.places.tall_strips = most);
    for (int strips = most - 1; strips >= std::max(0, most - 3); --strips)
      if (const Cost other = cost(strips); other.busy + other.alone < best.busy + best.alone)
        best = other, stage.places.tall_strips = strips;
    return best;
  }

  Cost layers_cost(const Cut& rows, const Cut& cols) {
    Cost cost;
    for (int l = 0; l < plan_.depth(); ++l) {
      const Size size{rows.outputs[l], cols.outputs[l]};
      cost += trial_.tensor_cores ? tensor_cost(plan_.layers[l], size, trial_.threads, backward_)
                                  : strips_cost(trial_.stages[l], size);
    }
    return cost;
  }

  void keep_if_best() {
    if (!best_ || trial_.clocks < best_->clocks) best_ = trial_;
  }

  // Tiles take turns at the two ends of an arena's rest. Returns its end.
  double alternate_tiles(double start, const Cut& rows, const Cut& cols) {
    double end = 0;
    for (int l = 0; l < plan_.depth(); ++l)
      end = std::max(end, start + tile_size(l, rows, cols) + tile_size(l + 1, rows, cols));
    for (int l = 0; l <= plan_.depth() && end < INT_MAX; ++l)
      trial_.stages[l].places.input = int(l % 2 ? end - tile_size(l, rows, cols) : start);
    return end;
  }

  // The first `count` tiles lie one after another. Returns their end.
  double stack_tiles(int Places::* place, int count, double end, const Cut& rows, const Cut& cols) {
    for (int l = 0; l < count && end < INT_MAX; ++l) {
      trial_.stages[l].places.*place = int(end);
      end += tile_size(l, rows, cols);
    }
    return end;
  }

  bool suits_tensor_cores(double arena_size, const Cut& rows, const Cut& cols) const {
    for (int l = 0; l <= plan_.depth(); ++l)
      if (std::max(frame(l, rows, cols).rows, frame(l, rows, cols).cols) > kLongestTensorFrame) return false;
    return arena_size <= kMostTensorArena;
  }

  // Each `try` returns whether a wider cell might fit too.
  bool try_forward(const Cut& rows, const Cut& cols) {
    const double start = start_trial(rows, cols, !trial_.tensor_cores), end = alternate_tiles(start, rows, cols);
    if (end > shared_quads()) return false;
    trial_.arena_size = int(end);
    trial_.jobs = request_.batch * plan_.view_count() * plan_.groups * trial_.problem.cell_count();

    Cost cost = layers_cost(rows, cols);
    cost += gather_cost(plan_.layers[0], frame(0, rows, cols), trial_.threads);
    cost += readout_cost(plan_.readout(), {rows.cell, cols.cell}, trial_.threads);
    cost += staging_cost(start, trial_.threads);
    trial_.clocks = grid_clocks(cost, double(trial_.jobs), resident_blocks(end), request_.card.multiprocessors);
    keep_if_best();
    return true;
  }

  bool try_backward(const Cut& rows, const Cut& cols, bool by_winner) {
    bool fits = false;
    for (const Storage storage : {Storage::shared, Storage::swapped, Storage::global})
      if (storage == request_.overrides.storage.value_or(storage)) fits |= try_storage(rows, cols, by_winner, storage);
    return fits;
  }

  // Every tile is kept, and its gradient later takes its place.
  bool try_storage(const Cut& rows, const Cut& cols, bool by_winner, Storage storage) {
    const int depth = plan_.depth(), heads = by_winner ? 1 : plan_.heads;
    const bool swapped = storage == Storage::swapped, global = storage == Storage::global;
    const int64_t weight_bytes = int64_t{trial_.problem.packed_size} * trial_.quad_bytes();
    trial_.winners = int(start_trial(rows, cols, !trial_.tensor_cores && weight_bytes <= kStagedWeightBytes));
    const double start = trial_.winners + blocks_of(heads, sizeof(Quad<float>) / sizeof(Winner<float>));
    const double end =
        swapped ? alternate_tiles(start, rows, cols) : stack_tiles(&Places::input, depth + 1, start, rows, cols);
    if (end > (!global ? shared_quads() : by_winner ? INFINITY : kMostTensorArena)) return false;
    if (trial_.tensor_cores && !suits_tensor_cores(end, rows, cols)) return false;
    const double scratch = swapped ? stack_tiles(&Places::swapped, depth - 1, 0, rows, cols) : global ? end : 0;
    trial_.storage = storage;
    trial_.scratch_size = narrow(scratch);
    trial_.arena_size = narrow(end);
    trial_.by_winner = by_winner;
    trial_.patch_area = frame(0, rows, cols).rows * frame(0, rows, cols).cols;

    const int64_t winners = request_.batch * plan_.results_per_image() / plan_.groups;
    trial_.jobs = by_winner ? winners : request_.batch * plan_.view_count() * trial_.problem.cell_count();
    const int resident = resident_blocks(global ? 0 : end);
    const int64_t worker_bytes = (trial_.partial_size + int64_t(scratch)) * trial_.quad_bytes();
    const int64_t slots = std::clamp<int64_t>(kWorkerBytes / worker_bytes, 1, resident * request_.card.multiprocessors);
    trial_.workers = int(std::clamp<int64_t>(std::min(slots / plan_.groups, trial_.jobs), 1, slots));
    trial_.blocks = int(std::min(slots, int64_t{trial_.workers} * plan_.groups));

    Cost cost = with_gradients(layers_cost(rows, cols), trial_.tensor_cores, !global);
    if (swapped) cost += swap_cost(scratch, depth - 1);
    cost += gather_cost(plan_.layers[0], frame(0, rows, cols), trial_.threads);
    cost += sums_cost(trial_.partial_size, tile_size(plan_.depth(), rows, cols), heads, trial_.threads);
    const double jobs = double(trial_.jobs) * plan_.groups, busy_jobs = std::min(jobs, double(winners) * plan_.groups);
    trial_.clocks = grid_clocks(cost, busy_jobs, resident, std::min(trial_.blocks, request_.card.multiprocessors)) +
                    workers_clocks(jobs / trial_.blocks, trial_.workers, double(trial_.partial_size) * plan_.groups);
    keep_if_best();
    return true;
  }

  void lay_out_workspace(Schedule& schedule) const {
    schedule.views = plan_.views;
    schedule.key_format = KeyFormat::of(plan_, request_.doubles || request_.overrides.wide_keys);
    int64_t end = 0;
    const auto take = [&](int64_t bytes) { return std::exchange(end, end + ceil_div<int64_t>(bytes, 256) * 256); };
    const int64_t quad = schedule.quad_bytes();
    Workspace& parts = schedule.workspace;
    parts.views = take(plan_.views.size() * sizeof(View));
    parts.stages = take(stages_.size() * sizeof(Stage));
    parts.packed = take(quad * (int64_t{plan_.groups} * schedule.problem.packed_size + kFragmentSlack));
    parts.keys = take(backward_ ? 0 : schedule.results() * schedule.key_format.words * sizeof(uint64_t));
    parts.partials = take(backward_ ? quad * plan_.groups * schedule.workers * schedule.partial_size : 0);
    parts.scratch = take(quad * schedule.blocks * schedule.scratch_size);
    parts.size = end;
  }

  const Plan& plan_;
  const Request& request_;
  const bool backward_;
  const std::vector<Stage> stages_;
  Schedule trial_;
  std::optional<Schedule> best_;
};

}  // namespace

bool uses_tf32(const Plan& plan, const Request& request) {
  return request.tf32 && request.card.tensor_cores && !request.doubles &&
         std::any_of(plan.layers.begin(), plan.layers.end(), [](const Layer& l) { return l.outputs > kQuad; });
}

std::optional<Schedule> schedule_forward(const Plan& plan, const Request& request) {
  double weights = 0;
  for (const Layer& layer : plan.layers) weights += double(layer.weights());
  if (weights > INT_MAX / 16) return {};
  return Planner(plan, request, false).best();
}

Schedule schedule_backward(const Plan& plan, const Request& request) {
  std::optional<Schedule> schedule = Planner(plan, request, true).best();
  if (!schedule) throw std::invalid_argument("the overrides leave no schedule that fits");
  return *schedule;
}

double count_products(const Schedule& schedule) {
  const Problem& problem = schedule.problem;
  double products = 0;
  for (int view = 0; view < problem.view_count; ++view)
    for (int64_t cell = 0; cell < problem.cell_count(); ++cell) {
      const Window window = scored_window(problem, schedule.stages[0], schedule.views[view], cell);
      for (const Stage& stage : schedule.stages)
        products += double(stage.layer.weights()) * stage.reach.of(window).area();
    }
  return products * double(schedule.request.batch) * problem.groups;
}

double cudnn_clocks(const Plan& plan, const Request& request) {
  const bool tf32 = uses_tf32(plan, request);
  const double views = double(request.batch) * plan.view_count() * plan.groups / request.card.multiprocessors;
  double clocks = 0;
  for (int l = 0; l <= plan.depth(); ++l) {
    const Size size = plan.maps[std::min(l + 1, plan.depth())];
    Layer layer = l < plan.depth() ? plan.layers[l] : plan.readout();
    layer.inputs = round_to_quads(layer.inputs), layer.outputs = round_to_quads(layer.outputs);
    clocks +=
        cudnn_layer_clocks(layer, views * size.rows * size.cols, plan.groups, l == plan.depth(), tf32, request.doubles);
  }
  return std::max(clocks, cudnn_host_clocks(plan.depth()));
}

}  // namespace rotsym::cuda
