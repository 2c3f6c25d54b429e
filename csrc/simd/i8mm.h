// Arm's int8 matrix multiply, on top of NEON. A vector of sums is two outputs of one row, and then the same
// two of the next.
#pragma once

#include "simd/vector.h"

namespace forerun {
namespace {

// `x` is eight inputs of each of two rows, and `w` eight weights of each of two outputs.
FORERUN_INLINE Ints dot_square(Ints sums, Ints w, Ints x) {
  return Ints(vmmlaq_s32(int32x4_t(sums), int8x16_t(x), int8x16_t(w)));
}

// A load that the compiler does not turn into a copy of a register, which would take a vector pipe.
FORERUN_INLINE Ints load_afresh(const int32_t* from) {
  using Loose = int32_t __attribute__((vector_size(sizeof(Ints)), aligned(4), may_alias));
  return *reinterpret_cast<const volatile Loose*>(from);
}

// The first or the second four 16-bit units of a and b, in turns.
FORERUN_INLINE Ints zip_shorts(Ints a, Ints b, int half) {
  return Ints(half ? vzip2q_s16(int16x8_t(a), int16x8_t(b)) : vzip1q_s16(int16x8_t(a), int16x8_t(b)));
}

// The first or the second two lanes of a and b, in turns.
FORERUN_INLINE Ints zip_lanes(Ints a, Ints b, int half) {
  return Ints(half ? vzip2q_s32(int32x4_t(a), int32x4_t(b)) : vzip1q_s32(int32x4_t(a), int32x4_t(b)));
}

// The first or the second two lanes of a, and then those of b.
template <class V>
FORERUN_INLINE V zip_halves(V a, V b, int half) {
  return V(half ? vzip2q_s64(int64x2_t(a), int64x2_t(b)) : vzip1q_s64(int64x2_t(a), int64x2_t(b)));
}

}  // namespace
}  // namespace forerun
