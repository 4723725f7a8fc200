// What tests force, so that small calls take the paths that the estimates keep for large ones.
#pragma once

namespace rotsym {

enum class Layout { kCheapest, kManyLanes, kOneLane };  // of simd.h
// Of the backward pass. Sparse boxes run the last layer only at the winners.
enum class BackwardTiles { kCheapest, kByWinner, kDenseBoxes, kSparseBoxes, kSparseBands };

struct CpuOverrides {
  Layout layout = Layout::kCheapest;
  BackwardTiles backward_tiles = BackwardTiles::kCheapest;
  bool winograd = false;  // in every layer that it is safe for, however slow
};

inline CpuOverrides cpu_overrides;

}  // namespace rotsym
