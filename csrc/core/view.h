// A view: the affine maps from a pixel of the target to fixed-point coordinates in the source.
//
// Coordinates count from the source's outer edge, so pixel i covers [i, i + 1) and their floor is the nearest pixel.
#pragma once

#include "core/geometry.h"

namespace rotsym {

// Source coordinates are fixed-point integers, so that every back end and dtype reads the very same pixel.
constexpr int kFractionBits = 45;
constexpr int64_t kWholePixel = int64_t{1} << kFractionBits, kHalfPixel = kWholePixel / 2;

// One source coordinate as a function of the target's pixel. Pixels far outside the target would overflow.
struct Affine {
  int64_t origin, per_row, per_col;

  ROTSYM_SHARED int64_t fixed(int row, int col) const { return origin + per_row * row + per_col * col; }
  ROTSYM_SHARED int at(int row, int col) const { return static_cast<int>(fixed(row, col) >> kFractionBits); }
  // The same map, with its (0, 0) at this pixel.
  ROTSYM_SHARED Affine from(int row, int col) const { return {fixed(row, col), per_row, per_col}; }

  // Whether the coordinate is always a pixel's centre.
  ROTSYM_SHARED bool on_grid() const { return (((origin - kHalfPixel) | per_row | per_col) & (kWholePixel - 1)) == 0; }

  // The pixels that a box of the target has taps on, before the boundary rule.
  ROTSYM_SHARED Span taps(const Box& box, bool bilinear) const {
    const int top = box.rows.begin, bottom = box.rows.end - 1, left = box.cols.begin, right = box.cols.end - 1;
    const int64_t least = fixed(per_row < 0 ? bottom : top, per_col < 0 ? right : left);
    const int64_t most = fixed(per_row < 0 ? top : bottom, per_col < 0 ? left : right);
    return {static_cast<int>((least - (bilinear ? kHalfPixel : 0)) >> kFractionBits),
            static_cast<int>((most + (bilinear ? kHalfPixel - 1 : 0)) >> kFractionBits) + 1};
  }

  // Those of a target row's `cols` that have a tap in [0, size).
  ROTSYM_SHARED Span inside(int row, Span cols, int size, bool bilinear) const {
    const int64_t first = bilinear ? 1 - kHalfPixel : 0, last = size * kWholePixel - 1 + (bilinear ? kHalfPixel : 0);
    const int64_t start = per_col < 0 ? last - fixed(row, 0) : fixed(row, 0) - first;
    const int64_t step = per_col < 0 ? -per_col : per_col;
    if (step == 0) return 0 <= start && start <= last - first ? cols : Span{};
    const int64_t begin = ceil_div(-start, step), end = floor_div(last - first - start, step) + 1;
    if (begin >= cols.end || end <= cols.begin) return {};
    return {begin > cols.begin ? static_cast<int>(begin) : cols.begin,
            end < cols.end ? static_cast<int>(end) : cols.end};
  }
};

// The mirror and the quarter turns are folded in.
struct View {
  Affine row, col;
};

// A view that has no tap on any image.
constexpr View kNowhere{{-kWholePixel - kHalfPixel, 0, 0}, {-kWholePixel - kHalfPixel, 0, 0}};

// What a view reads: an image, for `rotate`, or maps on its own canvas, for `unrotate`.
enum class Frame { kImage, kCanvas };

// The order of a view's bilinear taps, as masks of 0 or -1.
struct Orientation {
  int rows_reversed, cols_reversed, transposed;
};

// A view as bilinear sampling steps through it. Taps are ordered as in the image after the view's mirror and quarter
// turns, which the signs of its steps tell. Turning the input then changes neither weights nor rounding.
struct BilinearView {
  Orientation orientation;
  View view;  // the floor is the first tap, complemented where reversed, and the fraction is the second's weight

  ROTSYM_SHARED BilinearView(const View& maps, Frame frame)
      : orientation(frame == Frame::kImage ? Orientation{-falls(maps.row), -falls(maps.col), -transposes(maps.row)}
                                           : Orientation{}),
        view{centred(maps.row, orientation.rows_reversed), centred(maps.col, orientation.cols_reversed)} {}

 private:
  ROTSYM_SHARED static bool falls(const Affine& map) { return (map.per_col ? map.per_col : map.per_row) < 0; }
  ROTSYM_SHARED static bool transposes(const Affine& row) {
    return row.per_row == 0 || (row.per_col != 0 && (row.per_row < 0) != (row.per_col < 0));
  }
  ROTSYM_SHARED static Affine centred(const Affine& map, bool reversed) {
    if (reversed) return {-kHalfPixel - map.origin, -map.per_row, -map.per_col};
    return {map.origin - kHalfPixel, map.per_row, map.per_col};
  }
};

}  // namespace rotsym
