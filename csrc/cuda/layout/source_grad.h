// Where the adjoint of sampling puts the gradient of its source.
#pragma once

#include <cstdint>

namespace rotsym::cuda {

// Without `offsets`, the terms are added to the gradient at `values` by atomics, in any order. With them, they are
// listed as (offset, value) pairs, which the caller sums in a fixed order. Both arrays are then (samples, taps), and
// entries that add nothing are not written.
struct SourceGrad {
  void* values;  // null if no gradient is needed
  int64_t* offsets;
  int taps;
};

}  // namespace rotsym::cuda
