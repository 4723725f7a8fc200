// Samples the rotated views of a bundle into rows of its first tile. It reads one of three sources: kLanes images
// interleaved into Vecs, a channels-last copy, or the caller's planar images.
#pragma once

#include "cpu/runtime/bundle.h"
#include "cpu/runtime/row_buffer.h"
#include "cpu/sampling/images.h"

namespace rotsym::ROTSYM_TARGET {

// Each lane's `Affine` in tile coordinates, as a structure of arrays. It is unsigned because it may wrap around in a
// lane that is outside its canvas.
struct LaneAffine {
  uint64_t origin[kLanes], per_row[kLanes], per_col[kLanes];

  void set(int lane, const Affine& map, int row, int col) {
    origin[lane] = map.fixed(row, col);
    per_row[lane] = map.per_row;
    per_col[lane] = map.per_col;
  }
};

class Gather {
 public:
  Gather(const Plan& plan, const Images& images) : plan_(plan), images_(images) {}

  // Whether kLanes interleaved images would stay in cache.
  static bool can_interleave(const Canvas& canvas) {
    return kLanes > 1 && canvas.plane() >= kLanes && canvas.plane() * canvas.channels * kBytes <= kInterleavedBytes;
  }

  // Allocates the interleaved copy, without which select() never makes one.
  void reserve(Scratch& scratch) {
    const int channels = plan_.canvas.channels;
    interleaved_ = scratch.take<Vec>(image_size() + channels) + channels;
    std::fill_n(interleaved_ - channels, channels, splat(static_cast<Real>(plan_.canvas.fill)));
  }

  // Call before a bundle's rows. If the bundle is one view of consecutive images, they are interleaved once for all
  // their views, which makes each sample a single vector load.
  void select(const Bundle& bundle) {
    for (int i = 0; i < kLanes; ++i) {
      const View& view = plan_.views[bundle.lanes[i].view];
      const int row = lane_of(&bundle.tiles[0].row, i), col = lane_of(&bundle.tiles[0].col, i);
      lane_of(&idle_, i) = i >= bundle.used ? -1 : 0;
      channels_last_[i] = images_.channels_last(bundle.lanes[i].image);
      rows_.set(i, view.row, row, col);
      cols_.set(i, view.col, row, col);
    }
    if (std::count(channels_last_, channels_last_ + kLanes, nullptr)) channels_last_[0] = nullptr;
    const Lane& first = bundle.lanes[0];
    reads_interleaved_ = interleaved_ && bundle.aligned;
    for (int i = 1; i < kLanes; ++i)
      reads_interleaved_ &= bundle.lanes[i].view == first.view && bundle.lanes[i].image == first.image + i;
    if (reads_interleaved_ && first.image != interleaved_from_) {
      interleave(first.image);
      interleaved_from_ = first.image;
    }
  }

  // Writes the pixels `cols` of row y, as [col][channel].
  void row(const Bundle& bundle, int y, Span cols, Vec* out) const {
    with_channels(plan_.canvas.channels, [&](auto channels) {
      if (reads_interleaved_)
        read_interleaved(bundle, y, cols, channels, out);
      else
        read_by_lane(bundle, y, cols, channels, out);
    });
  }

 private:
  static constexpr int64_t kInterleavedBytes = 8 << 20, kCachedBytes = 400 << 10;
  static constexpr int kSegmentPixels = 64;
  static constexpr int kSegmentBytes = 12 << 10;  // of a row, which stays in L1 while each lane in turn writes to it

  int64_t image_size() const { return plan_.canvas.plane() * plan_.canvas.channels; }

  template <class Count>
  void read_interleaved(const Bundle& bundle, int y, Span cols, Count channels, Vec* out) const {
    const Vec* pixels = interleaved_;
    const Canvas canvas = plan_.canvas;
    const View view = plan_.views[bundle.lanes[0].view];
    for (int x = cols.begin; x < cols.end; ++x) {
      const Vec* pixel = pixels + canvas.source(view, y, x) * channels;
      for (int c = 0; c < channels; ++c) *out++ = pixel[c];
    }
    // The layers evict large images from the cache, so prefetch the next row while they work on this one.
    if (image_size() * kBytes <= kCachedBytes) return;
    for (int x = cols.begin; x < cols.end; ++x) {
      const Vec* pixel = pixels + canvas.source(view, y + 1, x) * channels;
      for (int c = 0; c < channels; ++c) __builtin_prefetch(pixel + c, 0, 2);
    }
  }

