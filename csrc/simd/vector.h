// The vector types of the instruction set being built, and what every set does alike.
//
// A set's header gives:
//   kLanes, kVectors, kTileRows  a matmul tile is kVectors * kLanes outputs by up to kTileRows rows
//   kAccumulators                registers that a float tile may fill
//   fma, load_half, store_half, load_bfloat
//   load_bytes, dot_pairs        signed bytes as 16-bit integers, and exact dot products of pairs of those
//   load_signed, look_up         signed bytes as lanes; each byte's entry in a table of 16
//   Indices                      a vector of indices into a table of 2^kBits halves, as SingleIndices is
//   bit_field                    `words >> shift & mask`, where every byte has the same mask
//   narrow                       two vectors whose lanes fit 16 bits, as one
//   NarrowDot, WideDot           exact dot products of int8 activations with 4-bit and 8-bit weights
//   HeadroomDot                  as WideDot, for activations with headroom; it may take two steps at once
//
// Each build lives in an unnamed namespace and uses no standard templates: the linker would be free to pick
// one set's copy of those for all.
#pragma once

#include "kernels.h"

// Unrolled, these take many minutes to compile.
#if defined(FORERUN_SIMDE) || defined(__SANITIZE_ADDRESS__) || defined(FORERUN_PORTABLE)
#define FORERUN_INLINE inline
#define FORERUN_ROLLED
#if defined(FORERUN_SIMDE) && \
    defined(FORERUN_AVX512VNNI)  // even what the compiler unrolls unasked is too much
#define FORERUN_UNROLL _Pragma("GCC unroll 1")
#else
#define FORERUN_UNROLL
#endif
#else
#define FORERUN_INLINE [[gnu::always_inline]] inline
#define FORERUN_UNROLL _Pragma("GCC unroll 32")
#define FORERUN_ROLLED _Pragma("GCC unroll 1")
#endif

namespace forerun {
namespace {

#if defined(FORERUN_AVX512VNNI) || defined(FORERUN_AVX512BW)
#define FORERUN_AVX512
constexpr int kLanes = 16;
#elif defined(FORERUN_AVX2) || defined(FORERUN_AVXVNNI)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));

template <class T>
FORERUN_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
FORERUN_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

FORERUN_INLINE Floats splat(float x) { return x - Floats{}; }
FORERUN_INLINE Ints splat(int32_t x) { return x + Ints{}; }

// For sets on which the compiler finds good conversions by itself.
FORERUN_INLINE Words widen(const void* from) {
  using Part = uint16_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Part>(from), Words);
}
FORERUN_INLINE Shorts widen_bytes(const void* from) {
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Bytes>(from), Shorts);
}
FORERUN_INLINE Ints widen_signed(const void* from) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(from), Ints);
}
FORERUN_INLINE Shorts low_halves(Ints a, Ints b) {
  using Part = int16_t __attribute__((vector_size(2 * kLanes)));
  const Part parts[] = {__builtin_convertvector(a, Part), __builtin_convertvector(b, Part)};
  return load<Shorts>(parts);
}

// Indices that are read one by one. Reading what a vector has just written is slow, so they are set well
// ahead.
template <int kBits>
struct SingleIndices {
  static constexpr bool kSetAhead = true;

  // Each is the low byte of a half of `low`, under the top bits of that half of `high`.
  FORERUN_INLINE void set(Halves low, Halves high) {
    store(at, (low & 255) | high >> 8 >> (16 - kBits) << 8);
  }

  FORERUN_INLINE Halves entries(const uint16_t* table) const {
    Halves found = {};
    FORERUN_UNROLL
    for (int i = 0; i < 2 * kLanes; ++i) found[i] = table[at[i]];
    return found;
  }

  uint16_t at[2 * kLanes];
};

// A dot product whose lanes each take 4 bytes of weights and 4 of activations, and sum in 32 bits.
struct ByteDot {
  using Input = int8_t;
  static constexpr int kStep = 4;  // inputs a lane
  static constexpr int kBias = 0;  // added to an 8-bit weight when it is packed
  static Ints weights(const uint8_t* from) { return load<Ints>(from); }
  // The four bytes at this place in a group, as every lane meets them.
  static Ints inputs(const void* group, int word) {
    return splat(load<int32_t>(static_cast<const int32_t*>(group) + word));
  }
  static int32_t seed(int32_t start) { return start; }
  static Ints finish(Ints sum) { return sum; }

  static constexpr bool kShort = false;  // whether a lane is two 16-bit sums, of two bytes each
  static int32_t seeds(int32_t low, int32_t high) { return low + high; }
  static Ints factors(Ints scales) { return scales; }
  static Ints add_scaled(Ints total, Ints sum, Ints factors) { return total + sum * factors; }
};

}  // namespace
}  // namespace forerun

#if defined(FORERUN_AVX512) || defined(FORERUN_AVX2) || defined(FORERUN_AVXVNNI)
#include "simd/x86.h"
#elif defined(FORERUN_NEON) || defined(FORERUN_I8MM)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif
