// RMSNorm, as forerun.plan.ops.Norm describes it.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels.h"
#include "require.h"

namespace forerun {

struct Norm {
  std::vector<float> gain;
  float eps;
  int groups = 1;

  void check(int width) const {
    require(
        !gain.empty() && groups > 0 && gain.size() % (size_t{16} * groups) == 0 && width % gain.size() == 0,
        "a norm's gain must come in sixteens, and divide the width");
  }

  // Writes the columns from `first` to `end`, but reads all of each run that they touch.
  void apply(const Kernels& kernels, const float* x, int first, int end, float* out) const {
    const int run = int(gain.size()), size = run / groups;
    for (int at = first / size * size; at < end; at += size)
      kernels.norm(x + at, &gain[at % run], eps, size, std::max(first - at, 0), std::min(end - at, size),
                   out + at);
  }
};

}  // namespace forerun
