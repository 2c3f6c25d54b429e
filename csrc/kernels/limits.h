// Loops that do one thing only, to show how fast the machine can read and multiply.
#pragma once

#include "kernels/matmul.h"

namespace forerun {
namespace {

int read(const uint8_t* data, size_t bytes, int streams, int ahead) {
  const size_t share = bytes / streams / 256 * 256;
  Ints seen = {};
  for (size_t at = 0; at < share; at += 256) {
    for (int stream = 0; stream < streams; ++stream) {
      const uint8_t* const from = data + stream * share + at;
      if (ahead) {
        for (int line = 0; line < 256; line += 64)
          __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(from) + ahead + line));
      }
      for (size_t i = 0; i < 256; i += sizeof(Ints)) seen |= load<Ints>(from + i);
    }
  }
  return largest_lane(seen);
}

template <class Sum, class Add>
FORERUN_INLINE double repeat(int rounds, int step, Add add) {
  int32_t zeros[4] = {};
  const auto unknown = [&](int i) {  // read afresh, so that no product can be kept for the next round
    asm volatile("" : "+m"(zeros));
    return Sum(kLanes == 4 ? load<Ints>(zeros) : splat(zeros[i]));  // Arm's broadcasts take a vector pipe
  };
  Sum sums[kAccumulators / 2][2] = {};
  const Sum weights[] = {unknown(0), unknown(1)};
  for (int round = 0; round < rounds; ++round) {
    FORERUN_UNROLL
    for (auto& pair : sums) {
      const Sum inputs = unknown(2);
      for (int v = 0; v < 2; ++v) pair[v] = add(pair[v], weights[v], inputs);
    }
  }
  Ints all = {};
  FORERUN_UNROLL
  for (const auto& pair : sums) all |= Ints(pair[0]) | Ints(pair[1]);
  return double(rounds) * kAccumulators * kLanes * step + largest_lane(all);
}

double multiply(Form form, int rounds) {
  return with_form(form, [&]<class F>(F) {
    using Sum = typename F::Sum;
    return repeat<Sum>(rounds, F::kStep, [](Sum sum, Sum w, Sum x) { return F::add(sum, w, x); });
  });
}

double multiply_pairs(int rounds) {
  return repeat<Ints>(rounds, 2, [](Ints sum, Ints w, Ints x) { return dot_pairs(sum, Shorts(w), x); });
}

}  // namespace
}  // namespace forerun
