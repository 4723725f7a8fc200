// The output of the forward kernel that keeps each head's maximum and its position.
//
// An output is a kernel parameter with two members: `needed` says which part of an output tile to compute, and
// `consume` takes the block's last tile.
#pragma once

#include "cuda/conv/readout.cuh"
#include "cuda/layout/arena.cuh"
#include "cuda/output/atomic_argmax.cuh"
#include "cuda/runtime/divmod.cuh"
#include "cuda/runtime/warps.cuh"

namespace rotsym::cuda {

struct ArgmaxOutput {
  AtomicArgmax argmax;

  // Cutting a blank tile to one pixel is valid for a maximum only.
  ROTSYM_SHARED static Box needed(const Problem& problem, const LayerInfo& first, const View& view, unsigned tile) {
    return argmax_candidates(problem.canvas, view, first.layer, first.halo, problem.output_tile(tile));
  }

  // A warp scores `Heads` heads on its share of the tile, reduces them, and makes one atomic update for each.
  template <int Heads, class T>
  __device__ void consume(const Problem& problem, const Quad<T>* packed, Quad<T>* arena) const {
    const Job& job = job_in(arena);
    const Tile& tile = tiles_in(arena)[problem.depth];
    using Key = decltype(to_key(T{}));
    const int head_quads = quads(problem.heads), pixels = tile.valid.area(), channels = tile.layer.inputs;
    const int rounds = div_up(pixels, kReadoutPixels * kWarpSize);
    const int shares = max(1, min(divmod(warps(), small_divmod(head_quads)).quotient, rounds));
#pragma unroll 1
    for (int item = warp(); item < head_quads * shares; item += warps()) {
      const auto [head_quad, share] = divmod(item, small_divmod(shares));
      const int first_head = head_quad * kQuad;
      const Quad<T>* weights = packed + tile.placement.weights + head_quad * direct_stride(tile.layer);
      T best[Heads];
      int where[Heads];
#pragma unroll
      for (int h = 0; h < Heads; ++h) best[h] = -INFINITY, where[h] = 0;  // if nothing is higher, pixel 0 wins
#pragma unroll 1
      for (int round = share; round < rounds; round += shares) {
        int pixel[kReadoutPixels];
        T scores[kReadoutPixels][Heads] = {};
#pragma unroll
        for (int i = 0; i < kReadoutPixels; ++i)
          pixel[i] = min((round * kReadoutPixels + i) * kWarpSize + lane(), pixels - 1);
        add_scores(scores, pixel, tile, channels, weights, arena);
#pragma unroll
        for (int i = 0; i < kReadoutPixels * Heads; ++i) {
          const int at = i / Heads, h = i % Heads;
          const bool higher = !(scores[at][h] <= best[h]) & (best[h] == best[h]);  // the first NaN stays
          best[h] = higher ? scores[at][h] : best[h];
          where[h] = higher ? pixel[at] : where[h];
        }
      }
      Key my_key = 0;
      int my_pixel = 0;
#pragma unroll
      for (int h = 0; h < Heads; ++h) {
        const Key top = warp_max(to_key(best[h]));
        const int first = ~warp_max(to_key(best[h]) == top ? ~unsigned(where[h]) : 0u);
        if (lane() == h) my_key = top, my_pixel = first;
      }
      if (lane() < min(Heads, problem.heads - first_head)) {
        const auto [row, col] = divmod(my_pixel, tile.valid_cols);
        argmax.update(job.first_result + first_head + lane(), my_key, job.view, tile.valid.rows.begin + row,
                      tile.valid.cols.begin + col);
      }
    }
  }
};

}  // namespace rotsym::cuda
