// Passes a small table to a kernel by value, `Capacity` entries per launch. A copy from pageable host memory would
// synchronise, and a table cached on the device could be freed under a captured graph.
#pragma once

#include <algorithm>

#include "core/sampler.h"

namespace rotsym::cuda {

template <class Entry, int Capacity>
struct ParamTable {
  static constexpr int kCapacity = Capacity;
  int first, count;
  Entry entries[Capacity];
};

// Entries `part * kCapacity` onwards, of `total`.
template <class Table, class MakeEntry>
Table make_table(int part, int total, MakeEntry make_entry) {
  const int first = part * Table::kCapacity;
  Table entries{first, std::clamp(total - first, 0, int{Table::kCapacity})};
  for (int i = 0; i < entries.count; ++i) entries.entries[i] = make_entry(first + i);
  return entries;
}

using ViewTable = ParamTable<View, 32>;

}  // namespace rotsym::cuda
