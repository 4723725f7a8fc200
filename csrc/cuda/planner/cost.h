// The cost model: estimates in SM cycles that rank schedules. The coefficients are least-squares fits to timings of
// random shapes on an H100.
#pragma once

#include <algorithm>
#include <cmath>

#include "cuda/layout/partition.h"

namespace rotsym::cuda {

// What some work costs a multiprocessor that is kept busy, and how long it takes a block that has it to itself.
struct Cost {
  double issue = 0, latency = 0;

  void operator+=(const Cost& other) {
    issue += other.issue;
    latency += other.latency;
  }
};

constexpr int kSchedulers = 4;  // each issues one warp's instruction per clock

// Work between two barriers: `instructions` in all, of which one warp runs `longest`.
inline Cost phase_cost(double instructions, double longest, int threads) {
  const double issue = (instructions + 27.0 * threads / kWarpSize) / kSchedulers;
  return {issue, std::hypot(issue, 1.7 * longest) + 820.0};
}

inline Cost even_cost(double items, double instructions_each, int threads) {
  return phase_cost(items / kWarpSize * instructions_each, (items / threads + 1) * instructions_each, threads);
}

inline Cost staging_cost(double quad_count, int threads) { return even_cost(quad_count, 17.0, threads); }

// With the block's first, dependent loads from global memory.
inline Cost gather_cost(const Layer& first, Size size, int threads) {
  const double pixels = 16.0 * div_up(size.rows, 16) * 8 * div_up(size.cols, 8);
  const Cost cost = even_cost(pixels, 28.0 * quads(first.inputs) + 6.3 * first.inputs, threads);
  return {cost.issue + 560.0, cost.latency + 2400.0 + 120.0 * pixels * quads(first.inputs) / threads};
}

inline Cost readout_cost(const Layer& readout, Size size, int threads) {
  const double pixels = 128.0 * div_up(size.rows * size.cols, 128);
  const double each = (readout.outputs > 1 ? kQuad : 1) * (2.1 * readout.inputs + 13.0);
  return even_cost(pixels * quads(readout.outputs), each, threads);
}

inline Cost fma_cost(const Layer& layer, Size size, int tall_strips, int threads, bool doubles) {
  const int strip = doubles ? kTallStrip<double> : kTallStrip<float>, columns = size.cols * quads(layer.outputs);
  const double taps = double(layer.kernel) * layer.kernel;
  const auto instructions = [&](int rows) {
    const double loads =
        quads(layer.inputs) * (layer.stride > 1 ? 2.4 * rows * taps : (rows + layer.kernel) * layer.kernel);
    const double products = layer.inputs * taps * kQuad * rows, traffic = 9.3 * loads + 4.8 * layer.inputs * taps;
    return (doubles ? 2 : 1) * std::hypot(1.3 * products, traffic) + 20.0 + 30.0 * rows;
  };
  const Strips strips(size.rows, columns, strip, tall_strips, threads);
  if (strips.short_height == 1) return even_cost(size.rows * columns, instructions(1), threads);
  const int tall_warps = strips.tall_warps, all_warps = strips.warps;
  const double tall_each = instructions(strip), short_each = instructions(strip / 2);
  // The most instructions that fall to one of `units`, who take the tall and then the short warps in turn.
  const auto most = [&](int units) {
    const auto load = [&](int unit) {
      const int tall = (tall_warps + units - 1 - unit) / units, all = (all_warps + units - 1 - unit) / units;
      return tall * tall_each + (all - tall) * short_each;
    };
    return std::max(load(0), load(tall_warps % units));
  };
  return {phase_cost(most(1), 0, threads).issue,
          phase_cost(kSchedulers * most(kSchedulers), 0.43 * most(threads / kWarpSize), threads).latency};
}

inline Cost mma_cost(const Layer& layer, Size size, int threads, bool backward) {
  const int pixels = size.rows * size.cols;
  const auto [rows, cols] = warp_tile(pixels, octets(layer.outputs), threads / kWarpSize, backward);
  const int items = div_up(pixels, 16 * rows) * div_up(octets(layer.outputs), cols);
  const double step = std::hypot((layer.stride > 1 ? 23.0 : 15.0) * rows + 12.0 * cols, 5.2 * rows * cols);
  const double uncached = std::min(1.0, fprop_fragments_size(layer) / 7600.0);  // the share of weights from beyond L1
  const double step_latency = 21.0 + 9.2 * rows * cols + 3.5 * rows * cols * uncached;
  const double ends = 210.0 + rows * (13.0 + 21.0 * cols);
  return phase_cost(items * (fprop_steps(layer) * step + ends),
                    div_up(items * kWarpSize, threads) * (fprop_steps(layer) * step_latency + ends), threads);
}

// From the layers' forward pass to all three passes.
inline Cost with_gradients(const Cost& forward, bool tensor_cores, bool shared_arena) {
  // Factors for the busy and the idle time, by engine and then by where the arena is.
  constexpr double kBusy[2][2] = {{5.1, 5.2}, {5.7, 2.1}}, kIdle[2][2] = {{4.6, 2.7}, {5.6, 4.3}};
  const double issue = kBusy[tensor_cores][shared_arena] * forward.issue;
  return {issue, issue + kIdle[tensor_cores][shared_arena] * (forward.latency - forward.issue)};
}

// Tiles on their way to global memory and back.
inline Cost swap_cost(double quad_count, int tiles) { return {0.57 * quad_count, 2.5 * quad_count + 270.0 * tiles}; }

// A backward job's additions to its worker's gradients, and its search for each pixel's winners.
inline Cost sums_cost(double partial_quads, double last_quads, int heads, int threads) {
  Cost cost = even_cost(partial_quads, 400.0, threads);
  cost += even_cost(last_quads, 41.0 + 3.0 * heads, threads);
  return cost;
}

// Looking at every job, and clearing and adding up the workers' gradients. The sum waits for memory once for every 64
// workers of a group.
inline double workers_cycles(double jobs_each, int workers, double partial_quads_of_all_groups) {
  return 1300.0 * jobs_each + workers * (0.042 * partial_quads_of_all_groups + 600.0 / 64) + 530.0;
}

// All the blocks of a grid, and the kernels around it. Blocks that share a multiprocessor fill each other's idle time.
inline double grid_cycles(const Cost& block, double blocks, int resident, int multiprocessors) {
  const double each = std::ceil(blocks / multiprocessors), together = std::min<double>(each, resident);
  return each * block.issue + std::ceil(each / together) * (block.latency - block.issue) / std::pow(together, 0.31) +
         10000.0;
}

// For a layer in whole quads, and this many output pixels on each multiprocessor. The readout's includes the maximum.
inline double cudnn_layer_cycles(const Layer& layer, double pixels, int groups, bool readout, bool tf32, bool doubles) {
  const double products = 16.0 * div_up(layer.inputs, 16) * (layer.outputs + 16) * layer.kernel * layer.kernel;
  const double traffic =
      0.97 * layer.inputs * layer.stride * layer.stride + (readout ? 1.2 : 1.1) * layer.outputs + 2.6;
  const double fit = layer.outputs % 32 ? 1 : 0.3;  // cuDNN is at its best on multiples of 32
  const double per_cycle = tf32 ? 400 / fit : doubles ? 60 : 120;
  // Not fitted: the bias and ReLU read and write each output, and an H100 moves 14 bytes a clock per multiprocessor.
  const double epilogue = readout ? 0 : 2.0 * sizeof(float) * layer.outputs / 14;
  const double pixel = products / per_cycle + (doubles ? 2 : 1) * (fit * traffic + epilogue);
  return pixels * pixel * (groups > 1 ? 1.3 : 1) + 46000.0 * (groups > 1 ? 1.3 : 1) + 5.5 * products / 64;
}

// What its calls from Python take.
inline double cudnn_host_cycles(int depth) { return 4e5 + 6e4 * depth; }

}  // namespace rotsym::cuda
