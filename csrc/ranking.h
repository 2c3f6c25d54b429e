// A row of logits reduced to its best few and its log-sum-exp.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace forerun {

// Holds its working memory, so that a thread allocates none from row to row.
class Ranker {
 public:
  explicit Ranker(const Kernels& kernels, int longest_row);

  // Reads a row, which must outlive the two calls below.
  void scan(std::span<const float> row);
  // Of the row times `scale`. Not finite if the row holds NaN or +infinity.
  double log_sum_exp(double scale);
  // Best first, ties to the lower id. NaN is left out; if too few remain, the last places get id 0 and NaN.
  void top(int k, int32_t* ids, float* values);
  // All three at a scale of 1, on the pool's threads.
  double rank(Pool& pool, std::span<const float> row, int k, int32_t* ids, float* values);

 private:
  // For the chunks from `first` to `end`.
  std::span<const float> chunks(int first, int end) const;
  void find_sums(int first, int end, float scale);
  double total(double scale) const;

  const Kernels& kernels_;
  std::span<const float> row_;
  float largest_ = 0;
  std::vector<float> maxima_, sorted_maxima_;
  std::vector<float> sums_;  // [chunk][lane]
  std::vector<uint64_t> keys_;
};

}  // namespace forerun
