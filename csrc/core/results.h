// How the results of a call are numbered. A result is one element of `values`, with its argmax in `indices`.
#pragma once

#include "core/geometry.h"

namespace rotsym {

// The last axis of `indices`.
constexpr int kIndexView = 0, kIndexRow = 1, kIndexCol = 2, kIndexSize = 3;

// `values` is (batch, view_count, groups, heads) if `per_view`, and else (batch, groups, heads).
struct Results {
  int view_count, groups, heads;
  bool per_view;

  ROTSYM_SHARED int64_t per_image() const { return int64_t{per_view ? view_count : 1} * groups * heads; }

  // The result of a group's first head. `row` counts the axes before `groups`.
  ROTSYM_SHARED int64_t first_in_row(int64_t row, int group) const { return (row * groups + group) * heads; }
  ROTSYM_SHARED int64_t first_result(int64_t image, int view, int group) const {
    return first_in_row(per_view ? image * view_count + view : image, group);
  }

  ROTSYM_SHARED int64_t image_of(int64_t result) const { return result / per_image(); }
  ROTSYM_SHARED int group_of(int64_t result) const { return static_cast<int>(result / heads % groups); }
  ROTSYM_SHARED int head_of(int64_t result) const { return static_cast<int>(result % heads); }
};

}  // namespace rotsym
