// Moves pixels between the images and a bundle's canvas.
#pragma once

#include "cpu/bundle.h"
#include "cpu/rows.h"

namespace rotsym::ROTSYM_TARGET {

// Of a fixed-point coordinate, by shifts that every instruction set has for vectors.
ROTSYM_INLINE int whole_part(uint64_t fixed) { return static_cast<int32_t>(fixed >> 32) >> (kFractionBits - 32); }

// One source coordinate in every lane, as a function of the window's pixel. Lanes beyond their canvas may wrap around.
struct LaneAffine {
  uint64_t origin[kLanes], per_row[kLanes], per_col[kLanes];

  void set(int lane, const Affine& map, int row, int col) {
    origin[lane] = map.fixed(row, col), per_row[lane] = map.per_row, per_col[lane] = map.per_col;
  }
};

class Gather {
 public:
  Gather(const Plan& plan, const void* images) : plan_(plan), images_(static_cast<const Real*>(images)) {}

  // Gives it room to interleave kLanes images, if they are small enough to stay in cache.
  void reserve(Scratch& scratch) {
    if (plan_.canvas.plane() < kLanes || image_size() * kBytes > kInterleavedBytes) return;
    const int channels = plan_.canvas.channels;
    interleaved_ = scratch.take<Vec>(image_size() + channels) + channels;
    std::fill_n(interleaved_ - channels, channels, splat(static_cast<Real>(plan_.canvas.fill)));
  }

  // Comes before a bundle's rows. Where it is one view of consecutive images, interleaving them once makes each pixel a
  // single load.
  void select(const Bundle& bundle) {
    for (int i = 0; i < kLanes; ++i) {
      const View& view = plan_.views[bundle.lanes[i].view];
      const int row = lane_of(&bundle.stages[0].row, i), col = lane_of(&bundle.stages[0].col, i);
      lane_of(&idle_, i) = i >= bundle.used;
      rows_.set(i, view.row, row, col), cols_.set(i, view.col, row, col);
    }
    const Lane& first = bundle.lanes[0];
    whole_vectors_ = interleaved_ && bundle.aligned;
    for (int i = 1; i < kLanes; ++i)
      whole_vectors_ &= bundle.lanes[i].view == first.view && bundle.lanes[i].image == first.image + i;
    if (whole_vectors_ && first.image != interleaved_from_) interleave(interleaved_from_ = first.image);
  }

  // Writes the pixels `cols` of row y, as [col][channel].
  void row(const Bundle& bundle, int y, Span cols, Vec* out) const {
    with_channels(plan_.canvas.channels, [&](auto channels) {
      whole_vectors_ ? copy_vectors(bundle, y, cols, channels, out) : copy_lanes(bundle, y, cols, channels, out);
    });
  }

 private:
  static constexpr int64_t kInterleavedBytes = 8 << 20;
  static constexpr int kPiecePixels = 64;
  static constexpr int kPieceBytes = 12 << 10;  // of a row, which stays in L1 while each lane in turn writes to it

  int64_t image_size() const { return plan_.canvas.plane() * plan_.canvas.channels; }

  template <class Count>
  void copy_vectors(const Bundle& bundle, int y, Span cols, Count channels, Vec* out) const {
    const Vec* pixels = interleaved_;
    const Canvas canvas = plan_.canvas;
    const View view = plan_.views[bundle.lanes[0].view];
    for (int x = cols.begin; x < cols.end; ++x) {
      const Vec* pixel = pixels + canvas.source(view, y, x) * channels;
      for (int c = 0; c < channels; ++c) *out++ = pixel[c];
    }
  }

