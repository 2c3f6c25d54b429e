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
FORERUN_INLINE Floats load_bfloat(const void* from) {
  return Floats(vshll_n_u16(load<uint16x4_t>(from), 16));
}
FORERUN_INLINE void store_half(Half* to, Floats x) { store(to, vcvt_f16_f32(float32x4_t(x))); }
FORERUN_INLINE Shorts load_bytes(const void* from) { return Shorts(vmovl_s8(load<int8x8_t>(from))); }
FORERUN_INLINE Ints load_signed(const void* from) {
#ifdef __clang__  // each compiler takes twice the instructions for the other's spelling
  return widen_signed(from);
#else
  return Ints(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))));
#endif
}
FORERUN_INLINE Ints look_up(const uint8_t* table, Ints codes) {
  return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(codes)));
}
// Bytes shift by themselves, so a field at their top needs no mask.
FORERUN_INLINE Words bit_field(Words words, int shift, uint32_t mask) {
  return uint8_t(mask) == 0xff >> shift ? Words(uint8x16_t(words) >> uint8_t(shift)) : words >> shift & mask;
}
FORERUN_INLINE Shorts narrow(Ints a, Ints b) { return Shorts(vuzp1q_s16(int16x8_t(a), int16x8_t(b))); }

// All of x's lanes hold one pair.
FORERUN_INLINE Ints dot_pairs(Ints sum, Shorts w, Ints x) {
  const int32x4_t firsts = vmlal_laneq_s16(int32x4_t(sum), vmovn_s32(int32x4_t(w)), int16x8_t(x), 0);
  return Ints(vmlal_laneq_s16(firsts, vshrn_n_s32(int32x4_t(w), 16), int16x8_t(x), 1));
}

struct NarrowDot : ByteDot {
  // A dot product picks its lane of the inputs, so one load serves four steps and none needs a broadcast.
  struct Lane {
    Ints of;
    int index;
  };
  FORERUN_INLINE static Lane inputs(const void* group, int word) {
    return {load<Ints>(static_cast<const int32_t*>(group) + word / 4 * 4), word % 4};
  }
  FORERUN_INLINE static Ints add(Ints sum, Ints w, Lane x) {
    const int8x16_t a = int8x16_t(w), b = int8x16_t(x.of);
    if (x.index == 0) return Ints(vdotq_laneq_s32(int32x4_t(sum), a, b, 0));
    if (x.index == 1) return Ints(vdotq_laneq_s32(int32x4_t(sum), a, b, 1));
    if (x.index == 2) return Ints(vdotq_laneq_s32(int32x4_t(sum), a, b, 2));
    return Ints(vdotq_laneq_s32(int32x4_t(sum), a, b, 3));
  }
  static Ints add(Ints sum, Ints w, Ints x) { return add(sum, w, Lane{x, 0}); }  // with all its lanes alike
};

using WideDot = NarrowDot;
using HeadroomDot = WideDot;

template <int kBits>
using Indices = SingleIndices<kBits>;

}  // namespace
}  // namespace forerun
