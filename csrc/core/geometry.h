// Ranges and rectangles of pixels, for the host and the device alike.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define ROTSYM_SHARED __host__ __device__
#else
#define ROTSYM_SHARED
#endif

namespace rotsym {

// The half-open range [begin, end) of rows or columns.
struct Span {
  int begin = 0, end = 0;

  ROTSYM_SHARED bool empty() const { return end <= begin; }
  ROTSYM_SHARED int size() const { return empty() ? 0 : end - begin; }
  ROTSYM_SHARED bool contains(int i) const { return begin <= i && i < end; }
  ROTSYM_SHARED bool within(int size) const { return begin >= 0 && end <= size; }
  ROTSYM_SHARED Span shifted(int by) const { return {begin + by, end + by}; }
  ROTSYM_SHARED Span clipped(Span to) const {
    return {begin > to.begin ? begin : to.begin, end < to.end ? end : to.end};
  }
  // The smallest span that holds both.
  ROTSYM_SHARED Span joined(Span other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {begin < other.begin ? begin : other.begin, end > other.end ? end : other.end};
  }
};

struct Size {
  int rows, cols;
};

// A rectangle of pixels in one map.
struct Box {
  Span rows, cols;

  ROTSYM_SHARED int area() const { return rows.size() * cols.size(); }
  ROTSYM_SHARED Box clipped(Size map) const { return {rows.clipped({0, map.rows}), cols.clipped({0, map.cols})}; }
  // The smallest box that holds both.
  ROTSYM_SHARED Box joined(const Box& other) const { return {rows.joined(other.rows), cols.joined(other.cols)}; }
};

template <class Int>
ROTSYM_SHARED constexpr Int floor_div(Int a, Int positive) {
  return a / positive - (a % positive < 0);
}

template <class Int>
ROTSYM_SHARED constexpr Int ceil_div(Int a, Int positive) {
  return a / positive + (a % positive > 0);
}

}  // namespace rotsym
