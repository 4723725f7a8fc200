// The formulas of the cost model. coefficients.h has its constants.
#include "cuda/planner/cost.h"

#include <algorithm>
#include <cmath>

namespace rotsym::cuda {
namespace {

constexpr int kWarpSchedulers = 4;  // of an SM; each issues one warp's instruction per cycle

// Some work of one block: the cycles of issue that it takes from its SM, and its duration if it has the SM to itself.
struct Cost {
  double issue = 0, latency = 0;

  double stall() const { return latency - issue; }
  void operator+=(const Cost& other) {
    issue += other.issue;
    latency += other.latency;
  }
};

// `hypot` serves as a smooth maximum of two bottlenecks.
class FusedModel {
 public:
  FusedModel(const Schedule& schedule, const Coefficients& c) : s_(schedule), c_(c), threads_(schedule.threads) {}

  double forward() const {
    Cost cost = fprop();
    cost += gather();
    cost += readout();
    cost += even_phase(s_.layers[0].placement.input, c_.staging_per_quad);  // the arena's header and weights
    return grid(cost, double(s_.jobs), s_.request.device.multiprocessors);
  }

  double backward() const {
    const Problem& problem = s_.problem;
    Cost cost = with_gradients(fprop());
    if (s_.storage == Storage::swapped) cost += swaps();
    cost += gather();
    cost += sums();
    // A job without a winner ends in `find_job`.
    const double jobs = double(s_.jobs) * problem.groups, busy_jobs = std::min(jobs, double(s_.results()));
    const double per_worker = c_.unpack_per_quad * (double(s_.partial_size) * problem.groups) +
                              c_.unpack_latency / (kUnpackLanes * kUnpackDepth);
    return grid(cost, busy_jobs, std::min(s_.blocks, s_.request.device.multiprocessors)) +
           (c_.find_job * (jobs / s_.blocks) + s_.workers * per_worker + c_.unpack_launch);
  }

  Cost fma_layer(int l, int tall_strips) const {
    const Layer& layer = s_.layers[l].layer;
    const Size size = s_.tile_outputs[l];
    const int height = s_.tall_strip(), columns = size.cols * quads(layer.outputs);
    const Strips strips(size.rows, columns, height, tall_strips, threads_);
    if (strips.short_height == 1) return even_phase(size.rows * columns, fma_strip(layer, 1));
    const double tall_each = fma_strip(layer, height), short_each = fma_strip(layer, height / 2);
    // The most instructions in one of `ways` shares of a round robin over the tall and then the short strips.
    const auto most = [&](int ways) {
      const auto load = [&](int way) {
        const int tall = (strips.tall_warps + ways - 1 - way) / ways, all = (strips.warps + ways - 1 - way) / ways;
        return tall * tall_each + (all - tall) * short_each;
      };
      return std::max(load(0), load(strips.tall_warps % ways));
    };
    return {phase(most(1), 0).issue,
            phase(kWarpSchedulers * most(kWarpSchedulers), c_.fma_dependency * most(threads_ / kWarpSize)).latency};
  }

 private:
  // Work between two barriers: `instructions` in all, of which one warp runs `longest`.
  Cost phase(double instructions, double longest) const {
    const double issue = (instructions + c_.phase_per_warp * threads_ / kWarpSize) / kWarpSchedulers;
    return {issue, std::hypot(issue, c_.phase_dependency * longest) + c_.phase_latency};
  }

  // A phase whose items go one to a thread.
  Cost even_phase(double items, double instructions_each) const {
    return phase(items / kWarpSize * instructions_each, (items / threads_ + 1) * instructions_each);
  }

