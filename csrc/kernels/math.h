// Functions of floats that give the same bits at every vector width.
#pragma once

#include "simd/vector.h"

namespace forerun {
namespace {

constexpr float kInfinity = __builtin_inff();
// Adding this rounds a small float to the even integer, and leaves that in the low bits.
constexpr float kRounder = 0x1.8p23f;

template <class T>
FORERUN_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FORERUN_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

FORERUN_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// Lane i takes the value of lane i ^ kDistance.
template <int kDistance, class V>
FORERUN_INLINE V swap_lanes(V x) {
#ifdef __clang__
  V other;
  for (int i = 0; i < kLanes; ++i) other[i] = x[i ^ kDistance];
  return other;
#else
  return __builtin_shuffle(x, lane_numbers() ^ kDistance);
#endif
}

// Folds a vector's lanes by halves. Only for operations whose result does not depend on the order.
template <int kWidth = kLanes, class V, class Op>
FORERUN_INLINE auto fold(V x, Op op) {
  if constexpr (kWidth == 1) {
    return x[0];
  } else {
    return fold<kWidth / 2>(op(x, swap_lanes<kWidth / 2>(x)), op);
  }
}

// Of integers, or of floats that hold small ones.
template <class V>
FORERUN_INLINE auto sum_of_lanes(V x) {
  return fold(x, [](V a, V b) { return a + b; });
}

template <class V>
FORERUN_INLINE auto largest_lane(V x) {
  return fold(x, [](V a, V b) { return max(a, b); });
}

// A float sum across lanes always has 16 of them, and adds them in one order.
struct Sum16 {
  static constexpr int kParts = 16 / kLanes;
  Floats parts[kParts] = {};

  float total() const {
    float lanes[16];
    __builtin_memcpy(lanes, parts, sizeof lanes);
    FORERUN_UNROLL
    for (int width = 8; width > 0; width /= 2) {
      for (int i = 0; i < width; ++i) lanes[i] += lanes[i + width];
    }
    return lanes[0];
  }
};

// Within 2 ulp. exp(0) is 1 and NaN stays NaN; below -64 it is 0, which keeps slow subnormals out of sums.
// It is one long chain, so several vectors go side by side. Unless `kBounded`, none may be above 88.
template <bool kBounded = true, int kCount>
FORERUN_INLINE void exp_each(Floats (&x)[kCount]) {
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  Floats r[kCount], power[kCount], series[kCount];
  FORERUN_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const Floats bounded = kBounded ? min(splat(88.0f), x[i]) : x[i];
    const Floats rounded = fma(bounded, splat(1.44269504f), splat(kRounder));
    const Floats n = rounded - kRounder;
    r[i] = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0.693145752f), bounded));  // x - n ln 2
    power[i] = Floats((Words(rounded) + 127) << 23);
    series[i] = splat(1.0f / 5040);
  }
  FORERUN_UNROLL
  for (const float term : kTerms) {
    FORERUN_UNROLL
    for (int i = 0; i < kCount; ++i) series[i] = fma(series[i], r[i], splat(term));
  }
  FORERUN_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] = x[i] < -64.0f ? Floats{} : series[i] * power[i];
}

FORERUN_INLINE Floats exp(Floats x) {
  Floats one[] = {x};
  exp_each(one);
  return one[0];
}

FORERUN_INLINE float exp(float x) { return exp(splat(x))[0]; }

FORERUN_INLINE Floats silu(Floats x) { return x / (1.0f + exp(-x)); }

inline float from_half(Half x) {
  const Half lanes[kLanes] = {x};
  return load_half(lanes)[0];
}

inline Half to_half(float x) {
  Half lanes[kLanes];
  store_half(lanes, splat(x));
  return lanes[0];
}

}  // namespace
}  // namespace forerun
