// The running maximum of each result. Blocks offer candidates in any order, and the same one always wins: the highest
// score, NaN above all, and among equals the lowest position.
#pragma once

#include "cuda/layout.h"
#include "cuda/platform.cuh"

namespace rotsym::cuda {

using Word = unsigned long long;

// A rank is an unsigned integer that sorts as its score does. No score has rank 0.
template <class Rank>
__device__ __forceinline__ Rank rank_of_bits(Rank bits) {
  constexpr Rank kSign = ~(~Rank{0} >> 1);
  return bits & kSign ? ~bits : bits | kSign;
}

// Adding zero turns -0 into +0.
__device__ __forceinline__ unsigned rank(float score) {
  return score != score ? ~0u : rank_of_bits(__float_as_uint(score + 0.0f));
}
__device__ __forceinline__ Word rank(double score) {
  return score != score ? ~Word{0} : rank_of_bits(Word(__double_as_longlong(score + 0.0)));
}

__device__ __forceinline__ void unrank(Word rank, float& score) {
  score = __uint_as_float(rank >> 31 ? rank & (~0u >> 1) : ~rank);
}
__device__ __forceinline__ void unrank(Word rank, double& score) {
  score = __longlong_as_double(rank >> 63 ? rank & (~Word{0} >> 1) : ~rank);
}

struct Candidate {
  Word rank, position;

  __device__ bool beats(const Candidate& other) const {
    return rank != other.rank ? rank > other.rank : position < other.position;
  }
};

// Starts as zeros. One word holds a 32-bit rank above an inverted 32-bit position, for a plain atomic maximum.
// Three words hold a rank, a position and a lock.
struct Keys {
  KeyFormat format;
  Word* words;

  __device__ void offer(int64_t result, Word rank, int view, int row, int col) const {
    const Candidate candidate{rank, (Word(view) * format.last_map.rows + row) * format.last_map.cols + col};
    if (format.words == 1) {
      atomicMax(words + result, candidate.rank << 32 | ~unsigned(candidate.position));
      return;
    }
    Word* lock = words + 3 * result + 2;
    volatile Word* key = words + 3 * result;
    // The position is written before the rank and read after it, so even a torn key only turns away losers.
    const auto wins = [&] {
      const Word held = key[0];
      __threadfence();
      return candidate.beats({held, key[1]});
    };
    while (wins()) {
      if (atomicExch(lock, Word{1})) continue;
      __threadfence();
      if (wins()) {
        key[1] = candidate.position;
        __threadfence();
        key[0] = candidate.rank;
      }
      __threadfence();
      atomicExch(lock, Word{0});
      return;
    }
  }

  // `index` gets the view, the row and the column.
  template <class T>
  __device__ void read(int64_t result, T& value, int64_t* index) const {
    const Word* key = words + format.words * result;
    const Candidate winner = format.words == 1 ? Candidate{key[0] >> 32, ~unsigned(key[0])} : Candidate{key[0], key[1]};
    const Word line = winner.position / format.last_map.cols;
    unrank(winner.rank, value);
    index[0] = line / format.last_map.rows;
    index[1] = line % format.last_map.rows;
    index[2] = winner.position % format.last_map.cols;
  }
};

}  // namespace rotsym::cuda
