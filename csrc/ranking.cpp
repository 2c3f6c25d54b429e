#include "ranking.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>

#include "exact.h"

namespace forerun {
namespace {

constexpr int kSumLanes = 16;
constexpr int kTaskChunks = 32;

int chunks_in(size_t count) { return int((count + kChunk - 1) / kChunk); }

// Sorts as the ranking does: larger values first, then lower ids.
uint64_t key_of(float value, int id) {
  const uint32_t bits = std::bit_cast<uint32_t>(value + 0.0f);  // -0 becomes 0
  return uint64_t(bits >> 31 ? bits : ~bits & 0x7fffffff) << 32 | uint32_t(id);
}

}  // namespace

Ranker::Ranker(const Kernels& kernels, int longest_row)
    : kernels_(kernels), maxima_(chunks_in(longest_row)), sums_(maxima_.size() * kSumLanes) {
  sorted_maxima_.reserve(maxima_.size());
  keys_.reserve(longest_row);
}

std::span<const float> Ranker::chunks(int first, int end) const {
  return row_.first(std::min(size_t(end) * kChunk, row_.size())).subspan(size_t(first) * kChunk);
}

void Ranker::scan(std::span<const float> row) {
  row_ = row;
  largest_ = kernels_.maxima(row.data(), int(row.size()), maxima_.data());
}

void Ranker::find_sums(int first, int end, float scale) {
  const auto own = chunks(first, end);
  kernels_.sum_exp(own.data(), int(own.size()), largest_, scale, &sums_[size_t(first) * kSumLanes]);
}

// A long float sum would lose the tail beside a likely token, so chunks are added up as doubles.
double Ranker::total(double scale) const {
  double lanes[kSumLanes] = {}, sum = 0;
  for (size_t at = 0, end = size_t(chunks_in(row_.size())) * kSumLanes; at < end; at += kSumLanes) {
    for (int i = 0; i < kSumLanes; ++i) lanes[i] += sums_[at + i];
  }
  for (const double lane : lanes) sum += lane;
  return largest_ * scale + exact::log(sum);
}

double Ranker::log_sum_exp(double scale) {
  find_sums(0, chunks_in(row_.size()), float(scale));
  return total(scale);
}

double Ranker::rank(Pool& pool, std::span<const float> row, int k, int32_t* ids, float* values) {
  row_ = row;
  const int all = chunks_in(row.size()), tasks = divide_up(all, kTaskChunks);
  pool.run(tasks, [&](int task, int) {
    const auto own = chunks(task * kTaskChunks, (task + 1) * kTaskChunks);
    kernels_.maxima(own.data(), int(own.size()), &maxima_[task * kTaskChunks]);
  });
  largest_ = kernels_.maxima(maxima_.data(), all, sums_.data());
  pool.run(1 + tasks, [&](int task, int) {
    task ? find_sums((task - 1) * kTaskChunks, task * kTaskChunks, 1) : top(k, ids, values);
  });
  return total(1);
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
