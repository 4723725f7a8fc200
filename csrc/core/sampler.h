// The sampler: which pixel of an image each pixel of a rotated view reads.
//
// A `View` maps a canvas pixel to fixed-point image coordinates, and `Sampler` turns those into a tap. Gathers read the
// tap, and their adjoints add to it. Every back end samples through this header.
#pragma once

#include "core/geometry.h"

namespace rotsym {

// Source coordinates are fixed-point integers, so that every back end and dtype reads the very same pixel.
constexpr int kFractionBits = 45;

// One source coordinate as a function of the canvas pixel. Pixels far outside the canvas would overflow.
struct Affine {
  int64_t origin, per_row, per_col;

  ROTSYM_SHARED int64_t fixed(int row, int col) const { return origin + per_row * row + per_col * col; }
  ROTSYM_SHARED int at(int row, int col) const { return static_cast<int>(fixed(row, col) >> kFractionBits); }
  // The same map, with its (0, 0) at this pixel.
  ROTSYM_SHARED Affine from(int row, int col) const { return {fixed(row, col), per_row, per_col}; }

  // Whether the coordinate lies on one side of [0, size) all over a box of the canvas.
  ROTSYM_SHARED bool misses(Span rows, Span cols, int size) const {
    const int top = rows.begin, bottom = rows.end - 1, left = cols.begin, right = cols.end - 1;
    return at(per_row < 0 ? top : bottom, per_col < 0 ? left : right) < 0 ||
           at(per_row < 0 ? bottom : top, per_col < 0 ? right : left) >= size;
  }

  // Those of a canvas row's `cols` where the coordinate lies in [0, size).
  ROTSYM_SHARED Span inside(int row, Span cols, int size) const {
    const int64_t last = (int64_t{size} << kFractionBits) - 1;
    const int64_t start = per_col < 0 ? last - fixed(row, 0) : fixed(row, 0);
    const int64_t step = per_col < 0 ? -per_col : per_col;
    if (step == 0) return 0 <= start && start <= last ? cols : Span{};
    const int64_t begin = ceil_div(-start, step), end = floor_div(last - start, step) + 1;
    if (begin >= cols.end || end <= cols.begin) return {};
    return {begin > cols.begin ? static_cast<int>(begin) : cols.begin,
            end < cols.end ? static_cast<int>(end) : cols.end};
  }
};

// Where a canvas pixel reads the image, with the mirror and the quarter turns folded in.
struct View {
  Affine row, col;
};

// What lies outside an image.
enum class Boundary { kConstant, kEdge, kReflect };

// The images and the canvas that they are rotated onto.
struct Canvas {
  int channels, image_rows, image_cols;
  int rows, cols;
  bool edge;  // outside the image, read the nearest pixel instead of `fill`
  double fill;

  ROTSYM_SHARED bool constant_fill() const { return !edge; }
  ROTSYM_SHARED double fill_of(int) const { return fill; }

  ROTSYM_SHARED int64_t plane() const { return int64_t{image_rows} * image_cols; }

  // The offset in an image plane that a pixel of the canvas reads, or -1 for `fill`. This is `Sampler::tap` for
  // scalar loops, where a branch is cheaper than clamping every pixel.
  ROTSYM_SHARED int source(const View& view, int row, int col) const {
    int i = view.row.at(row, col), j = view.col.at(row, col);
    if (static_cast<unsigned>(i) >= static_cast<unsigned>(image_rows) ||
        static_cast<unsigned>(j) >= static_cast<unsigned>(image_cols)) {
      if (!edge) return -1;
      i = i < 0 ? 0 : i < image_rows ? i : image_rows - 1;
      j = j < 0 ? 0 : j < image_cols ? j : image_cols - 1;
    }
    return i * image_cols + j;
  }

  // True only if no tap of a box of the canvas reads the image.
  ROTSYM_SHARED bool misses(const View& view, Span box_rows, Span box_cols) const {
    return view.row.misses(box_rows, box_cols, image_rows) || view.col.misses(box_rows, box_cols, image_cols);
  }

  // The columns of a canvas row that the rotated image covers.
  ROTSYM_SHARED Span covered(const View& view, int row) const {
    return view.col.inside(row, view.row.inside(row, {0, cols}, image_rows), image_cols);
  }
};

// One image pixel that a sample reads.
struct Tap {
  int offset;        // in an image plane; always valid, so it can be loaded before `reads_image` is looked at
  bool reads_image;  // or else the sample is `Canvas::fill`
};

// Nearest-neighbour sampling without branches, for SIMD lanes and warps. It floors: a view's origin includes the
// half pixel that makes that round.
class Sampler {
 public:
  ROTSYM_SHARED explicit Sampler(const Canvas& canvas)
      : rows_(canvas.image_rows, canvas.edge), cols_(canvas.image_cols, canvas.edge), pitch_(canvas.image_cols) {}

  // For device code, which reads the pitch from the same `canvas` in its kernel parameters and so needs no copy.
  ROTSYM_SHARED Tap tap(const Canvas& canvas, const View& view, int row, int col) const {
    const int i = view.row.at(row, col), j = view.col.at(row, col);
    return {offset(canvas.image_cols, i, j),
            static_cast<bool>(int{rows_.reads(i)} & int{cols_.reads(j)})};  // && would branch
  }

  // The next two are for loops that step fixed-point coordinates themselves, which in idle lanes may wrap around. They
  // return plain integers, because GCC does not vectorise a loop over `Tap`.

  // The tap's offset in an image plane.
  int nearest(uint64_t row, uint64_t col) const { return offset(pitch_, whole_part(row), whole_part(col)); }
  // The same, or -1 for the fill value.
  int source(uint64_t row, uint64_t col) const {
    const int i = whole_part(row), j = whole_part(col);
    return offset(pitch_, i, j) | (rows_.reads(i) ? 0 : -1) | (cols_.reads(j) ? 0 : -1);
  }

 private:
  // The boundary rule along one axis of the image.
  class Axis {
   public:
    ROTSYM_SHARED Axis(int size, bool edge) : last_(size - 1), most_read_(edge ? ~0u : size - 1) {}

    ROTSYM_SHARED int clamp(int i) const {
      const int capped = i < last_ ? i : last_;
      return capped > 0 ? capped : 0;
    }
    ROTSYM_SHARED bool reads(int i) const { return static_cast<unsigned>(i) <= most_read_; }

   private:
    int last_;
    unsigned most_read_;
  };

  // Shifts the high word alone, since AVX2 has no 64-bit arithmetic shift.
  static int whole_part(uint64_t fixed) { return static_cast<int32_t>(fixed >> 32) >> (kFractionBits - 32); }

  ROTSYM_SHARED int offset(int pitch, int i, int j) const { return rows_.clamp(i) * pitch + cols_.clamp(j); }

  Axis rows_, cols_;
  int pitch_;
};

}  // namespace rotsym
