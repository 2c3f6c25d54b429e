// Recurrent layers, a token at a time. A lane is a channel, or a value dimension of the state.
#pragma once

#include "kernels/rows.h"

namespace forerun {
namespace {

void convolve(const float* const* inputs, const float* taps, size_t stride, int count, const float* shift,
              int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    Floats sum = shift ? load<Floats>(shift + i) : Floats{};
    for (int t = 0; t < count; ++t)
      sum = fma(load<Floats>(inputs[t] + i), load<Floats>(taps + t * stride + i), sum);
    store(out + i, sum);
  }
}

void activate(float* x, int width, float unit) {
  for (int i = 0; i < width; i += kLanes) store(x + i, silu(load<Floats>(x + i)));
  if (unit == 0) return;
  const float scale = unit / __builtin_sqrtf(sum_of_squares(x, width) + 1e-6f);
  for (int i = 0; i < width; i += kLanes) store(x + i, load<Floats>(x + i) * scale);
}

constexpr int kStateVectors = kStateColumns / kLanes;
constexpr int kChains = 4;  // a sum over key dimensions runs as this many, which are then added in pairs

template <class Number>
FORERUN_INLINE Floats load_state(const Number* from) {
  if constexpr (sizeof(Number) == sizeof(Half)) return load_half(from);
  return load<Floats>(from);
}

// Calls `term(key dimension, vector, sum)` over a state, and returns each vector's total.
template <class Term>
FORERUN_INLINE void sum_over_keys(int key_size, Floats* totals, Term term) {
  Floats sums[kChains][kStateVectors] = {};
  for (int i = 0; i < key_size; i += kChains) {
    FORERUN_UNROLL
    for (int c = 0; c < kChains; ++c) {
      FORERUN_UNROLL
      for (int v = 0; v < kStateVectors; ++v) sums[c][v] = term(i + c, v, sums[c][v]);
    }
  }
  FORERUN_UNROLL
  for (int v = 0; v < kStateVectors; ++v) totals[v] = (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]);
}

template <class Number>
void delta_of(const Delta token, int key_size, const Number* from, Number* to) {
  Floats change[kStateVectors] = {}, out[kStateVectors];
  if (!token.skip) {
    sum_over_keys(key_size, change, [&](int i, int v, Floats sum) {
      return fma(load_state(from + i * kStateColumns + v * kLanes), splat(token.k[i]), sum);
    });
  }
  for (int v = 0; v < kStateVectors; ++v)
    change[v] = (load<Floats>(token.v + v * kLanes) - change[v] * token.fade) * token.rate;
  sum_over_keys(key_size, out, [&](int i, int v, Floats sum) {
    const int at = i * kStateColumns + v * kLanes;
    const Floats state = fma(change[v], splat(token.k[i]), load_state(from + at) * token.fade);
    if constexpr (sizeof(Number) == sizeof(Half)) {
      store_half(to + at, state);
    } else {
      store(to + at, state);
    }
    return fma(load_state(to + at), splat(token.q[i]), sum);
  });
  for (int v = 0; v < kStateVectors && token.skip; ++v)
    out[v] = fma(load<Floats>(token.v + v * kLanes), splat(*token.skip), out[v]);
  for (int v = 0; v < kStateVectors; ++v) store(token.out + v * kLanes, out[v]);
}

void delta(const Delta& token, Form form, int key_size, const void* from, void* to) {
  if (form == Form::f16)
    return delta_of(token, key_size, static_cast<const Half*>(from), static_cast<Half*>(to));
  delta_of(token, key_size, static_cast<const float*>(from), static_cast<float*>(to));
}

}  // namespace
}  // namespace forerun
