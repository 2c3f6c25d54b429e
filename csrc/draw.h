// Keyed Gumbel noise, and the draw that it decides.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace forerun {

// The key after one more token.
uint64_t next_key(uint64_t key, uint64_t token);

// The noise on one candidate: 52 bits of resolution, and always finite.
double gumbel(uint64_t key, int32_t id);

// The id with the largest value * scale + noise, ties to the lower. Without `ids`, a value's id is its index.
int32_t gumbel_argmax(std::span<const float> values, const int32_t* ids, double scale, uint64_t key);

// For drafters: the `count` best by value + noise * gumbel, each with its share of a softmax of those scores
// times `sharpness`. Values that are not finite, and shares too small to matter, are left out.
std::pair<std::vector<int32_t>, std::vector<double>> likeliest(std::span<const float> values,
                                                               const int32_t* ids, double noise, uint64_t key,
                                                               double sharpness, size_t count);

}  // namespace forerun
