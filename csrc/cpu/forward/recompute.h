// The fallback from Winograd's method: runs the forward pass again for the images, or views, that it rejected.
#pragma once

#include <algorithm>
#include <vector>

#include "core/plan.h"

namespace rotsym {

// `rows` index `values` seen as (-1, groups * heads), in rising order. They are gathered into smaller calls of
// forward(plan, arguments), unless they are most of the batch. Returns the sum of what those calls return.
template <class Real, class Forward>
int64_t recompute(const Plan& plan, const Arguments& arguments, std::vector<int64_t> rows, Forward forward) {
  constexpr int64_t kCopiedValues = 1 << 22;  // of images, at a time
  if (rows.empty()) return 0;
  const int64_t views = plan.per_view ? plan.view_count() : 1, results = int64_t{plan.groups} * plan.heads;
  if (3 * static_cast<int64_t>(rows.size()) > 2 * arguments.batch * views) return forward(plan, arguments);

  const int64_t size = plan.canvas.channels * plan.canvas.plane(), most = std::max<int64_t>(kCopiedValues / size, 1);
  Real* const images = static_cast<Real*>(arguments.inputs.images);
  std::stable_sort(rows.begin(), rows.end(), [&](int64_t a, int64_t b) { return a % views < b % views; });
  int64_t total = 0;
  for (auto first = rows.begin(), end = first; first != rows.end(); first = end) {
    while (end != rows.end() && end - first < most && *end % views == *first % views) ++end;
    const int64_t count = end - first;
    Plan part = plan;
    if (plan.per_view) part.views = {plan.views[*first % views]};
    std::vector<Real> copies(count > 1 ? count * size : 0), values(count * results);
    std::vector<int64_t> indices(kIndexSize * values.size());
    for (int64_t i = 0; count > 1 && i < count; ++i)
      std::copy_n(images + first[i] / views * size, size, &copies[i * size]);
    Arguments some{count, arguments.inputs, values.data(), indices.data(), {}};
    some.inputs.images = count > 1 ? copies.data() : images + *first / views * size;
    total += forward(part, some);
    for (int64_t i = 0; i < count * results; ++i) {
      const int64_t row = first[i / results], result = row * results + i % results;
      indices[kIndexSize * i + kIndexView] += row % views;
      static_cast<Real*>(arguments.values)[result] = values[i];
      std::copy_n(&indices[kIndexSize * i], kIndexSize, arguments.indices + kIndexSize * result);
    }
  }
  return total;
}

}  // namespace rotsym
