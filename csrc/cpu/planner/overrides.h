// Choices that tests and benchmarks force on the planner, so that small calls can take the paths of large ones.
#pragma once

namespace rotsym {

enum class Layout { kCheapest, kManyLanes, kOneLane };  // see simd.h
// See backward_tiling.h. The sparse ones run the last layer only at the winners.
enum class BackwardTiles { kCheapest, kByWinner, kDenseBoxes, kSparseBoxes, kSparseBands };
// kWinograd applies to every layer that can use it, however slow, and kRowPairs adds row_pairs.h wherever that fits.
// The guards still apply.
enum class Algorithm { kCheapest, kDirect, kWinograd, kRowPairs };
// See saving.h. kAlways saves every layer that can be saved, and the backward pass then reads them.
enum class Saves { kCheapest, kNever, kAlways };

struct CpuOverrides {
  Layout layout = Layout::kCheapest;
  BackwardTiles backward_tiles = BackwardTiles::kCheapest;
  Algorithm algorithm = Algorithm::kCheapest;
  Saves saves = Saves::kCheapest;
};

inline CpuOverrides cpu_overrides;

}  // namespace rotsym
