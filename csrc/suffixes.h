// The latest tokens that a process has read and written, indexed so as to find what followed a text's end.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace forerun {

// A ring of tokens with hash chains over it, as in LZ77. The oldest tokens are overwritten.
class SuffixIndex {
 public:
  using Text = std::span<const int32_t>;
  static constexpr size_t kLongest = 32;  // tokens of a match that count

  explicit SuffixIndex(int bits);  // it holds 2^bits tokens
  // Leaves out the text's start as far as that is held already, as a conversation's earlier turns are.
  void add(Text text);
  // The tokens that followed the ends of `text`, likeliest first, with a rough chance for each.
  std::pair<std::vector<int32_t>, std::vector<double>> successors(Text text, size_t count) const;

 private:
  struct Chains {
    size_t gram;
    std::vector<uint32_t> latest;   // by the hash of a gram: the position after it
    std::vector<uint32_t> earlier;  // by such a position: the one before with the same hash
  };

  void push(int32_t token, Text before);
  size_t bucket(Text gram) const;
  template <class Visitor>
  void for_matches(const Chains& chains, Text text, Visitor visit) const;

  uint32_t mask_, end_ = 0;  // positions wrap, so only their distances mean anything
  std::vector<int32_t> tokens_;
  std::array<Chains, 3> chains_ = {{{16, {}, {}}, {4, {}, {}}, {2, {}, {}}}};
};

}  // namespace forerun
