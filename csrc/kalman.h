// A Kalman filter of one measurement a step. It runs after every pass, when the weights have pushed all else
// out of the CPU's caches, and NumPy then takes 150 microseconds over it.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "require.h"

namespace forerun {

class Kalman {
 public:
  using Vector = std::vector<double>;

  // Each step the state keeps a share of each entry, and its covariance gains `drift`.
  Kalman(std::vector<Vector> prior, Vector kept, std::vector<Vector> drift, double noise)
      : state_(kept.size()), kept_(kept), variance_(prior), drift_(drift), noise_(noise) {
    for (const auto* matrix : {&variance_, &drift_}) {
      require(matrix->size() == kept_.size(), "a covariance has a row for each entry of the state");
      for (const Vector& row : *matrix) require(row.size() == kept_.size(), "a covariance is square");
    }
  }

  // For a measurement that was `error` above what the state foretold. Noise is taken to lie on that side:
  // past two deviations it counts as one, and leaves the filter no surer.
  const Vector& update(const Vector& slopes, double error) {
    const size_t size = state_.size();
    require(slopes.size() == size && std::isfinite(error), "a measurement has a slope for each entry");
    Vector pulls(size);
    for (size_t i = 0; i < size; ++i) {
      for (size_t j = 0; j < size; ++j) {
        variance_[i][j] = variance_[i][j] * (kept_[i] * kept_[j]) + drift_[i][j];
        pulls[i] += variance_[i][j] * slopes[j];
      }
    }
    const double spread = std::inner_product(pulls.begin(), pulls.end(), slopes.begin(), noise_);
    const bool outlier = error > 2 * std::sqrt(spread);
    for (size_t i = 0; i < size; ++i) {
      state_[i] = state_[i] * kept_[i] + pulls[i] * (outlier ? std::sqrt(spread) : error) / spread;
      for (size_t j = 0; j < size && !outlier; ++j) variance_[i][j] -= pulls[i] * pulls[j] / spread;
    }
    return state_;
  }

 private:
  Vector state_, kept_;
  std::vector<Vector> variance_, drift_;
  double noise_;
};

}  // namespace forerun
