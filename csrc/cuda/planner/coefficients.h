// The constants of the cost model: least-squares fits to timings of random shapes on an H100.
//
// benchmarks/op/fit_gpu_cost.py reads their names here and prints this file refitted, so keep to one `double` a line.
// Unless a comment says otherwise, they count one warp's instructions.
#pragma once

namespace rotsym::cuda {

struct Coefficients {
  // Any phase between two barriers.
  double phase_per_warp = 27;
  double phase_dependency = 1.7;  // cycles for each instruction of the slowest warp
  double phase_latency = 820;     // cycles

  // The grid.
  double launch = 10000;  // cycles, with the small kernels around it
  double overlap = 0.31;  // n resident blocks divide each other's stalls by n to this power

  // Staged weights, the gather and the readout.
  double staging_per_quad = 17;
  double gather_per_quad = 28;
  double gather_per_channel = 6.3;
  double gather_issue = 560;             // cycles
  double gather_latency = 2400;          // cycles
  double gather_latency_per_load = 120;  // cycles
  double readout_per_channel = 2.1;
  double readout_per_head = 13;

  // A strip of the FMA engine.
  double fma_per_product = 1.3;
  double fma_per_input_load = 9.3;
  double fma_per_weight_load = 4.8;
  double fma_strided_loads = 2.4;  // a factor, for bank conflicts
  double fma_per_strip = 20;
  double fma_per_row = 30;
  double fma_dependency = 0.43;  // a factor on phase_dependency

  // A warp tile of the MMA engine. Rows and columns count MMAs.
  double mma_step_per_row = 15;
  double mma_step_per_strided_row = 23;
  double mma_step_per_col = 12;
  double mma_step_per_mma = 5.2;
  double mma_latency_per_step = 21;
  double mma_latency_per_mma = 9.2;
  double mma_latency_per_uncached_mma = 3.5;
  double mma_cached_quads = 7600;  // of weights, in L1
  double mma_per_tile = 210;
  double mma_ends_per_row = 13;
  double mma_ends_per_mma = 21;

  // fprop, dgrad and wgrad together, as multiples of fprop: by engine, and by where the arena is.
  double backward_issue_fma_shared = 5.2;
  double backward_issue_fma_global = 5.1;
  double backward_issue_mma_shared = 2.1;
  double backward_issue_mma_global = 5.7;
  double backward_stall_fma_shared = 2.7;
  double backward_stall_fma_global = 4.6;
  double backward_stall_mma_shared = 4.3;
  double backward_stall_mma_global = 5.6;

  // The rest of a backward job.
  double swap_issue_per_quad = 0.57;   // cycles
  double swap_latency_per_quad = 2.5;  // cycles
  double swap_latency_per_tile = 270;  // cycles
  double partial_per_quad = 400;
  double output_grad_per_quad = 41;
  double output_grad_per_head = 3;

  // Around the backward jobs, in cycles.
  double find_job = 1300;
  double unpack_per_quad = 0.042;
  double unpack_latency = 600;
  double unpack_launch = 530;

  // A layer through cuDNN, in cycles.
  double cudnn_per_input = 0.97;
  double cudnn_per_output = 1.1;
  double cudnn_per_head = 1.2;  // with the argmax
  double cudnn_per_pixel = 2.6;
  double cudnn_per_weight = 5.5;  // for 64 of them
  double cudnn_launch = 46000;
  double cudnn_tf32_rate = 400;  // products a cycle
  double cudnn_float32_rate = 120;
  double cudnn_float64_rate = 60;
  double cudnn_aligned = 0.3;       // a factor, where the outputs are a multiple of 32
  double cudnn_grouped = 1.3;       // a factor
  double cudnn_epilogue_rate = 14;  // bytes a cycle; from the H100's bandwidth, not from timings
  double cudnn_host = 400000;       // the route's Python
  double cudnn_host_per_layer = 60000;
};

}  // namespace rotsym::cuda
