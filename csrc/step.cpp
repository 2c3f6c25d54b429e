#include "step.h"

#include <algorithm>

#include "require.h"

namespace forerun {

void Step::prepare(std::span<const Segment> batch, const Cache& cache, const Limits& limits) {
  rows.clear(), selected.clear(), sequences.clear(), pages.clear(), branches.clear();
  for (const Segment& segment : batch) {
    require(!segment.tokens.empty(), "a segment has no tokens");
    require(rows.size() + segment.tokens.size() <= size_t(limits.rows),
            "the batch has more rows than the program");
    require(segment.start >= 0 && segment.start < 1 << 30, "a segment's start is out of range");
    const int count = int(segment.tokens.size()), slots = segment.start + count;
    require(segment.logits >= 0 && segment.logits <= count, "a segment wants logits for rows that it lacks");
    require(segment.speculative >= 0 && segment.speculative <= count,
            "a segment guesses for rows that it lacks");
    require(segment.hidden.size() == count * limits.hidden, "a segment's hidden rows must match the plan");
    require(segment.pages.size() * kPage >= size_t(slots), "a page table is too short for its segment");
    require(segment.parents.size() <= size_t(std::min(slots, kMaxTree)), "a tree has too many nodes");
    const int nodes = int(segment.parents.size()), trunk = slots - nodes;
    for (int node = 0; node < nodes; ++node) {
      require(segment.parents[node] >= -1 && segment.parents[node] < node,
              "a parent must come before its child");
    }

    const Sequence sequence = {int(rows.size()), count, int(pages.size()), trunk};
    sequences.push_back(sequence);
    for (int i = 0; i * kPage < slots; ++i) pages.push_back(cache.page(segment.pages[i]));
    for (int i = 0; i < count; ++i) {
      require(segment.tokens[i] >= 0 && segment.tokens[i] < limits.vocabulary, "a token id is out of range");
      const int slot = segment.start + i, branch = int(branches.size());
      for (int node = slot - trunk; node >= 0; node = segment.parents[node]) branches.push_back(trunk + node);
      std::reverse(branches.begin() + branch, branches.end());
      const int position = slot < trunk ? slot : trunk + int(branches.size()) - branch - 1;
      if (i >= count - segment.logits) selected.push_back(int(rows.size()));
      rows.push_back({segment.tokens[i], position, pages[sequence.first_page + slot / kPage], slot % kPage,
                      position == slot ? -1 : branch, i >= count - segment.speculative,
                      segment.hidden.data() + i * limits.hidden});
    }
  }
}

}  // namespace forerun