  template <class Count>
  void read_by_lane(const Bundle& bundle, int y, Span cols, Count channels, Vec* out) const {
    const Sampler sampler(plan_.canvas);
    uint64_t rows[kLanes], columns[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = rows_.origin[i] + rows_.per_row[i] * y + rows_.per_col[i] * cols.begin;
      columns[i] = cols_.origin[i] + cols_.per_row[i] * y + cols_.per_col[i] * cols.begin;
    }
    const int segment = std::clamp<int>(kSegmentBytes / kBytes / channels, 8, kSegmentPixels);
    for (int left = cols.size(); left > 0; left -= segment, out += segment * channels) {
      const int count = std::min(left, segment);
      // 1. Offsets for all lanes. The compiler vectorises the inner loop, provided that it does not unroll it first.
      Ints sources[kSegmentPixels];  // offsets in an image plane, or -1 for the fill
      for (int x = 0; x < count; ++x) {
        ROTSYM_UNROLL_BY(1) for (int i = 0; i < kLanes; ++i) {
          lane_of(sources + x, i) = sampler.source(rows[i], columns[i]) | lane_of(&idle_, i);
          rows[i] += rows_.per_col[i];
          columns[i] += cols_.per_col[i];
        }
      }
      // 2. The loads.
      if (channels_last_[0])
        read_channels_last(sources, count, channels, out);
      else
        read_planar(bundle, sources, count, channels, out);
    }
  }

  template <class Count>
  void read_channels_last(const Ints* sources, int count, Count channels, Vec* out) const {
    if constexpr (kLanes > 1) {
      for (int x = 0; x < count; ++x, out += channels)
        transpose(
            kLanes, channels,
            [&](ptrdiff_t lane) { return channels_last_[lane] + lane_of(sources + x, lane) * channels; },
            pitched(reinterpret_cast<Real*>(out), kLanes));
    } else {
      // Full stores spill into the next pixel, which is written next. What follows the last pixel is restored.
      const Real* const pixels = channels_last_[0];
      const Register after = load(out + count * channels);
      for (int x = 0; x < count; ++x, out += channels)
        for (ptrdiff_t c = 0; c < channels; c += kWidth)
          StoreFull()(out + c, load(pixels + lane_of(sources + x, 0) * channels + c));
      StoreFull()(out, after);
    }
  }

  template <class Count>
  void read_planar(const Bundle& bundle, Ints* sources, int count, Count channels, Vec* out) const {
    const int64_t plane = plan_.canvas.plane();
    const Vec fill = splat(static_cast<Real>(plan_.canvas.fill));
#ifdef ROTSYM_ONE_LANE
    const Real* image = images_.planar(bundle.lanes[0].image);
    for (int x = 0; x < count; ++x)
      for (int c = 0; c < channels; ++c) *out++ = sources[x] < 0 ? fill : image[c * plane + sources[x]];
#else
    Ints outside[kSegmentPixels];
    for (int x = 0; x < count; ++x) {
      outside[x] = sources[x] < 0;
      sources[x] &= ~outside[x];
    }
    for (int lane = 0; lane < bundle.used; ++lane) {
      const Real* image = images_.planar(bundle.lanes[lane].image);
      ROTSYM_UNROLL_BY(4) for (int x = 0; x < count; ++x) {
        for (int c = 0; c < channels; ++c)
          lane_of(out + x * channels + c, lane) = image[c * plane + lane_of(sources + x, lane)];
      }
    }
    for (int x = 0; x < count; ++x)
      for (int c = 0; c < channels; ++c) out[x * channels + c] = outside[x] ? fill : out[x * channels + c];
#endif
  }

  void interleave(int64_t first_image) {
    const int64_t plane = plan_.canvas.plane(), channels = plan_.canvas.channels;
    for (int64_t c = 0; c < channels; ++c)
      transpose(kLanes, plane, pitched(images_.planar(first_image) + c * plane, image_size()),
                pitched(reinterpret_cast<Real*>(interleaved_ + c), channels * kLanes));
  }

  const Plan& plan_;
  const Images& images_;
  const Real* channels_last_[kLanes];  // of the lanes' images; the first is null if any is
  Vec* interleaved_ = nullptr;         // [pixel][channel]; pixel -1 is the fill
  int64_t interleaved_from_ = -1;
  bool reads_interleaved_ = false;
  LaneAffine rows_, cols_;
  Ints idle_;  // -1 in idle lanes, which read the fill value
};

}  // namespace rotsym::ROTSYM_TARGET