  template <class Count>
  void copy_lanes(const Bundle& bundle, int y, Span cols, Count channels, Vec* out) const {
    const Canvas canvas = plan_.canvas;
    const int64_t plane = canvas.plane();
    const Vec fill = splat(static_cast<Real>(canvas.fill));
    const int unless_edge = canvas.edge ? 0 : -1;
    uint64_t rows[kLanes], columns[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = rows_.origin[i] + rows_.per_row[i] * y + rows_.per_col[i] * cols.begin;
      columns[i] = cols_.origin[i] + cols_.per_row[i] * y + cols_.per_col[i] * cols.begin;
    }
    const int piece = std::clamp<int>(kPieceBytes / kBytes / channels, 8, kPiecePixels);
    for (int left = cols.size(); left > 0; left -= piece, out += piece * channels) {
      const int count = std::min(left, piece);
      // 1. The nearest pixel of every lane at once, without a branch.
      uint32_t nearest[kPiecePixels][kLanes];
      Ints outside[kPiecePixels];
      for (int x = 0; x < count; ++x) _Pragma("GCC unroll 1") for (int i = 0; i < kLanes; ++i) {
          const int row = whole_part(rows[i]), col = whole_part(columns[i]);
          const int near_row = std::min(std::max(row, 0), canvas.image_rows - 1),
                    near_col = std::min(std::max(col, 0), canvas.image_cols - 1);
          const int away = ((row ^ near_row) | (col ^ near_col)) & unless_edge;
          nearest[x][i] = away ? 0 : near_row * canvas.image_cols + near_col;
          lane_of(outside + x, i) = away;
          rows[i] += rows_.per_col[i], columns[i] += cols_.per_col[i];
        }
      // 2. Their values, a lane at a time.
      for (int lane = 0; lane < bundle.used; ++lane) {
        const Real* image = images_ + bundle.lanes[lane].image * image_size();
        _Pragma("GCC unroll 4") for (int x = 0; x < count; ++x) for (int c = 0; c < channels; ++c)
            lane_of(out + x * channels + c, lane) = image[c * plane + nearest[x][lane]];
      }
      // 3. The fill.
      for (int x = 0; x < count; ++x) {
        const Ints filled = outside[x] | idle_;
        for (int c = 0; c < channels; ++c) out[x * channels + c] = filled ? fill : out[x * channels + c];
      }
    }
  }

  void interleave(int64_t first_image) {
    const int64_t plane = plan_.canvas.plane(), channels = plan_.canvas.channels;
    for (int64_t c = 0; c < channels; ++c) {
      const Real* images = images_ + first_image * image_size() + c * plane;
      // The last square overlaps the one before it.
      for (int64_t next = 0; next < plane; next += kLanes) {
        const int64_t start = std::min(next, plane - kLanes);
        Vec square[kLanes];
        ROTSYM_UNROLL for (int i = 0; i < kLanes; ++i)
            std::memcpy(&square[i], images + i * image_size() + start, kBytes);
        transpose(square);
        ROTSYM_UNROLL for (int i = 0; i < kLanes; ++i) interleaved_[(start + i) * channels + c] = square[i];
      }
    }
  }

  const Plan& plan_;
  const Real* images_;
  Vec* interleaved_ = nullptr;  // [pixel][channel]; pixel -1 is the fill
  int64_t interleaved_from_ = -1;
  bool whole_vectors_ = false;
  LaneAffine rows_, cols_;
  Ints idle_;
};

// The adjoint of Gather: adds the gradient of a bundle's canvas to that of the images.
inline void scatter(const Plan& plan, const Bundle& bundle, const Rows& grad, Real* grad_images) {
  const int64_t plane = plan.canvas.plane(), channels = plan.canvas.channels;
  const Canvas canvas = plan.canvas;
  const Box box = bundle.stages[0].valid;
  for (int y = box.rows.begin; y < box.rows.end; ++y) {
    const Vec* row = grad.at(y, box.cols.begin);
    for (int lane = 0; lane < bundle.used; ++lane) {
      Real* image = grad_images + bundle.lanes[lane].image * channels * plane;
      const View view = plan.views[bundle.lanes[lane].view];
      const int top = lane_of(&bundle.stages[0].row, lane), left = lane_of(&bundle.stages[0].col, lane);
      const Span cols = box.cols.clipped({-left, canvas.cols - left});
      if (y + top < 0 || y + top >= canvas.rows) continue;
      for (int x = cols.begin; x < cols.end; ++x) {
        const int source = canvas.source(view, y + top, x + left);
        if (source < 0) continue;
        for (int c = 0; c < channels; ++c)
          image[c * plane + source] += lane_of(row + (x - box.cols.begin) * channels + c, lane);
      }
    }
  }
}

}  // namespace rotsym::ROTSYM_TARGET
