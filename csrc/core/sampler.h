// The sampler: which pixels of a source each pixel of a view reads, and with what weights.
//
// A `View` gives fixed-point coordinates, and `Sampler` turns those into taps. Gathers read the taps, and their
// adjoints add to them. Every back end samples through this header, and ops/geometry.py is its twin.
#pragma once

#include "core/view.h"

namespace rotsym {

// What lies outside a source: the fill, its nearest pixel, or the source mirrored about its outer edges.
enum class Boundary : uint8_t { kConstant, kEdge, kReflect };

// The boundary rule along one axis of a source.
class SourceAxis {
 public:
  ROTSYM_SHARED explicit SourceAxis(int size) : size_(size), reciprocal_(kFarthest / (2 * size)) {}

  // The pixel that a tap reads. Under kConstant it may lie outside.
  template <Boundary Rule>
  ROTSYM_SHARED int pixel(int tap) const {
    if constexpr (Rule == Boundary::kEdge) {
      const int capped = tap < size_ - 1 ? tap : size_ - 1;
      return capped > 0 ? capped : 0;
    } else if constexpr (Rule == Boundary::kReflect) {
      // SIMD has no integer division. This quotient is at most one too small.
      const int distance = (tap < 0 ? ~tap : tap) & (kFarthest - 1), period = 2 * size_;
      const int rest = distance - (distance * reciprocal_ >> kDistanceBits) * period;
      const int phase = rest >= period ? rest - period : rest;
      return phase < size_ ? phase : period - 1 - phase;
    } else {
      return tap;
    }
  }

  // The pixels inside that some taps read.
  ROTSYM_SHARED Span pixels(Span taps, Boundary rule) const {
    if (rule == Boundary::kConstant) return taps.clipped({0, size_});
    if (rule == Boundary::kEdge) return {pixel<Boundary::kEdge>(taps.begin), pixel<Boundary::kEdge>(taps.end - 1) + 1};
    const int first = pixel<Boundary::kReflect>(taps.begin), last = pixel<Boundary::kReflect>(taps.end - 1);
    const Span ends = Span{first, first + 1}.joined({last, last + 1});
    const int copy = floor_div(taps.end - 1, size_), mirrors = copy - floor_div(taps.begin, size_);
    if (mirrors == 0) return ends;
    if (mirrors > 1) return {0, size_};
    return copy % 2 ? Span{ends.begin, size_} : Span{0, ends.end};
  }

 private:
  // No tap of the largest canvas lies this far from its image's first pixel.
  static constexpr int kDistanceBits = 16, kFarthest = 1 << kDistanceBits;

  int size_, reciprocal_;
};

// The images, and the canvas that they are rotated onto. `unrotate` has its maps as the images here, and its results as
// the canvas.
struct Canvas {
  int channels, image_rows, image_cols;
  int rows, cols;
  Boundary boundary;
  bool bilinear;
  double fill;
  const double* channel_fills;  // (channels), or null if all have `fill`. Device code needs a copy in its own memory.

  ROTSYM_SHARED bool constant_fill() const { return boundary == Boundary::kConstant; }
  ROTSYM_SHARED double fill_of(int channel) const { return channel_fills ? channel_fills[channel] : fill; }

  ROTSYM_SHARED int64_t plane() const { return int64_t{image_rows} * image_cols; }
  ROTSYM_SHARED Box image_box() const { return {{0, image_rows}, {0, image_cols}}; }

  // Whether a view needs four taps. A bilinear one that meets the pixels' centres needs only the nearest.
  ROTSYM_SHARED bool blends(const View& view) const { return bilinear && !(view.row.on_grid() && view.col.on_grid()); }

  // The offset in an image plane of the nearest pixel, or -1 for the fill. This is `Sampler::source` for scalar loops,
  // where a branch is cheaper than applying the boundary rule to every pixel.
  ROTSYM_SHARED __attribute__((always_inline)) int source(const View& view, int row, int col) const {
    int i = view.row.at(row, col), j = view.col.at(row, col);
    if (static_cast<unsigned>(i) >= static_cast<unsigned>(image_rows) ||
        static_cast<unsigned>(j) >= static_cast<unsigned>(image_cols)) {
      if (constant_fill()) return -1;
      i = folded(i, image_rows);
      j = folded(j, image_cols);
    }
    return i * image_cols + j;
  }

  // Holds every image pixel that a box of the canvas reads. It may be empty.
  ROTSYM_SHARED Box reads(const View& view, const Box& box) const {
    return {SourceAxis(image_rows).pixels(view.row.taps(box, bilinear), boundary),
            SourceAxis(image_cols).pixels(view.col.taps(box, bilinear), boundary)};
  }

  // True only if no tap of a box of the canvas lies on the image.
  ROTSYM_SHARED bool misses(const View& view, Span box_rows, Span box_cols) const {
    return view.row.taps({box_rows, box_cols}, bilinear).clipped({0, image_rows}).empty() ||
           view.col.taps({box_rows, box_cols}, bilinear).clipped({0, image_cols}).empty();
  }

  // The columns of a canvas row that have a tap on the image.
  ROTSYM_SHARED Span covered(const View& view, int row) const { return inside(view, row, bilinear); }
  // Those whose centres lie on it. In `unrotate`, the view has no say on the others.
  ROTSYM_SHARED Span centred_on(const View& view, int row) const { return inside(view, row, false); }

