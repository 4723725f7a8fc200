// The taps of a bundle whose lanes differ in their views or origins.
#pragma once

#include "cpu/runtime/bundle.h"
#include "cpu/sampling/tap_row.h"

namespace rotsym::ROTSYM_TARGET {

class LaneTaps {
 public:
  static constexpr int kPixels = 64;

  // `Taps` for some pixels of a row. Unless the bundle blends, only the first offsets are set.
  struct Segment {
    Ints offsets[kTaps][kPixels];  // in an image plane, or -1 for the fill
    Vec across[kPixels], down[kPixels];
  };

  explicit LaneTaps(const Canvas& canvas) : sampler_(canvas), boundary_(canvas.boundary) {}

  void select(const Plan& plan, const Bundle& bundle) {
    blends_ = false;
    for (const Lane& lane : bundle.lanes) blends_ |= plan.canvas.blends(plan.views[lane.view]);
    for (int i = 0; i < kLanes; ++i) {
      const View& nearest = plan.views[bundle.lanes[i].view];
      const int row = lane_of(&bundle.tiles[0].row, i), col = lane_of(&bundle.tiles[0].col, i);
      const BilinearView bilinear(nearest, Frame::kImage);
      const View& view = blends_ ? bilinear.view : nearest;
      rows_.set(i, view.row.from(row, col), bilinear.orientation.rows_reversed);
      cols_.set(i, view.col.from(row, col), bilinear.orientation.cols_reversed);
      transposed_[i] = bilinear.orientation.transposed;
      idle_[i] = i >= bundle.used ? -1 : 0;
    }
  }

  // Whether some lane's view needs four taps.
  bool blends() const { return blends_; }

  // For `count` pixels from (y, first) in tile coordinates. The compiler vectorises the loops over lanes, provided that
  // it does not unroll them first.
  __attribute__((noinline, flatten)) void list(int y, int first, int count, Segment& __restrict out) const {
    const Sampler sampler = sampler_;
    uint64_t rows[kLanes], cols[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = rows_.origin[i] + rows_.per_row[i] * y + rows_.per_col[i] * first;
      cols[i] = cols_.origin[i] + cols_.per_row[i] * y + cols_.per_col[i] * first;
    }
    const auto for_each_sample = [&](auto visit) {
      for (int x = 0; x < count; ++x) {
        ROTSYM_UNROLL_BY(1) for (int i = 0; i < kLanes; ++i) {
          visit(x, i);
          rows[i] += rows_.per_col[i];
          cols[i] += cols_.per_col[i];
        }
      }
    };
    with_boundary(boundary_, [&](auto boundary) {
      constexpr Boundary kRule = decltype(boundary)::value;
      if (!blends_)
        return for_each_sample(
            [&](int x, int i) { lane_of(out.offsets[0] + x, i) = sampler.source<kRule>(rows[i], cols[i]) | idle_[i]; });
      for_each_sample([&](int x, int i) {
        const Taps<Real> taps =
            sampler.taps<kRule, Real>(rows[i], cols[i], {rows_.reversed[i], cols_.reversed[i], transposed_[i]});
        ROTSYM_UNROLL for (int t = 0; t < kTaps; ++t) lane_of(out.offsets[t] + x, i) = taps.offsets[t] | idle_[i];
        lane_of(out.across + x, i) = taps.across;
        lane_of(out.down + x, i) = taps.down;
      });
    });
  }

 private:
  // Each lane's `Affine` in tile coordinates, as a structure of arrays. It is unsigned because it may wrap around in a
  // lane that is outside its canvas.
  struct LaneAffine {
    uint64_t origin[kLanes], per_row[kLanes], per_col[kLanes];
    int reversed[kLanes];

    void set(int lane, const Affine& map, int reverse) {
      origin[lane] = map.origin;
      per_row[lane] = map.per_row;
      per_col[lane] = map.per_col;
      reversed[lane] = reverse;
    }
  };

  const Sampler sampler_;
  const Boundary boundary_;
  bool blends_ = false;
  LaneAffine rows_, cols_;
  int transposed_[kLanes];
  int idle_[kLanes];  // -1 in idle lanes, which read the fill
};

}  // namespace rotsym::ROTSYM_TARGET
