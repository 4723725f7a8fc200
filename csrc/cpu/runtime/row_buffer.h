// A line buffer: the rows of one tile of a map, as [row][col][channel] of Vecs.
#pragma once

#include <algorithm>

#include "core/geometry.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/simd.h"

namespace rotsym::ROTSYM_TARGET {

// Calls body(channels), with a compile-time constant for counts so small that a loop would be mostly overhead.
template <class Body>
ROTSYM_INLINE void with_channels(int channels, Body body) {
  switch (channels) {
    case 1:
      return body(std::integral_constant<ptrdiff_t, 1>());
    case 2:
      return body(std::integral_constant<ptrdiff_t, 2>());
    case 3:
      return body(std::integral_constant<ptrdiff_t, 3>());
    case 4:
      return body(std::integral_constant<ptrdiff_t, 4>());
    default:
      return body(ptrdiff_t{channels});
  }
}

// It stores the newest `kept` rows. If that is fewer than all, they form a ring.
struct RowBuffer {
  Span rows, cols;  // rows outside `rows` are zero padding, and are not stored
  int channels = 0, kept = 1;
  ptrdiff_t pitch = 0;  // odd, which keeps neighbouring rows in different cache sets
  Vec* data = nullptr;

  RowBuffer() = default;
  RowBuffer(Scratch& scratch, Span rows, Span cols, int channels, int most = INT32_MAX)
      : rows(rows),
        cols(cols),
        channels(channels),
        kept(std::min(most, rows.size())),
        pitch((static_cast<ptrdiff_t>(cols.size()) * channels) | 1),
        data(scratch.take<Vec>(pitch * kept + kPerRegister)) {}

  Vec* at(int y, int x) const {
    const unsigned slot = kept == 1 ? 0 : static_cast<unsigned>(y - rows.begin) % kept;  // a division is slow
    return data + slot * pitch + static_cast<ptrdiff_t>(x - cols.begin) * channels;
  }

  // Fills an indirection buffer with the addresses of column x in `count` rows, `step` apart.
  void list(int first, int step, int count, int x, const Vec** addresses) const {
    const Vec *row = at(first, x), *const end = data + pitch * kept;
    for (; count > 0; --count) {
      *addresses++ = row;
      row += end - row > step * pitch ? step * pitch : (step - kept) * pitch;
    }
  }

  void zero(int y, Span some) const {
    if (!some.empty()) std::fill_n(at(y, some.begin), static_cast<ptrdiff_t>(some.size()) * channels, Vec{});
  }
  void zero() const { std::fill_n(data, pitch * kept, Vec{}); }
};

}  // namespace rotsym::ROTSYM_TARGET
