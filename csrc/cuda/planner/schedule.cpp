// The planner: it enumerates engines, block sizes and output tiles, and keeps the cheapest that fits the device.
#include "cuda/planner/schedule.h"

#include <climits>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "cuda/planner/cost.h"

namespace rotsym::cuda {
namespace {

constexpr int kMaxTileSide = 256;
constexpr int kReservedSharedBytes = 1024;          // by the driver, for each block
constexpr int kStagedWeightBytes = 32 * 1024;       // backward reads larger networks from global memory
constexpr int64_t kWorkerBytes = int64_t{1} << 28;  // for all partial gradients and scratch together

int checked_int(double quad_count) {
  if (quad_count > INT_MAX / 16) throw std::length_error("the network is too large for the CUDA kernels");
  return int(quad_count);
}

// A pooled layer becomes two: its convolution, and then the pooling.
void list_layers(const Plan& plan, Schedule& schedule) {
  const auto add = [&](const Layer& layer, Size input_size, const Halo& halo, int tensor) {
    schedule.layers.push_back({layer, input_size, halo, {}});
    schedule.tensor_of.push_back(tensor);
  };
  for (int l = 0; l <= plan.depth(); ++l) {
    Layer layer = plan.layer(l);
    const Halo halo = plan.halo(l);
    if (!layer.pools()) {
      add(layer, plan.maps[l], halo, l);
      continue;
    }
    const Layer pooling{layer.outputs, layer.outputs, 1, 1, 1, std::exchange(layer.pool, Pool::kNone)};
    const Halo windows{
        2 * halo.stride, 2 * halo.before, 2 * halo.after + 1, {2 * halo.limit.rows, 2 * halo.limit.cols}};
    add(layer, plan.maps[l], windows, l);
    add(pooling, windows.limit, halo, kNoTensor);
  }
}

// One way to tile one axis of the last map.
struct AxisTiling {
  int side, count;
  std::vector<int> outputs;  // per layer, the most outputs that one tile needs, halo included
};

AxisTiling make_tiling(const std::vector<LayerInfo>& layers, Span scored, int Size::* axis, int side) {
  AxisTiling tiling{std::min(side, scored.size()), div_up(scored.size(), side), {}};
  for (const LayerInfo& info : layers) {
    const int limit = info.halo.limit.*axis;
    int most = std::min(info.halo.unclipped({0, tiling.side}).size(), limit);
    if (tiling.count <= 2) {  // each tile then touches a border, which clips its halo
      const auto needs = [&](Span span) { return info.halo.unclipped(span).clipped({0, limit}).size(); };
      most = std::max(needs({scored.begin, scored.begin + tiling.side}), needs({scored.end - tiling.side, scored.end}));
    }
    tiling.outputs.push_back(most);
  }
  return tiling;
}

std::vector<AxisTiling> candidate_tilings(const std::vector<LayerInfo>& layers, Span scored, int Size::* axis,
                                          int forced) {
  if (forced) return {make_tiling(layers, scored, axis, forced)};
  std::vector<AxisTiling> tilings;
  for (int side = 1; side <= std::min(scored.size(), kMaxTileSide); ++side) {
    const int count = div_up(scored.size(), side);
    const bool even = div_up(scored.size(), count) == side;
    if (even && (count <= 16 || side < 8 || side % 4 == 0)) tilings.push_back(make_tiling(layers, scored, axis, side));
  }
  return tilings;
}

// Searches the schedules of one pass. `trial_` is the candidate in hand, and `best_` the cheapest so far.
class Planner {
 public:
  Planner(const Plan& plan, const Request& request, bool backward)
      : plan_(plan), request_(request), backward_(backward) {
    trial_ = {};
    trial_.request = request;
    list_layers(plan, trial_);
    layers_ = trial_.layers;
    trial_.tile_outputs.resize(layers_.size());
    trial_.backward = backward;
    trial_.problem = {plan.results(), plan.canvas, int(layers_.size()) - 1, plan.scored()};
  }

  std::optional<Schedule> best() {
    const Overrides& forced = request_.overrides;
    const Box scored = trial_.problem.scored;
    const std::vector<AxisTiling> row_tilings =
        candidate_tilings(layers_, scored.rows, &Size::rows, forced.tile_shape.rows);
    const std::vector<AxisTiling> col_tilings =
        candidate_tilings(layers_, scored.cols, &Size::cols, forced.tile_shape.cols);
    const AxisTiling one_row = make_tiling(layers_, scored.rows, &Size::rows, 1);
    const AxisTiling one_col = make_tiling(layers_, scored.cols, &Size::cols, 1);
    for (const bool tensor_cores : {false, true}) {
      if (tensor_cores && !request_.device.tensor_cores) continue;  // even if forced: the kernel would trap
      if (tensor_cores != forced.tensor_cores.value_or(tensor_cores && uses_tf32(plan_, request_))) continue;
      for (int threads = forced.threads ? forced.threads : kWarpSize; threads <= max_threads(); threads *= 2) {
        trial_.tensor_cores = tensor_cores;
        trial_.threads = threads;
        place_parameters();
        if (backward_ && forced.by_winner.value_or(true)) try_backward(one_row, one_col, true);
        if (backward_ && forced.by_winner.value_or(plan_.heads == 1)) continue;
        for (const AxisTiling& rows : row_tilings)
          for (const AxisTiling& cols : col_tilings)
            if (!(backward_ ? try_backward(rows, cols, false) : try_forward(rows, cols))) break;
      }
    }
    if (best_) lay_out_workspace(*best_);
    return best_;
  }