  // With the block's first, dependent loads from global memory.
  Cost gather() const {
    constexpr int kRows = kGatherRows * kGatherDepth;
    const Size size = s_.padded_size(0);
    const int channels = s_.problem.canvas.channels * (s_.problem.canvas.bilinear ? kTaps : 1);  // loads of a pixel
    const double pixels = double(kRows) * div_up(size.rows, kRows) * kGatherCols * div_up(size.cols, kGatherCols);
    const Cost cost = even_phase(pixels, c_.gather_per_quad * quads(channels) + c_.gather_per_channel * channels);
    return {cost.issue + c_.gather_issue,
            cost.latency + c_.gather_latency + c_.gather_latency_per_load * pixels * quads(channels) / threads_};
  }

  Cost readout() const {
    constexpr int kRound = kReadoutPixels * kWarpSize;
    const Layer& layer = s_.layers.back().layer;
    const double pixels = double(kRound) * div_up(s_.problem.tile_shape.rows * s_.problem.tile_shape.cols, kRound);
    const double each = (layer.outputs > 1 ? kQuad : 1) * (c_.readout_per_channel * layer.inputs + c_.readout_per_head);
    return even_phase(pixels * quads(layer.outputs), each);
  }

  double fma_strip(const Layer& layer, int rows) const {
    const double taps = double(layer.kernel) * layer.kernel;
    const double loads = quads(layer.inputs) *
                         (layer.stride > 1 ? c_.fma_strided_loads * rows * taps : (rows + layer.kernel) * layer.kernel);
    const double products = layer.inputs * taps * kQuad * rows;
    const double traffic = c_.fma_per_input_load * loads + c_.fma_per_weight_load * layer.inputs * taps;
    return (s_.request.doubles ? 2 : 1) * std::hypot(c_.fma_per_product * products, traffic) + c_.fma_per_strip +
           c_.fma_per_row * rows;
  }

  Cost mma_layer(int l) const {
    const Layer& layer = s_.layers[l].layer;
    const int pixels = s_.tile_outputs[l].rows * s_.tile_outputs[l].cols;
    const auto [rows, cols] = warp_tile(pixels, octets(layer.outputs), threads_ / kWarpSize, s_.backward);
    const int items = div_up(pixels, kMmaRows * rows) * div_up(octets(layer.outputs), cols);
    const double per_row = layer.stride > 1 ? c_.mma_step_per_strided_row : c_.mma_step_per_row;
    const double step = std::hypot(per_row * rows + c_.mma_step_per_col * cols, c_.mma_step_per_mma * rows * cols);
    const double uncached = std::min(1.0, fprop_fragments_size(layer) / c_.mma_cached_quads);
    const double latency = c_.mma_latency_per_step + c_.mma_latency_per_mma * rows * cols +
                           c_.mma_latency_per_uncached_mma * rows * cols * uncached;
    const double ends =
        c_.mma_per_tile + rows * (c_.mma_ends_per_row + c_.mma_ends_per_mma * cols);  // prologue and epilogue
    return phase(items * (fprop_steps(layer) * step + ends),
                 div_up(items * kWarpSize, threads_) * (fprop_steps(layer) * latency + ends));
  }

  Cost fprop() const {
    Cost cost;
    for (int l = 0; l < s_.problem.depth; ++l) {
      if (s_.layers[l].layer.pools()) {
        cost += even_phase(s_.tile_size(l), c_.staging_per_quad);  // about a copy of its input
      } else {
        cost += s_.tensor_cores ? mma_layer(l) : fma_layer(l, s_.layers[l].placement.tall_strips);
      }
    }
    return cost;
  }

  Cost with_gradients(const Cost& fprop) const {
    const auto scaled = [&](double issue, double stall) {
      return Cost{issue * fprop.issue, issue * fprop.issue + stall * fprop.stall()};
    };
    const bool global = s_.storage == Storage::global;
    if (s_.tensor_cores && global) return scaled(c_.backward_issue_mma_global, c_.backward_stall_mma_global);
    if (s_.tensor_cores) return scaled(c_.backward_issue_mma_shared, c_.backward_stall_mma_shared);
    if (global) return scaled(c_.backward_issue_fma_global, c_.backward_stall_fma_global);
    return scaled(c_.backward_issue_fma_shared, c_.backward_stall_fma_shared);
  }

