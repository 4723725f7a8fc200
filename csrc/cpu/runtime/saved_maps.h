// The activations that one bundle saves in the forward pass, and that the backward pass reads instead of recomputing.
#pragma once

#include <vector>

#include "cpu/runtime/bundle.h"

namespace rotsym::ROTSYM_TARGET {

// Each saved map is [row][col][channel] of its tile's valid box. Max-pooling's corners follow it, as a byte each.
class SavedMaps {
 public:
  static constexpr int64_t kAlignment = 64;

  // `layers` has a flag for each layer. `memory` may be null, to ask for bytes() alone.
  SavedMaps(const Plan& plan, const Bundle& bundle, const std::vector<char>& layers, void* memory)
      : memory_(static_cast<uint8_t*>(memory)), maps_(plan.depth() + 2) {
    for (int l = 1; l <= plan.depth(); ++l) {
      if (!layers[l - 1]) continue;
      const Tile& tile = bundle.tiles[l];
      MapState& state = maps_[l];
      state = {tile.valid.rows.begin, int64_t{tile.valid.cols.size()} * tile.channels * kLanes};
      const int64_t values = state.pitch * tile.valid.rows.size();
      state.pixels = take(values * sizeof(Real));
      if (plan.layers[l - 1].pool == Pool::kMax) state.corners = take(values);
    }
  }

  int64_t bytes() const { return bytes_; }
  bool holds(int l) const { return maps_[l].pitch > 0; }

  // The valid columns of row y of map l. `corners` is null unless its layer max-pools.
  void write(int l, int y, const Vec* pixels, const Vec* corners) const {
    const MapState& state = maps_[l];
    const int64_t count = state.pitch, first = (y - state.first_row) * count;
    std::copy_n(reinterpret_cast<const Real*>(pixels), count, reinterpret_cast<Real*>(memory_ + state.pixels) + first);
    if (corners) convert(reinterpret_cast<const Real*>(corners), count, memory_ + state.corners + first);
  }

  // The reverse. `corners` may also be null where they are not needed.
  void read(int l, int y, Vec* pixels, Vec* corners) const {
    const MapState& state = maps_[l];
    const int64_t count = state.pitch, first = (y - state.first_row) * count;
    std::copy_n(reinterpret_cast<const Real*>(memory_ + state.pixels) + first, count, reinterpret_cast<Real*>(pixels));
    if (corners) convert(memory_ + state.corners + first, count, reinterpret_cast<Real*>(corners));
  }

 private:
  struct MapState {
    int first_row = 0;
    int64_t pitch = 0;                // in Reals
    int64_t pixels = 0, corners = 0;  // offsets in the memory
  };

  template <class From, class To>
  static void convert(const From* __restrict from, int64_t count, To* __restrict to) {
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<To>(static_cast<int32_t>(from[i]));
  }

  int64_t take(int64_t bytes) { return std::exchange(bytes_, bytes_ + ceil_div(bytes, kAlignment) * kAlignment); }

  uint8_t* const memory_;
  std::vector<MapState> maps_;
  int64_t bytes_ = 0;
};

}  // namespace rotsym::ROTSYM_TARGET