 private:
  ROTSYM_SHARED __attribute__((always_inline)) int folded(int tap, int size) const {
    if (boundary == Boundary::kEdge) return SourceAxis(size).pixel<Boundary::kEdge>(tap);
    return SourceAxis(size).pixel<Boundary::kReflect>(tap);
  }
  ROTSYM_SHARED Span inside(const View& view, int row, bool widened) const {
    return view.col.inside(row, view.row.inside(row, {0, cols}, image_rows, widened), image_cols, widened);
  }
};

// The nearest pixel of a sample.
struct Tap {
  int offset;        // in an image plane; always valid, so it can be loaded before `reads_image` is looked at
  bool reads_image;  // or else the sample is the fill
};

constexpr int kTaps = 4;

// The pixels of a bilinear sample: upper left, upper right, lower left and lower right in the view's `Orientation`.
// A tap of weight zero repeats its neighbour, so that it brings in no NaN or infinity.
template <class T>
struct Taps {
  int offsets[kTaps];  // as `Sampler::source` gives them
  T across, down;      // the weights of the right and of the lower taps
};

// Exact between equal values. T may be a SIMD vector.
template <class T>
ROTSYM_SHARED inline T lerp(T first, T second, T weight) {
  return first == second ? first : (1 - weight) * first + weight * second;
}

// A bilinear sample, from the values at its taps.
template <class T>
ROTSYM_SHARED inline T blend(T upper_left, T upper_right, T lower_left, T lower_right, T across, T down) {
  return lerp(lerp(upper_left, upper_right, across), lerp(lower_left, lower_right, across), down);
}

// Its adjoint: each tap's share of a gradient.
template <class T, class Weight>
ROTSYM_SHARED inline void spread(T grad, Weight across, Weight down, T (&shares)[kTaps]) {
  const T upper = grad * (1 - down), lower = grad * down;
  shares[0] = upper * (1 - across);
  shares[1] = upper * across;
  shares[2] = lower * (1 - across);
  shares[3] = lower * across;
}

// Sampling without branches, for SIMD lanes and warps. Offsets count the pixels of a window, by default the whole
// image.
class Sampler {
 public:
  ROTSYM_SHARED explicit Sampler(const Canvas& canvas) : Sampler(canvas, canvas.image_box()) {}
  ROTSYM_SHARED Sampler(const Canvas& canvas, const Box& window)
      : rows_(canvas.image_rows),
        cols_(canvas.image_cols),
        top_(window.rows.begin),
        left_(window.cols.begin),
        height_(window.rows.size()),
        width_(window.cols.size()) {}

  // For device code, under kConstant or kEdge. It reads `canvas` from its kernel parameters, and so needs no copy.
  ROTSYM_SHARED Tap tap(const Canvas& canvas, const View& view, int row, int col) const {
    const int i = view.row.at(row, col), j = view.col.at(row, col);
    const int near_i = rows_.pixel<Boundary::kEdge>(i), near_j = cols_.pixel<Boundary::kEdge>(j);
    return {
        near_i * canvas.image_cols + near_j,
        static_cast<bool>(int{!canvas.constant_fill()} | (int{i == near_i} & int{j == near_j}))};  // && would branch
  }

  // The next two take fixed-point coordinates, which loops step themselves and which in idle lanes may wrap around.

  // The nearest pixel's offset, or -1 outside the window.
  template <Boundary Rule>
  ROTSYM_SHARED int source(uint64_t row, uint64_t col) const {
    return join(row_offset<Rule>(whole_part(row)), col_offset<Rule>(whole_part(col)));
  }

  // From the coordinates of a `BilinearView`.
  template <Boundary Rule, class T>
  ROTSYM_SHARED Taps<T> taps(uint64_t row, uint64_t col, Orientation order) const {
    const T down = fraction<T>(row), across = fraction<T>(col);
    const int i = whole_part(row), j = whole_part(col);
    const int upper = row_offset<Rule>(i ^ order.rows_reversed), left = col_offset<Rule>(j ^ order.cols_reversed);
    const int lower = row_offset<Rule>((i + (down > 0)) ^ order.rows_reversed);
    const int right = col_offset<Rule>((j + (across > 0)) ^ order.cols_reversed);
    const int upper_right = join(upper, right), lower_left = join(lower, left);
    const bool swap = order.transposed;
    return {{join(upper, left), swap ? lower_left : upper_right, swap ? upper_right : lower_left, join(lower, right)},
            swap ? down : across,
            swap ? across : down};
  }

 private:
  // Shifts the high word alone, since AVX2 has no 64-bit arithmetic shift.
  ROTSYM_SHARED static int whole_part(uint64_t fixed) {
    return static_cast<int32_t>(fixed >> 32) >> (kFractionBits - 32);
  }

  // Truncated to T's precision, so that its complement is exact and never zero. AVX2 converts 32-bit integers only.
  template <class T>
  ROTSYM_SHARED static T fraction(uint64_t fixed) {
    constexpr int kHighBits = 24, kLowBits = kFractionBits - kHighBits;
    const T high = static_cast<int>(static_cast<uint32_t>(fixed >> kLowBits) & ((1 << kHighBits) - 1));
    const T low = static_cast<int>(static_cast<uint32_t>(fixed) & ((1 << kLowBits) - 1));
    return (sizeof(T) > sizeof(float) ? high + low / (1 << kLowBits) : high) / (1 << kHighBits);
  }

  template <Boundary Rule>
  ROTSYM_SHARED int row_offset(int tap) const {
    const unsigned i = rows_.pixel<Rule>(tap) - top_;
    return static_cast<int>(i * width_) | -int{i >= height_};
  }
  template <Boundary Rule>
  ROTSYM_SHARED int col_offset(int tap) const {
    const unsigned j = cols_.pixel<Rule>(tap) - left_;
    return static_cast<int>(j) | -int{j >= width_};
  }
  ROTSYM_SHARED static int join(int row, int col) { return (row + col) | (row | col) >> 31; }

  SourceAxis rows_, cols_;
  int top_, left_;
  unsigned height_, width_;
};

}  // namespace rotsym
