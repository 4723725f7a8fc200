// The SIMD types. Everything in namespace ROTSYM_TARGET is compiled once per instruction set, dtype and layout.
//
// A `Register` is a hardware vector of kWidth Reals. A `Vec` is one element of a map: one channel of one pixel.
//
// In the many-lanes layout a Vec is a Register, whose kLanes lanes belong to independent tiles, usually of kLanes
// images. Maps are then batch-blocked, like HWC16n: every lane is busy whatever the channel count, every load is
// aligned, and no convolution needs a shuffle.
//
// Where tiles are too few for that, the same source runs in the one-lane layout (ROTSYM_ONE_LANE). A Vec is then a
// scalar, maps are plain HWC, and a Register holds kWidth neighbouring channels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __AVX512F__
#include <immintrin.h>
#endif

#define ROTSYM_INLINE inline __attribute__((always_inline))
#define ROTSYM_INLINED __attribute__((always_inline))  // the same for a lambda
#define ROTSYM_NOINLINE __attribute__((noinline))
#define ROTSYM_PRAGMA(text) _Pragma(#text)
#define ROTSYM_UNROLL_BY(count) ROTSYM_PRAGMA(GCC unroll count)
#define ROTSYM_UNROLL ROTSYM_UNROLL_BY(32)

namespace rotsym::ROTSYM_TARGET {

#if defined(__AVX512F__)
constexpr int kRegisterBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kRegisterBytes = 16, kRegisters = 32;
#else
constexpr int kRegisterBytes = 16, kRegisters = 16;
#endif

using Real = ROTSYM_REAL;
typedef Real Register __attribute__((vector_size(kRegisterBytes)));
using RegisterInts = decltype(Register{} < Register{});  // also the result of a comparison

#ifdef ROTSYM_ONE_LANE
using Vec = Real;
using Ints = int;
#else
using Vec = Register;
using Ints = RegisterInts;
#endif

constexpr int kBytes = sizeof(Vec), kLanes = kBytes / sizeof(Real), kWidth = kRegisterBytes / sizeof(Real);
constexpr int kPerRegister = kWidth / kLanes;  // the channels that a Register holds
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

constexpr int registers_of(int channels) { return (channels + kPerRegister - 1) / kPerRegister; }

ROTSYM_INLINE Vec splat(Real x) { return x - Vec{}; }

ROTSYM_INLINE Register load(const void* address) {
  Register x;
  std::memcpy(&x, address, sizeof x);
  return x;
}

// A mask of the first `count` lanes.
ROTSYM_INLINE RegisterInts first_lanes(int count) {
  RegisterInts lane;
  for (int i = 0; i < kWidth; ++i) lane[i] = i;
  return lane < count;
}

// Stores a full register at an unaligned address.
struct StoreFull {
  ROTSYM_INLINE void operator()(void* address, Register x) const {
    typedef Real Unaligned __attribute__((vector_size(kRegisterBytes), aligned(sizeof(Real))));
    *static_cast<Unaligned*>(address) = x;
  }
};
// Stores the first `count` lanes. Without AVX-512 this is load, blend and store, so buffers need a register of slack.
struct StoreMasked {
#ifdef __AVX512F__
  __mmask16 words;
  explicit StoreMasked(int count) : words((1u << count * (sizeof(Real) / 4)) - 1) {}
  ROTSYM_INLINE void operator()(void* address, Register x) const { _mm512_mask_storeu_ps(address, words, __m512(x)); }
#else
  RegisterInts mask;
  explicit StoreMasked(int count) : mask(first_lanes(count)) {}
  ROTSYM_INLINE void operator()(void* address, Register x) const { StoreFull()(address, mask ? x : load(address)); }
#endif
};

// A non-temporal store, which does not read the cache line first. Returns false, and stores nothing, unless the
// register fills that line. finish_streaming() orders such stores before later ones.
#ifdef __AVX512F__
ROTSYM_INLINE bool stream(Real* address, Register x) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof x) return false;
  _mm512_stream_ps(reinterpret_cast<float*>(address), __m512(x));
  return true;
}
ROTSYM_INLINE void finish_streaming() { _mm_sfence(); }
#else
ROTSYM_INLINE bool stream(Real*, Register) { return false; }
ROTSYM_INLINE void finish_streaming() {}
#endif

