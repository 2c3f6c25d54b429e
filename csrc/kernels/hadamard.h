// Sylvester's orthonormal Hadamard matrix, by butterflies.
#pragma once

#include "kernels/math.h"

namespace forerun {
namespace {

template <int kDistance = 1>
FORERUN_INLINE Floats butterflies(Floats x) {
  if constexpr (kDistance == kLanes) {
    return x;
  } else {
    const Floats other = swap_lanes<kDistance>(x);
    return butterflies<2 * kDistance>((lane_numbers() & kDistance) != 0 ? other - x : x + other);
  }
}

void hadamard(float* x, int size) {
  const int block = size & -size;
  for (int i = 0; i < size; i += kLanes) store(x + i, butterflies(load<Floats>(x + i)));
  for (int distance = kLanes; distance < block; distance *= 2) {
    for (int i = 0; i < size; i += kLanes) {
      if (i & distance) continue;
      const Floats a = load<Floats>(x + i), b = load<Floats>(x + i + distance);
      store(x + i, a + b), store(x + i + distance, a - b);
    }
  }
  const float factor = 1 / __builtin_sqrtf(float(block));
  for (int i = 0; i < size; i += kLanes) store(x + i, load<Floats>(x + i) * factor);
}

}  // namespace
}  // namespace forerun
