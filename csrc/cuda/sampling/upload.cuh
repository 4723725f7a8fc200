// Copies a small table of the host's to device memory, through kernel parameters.
#pragma once

#include "cuda/runtime/param_table.h"
#include "cuda/runtime/platform.cuh"

namespace rotsym::cuda {

template <class Table, class Entry>
__global__ void upload_kernel(const __grid_constant__ Table table, Entry* const target) {
  for (int i = threadIdx.x; i < table.count; i += blockDim.x) target[table.first + i] = table.entries[i];
}

// Returns `room`, which has space for `count` entries.
template <class Entry>
const Entry* upload(const Entry* entries, int count, void* room, const Stream& stream) {
  using Table = ParamTable<Entry, 3072 / sizeof(Entry)>;  // a kernel takes 4 KB of parameters
  Entry* const target = static_cast<Entry*>(room);
  for (int part = 0; part * Table::kCapacity < count; ++part)
    launch(upload_kernel<Table, Entry>, "copying a table", {1, kWarpSize}, stream,
           make_table<Table>(part, count, [&](int i) { return entries[i]; }), target);
  return target;
}

// The canvas for device code. `room` has space for a double for each channel, if they have fills of their own.
inline Canvas with_device_fills(Canvas canvas, void* room, const Stream& stream) {
  if (canvas.channel_fills) canvas.channel_fills = upload(canvas.channel_fills, canvas.channels, room, stream);
  return canvas;
}

}  // namespace rotsym::cuda