// Calls body(pixel, channel, store) for each register of `pixels` x `channels`. In the one-lane layout a pixel's last
// register may be a remainder, for which `store` is masked.
template <class Body>
ROTSYM_INLINE void for_each_register(ptrdiff_t pixels, ptrdiff_t channels, Body body) {
  const ptrdiff_t full = channels / kPerRegister * kPerRegister;
  for (ptrdiff_t pixel = 0; full && pixel < pixels; ++pixel)
    for (ptrdiff_t c = 0; c < full; c += kPerRegister) body(pixel, c, StoreFull());
  if (full == channels) return;
  const StoreMasked store(static_cast<int>(channels - full));
  for (ptrdiff_t pixel = 0; pixel < pixels; ++pixel) body(pixel, full, store);
}

// Pins a value in a register, where the compiler would fold its load into each instruction that uses it.
ROTSYM_INLINE Register in_register(Register x) {
#ifdef __AVX2__
  asm("" : "+v"(x));
#endif
  return x;
}

// max, which returns `b` if either is NaN, as maxps does.
template <class T>
ROTSYM_INLINE T larger(T a, T b) {
#if defined(__AVX2__) && !defined(__clang__)
  // GCC compiles the portable form to a compare and a blend.
  if constexpr (sizeof(T) == kRegisterBytes) {
    T result;
    if constexpr (sizeof(Real) == 4)
      asm("vmaxps %2, %1, %0" : "=v"(result) : "v"(a), "v"(b));
    else
      asm("vmaxpd %2, %1, %0" : "=v"(result) : "v"(a), "v"(b));
    return result;
  }
#endif
  return a > b ? a : b;
}

// min, which returns `b` if either is NaN.
template <class T>
ROTSYM_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

ROTSYM_INLINE Register magnitude(Register x) {
  return reinterpret_cast<Register>(reinterpret_cast<RegisterInts>(x) & ~reinterpret_cast<RegisterInts>(-Register{}));
}

// One lane, as a scalar access. Subscripting a vector by a variable makes compilers load and store all of it.
ROTSYM_INLINE Real& lane_of(Vec* vector, int lane) { return reinterpret_cast<Real*>(vector)[lane]; }
ROTSYM_INLINE Real lane_of(const Vec* vector, int lane) { return reinterpret_cast<const Real*>(vector)[lane]; }
typedef std::conditional_t<sizeof(Ints) / kLanes == 8, int64_t, int32_t> __attribute__((may_alias)) Int;
ROTSYM_INLINE Int& lane_of(Ints* vector, int lane) { return reinterpret_cast<Int*>(vector)[lane]; }
ROTSYM_INLINE int lane_of(const Ints* vector, int lane) {
  return static_cast<int>(reinterpret_cast<const Int*>(vector)[lane]);
}

ROTSYM_INLINE bool any(RegisterInts mask) {
#ifdef __AVX512F__
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#else
  uint64_t words[sizeof mask / 8], bits = 0;
  std::memcpy(words, &mask, sizeof mask);
  for (const uint64_t word : words) bits |= word;
  return bits != 0;
#endif
}

// Deinterleaves: every other lane of `a` and then of `b`, starting at lane `First`.
template <int First, class V, int... I>
ROTSYM_INLINE V alternate(V a, V b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * I + First)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(2 * I + First)...});
#endif
}
template <class V>
ROTSYM_INLINE V evens(V a, V b) {
  return alternate<0>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(Real)>());
}
template <class V>
ROTSYM_INLINE V odds(V a, V b) {
  return alternate<1>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(Real)>());
}

template <class T, int Side>
ROTSYM_INLINE void transpose(T (&square)[Side]) {
  if constexpr (Side > 1) {
    ROTSYM_UNROLL for (int round = 1; round < Side; round *= 2) {
      T next[Side];
      ROTSYM_UNROLL for (int i = 0; i < Side / 2; ++i) {
        next[i] = evens(square[2 * i], square[2 * i + 1]);
        next[i + Side / 2] = odds(square[2 * i], square[2 * i + 1]);
      }
      ROTSYM_UNROLL for (int i = 0; i < Side; ++i) square[i] = next[i];
    }
  }
}

// Reduces `Count` registers together. The sum of register i ends up in lane i % kWidth of register i / kWidth.
template <int Count, int Lanes = kWidth>
ROTSYM_INLINE void horizontal_sums(Register* registers) {
  if constexpr (Lanes > 1) {
    ROTSYM_UNROLL for (int i = 0; i < Count; i += 2) {
      const Register a = registers[i], b = registers[i + 1 < Count ? i + 1 : i];
      registers[i / 2] = evens(a, b) + odds(a, b);
    }
    horizontal_sums<(Count + 1) / 2, Lanes / 2>(registers);
  }
}

ROTSYM_INLINE Real sum(Real x) { return x; }
ROTSYM_INLINE Real sum(Register x) {
  horizontal_sums<1>(&x);
  return x[0];
}

}  // namespace rotsym::ROTSYM_TARGET
