// From a head of floats to what the cache keeps of it.
//
// A quantized head is first turned by a Hadamard matrix, which spreads an outlier channel over all the others
// and changes no dot product. Queries are turned as the keys are, and outputs are turned back.
#pragma once

#include "kernels/hadamard.h"
#include "kernels/matmul.h"

namespace forerun {
namespace {

FORERUN_INLINE Floats nearest(Floats x) { return x + kRounder - kRounder; }

// A group as integers from -8 to 7, and their scale. Its peak lies on the side of -8. Of several reaches for
// the peak, the one whose integers point most nearly along the group wins. The search runs on a fine grid of
// whole numbers, so its sums are exact in any order.
float fit_nibbles(const float* x, int32_t* integers) {
  constexpr float kGrid = 512, kReaches[] = {8, 7, 7.5, 8.5, 9};
  Floats highest = load<Floats>(x);
  for (int v = 1; v < kGroupVectors; ++v) highest = max(highest, load<Floats>(x + v * kLanes));
  const float size = magnitude(x), peak = largest_lane(highest) == size ? -size : size;
  if (!(size > 1e-30f && size < kInfinity)) {
    __builtin_memset(integers, 0, kGroup * sizeof(int32_t));
    return size - size;  // zero, or NaN
  }
  Floats fine[kGroupVectors], squares = {};
  for (int v = 0; v < kGroupVectors; ++v) {
    fine[v] = nearest(load<Floats>(x + v * kLanes) * (kGrid / peak));
    squares = fma(fine[v], fine[v], squares);
  }
  const auto coarse = [&](int v, float reach) {
    return min(max(nearest(fine[v] * (reach / kGrid)), splat(-8.0f)), splat(7.0f));
  };
  float best_fit = 0, best_reach = 0, best_dot = 0;
  FORERUN_UNROLL
  for (const float reach : kReaches) {
    Floats dots = {}, norms = {};
    for (int v = 0; v < kGroupVectors; ++v) {
      const Floats q = coarse(v, reach);
      dots = fma(q, fine[v], dots), norms = fma(q, q, norms);
    }
    const float dot = sum_of_lanes(dots), fit = dot * dot / sum_of_lanes(norms);
    if (fit > best_fit) best_fit = fit, best_reach = reach, best_dot = dot;
  }
  for (int v = 0; v < kGroupVectors; ++v)
    store(integers + v * kLanes, __builtin_convertvector(coarse(v, best_reach), Ints));
  // With this scale the error is at right angles to the group. Least squares would shrink every score.
  return peak / kGrid * (sum_of_lanes(squares) / best_dot);
}

// One position of one head, between the floats and a page.
struct Slot {
  Half scales[kMaxHeadSize / kGroup];
  alignas(Half) uint8_t numbers[kMaxHeadSize * sizeof(Half)];
};

// T is a `Stored` of kernels/tiles.h. A byte of q4 holds dimensions i and i + 16 of its group.
template <class T>
void encode(float* x, int size, Slot& slot) {
  if constexpr (!T::kQuantized) {
    for (int d = 0; d < size; d += kLanes)
      store_half(reinterpret_cast<Half*>(slot.numbers) + d, load<Floats>(x + d));
  } else {
    hadamard(x, size);
    for (int g = 0; g < size / kGroup; ++g) {
      uint8_t* const to = slot.numbers + g * T::kGroupBytes;
      if constexpr (T::kGroupBytes == kGroup) {
        Staged<Q8::Input> group;
        stage_group<Q8>(x + g * kGroup, group);
        slot.scales[g] = to_half(group.scale);
        for (int i = 0; i < kGroup; ++i) to[i] = uint8_t(group.x[i] + T::kOffset);
      } else {
        int32_t integers[kGroup];
        slot.scales[g] = to_half(fit_nibbles(x + g * kGroup, integers));
        for (int i = 0; i < kGroup / 2; ++i)
          to[i] = uint8_t(integers[i] + 8 + 16 * (integers[i + kGroup / 2] + T::kOffset));
      }
    }
  }
}

}  // namespace
}  // namespace forerun
