// NEON with the dot product extension.
#pragma once

#include <arm_neon.h>

namespace forerun {
namespace {

constexpr int kVectors = 4;
constexpr int kTileRows = 4;
constexpr int kAccumulators = 24;

FORERUN_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
FORERUN_INLINE Floats load_half(const void* from) { return Floats(vcvt_f32_f16(load<float16x4_t>(from))); }
FORERUN_INLINE Floats load_bfloat(const void* from) { return Floats(widen(from) << 16); }
FORERUN_INLINE void store_half(Half* to, Floats x) { store(to, vcvt_f16_f32(float32x4_t(x))); }
FORERUN_INLINE Shorts load_bytes(const void* from) { return Shorts(vmovl_s8(load<int8x8_t>(from))); }
FORERUN_INLINE Ints load_signed(const void* from) {
  return Ints(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))));
}
FORERUN_INLINE Ints look_up(const uint8_t* table, Ints codes) {
  return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(codes)));
}
FORERUN_INLINE Shorts narrow(Ints a, Ints b) { return Shorts(vuzp1q_s16(int16x8_t(a), int16x8_t(b))); }

// All of x's lanes hold one pair.
FORERUN_INLINE Ints dot_pairs(Ints sum, Shorts w, Ints x) {
  const int32x4_t firsts = vmlal_laneq_s16(int32x4_t(sum), vmovn_s32(int32x4_t(w)), int16x8_t(x), 0);
  return Ints(vmlal_laneq_s16(firsts, vshrn_n_s32(int32x4_t(w), 16), int16x8_t(x), 1));
}

struct NarrowDot : ByteDot {
  static Ints add(Ints sum, Ints w, Ints x) {
    return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(w), int8x16_t(x)));
  }
};

using WideDot = NarrowDot;
using HeadroomDot = WideDot;

template <int kBits>
using Indices = SingleIndices<kBits>;

}  // namespace
}  // namespace forerun
