#include "ranking.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>

#include "exact.h"

namespace forerun {
namespace {

int chunks_in(size_t count) { return int((count + kChunk - 1) / kChunk); }

// Sorts as the ranking does: larger values first, then lower ids.
uint64_t key_of(float value, int id) {
  const uint32_t bits = std::bit_cast<uint32_t>(value + 0.0f);  // -0 becomes 0
  return uint64_t(bits >> 31 ? bits : ~bits & 0x7fffffff) << 32 | uint32_t(id);
}

}  // namespace

Ranker::Ranker(const Kernels& kernels, int longest_row) : kernels_(kernels), maxima_(chunks_in(longest_row)) {
  sorted_maxima_.reserve(maxima_.size());
  keys_.reserve(longest_row);
}

void Ranker::scan(std::span<const float> row) {
  row_ = row;
  largest_ = kernels_.maxima(row.data(), int(row.size()), maxima_.data());
}

double Ranker::log_sum_exp(double scale) const {
  return largest_ * scale +
         exact::log(kernels_.sum_exp(row_.data(), int(row_.size()), largest_, float(scale)));
}

void Ranker::top(int k, int32_t* ids, float* values) {
  // At least k values reach the k-th largest of the chunks' maxima, so nothing under it matters.
  const int chunks = chunks_in(row_.size());
  float floor = -std::numeric_limits<float>::infinity();
  if (k > 0 && k < chunks) {
    sorted_maxima_.assign(maxima_.begin(), maxima_.begin() + chunks);
    std::ranges::nth_element(sorted_maxima_, sorted_maxima_.begin() + (k - 1), std::greater());
    floor = sorted_maxima_[k - 1];
  }
  keys_.clear();
  for (int chunk = 0; chunk < chunks && k > 0; ++chunk) {
    if (maxima_[chunk] < floor) continue;
    for (int id = chunk * kChunk; id < std::min((chunk + 1) * kChunk, int(row_.size())); ++id) {
      if (row_[id] >= floor) keys_.push_back(key_of(row_[id], id));
    }
  }
  const int found = std::min(k, int(keys_.size()));
  std::ranges::nth_element(keys_, keys_.begin() + found);
  std::sort(keys_.begin(), keys_.begin() + found);
  for (int i = 0; i < k; ++i) {
    ids[i] = i < found ? int32_t(uint32_t(keys_[i])) : 0;
    values[i] = i < found ? row_[ids[i]] : std::numeric_limits<float>::quiet_NaN();
  }
}

}  // namespace forerun
