// Where a bundle's tiles lie in the planar (batch, views, groups * heads, rows, cols) scores of `Output::kMaps`, and
// the transposes between those and a row of the pipeline.
#pragma once

#include "cpu/runtime/bundle.h"

namespace rotsym::ROTSYM_TARGET {

class PlanarTile {
 public:
  // `owned` is the part of each lane's tile, in the last map's coordinates, that no other tile answers for.
  PlanarTile(const Plan& plan, void* scores, const Bundle& bundle, int group, const Box* owned)
      : heads_(plan.heads),
        cols_(bundle.tiles.back().valid.cols),
        pitch_(plan.maps.back().cols),
        plane_(pitch_ * plan.maps.back().rows) {
    for (int i = 0; i < bundle.used; ++i) {
      const Lane& lane = bundle.lanes[i];
      const int64_t first = plan.result(lane.image, lane.view, group, 0) * plane_;
      origins_[i] = static_cast<Real*>(scores) + first + lane.row * pitch_ + lane.col;
      owned_[i] = {owned[i].rows.shifted(-lane.row), owned[i].cols.shifted(-lane.col)};
    }
  }

  // Later stores leave this lane alone.
  void drop(int lane) { owned_[lane] = {}; }

  // `row` is row y of the tile, as [col][head]. `streams` is for scores that no cache could hold.
  void store(int y, const Vec* row, bool streams) const {
    for_each_block(y, [&](ptrdiff_t offset, int pixels, auto for_each_run) ROTSYM_INLINED {
      Register square[kWidth];
      ROTSYM_UNROLL for (int i = 0; i < kWidth; ++i) square[i] = load(row + offset + std::min(i, pixels - 1) * heads_);
      transpose(square);
      for_each_run([&](int i, Real* planar, Span run) ROTSYM_INLINED {
        if (streams && run.size() == kWidth && stream(planar, square[i])) return;
        __builtin_prefetch(planar + pitch_ + kWidth - 1, 0, 2);
        copy_short(reinterpret_cast<const Real*>(square + i) + run.begin, run.size(), planar + run.begin);
      });
    });
    if (streams) finish_streaming();
  }

  // The reverse, with zeros where a lane owns nothing. `row` needs a register of slack.
  void fetch(int y, Vec* row) const {
    for_each_block(y, [&](ptrdiff_t offset, int pixels, auto for_each_run) ROTSYM_INLINED {
      Register square[kWidth] = {};
      for_each_run([&](int i, const Real* planar, Span run) ROTSYM_INLINED {
        __builtin_prefetch(planar + pitch_ + kWidth - 1, 0, 2);  // too many planes for the hardware to follow
        copy_short(planar + run.begin, run.size(), reinterpret_cast<Real*>(square + i) + run.begin);
      });
      transpose(square);
      const StoreMasked store_heads(static_cast<int>(std::min<ptrdiff_t>(heads_ - offset % heads_, kWidth)));
      ROTSYM_UNROLL for (int i = 0; i < kWidth; ++i) {
        if (i >= pixels) continue;
        if constexpr (kLanes > 1)
          StoreFull()(row + offset + i * heads_, square[i]);
        else
          store_heads(row + offset + i * heads_, square[i]);
      }
    });
  }

 private:
  // Copies at most a register, and touches nothing beyond, which may be another thread's.
  static ROTSYM_INLINE void copy_short(const Real* from, int count, Real* to) {
    if (count == kWidth) return StoreFull()(to, load(from));
    ROTSYM_UNROLL for (int piece = kWidth / 2; piece > 0; piece /= 2) {
      if (!(count & piece)) continue;
      std::memcpy(to, from, piece * sizeof(Real));
      from += piece;
      to += piece;
    }
  }

  // A block is one register of up to kWidth pixels. Transposed, its register i is a run of one plane: that of lane i
  // or, in the one-lane layout, of the block's head i. Calls visit(offset in the row, pixels, for_each_run), where
  // for_each_run(copy) calls copy(i, address of the run, the owned part of the run).
  template <class Visit>
  ROTSYM_INLINE void for_each_block(int y, Visit visit) const {
    Span cols[kLanes];
    for (int i = 0; i < kLanes; ++i) cols[i] = owned_[i].rows.contains(y) ? owned_[i].cols.clipped(cols_) : Span{};
    for (ptrdiff_t head = 0; head < heads_; head += kPerRegister)
      for (int x = cols_.begin; x < cols_.end; x += kWidth)
        visit((x - cols_.begin) * heads_ + head, std::min(cols_.end - x, kWidth), [&](auto copy) ROTSYM_INLINED {
          const int runs = kLanes > 1 ? kLanes : static_cast<int>(std::min<ptrdiff_t>(heads_ - head, kWidth));
          ROTSYM_UNROLL_BY(1) for (int i = 0; i < runs; ++i) {
            const int lane = i % kLanes;
            if (const Span run = cols[lane].shifted(-x).clipped({0, kWidth}); !run.empty()) {
              copy(i, origins_[lane] + (head + i / kLanes) * plane_ + y * pitch_ + x, run);
            }
          }
        });
  }

  const ptrdiff_t heads_;
  const Span cols_;
  const ptrdiff_t pitch_, plane_;
  Real* origins_[kLanes] = {};  // of each lane's tile coordinates, in its first head's plane
  Box owned_[kLanes];           // in tile coordinates; empty in idle lanes
};

}  // namespace rotsym::ROTSYM_TARGET
