// Samples the rotated views of a bundle into rows of its first tile. It reads one of three sources: kLanes images
// interleaved into Vecs, a channels-last copy, or the caller's planar images.
#pragma once

#include <vector>

#include "cpu/runtime/bundle.h"
#include "cpu/runtime/row_buffer.h"
#include "cpu/sampling/images.h"
#include "cpu/sampling/lane_taps.h"

namespace rotsym::ROTSYM_TARGET {

class Gather {
 public:
  Gather(const Plan& plan, const Images& images)
      : plan_(plan),
        images_(images),
        segment_(std::clamp<int>(kSegmentBytes / kBytes / plan.canvas.channels / (plan.canvas.bilinear ? kTaps : 1), 8,
                                 kSegmentPixels)),
        tap_pitch_(plan.canvas.bilinear ? segment_ * plan.canvas.channels + kPerRegister : 0),
        tap_values_(kTaps * tap_pitch_),
        taps_(plan.canvas) {}

  // Whether kLanes interleaved images would stay in cache.
  static bool can_interleave(const Canvas& canvas) {
    return kLanes > 1 && canvas.plane() >= kLanes && canvas.plane() * canvas.channels * kBytes <= kInterleavedBytes;
  }

  // Allocates the interleaved copy, without which select() never makes one.
  void reserve(Scratch& scratch) {
    const int channels = plan_.canvas.channels;
    interleaved_ = scratch.take<Vec>(image_size() + channels) + channels;
    for (int c = 0; c < channels; ++c) interleaved_[c - channels] = fill_of(c);
  }

  // Call before a bundle's rows. If the bundle is one view of consecutive images, they are interleaved once for all
  // their views, which makes each sample a single vector load.
  void select(const Bundle& bundle) {
    taps_.select(plan_, bundle);
    for (int i = 0; i < kLanes; ++i) channels_last_[i] = images_.channels_last(bundle.lanes[i].image);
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
  static constexpr int kSegmentPixels = LaneTaps::kPixels;
  static constexpr int kSegmentBytes = 12 << 10;  // of a row, which stays in L1 while each lane in turn writes to it

  int64_t image_size() const { return plan_.canvas.plane() * plan_.canvas.channels; }
  Vec fill_of(int channel) const { return splat(static_cast<Real>(plan_.canvas.fill_of(channel))); }

  template <class Count>
  void read_interleaved(const Bundle& bundle, int y, Span cols, Count channels, Vec* out) const {
    const Vec* pixels = interleaved_;
    const Canvas canvas = plan_.canvas;
    const View view = plan_.views[bundle.lanes[0].view];
    if (taps_.blends() || canvas.boundary == Boundary::kReflect) {
      TapRow taps(canvas, view, Frame::kImage, canvas.image_box());
      taps.for_each_run(y, cols, [&](Span run) {
        Vec* const first = out + (run.begin - cols.begin) * channels;
        taps.read(pixels, {0, run.size()}, channels,
                  [=](ptrdiff_t x, ptrdiff_t c, Vec value) { first[x * channels + c] = value; });
      });
    } else {
      for (int x = cols.begin; x < cols.end; ++x) {
        const Vec* pixel = pixels + canvas.source(view, y, x) * channels;
        for (int c = 0; c < channels; ++c) *out++ = pixel[c];
      }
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
    for (int first = cols.begin; first < cols.end; first += segment_, out += segment_ * channels) {
      const int count = std::min(cols.end - first, segment_);
      LaneTaps::Segment taps;
      taps_.list(y, first, count, taps);
      if (!taps_.blends()) {
        read_tap(bundle, taps.offsets[0], count, channels, out);
        continue;
      }
      Vec* const values = tap_values_.data();
      const ptrdiff_t pitch = tap_pitch_;
      for (int t = 0; t < kTaps; ++t) read_tap(bundle, taps.offsets[t], count, channels, values + t * pitch);
      for (ptrdiff_t x = 0; x < count; ++x)
        for (ptrdiff_t i = x * channels; i < (x + 1) * channels; ++i)
          out[i] = blend(values[i], values[pitch + i], values[2 * pitch + i], values[3 * pitch + i], taps.across[x],
                         taps.down[x]);
    }
  }

  template <class Count>
  void read_tap(const Bundle& bundle, Ints* sources, int count, Count channels, Vec* out) const {
    if (channels_last_[0])
      read_channels_last(sources, count, channels, out);
    else
      read_planar(bundle, sources, count, channels, out);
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
#ifdef ROTSYM_ONE_LANE
    const Real* image = images_.planar(bundle.lanes[0].image);
    for (int x = 0; x < count; ++x)
      for (int c = 0; c < channels; ++c) *out++ = sources[x] < 0 ? fill_of(c) : image[c * plane + sources[x]];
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
    for (int c = 0; c < channels; ++c) {
      const Vec fill = fill_of(c);
      for (int x = 0; x < count; ++x) out[x * channels + c] = outside[x] ? fill : out[x * channels + c];
    }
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
  const int segment_;  // the pixels that read_by_lane() takes at once
  const ptrdiff_t tap_pitch_;
  mutable std::vector<Vec> tap_values_;  // [tap][pixel][channel] of a bilinear segment
  LaneTaps taps_;
  const Real* channels_last_[kLanes];  // of the lanes' images; the first is null if any is
  Vec* interleaved_ = nullptr;         // [pixel][channel]; pixel -1 is the fill
  int64_t interleaved_from_ = -1;
  bool reads_interleaved_ = false;
};

}  // namespace rotsym::ROTSYM_TARGET
