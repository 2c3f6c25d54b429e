// What becomes of a product: it is stored, added to another value, or gated by one.
#pragma once

#include "kernels/math.h"

namespace forerun {
namespace {

inline Floats combined(Finish how, Floats other, Floats y) {
  switch (how) {
    case Finish::store:
      return y;
    case Finish::add:
      return other + y;
    case Finish::silu:
      return silu(other) * y;
    case Finish::gelu:  // (1 + tanh(u)) / 2 is the sigmoid of 2u
      return other / (1.0f + exp(other * fma(other * other, splat(-0.0713548163f), splat(-1.59576912f)))) * y;
    case Finish::relu2:
      other = other < 0.0f ? Floats{} : other;
      return other * other * y;
    default:
      return y / (1.0f + exp(-other));
  }
}

FORERUN_INLINE void finish(const Product& product, size_t row, size_t column, Floats y) {
  if (product.finish != Finish::store)
    y = combined(product.finish, load<Floats>(product.other.data + row * product.other.stride + column), y);
  store(product.out.data + row * product.out.stride + column, y);
}

}  // namespace
}  // namespace forerun
