// Kernels that work along one row: norms, elementwise functions, rope, and the two passes of a softmax.
#pragma once

#include "kernels/finish.h"

namespace forerun {
namespace {

FORERUN_INLINE float sum_of_squares(const float* x, int width) {
  Sum16 squares;
  for (int i = 0; i < width; i += 16) {
    for (int p = 0; p < Sum16::kParts; ++p) {
      const Floats part = load<Floats>(x + i + p * kLanes);
      squares.parts[p] = fma(part, part, squares.parts[p]);
    }
  }
  return squares.total();
}

void norm(const float* x, const float* gain, float eps, int width, int first, int end, float* out) {
  for (int i = first; i < end; i += 16) __builtin_prefetch(gain + i);  // read once a step, so never cached
  const float mean = sum_of_squares(x, width) / float(width);
  // Squares that overflow would silently zero the row; mean - mean makes it NaN.
  const float scale = 1 / __builtin_sqrtf(mean + eps) + (mean - mean);
  for (int i = first; i < end; i += kLanes)
    store(out + i, load<Floats>(x + i) * scale * load<Floats>(gain + i));
}

void layer_norm(const float* x, const float* gain, const float* bias, float eps, int width, float* out) {
  Sum16 sum;
  for (int i = 0; i < width; i += 16) {
    for (int p = 0; p < Sum16::kParts; ++p) sum.parts[p] += load<Floats>(x + i + p * kLanes);
  }
  const float mean = sum.total() / float(width);
  for (int i = 0; i < width; i += kLanes) store(out + i, load<Floats>(x + i) - mean);
  norm(out, gain, eps, width, 0, width, out);
  for (int i = 0; i < width; i += kLanes) store(out + i, load<Floats>(out + i) + load<Floats>(bias + i));
}

void elementwise(Finish how, float constant, const float* x, const float* times, const float* plus, int width,
                 float* out) {
  int i = 0;
  // An encoder's widest rows come here, so their chains go side by side.
  const bool lone_gelu = (how == Finish::gelu || how == Finish::gelu_erf) && !times && !plus;
  for (; lone_gelu && i + 4 * kLanes <= width; i += 4 * kLanes) {
    Floats powers[4];
    FORERUN_UNROLL
    for (int v = 0; v < 4; ++v) powers[v] = gelu_exponent(how, load<Floats>(x + i + v * kLanes));
    exp_each(powers);
    FORERUN_UNROLL
    for (int v = 0; v < 4; ++v)
      store(out + i + v * kLanes, load<Floats>(x + i + v * kLanes) / (1.0f + powers[v]));
  }
  for (; i < width; i += kLanes) {
    const Floats y =
        combined(how, load<Floats>(x + i), times ? load<Floats>(times + i) : splat(1.0f), constant);
    store(out + i, plus ? load<Floats>(plus + i) + y : y);
  }
}

void rope(const float* __restrict x, const float* __restrict turn, int size, float* __restrict out) {
  const int half = size / 2;
  for (int i = 0; i < half; ++i) {
    out[i] = x[i] * turn[i] - x[half + i] * turn[half + i];
    out[half + i] = x[half + i] * turn[i] + x[i] * turn[half + i];
  }
}

// Calls `visit` with each chunk of the row; the last is padded with -infinity.
template <class Visitor>
FORERUN_INLINE void for_chunks(const float* row, int count, Visitor visit) {
  int at = 0;
  for (; at + kChunk <= count; at += kChunk) visit(row + at);
  if (at < count) {
    float padded[kChunk];
    for (int i = 0; i < kChunk; ++i) padded[i] = at + i < count ? row[at + i] : -kInfinity;
    visit(padded);
  }
}

FORERUN_INLINE float largest_of_chunk(const float* chunk) {
  Floats largest = splat(-kInfinity);
  for (int i = 0; i < kChunk; i += kLanes)
    largest = max(load<Floats>(chunk + i), largest);  // passes NaN over
  return largest_lane(largest);
}

float maxima(const float* row, int count, float* out) {
  float largest = -kInfinity;
  for_chunks(row, count,
             [&](const float* chunk) { largest = max(largest, *out++ = largest_of_chunk(chunk)); });
  return largest;
}

void sum_exp(const float* row, int count, float largest, float scale, float* sums) {
  for_chunks(row, count, [&](const float* chunk) {
    Sum16 sum;
    FORERUN_UNROLL
    for (int v = 0; v < kChunk / kLanes; ++v) {
      sum.parts[v % Sum16::kParts] += exp((load<Floats>(chunk + v * kLanes) - largest) * scale);
    }
    store(sums, sum), sums += 16;
  });
}

}  // namespace
}  // namespace forerun