  // Tiles on their way to global memory and back.
  Cost swaps() const {
    return {c_.swap_issue_per_quad * s_.scratch_size,
            c_.swap_latency_per_quad * s_.scratch_size + c_.swap_latency_per_tile * (s_.problem.depth - 1)};
  }

  // A backward job's additions to its worker's gradients, and its search for each pixel's winners.
  Cost sums() const {
    const int heads = s_.by_winner ? 1 : s_.problem.heads;
    Cost cost = even_phase(s_.partial_size, c_.partial_per_quad);
    cost += even_phase(s_.tile_size(s_.problem.depth), c_.output_grad_per_quad + c_.output_grad_per_head * heads);
    return cost;
  }

  // All the blocks of a grid, in waves. Blocks that share an SM hide each other's stalls.
  double grid(const Cost& block, double blocks, int multiprocessors) const {
    const double each = std::ceil(blocks / multiprocessors), together = std::min<double>(each, s_.resident_blocks);
    return each * block.issue + std::ceil(each / together) * block.stall() / std::pow(together, c_.overlap) + c_.launch;
  }

  const Schedule& s_;
  const Coefficients& c_;
  const int threads_;
};

}  // namespace

double estimate_cycles(const Schedule& schedule, const Coefficients& c) {
  const FusedModel model(schedule, c);
  return schedule.backward ? model.backward() : model.forward();
}

int cheapest_tall_strips(const Schedule& schedule, int l) {
  const Coefficients c;
  const auto cost = [&](int strips) {
    const Cost layer = FusedModel(schedule, c).fma_layer(l, strips);
    return layer.issue + layer.latency;
  };
  const int most = div_up(schedule.tile_outputs[l].rows, schedule.tall_strip());
  int best = most;
  double least = cost(most);
  for (int strips = most - 1; strips >= std::max(0, most - 3); --strips)
    if (const double other = cost(strips); other < least) best = strips, least = other;
  return best;
}

double cudnn_cycles(const Plan& plan, const Request& request, const Coefficients& c) {
  const bool tf32 = uses_tf32(plan, request), doubles = request.doubles;
  const double maps = double(request.batch) * plan.view_count() * plan.groups / request.device.multiprocessors;
  const double grouped = plan.groups > 1 ? c.cudnn_grouped : 1;
  double cycles = 0;
  for (int l = 0; l <= plan.depth(); ++l) {
    const bool readout = l == plan.depth();
    const Layer layer = readout ? plan.readout() : plan.layers[l];
    const int inputs = round_to_quads(layer.inputs), outputs = round_to_quads(layer.outputs);
    const double products =
        16.0 * div_up(inputs, 16) * (outputs + 16) * layer.kernel * layer.kernel;  // with cuDNN's padding
    const double traffic = c.cudnn_per_input * inputs * layer.stride * layer.stride +
                           (readout ? c.cudnn_per_head : c.cudnn_per_output) * outputs + c.cudnn_per_pixel;
    const double aligned = outputs % 32 ? 1 : c.cudnn_aligned;
    const double rate = tf32 ? c.cudnn_tf32_rate / aligned : doubles ? c.cudnn_float64_rate : c.cudnn_float32_rate;
    const double epilogue = readout ? 0 : 2.0 * sizeof(float) * outputs / c.cudnn_epilogue_rate;  // a read and a write
    const double pixel = products / rate + (doubles ? 2 : 1) * (aligned * traffic + epilogue);
    const Size size = plan.maps[readout ? l : l + 1];
    const double pixels = maps * size.rows * size.cols * layer.window() * layer.window();
    cycles += pixels * pixel * grouped + c.cudnn_launch * grouped + c.cudnn_per_weight * products / 64;
  }
  return std::max(cycles, c.cudnn_host + c.cudnn_host_per_layer * plan.depth());
}

}  // namespace rotsym::cuda
