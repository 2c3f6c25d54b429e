#include "draw.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>

#include "exact.h"

namespace forerun {
namespace {

// Multiply and xor-shift, with the constants of SplitMix64 (Steele, Lea and Flood, 2014; Stafford's mix 13).
constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

uint64_t noise_bits(uint64_t key, int32_t id) { return mix(key + (uint64_t(id) + 1) * kGolden); }

double gumbel_of(uint64_t bits) { return -exact::log(-exact::log((double(bits >> 12) + 0.5) * 0x1p-52)); }

// No smaller than gumbel_of, with no logarithm: -log u > 1 - u, and n leading ones leave 1 - u > 2^-(n + 2).
double gumbel_ceiling(uint64_t bits) { return (std::countl_one(bits) + 2) * 0.7; }

constexpr uint64_t kRare = uint64_t{0xff} << 56;  // one noise in 256 reaches this

}  // namespace

// The key is mixed again first, so that the next key tells nothing of the noise that its token drew.
uint64_t next_key(uint64_t key, uint64_t token) { return mix(mix(key ^ kGolden) + token * kGolden); }

double gumbel(uint64_t key, int32_t id) { return gumbel_of(noise_bits(key, id)); }

int32_t gumbel_argmax(std::span<const float> values, const int32_t* ids, double scale, uint64_t key) {
  double best = -std::numeric_limits<double>::infinity();
  int32_t winner = ids ? ids[0] : 0;
  double hopeless = best;  // with ordinary noise, a logit under this cannot win
  for (size_t i = 0; i < values.size(); ++i) {
    const int32_t id = ids ? ids[i] : int32_t(i);
    const double logit = values[i] * scale;
    const uint64_t bits = noise_bits(key, id);
    if (bits < kRare && logit < hopeless) [[likely]]
      continue;
    if (logit + gumbel_ceiling(bits) < best) continue;
    const double score = logit + gumbel_of(bits);
    if (score > best || (score == best && id < winner)) {
      best = score, winner = id;
      hopeless = best - gumbel_ceiling(kRare - 1);
    }
  }
  return winner;
}

std::pair<std::vector<int32_t>, std::vector<double>> likeliest(std::span<const float> values,
                                                               const int32_t* ids, double noise, uint64_t key,
                                                               double sharpness, size_t count) {
  constexpr double kLeastShare = 0.004;
  std::vector<std::pair<double, int32_t>> scores;
  for (size_t i = 0; i < values.size(); ++i) {
    const double score = values[i] + (noise ? noise * gumbel(key, ids[i]) : 0);
    if (std::isfinite(score)) scores.emplace_back(score, ids[i]);
  }
  std::ranges::stable_sort(scores, std::greater(), [](const auto& it) { return it.first; });
  const double best = scores.empty() ? 0 : scores[0].first;
  double total = 0;
  for (auto& [score, id] : scores) total += score = exact::exp((score - best) * sharpness);
  std::pair<std::vector<int32_t>, std::vector<double>> kept;
  for (const auto& [odds, id] : scores) {
    if (kept.first.size() == count || odds < kLeastShare * total) break;
    kept.first.push_back(id);
    kept.second.push_back(odds / total);
  }
  return kept;
}

}  // namespace forerun
