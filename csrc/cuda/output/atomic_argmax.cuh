// A grid-wide argmax for each result. Blocks submit candidates in any order, and the same one always wins: the highest
// score, NaN above all, and among equals the lowest (view, row, column).
#pragma once

#include "cuda/layout/problem.h"
#include "cuda/runtime/platform.cuh"

namespace rotsym::cuda {

using Word = unsigned long long;

// A key is an unsigned integer that sorts as its score does, as in a radix sort. No score has key 0.
template <class Key>
__device__ __forceinline__ Key key_of_bits(Key bits) {
  constexpr Key kSign = ~(~Key{0} >> 1);
  return bits & kSign ? ~bits : bits | kSign;
}

// Adding zero turns -0 into +0.
__device__ __forceinline__ unsigned to_key(float score) {
  return score != score ? ~0u : key_of_bits(__float_as_uint(score + 0.0f));
}
__device__ __forceinline__ Word to_key(double score) {
  return score != score ? ~Word{0} : key_of_bits(Word(__double_as_longlong(score + 0.0)));
}

__device__ __forceinline__ void from_key(Word key, float& score) {
  score = __uint_as_float(key >> 31 ? key & (~0u >> 1) : ~key);
}
__device__ __forceinline__ void from_key(Word key, double& score) {
  score = __longlong_as_double(key >> 63 ? key & (~Word{0} >> 1) : ~key);
}

struct Candidate {
  Word key, position;

  __device__ bool beats(const Candidate& other) const {
    return key != other.key ? key > other.key : position < other.position;
  }
};

// The state starts as zeros. In the one-word format, a 32-bit key sits above a complemented 32-bit position, so an
// update is one atomicMax. The three-word format holds a key, a position and a spin lock.
struct AtomicArgmax {
  ArgmaxFormat format;
  Word* words;

  __device__ void update(int64_t result, Word key, int view, int row, int col) const {
    const Candidate candidate{key, (Word(view) * format.last_map.rows + row) * format.last_map.cols + col};
    if (format.words == 1) {
      atomicMax(words + result, candidate.key << 32 | ~unsigned(candidate.position));
      return;
    }
    Word* lock = words + ArgmaxFormat::kWideWords * result + 2;
    volatile Word* slot = words + ArgmaxFormat::kWideWords * result;
    // The position is written before the key and read after it, so even a torn read only rejects losers.
    const auto wins = [&] {
      const Word held = slot[0];
      __threadfence();
      return candidate.beats({held, slot[1]});
    };
    while (wins()) {
      if (atomicExch(lock, Word{1})) continue;
      __threadfence();
      if (wins()) {
        slot[1] = candidate.position;
        __threadfence();
        slot[0] = candidate.key;
      }
      __threadfence();
      atomicExch(lock, Word{0});
      return;
    }
  }

  template <class T>
  __device__ void read(int64_t result, T& value, int64_t* index) const {
    const Word* slot = words + format.words * result;
    const Candidate winner =
        format.words == 1 ? Candidate{slot[0] >> 32, ~unsigned(slot[0])} : Candidate{slot[0], slot[1]};
    const Word line = winner.position / format.last_map.cols;
    from_key(winner.key, value);
    index[kIndexView] = line / format.last_map.rows;
    index[kIndexRow] = line % format.last_map.rows;
    index[kIndexCol] = winner.position % format.last_map.cols;
  }
};

}  // namespace rotsym::cuda
