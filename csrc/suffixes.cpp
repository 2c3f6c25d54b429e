#include "suffixes.h"

#include <algorithm>
#include <cmath>

#include "require.h"

namespace forerun {
namespace {

constexpr int32_t kGap = -1;  // between two texts
constexpr int kVisits = 24;   // of one chain, the latest first

// The odds that a text goes on as it did after a match of this length: about 1:2 at 2, and 30:1 at 32.
double odds_of(size_t length) { return length * std::sqrt(double(length)) / 6; }

}  // namespace

SuffixIndex::SuffixIndex(int bits) {
  require(bits >= 8 && bits <= 24, "an index holds 2^8 to 2^24 tokens");
  mask_ = (1u << bits) - 1;
}

size_t SuffixIndex::bucket(Text gram) const {
  uint64_t hash = 0;
  for (const int32_t token : gram) hash = (hash + uint32_t(token)) * 0x9e3779b97f4a7c15;
  return hash >> 32 & mask_ >> 2;
}

// Calls `visit(next token, length of the match)`.
template <class Visitor>
void SuffixIndex::for_matches(const Chains& chains, Text text, Visitor visit) const {
  if (text.size() < chains.gram || tokens_.empty()) return;
  const size_t longest = std::min(text.size(), kLongest);
  uint32_t at = chains.latest[bucket(text.last(chains.gram))], newer = 0;
  for (int i = 0; i < kVisits; ++i, at = chains.earlier[at & mask_]) {
    const uint32_t age = end_ - at;
    if (age <= newer || age + kLongest > tokens_.size()) return;
    newer = age;
    size_t length = 0;
    while (length < longest && tokens_[(at - 1 - length) & mask_] == text[text.size() - 1 - length]) ++length;
    if (length >= chains.gram) visit(tokens_[at & mask_], length);
  }
}

// The arrays grow with the ring, so a process that has seen little holds little.
void SuffixIndex::push(int32_t token, Text before) {
  const size_t slot = end_ & mask_;
  if (slot == tokens_.size()) tokens_.push_back(kGap);
  tokens_[slot] = token;
  for (Chains& chains : chains_) {
    chains.latest.resize((mask_ >> 2) + 1);
    chains.earlier.resize(tokens_.size());
    if (before.size() >= chains.gram)
      chains.earlier[slot] = std::exchange(chains.latest[bucket(before.last(chains.gram))], end_);
  }
  ++end_;
}

void SuffixIndex::add(Text text) {
  require(std::ranges::all_of(text, [](int32_t token) { return token >= 0; }), "a token is not negative");
  if (text.size() > mask_) text = text.last(mask_);
  size_t held = chains_[0].gram;
  for (bool found = true; found && held < text.size(); held += found) {
    found = false;
    for_matches(chains_[0], text.first(held), [&](int32_t next, size_t) { found |= next == text[held]; });
  }
  if (held == text.size() && held > chains_[0].gram) return;
  const size_t first = held > kLongest ? held - kLongest : 0;
  // A match is compared backwards for up to kLongest tokens, which must all lie in the ring.
  for (size_t i = tokens_.empty() ? 0 : kLongest; i <= kLongest; ++i) push(kGap, {});
  for (size_t i = first; i < text.size(); ++i) push(text[i], first && i < held ? Text() : text.first(i));
}

std::pair<std::vector<int32_t>, std::vector<double>> SuffixIndex::successors(Text text, size_t count) const {
  std::vector<std::pair<int32_t, double>> votes;
  double total = 1;
  for (const Chains& chains : chains_) {
    for_matches(chains, text, [&](int32_t next, size_t length) {
      auto vote = std::ranges::find(votes, next, [](const auto& it) { return it.first; });
      if (vote == votes.end()) vote = votes.insert(vote, {next, 0});
      vote->second += odds_of(length), total += odds_of(length);
    });
    if (!votes.empty()) break;
  }
  std::ranges::stable_sort(votes, std::greater(), [](const auto& it) { return it.second; });
  std::pair<std::vector<int32_t>, std::vector<double>> best;
  for (const auto& [token, odds] : votes) {
    if (token == kGap || best.first.size() == count) continue;
    best.first.push_back(token);
    best.second.push_back(odds / total);
  }
  return best;
}

}  // namespace forerun