 private:
  int depth() const { return trial_.problem.depth; }
  int max_threads() const { return request_.overrides.threads ? request_.overrides.threads : thread_slots(); }
  int thread_slots() const { return request_.doubles ? kMaxThreads<double> : kMaxThreads<float>; }
  int quads_for(double bytes) const { return checked_int(std::ceil(bytes / trial_.quad_bytes())); }
  double shared_quads() const { return request_.device.shared_bytes / trial_.quad_bytes(); }

  int resident_blocks(double arena_quads) const {
    const double room = (request_.device.shared_bytes + kReservedSharedBytes) /
                        (arena_quads * trial_.quad_bytes() + kReservedSharedBytes);
    return int(std::min<double>(thread_slots() / trial_.threads, room));
  }

  void place_parameters() {
    double packed = 0, grads = 0;
    for (LayerInfo& info : trial_.layers) {
      const Layer& layer = info.layer;
      if (layer.pools()) {
        info.placement.weights = checked_int(packed);
        continue;
      }
      checked_int(double(quads(layer.inputs) + 2) * layer.kernel * layer.kernel * (layer.outputs + 8));
      const bool fragments = trial_.tensor_cores && &info != &trial_.layers.back();
      Placement& placement = info.placement;
      placement.weights = checked_int(packed);
      placement.dgrad_weights = checked_int(packed += fragments ? fprop_fragments_size(layer) : direct_size(layer));
      if (fragments && backward_) packed += dgrad_fragments_size(layer);
      placement.split_k = fragments ? std::max(1, trial_.threads / kWarpSize / wgrad_items(layer)) : 1;
      placement.grads = checked_int(grads);
      grads += double(placement.split_k) * direct_size(layer);
    }
    trial_.problem.packed_size = checked_int(packed);
    trial_.partial_size = checked_int(grads);
  }

  void set_tiling(const AxisTiling& rows, const AxisTiling& cols) {
    trial_.problem.tile_shape = {rows.side, cols.side};
    trial_.problem.tile_counts = {rows.count, cols.count};
    for (size_t l = 0; l < layers_.size(); ++l) trial_.tile_outputs[l] = {rows.outputs[l], cols.outputs[l]};
  }

  // Returns the end of the arena's header and any staged weights.
  double place_header(bool stage_weights) {
    const int table_end = kTileTable + quads_for(double(layers_.size()) * sizeof(Tile));
    trial_.problem.staged_weights = stage_weights ? table_end : 0;
    return table_end + (stage_weights ? trial_.problem.packed_size : 0);
  }

  void keep_if_best() {
    trial_.cycles = estimate_cycles(trial_);
    if (!best_ || trial_.cycles < best_->cycles) best_ = trial_;
  }

  // Ping-pong: consecutive layers' tiles lie at opposite ends of the arena. Returns the arena's end.
  double alternate_tiles(double start) {
    double end = 0;
    for (int l = 0; l < depth(); ++l) end = std::max(end, start + trial_.tile_size(l) + trial_.tile_size(l + 1));
    for (int l = 0; l <= depth() && end < INT_MAX; ++l)
      trial_.layers[l].placement.input = int(l % 2 ? end - trial_.tile_size(l) : start);
    return end;
  }

  // The first `count` tiles lie one after another. Returns their end.
  double stack_tiles(int Placement::* place, int count, double end) {
    for (int l = 0; l < count && end < INT_MAX; ++l) {
      trial_.layers[l].placement.*place = int(end);
      end += trial_.tile_size(l);
    }
    return end;
  }

  bool suits_mma(double arena_size) const {
    for (int l = 0; l <= depth(); ++l)
      if (std::max(trial_.padded_size(l).rows, trial_.padded_size(l).cols) > kMaxMmaTileSide) return false;
    return arena_size <= kMaxMmaArena;
  }

  // Each `try` returns whether the tile fits; if not, no wider tile will.
  bool try_forward(const AxisTiling& rows, const AxisTiling& cols) {
    set_tiling(rows, cols);
    const double start = place_header(!trial_.tensor_cores), end = alternate_tiles(start);
    if (end > shared_quads()) return false;
    trial_.arena_size = int(end);
    trial_.jobs = request_.batch * plan_.view_count() * plan_.groups * trial_.problem.tile_count();
    trial_.resident_blocks = resident_blocks(end);
    if (!trial_.tensor_cores)
      for (int l = 0; l < depth(); ++l) trial_.layers[l].placement.tall_strips = cheapest_tall_strips(trial_, l);
    keep_if_best();
    return true;
  }

