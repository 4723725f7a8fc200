// Packs planes into the lanes of a vector, so that a tap is one load for all of them, and unpacks them again.
#pragma once

#include <algorithm>

#include "core/geometry.h"
#include "cpu/runtime/simd.h"

namespace rotsym::ROTSYM_TARGET {

// A `Pixel` is a Register, or this where there are few planes.
typedef Real NarrowPixel __attribute__((vector_size(16)));

template <class Pixel>
constexpr int kGroupSize = sizeof(Pixel) / sizeof(Real);

// Calls body(a Pixel that suits so many planes).
template <class Body>
void with_pixel(int64_t planes, Body body) {
  if (planes <= kWidth / 2) return body(NarrowPixel{});
  body(Register{});
}

// The layout (batch, views, channels, rows, cols). Its planes are numbered by image and channel, within one view.
template <class T = Real>
struct PlaneStack {
  T* data;
  int64_t batch;
  int views, channels;
  Size size;

  int64_t planes() const { return batch * channels; }
  T* plane(int64_t number, int view) const {
    return data + ((number / channels * views + view) * channels + number % channels) * size.rows * size.cols;
  }
};

// Consecutive planes of one view, one for each lane. Idle lanes repeat the last plane.
template <class Pixel, class T = Real>
class PlaneGroup {
 public:
  static constexpr int kSize = kGroupSize<Pixel>;

  PlaneGroup(const PlaneStack<T>& stack, int64_t group, int view)
      : used_(static_cast<int>(std::min<int64_t>(kSize, stack.planes() - group * kSize))), pitch_(stack.size.cols) {
    for (int i = 0; i < kSize; ++i) planes_[i] = stack.plane(group * kSize + std::min(i, used_ - 1), view);
  }

  // Into [row][col] of the box.
  __attribute__((noinline)) void pack(const Box& box, Pixel* pixels) const {
    const auto block = [&](ptrdiff_t from, ptrdiff_t to) ROTSYM_INLINED {
      Pixel square[kSize];
      ROTSYM_UNROLL for (int i = 0; i < kSize; ++i) {
        square[i] = __builtin_convertvector(*reinterpret_cast<const Run*>(planes_[i] + from), Pixel);
      }
      transpose(square);
      ROTSYM_UNROLL for (int i = 0; i < kSize; ++i) pixels[to + i] = square[i];
    };
    for_each_block(box, block, [&](ptrdiff_t from, ptrdiff_t to) {
      for (int i = 0; i < kSize; ++i) reinterpret_cast<Real*>(pixels + to)[i] = static_cast<Real>(planes_[i][from]);
    });
  }

  __attribute__((noinline)) void unpack(const Pixel* pixels, const Box& box) const {
    const auto block = [&](ptrdiff_t to, ptrdiff_t from) ROTSYM_INLINED {
      Pixel square[kSize];
      ROTSYM_UNROLL for (int i = 0; i < kSize; ++i) square[i] = pixels[from + i];
      transpose(square);
      ROTSYM_UNROLL for (int i = 0; i < kSize; ++i) {
        if (i < used_) *reinterpret_cast<Run*>(planes_[i] + to) = __builtin_convertvector(square[i], Run);
      }
    };
    for_each_block(box, block, [&](ptrdiff_t to, ptrdiff_t from) {
      for (int i = 0; i < used_; ++i) planes_[i][to] = static_cast<T>(reinterpret_cast<const Real*>(pixels + from)[i]);
    });
  }

  // Asks for a part of a row. The hardware's prefetchers do not follow a walk from tile to tile.
  ROTSYM_INLINE void prefetch(ptrdiff_t y, Span cols) const {
    constexpr int kLine = 64 / sizeof(T);
    for (int i = 0; i < used_; ++i)
      for (int x = cols.begin; x < cols.end + kLine - 1; x += kLine)
        __builtin_prefetch(planes_[i] + y * pitch_ + std::min(x, cols.end - 1), 0, 2);
  }

 private:
  typedef T Run __attribute__((vector_size(kSize * sizeof(T)), aligned(sizeof(T))));  // kSize pixels of one plane

  // Calls block(offset in a plane, offset in the box) for runs of kSize pixels, of which a row's last two may overlap,
  // or else single(the same) for each pixel.
  template <class Block, class Single>
  ROTSYM_INLINE void for_each_block(const Box& box, Block block, Single single) const {
    const bool contiguous = box.cols.size() == pitch_;
    const ptrdiff_t rows = contiguous ? 1 : box.rows.size(), cols = contiguous ? box.area() : box.cols.size();
    for (ptrdiff_t y = 0; y < rows; ++y) {
      const ptrdiff_t first = (box.rows.begin + y) * pitch_ + box.cols.begin;
      for (ptrdiff_t x = 0; cols < kSize && x < cols; ++x) single(first + x, y * cols + x);
      for (ptrdiff_t next = 0; cols >= kSize && next < cols; next += kSize) {
        const ptrdiff_t x = std::min(next, cols - kSize);
        block(first + x, y * cols + x);
      }
    }
  }

  T* planes_[kSize];
  int used_;
  ptrdiff_t pitch_;
};

}  // namespace rotsym::ROTSYM_TARGET
