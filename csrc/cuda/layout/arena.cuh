// Typed access to the arena's header.
#pragma once

#include "cuda/layout/tile.h"
#include "cuda/runtime/platform.cuh"

namespace rotsym::cuda {

template <class T>
__device__ __forceinline__ Job& job_in(Quad<T>* arena) {
  return *reinterpret_cast<Job*>(arena + kJobQuad);
}
template <class T>
__device__ __forceinline__ ImageSource& source_in(Quad<T>* arena) {
  return *reinterpret_cast<ImageSource*>(arena + kSourceQuad);
}
template <class T>
__device__ __forceinline__ Tile* tiles_in(Quad<T>* arena) {
  return reinterpret_cast<Tile*>(arena + kTileTable);
}

}  // namespace rotsym::cuda
