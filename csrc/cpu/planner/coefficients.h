// The constants of the cost model: fits to timings of random shapes on Zen 5, with AVX-512 and with AVX2.
//
// benchmarks/op/fit_cpu_cost.py reads their names here and prints this file refitted, so keep to one `double` a line.
// Unless a comment says otherwise, the unit is the time of one vector multiply-add. A name that ends in `_many` or
// `_one` applies to the many-lanes or the one-lane layout.
#pragma once

#include <functional>

namespace rotsym {

struct CpuCoefficients {
  // A GEMM over one row.
  double gemm_call = 80;
  double gemm_pixel_many = 1;
  double gemm_pixel_one = 6;
  double gemm_accumulator = 3;
  double gemm_least_accumulators = 8;  // a smaller register block is bound by the latency of FMA
  double gemm_streamed_many = 1.6;     // for each register of weights, where they exceed L1
  double gemm_streamed_one = 0.5;

  // The rest of a layer.
  double layer_row = 400;
  double wgrad_weight_many = 1.5;  // adding to a weight's gradient
  double wgrad_register_one = 8;

  // Winograd's method: the transforms of one register of a tile, and of one register of weights.
  double input_transform_many = 30;
  double input_transform_byte_many = 1;  // for each byte of a register
  double input_transform_one = 180;
  double output_transform = 48;
  double filter_transform_many = 64;
  double filter_transform_one = 110;
  double row_pair_term = 1;  // for each register of input rows that are added or subtracted
  double row_pair_carry = 4;
  double guard_bundle = 500;
  double guard_score = 4;

  // Sampling one pixel.
  double gather_pixel_many = 10;
  double gather_pixel_one = 5;
  double read_interleaved = 4;  // for each channel
  double read_planar = 3;       // for each channel and lane
  double read_planar_uncached = 5;
  double read_channels_last_many = 6;  // for each register and lane
  double read_channels_last_one = 4;
  double copy_channels_last = 20;  // for each register

  // The rest of a bundle.
  double bundle_many = 12000;
  double bundle_one = 5000;
  double argmax_score_many = 9;
  double argmax_score_one = 15;
  double argmax_row = 6;  // in scores

  // The last layer at the winners alone.
  double patch_value_many = 3;
  double patch_register_one = 4;
  double patch_idle_lanes = 1.15;  // a factor
};

inline constexpr CpuCoefficients kCpuCoefficients{};

// The planner's estimate for one fixed schedule, as a function of the constants.
using CpuEstimate = std::function<double(const CpuCoefficients&)>;

}  // namespace rotsym