  bool try_backward(const AxisTiling& rows, const AxisTiling& cols, bool by_winner) {
    set_tiling(rows, cols);
    bool fits = false;
    for (const Storage storage : {Storage::shared, Storage::swapped, Storage::global})
      if (storage == request_.overrides.storage.value_or(storage)) fits |= try_storage(by_winner, storage);
    return fits;
  }

  // The backward pass keeps every layer's tile, and later overwrites it with its gradient.
  bool try_storage(bool by_winner, Storage storage) {
    const int depth = this->depth(), heads = by_winner ? 1 : plan_.heads;
    const bool swapped = storage == Storage::swapped, global = storage == Storage::global;
    const int64_t weight_bytes = int64_t{trial_.problem.packed_size} * trial_.quad_bytes();
    trial_.winners = int(place_header(!trial_.tensor_cores && weight_bytes <= kStagedWeightBytes));
    const double start = trial_.winners + div_up(heads, sizeof(Quad<float>) / sizeof(Winner<float>));
    const double end = swapped ? alternate_tiles(start) : stack_tiles(&Placement::input, depth + 1, start);
    if (end > (!global ? shared_quads() : by_winner ? INFINITY : kMaxMmaArena)) return false;
    if (trial_.tensor_cores && !suits_mma(end)) return false;
    const double scratch = swapped ? stack_tiles(&Placement::swapped, depth - 1, 0) : global ? end : 0;
    trial_.storage = storage;
    trial_.scratch_size = checked_int(scratch);
    trial_.arena_size = checked_int(end);
    trial_.by_winner = by_winner;
    trial_.canvas_tile_area = trial_.padded_size(0).rows * trial_.padded_size(0).cols;

    const int64_t winners = request_.batch * plan_.results_per_image() / plan_.groups;
    trial_.jobs = by_winner ? winners : request_.batch * plan_.view_count() * trial_.problem.tile_count();
    const int resident = trial_.resident_blocks = resident_blocks(global ? 0 : end);
    const int64_t worker_bytes = (trial_.partial_size + int64_t(scratch)) * trial_.quad_bytes();
    const int64_t slots =
        std::clamp<int64_t>(kWorkerBytes / worker_bytes, 1, resident * request_.device.multiprocessors);
    trial_.workers = int(std::clamp<int64_t>(std::min(slots / plan_.groups, trial_.jobs), 1, slots));
    trial_.blocks = int(std::min(slots, int64_t{trial_.workers} * plan_.groups));
    keep_if_best();
    return true;
  }

  void lay_out_workspace(Schedule& schedule) const {
    schedule.views = plan_.views;
    schedule.argmax_format = ArgmaxFormat::of(plan_, request_.doubles || request_.overrides.wide_argmax);
    int64_t end = 0;
    const auto take = [&](int64_t bytes) { return std::exchange(end, end + ceil_div<int64_t>(bytes, 256) * 256); };
    const int64_t quad = schedule.quad_bytes();
    Workspace& parts = schedule.workspace;
    parts.fills = take(plan_.canvas.channel_fills ? plan_.canvas.channels * sizeof(double) : 0);
    parts.views = take(plan_.views.size() * sizeof(View));
    parts.layers = take(layers_.size() * sizeof(LayerInfo));
    parts.packed = take(quad * (int64_t{plan_.groups} * schedule.problem.packed_size + kFragmentSlack));
    parts.argmax = take(backward_ ? 0 : schedule.results() * schedule.argmax_format.words * sizeof(uint64_t));
    parts.partials = take(backward_ ? quad * plan_.groups * schedule.workers * schedule.partial_size : 0);
    parts.scratch = take(quad * schedule.blocks * schedule.scratch_size);
    parts.size = end;
  }

  const Plan& plan_;
  const Request& request_;
  const bool backward_;
  std::vector<LayerInfo> layers_;
  Schedule trial_;
  std::optional<Schedule> best_;
};

}  // namespace

bool uses_tf32(const Plan& plan, const Request& request) {
  return request.tf32 && request.device.tensor_cores && !request.doubles &&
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

double count_multiplications(const Schedule& schedule) {
  const Problem& problem = schedule.problem;
  const LayerInfo& first = schedule.layers[0];
  double products = 0;
  for (int view = 0; view < problem.view_count; ++view)
    for (int64_t tile = 0; tile < problem.tile_count(); ++tile) {
      const Box box =
          argmax_candidates(problem.canvas, schedule.views[view], first.layer, first.halo, problem.output_tile(tile));
      for (const LayerInfo& info : schedule.layers)
        if (!info.layer.pools()) products += double(info.layer.weights()) * info.halo.of(box).area();
    }
  return products * double(schedule.request.batch) * problem.groups;
}

}  // namespace rotsym::cuda
