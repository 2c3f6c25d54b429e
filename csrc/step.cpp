#include "step.h"

#include <algorithm>

#include "require.h"

namespace forerun {
namespace {

// Returns the length of its trunk.
int check(const Segment& segment, const Step::Limits& limits) {
  require(segment.start >= 0 && segment.start < 1 << 30, "a segment's start is out of range");
  const int count = int(segment.tokens.size()), slots = segment.start + count;
  require(segment.logits >= 0 && segment.logits <= count, "a segment wants logits for rows that it lacks");
  for (const int token : segment.tokens)
    require(token >= 0 && token < limits.vocabulary, "a token id is out of range");
  require(std::ranges::equal(segment.inputs, limits.inputs,
                             [&](auto input, size_t width) { return input.size() == count * width; }),
          "a segment's inputs must match the plan");
  require(segment.parents.size() <= size_t(std::min(slots, kMaxTree)), "a tree has too many nodes");
  const int nodes = int(segment.parents.size());
  for (int node = 0; node < nodes; ++node) {
    require(segment.parents[node] >= -1 && segment.parents[node] < node,
            "a parent must come before its child");
  }
  int free = segment.start;
  for (const auto& [first, end] : segment.spans) {
    require(free <= first && first < end && end <= slots - nodes, "spans lie in order among a trunk's rows");
    free = end;
  }
  free = segment.start;
  for (const auto& [first, rows, values] : segment.stand_ins) {
    require(free <= first && rows > 0 && int64_t{first} + rows <= slots - nodes,
            "stand-ins lie in order among a trunk's rows");
    require(limits.stand_in && values.size() == rows * limits.stand_in,
            "a segment's stand-ins must match the plan");
    free = first + rows;
  }
  require(segment.shift > -(1 << 29) && segment.shift < 1 << 29, "a segment's shift is out of range");
  require(!segment.positions || segment.positions->size() == size_t(count) * kAxes,
          "a segment has three positions for each row, or none");
  return slots - nodes;
}

}  // namespace

void Step::prepare(std::span<const Segment> batch, const Groups& groups, const Limits& limits) {
  rows.clear(), selected.clear(), sequences.clear(), branches.clear();
  pages.resize(groups.size()), inputs.resize(limits.inputs.size());
  for (auto& own : pages) own.clear();
  for (auto& own : inputs) own.clear();
  for (const Segment& segment : batch) {
    require(!segment.tokens.empty(), "a segment has no tokens");
    require(rows.size() + segment.tokens.size() <= size_t(limits.rows),
            "the batch has more rows than the program");
    const int count = int(segment.tokens.size()), trunk = check(segment, limits);
    const Run wanted = {int(rows.size()) + count - segment.logits, segment.logits, int(selected.size())};
    sequences.push_back({int(rows.size()), count, pages.empty() ? 0 : int(pages[0].size()), trunk, wanted});
    add_pages(segment, groups);
    add_rows(segment, limits);
    for (size_t input = 0; input < inputs.size(); ++input) {
      for (int i = 0; i < count; ++i)
        inputs[input].push_back(segment.inputs[input].data() + i * limits.inputs[input]);
    }
  }
}

void Step::add_pages(const Segment& segment, const Groups& groups) {
  require(segment.tables.size() == groups.size(), "a segment has a page table for each group");
  const int count = (segment.start + sequences.back().rows + kPage - 1) / kPage;
  const int earliest = std::min(segment.start, sequences.back().trunk);  // no row's position is lower
  for (size_t group = 0; group < groups.size(); ++group) {
    const std::vector<int>& table = segment.tables[group];
    require(table.size() >= size_t(count), "a page table is too short for its segment");
    const int first = std::max(earliest + 1 - groups[group]->window, 0) / kPage;
    for (int i = 0; i < count; ++i)
      pages[group].push_back(i < first ? Page{} : groups[group]->page(table[i]));
  }
}

void Step::add_rows(const Segment& segment, const Limits& limits) {
  const auto [first_row, count, first_page, trunk, wanted] = sequences.back();
  for (int i = 0; i < count; ++i) {
    const int slot = segment.start + i, branch = int(branches.size());
    for (int node = slot - trunk; node >= 0; node = segment.parents[node]) branches.push_back(trunk + node);
    std::reverse(branches.begin() + branch, branches.end());
    const int position = slot < trunk ? slot : trunk + int(branches.size()) - branch - 1;
    if (i >= count - segment.logits) selected.push_back(int(rows.size()));
    rows.push_back({segment.tokens[i], position, position, first_page + slot / kPage, slot % kPage,
                    position == slot ? -1 : branch});
    for (int axis = 0; axis < kAxes; ++axis) {
      const int turned =
          segment.positions ? (*segment.positions)[i * kAxes + axis] : position + segment.shift;
      require(turned >= 0, "a rope's position is negative");
      rows.back().axes[axis] = turned;
    }
  }
  for (const StandIns& run : segment.stand_ins) {
    for (int i = 0; i < run.count; ++i)
      rows[first_row + run.first - segment.start + i].stand_in = &run.values[i * limits.stand_in];
  }
  for (const auto& [first, end] : segment.spans) {
    for (Row& row : std::span(&rows[first_row + first - segment.start], end - first)) row.span_last = end - 1;
  }
}

}  // namespace forerun
