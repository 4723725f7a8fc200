// Lists the winners for the backward pass, in either layout. A winner is the argmax of one result.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "core/plan.h"
#include "cpu/runtime/threads.h"

namespace rotsym {

struct Winner {
  int64_t image;
  int group, view, row, col, head;
  bool first_in_view, first_at_pixel;  // whether its view, or its pixel, differs from the previous winner's
  double grad;
};

// The winners with a non-zero gradient, sorted by group, image, view, row, column and head.
template <class Real>
std::vector<Winner> collect_winners(const Plan& plan, const Arguments& arguments, const Threads& threads) {
  constexpr uint64_t kNoGradient = ~uint64_t{0};
  const Real* const grads = static_cast<const Real*>(arguments.values);
  const int64_t results = arguments.batch * plan.results_per_image(), per_image = plan.results_per_image();
  const int heads = plan.heads;

  // 1. Check the indices, and sort the heads of each group by a key of four 16-bit fields.
  std::vector<uint64_t> keys(results);
  threads.worth(heads > 1 ? 30.0 * results : 0).for_each(arguments.batch, [&](int64_t image) {
    const auto within = [](int64_t i, Span span) { return span.begin <= i && i < span.end; };
    for (int64_t first = image * per_image; first < (image + 1) * per_image; first += heads) {
      for (int head = 0; head < heads; ++head) {
        const int64_t* index = arguments.indices + kIndexSize * (first + head);
        const int64_t view = index[kIndexView], row = index[kIndexRow], col = index[kIndexCol];
        if (!within(view, {0, plan.view_count()}) || !within(row, plan.scored_rows()) ||
            !within(col, plan.scored_cols()))
          throw std::invalid_argument("indices lie outside the views or the bound");
        keys[first + head] = grads[first + head] == 0 ? kNoGradient : view << 48 | row << 32 | col << 16 | head;
      }
      std::sort(keys.begin() + first, keys.begin() + first + heads);
    }
  });

  // 2. Concatenate them.
  std::vector<Winner> winners;
  winners.reserve(results);
  for (int group = 0; group < plan.groups; ++group)
    for (int64_t image = 0; image < arguments.batch; ++image)
      for (int view = 0; view < (plan.per_view ? plan.view_count() : 1); ++view) {
        const int64_t first = plan.result(image, view, group, 0);
        uint64_t previous = kNoGradient;
        for (int64_t i = first; i < first + heads && keys[i] != kNoGradient; previous = keys[i++]) {
          const auto field = [key = keys[i]](int shift) { return static_cast<int>(key >> shift & 0xffff); };
          const uint64_t change = keys[i] ^ previous;
          winners.push_back({image, group, field(48), field(32), field(16), field(0), change >> 48 != 0,
                             change >> 16 != 0, grads[first + field(0)]});
        }
      }
  return winners;
}

}  // namespace rotsym
