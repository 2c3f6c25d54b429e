// What becomes of a product: it is stored, added to another value, or gated by one.
#pragma once

#include "kernels/math.h"

namespace forerun {
namespace {

// The normal distribution's function is the sigmoid of x times this, which is a fit. It leaves GELU within
// 4e-6.
FORERUN_INLINE Floats normal_slope(Floats x) {
  const Floats square = min(splat(36.0f), x * x);
  Floats series = fma(splat(2.22505224e-6f), square, splat(-6.09306384e-5f));
  series = fma(series, square, splat(-2.50972814e-4f));
  series = fma(series, square, splat(0.0729398995f));
  return fma(series, square, splat(1.59565513f));
}

// Either GELU is x / (1 + exp(this)). For the one with tanh, (1 + tanh(u)) / 2 is the sigmoid of 2u.
FORERUN_INLINE Floats gelu_exponent(Finish how, Floats x) {
  return how == Finish::gelu ? x * fma(x * x, splat(-0.0713548163f), splat(-1.59576912f))
                             : -x * normal_slope(x);
}

inline Floats combined(Finish how, Floats other, Floats y, float constant = 1) {
  switch (how) {
    case Finish::store:
      return y;
    case Finish::add:
      return other + y;
    case Finish::scale:
      return other * constant * y;
    case Finish::softcap:  // tanh(u) is 1 - 2 / (exp(2u) + 1)
      return (1.0f - 2.0f / (exp(other * (2 / constant)) + 1.0f)) * constant * y;
    case Finish::silu:
      return silu(other) * y;
    case Finish::gelu:
    case Finish::gelu_erf:
      return other / (1.0f + exp(gelu_exponent(how, other))) * y;
    case Finish::at_least:  // in this order, min and max keep a NaN
      return max(splat(constant), other) * y;
    case Finish::at_most:
      return min(splat(constant), other) * y;
    case Finish::relu2:
      other = other < 0.0f ? Floats{} : other;
      return other * other * y;
    case Finish::clamped_swiglu:
      other = min(splat(7.0f), other), y = max(splat(-7.0f), min(splat(7.0f), y));
      return other / (1.0f + exp(other * -1.702f)) * (y + 1.0f);
    case Finish::root_sigmoid:
      for (int i = 0; i < kLanes; ++i) {
        const float x = other[i], root = __builtin_sqrtf(max(1e-6f, __builtin_fabsf(x)));
        other[i] = x == 0 ? 0 : __builtin_copysignf(root, x);
      }
      [[fallthrough]];
    default:
      return y / (1.0f + exp(-other));
  }
}

// Neighbouring rows lie far apart, so the hardware does not see them coming.
FORERUN_INLINE void fetch_outputs(const Product& product, size_t row, size_t column, int count) {
  for (int i = 0; i < count; i += 16) {
    __builtin_prefetch(product.out.data + row * product.out.stride + column + i, 1);
    __builtin_prefetch(product.other.data + row * product.other.stride + column + i);
  }
}

[[gnu::noinline, gnu::flatten]] inline void finish(const Product product, size_t first_row, int rows,
                                                   size_t column, const Floats (*y)[kVectors]) {
  for (size_t row = first_row; row < first_row + rows; ++row, ++y) {
    const float* const other = product.other.data + row * product.other.stride + column;
    float* const out = product.out.data + row * product.out.stride + column;
    for (int v = 0; v < kVectors; ++v) {
      const Floats sum = product.bias ? (*y)[v] + load<Floats>(product.bias + column + v * kLanes) : (*y)[v];
      store(out + v * kLanes, combined(product.finish, load<Floats>(other + v * kLanes), sum));
    }
  }
}

}  // namespace
}  // namespace forerun
