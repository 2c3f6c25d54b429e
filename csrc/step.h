// A batch, checked and worked out once for all layers: each row's position, slot and branch.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cache.h"

namespace forerun {

using Groups = std::vector<std::shared_ptr<Cache>>;

inline constexpr int kAxes = 3;  // of a position, as a rope reads it

// Rows that stand in for the embeddings of the tokens from a slot on.
struct StandIns {
  int first, count;
  std::span<const float> values;
};

// As forerun.plan.batch.Segment describes it.
struct Segment {
  std::vector<int> tokens;
  int start;
  std::vector<std::vector<int>> tables;  // by group
  std::vector<int> parents;
  int logits;
  int state = -1;
  std::vector<std::pair<int, int>> spans = {};
  std::vector<std::span<const float>> inputs = {};  // in the order of the program's
  std::vector<StandIns> stand_ins = {};
  std::optional<std::span<const int32_t>> positions = {};  // [row][axis]
  int shift = 0;
};

struct Step {
  struct Row {
    int token;
    int position;
    int span_last;  // its position, unless it lies in a span
    int page;       // in a group's `pages`
    int offset;     // in the page
    int branch;     // where its slots past the trunk begin, in `branches`; -1 if each is its position
    std::array<int, kAxes> axes = {};  // what a rope turns it by
    const float* stand_in = nullptr;
  };

  // Some of a sequence's rows. In a buffer they start at `place`.
  struct Run {
    int first_row, rows, place;
  };

  struct Sequence {
    int first_row, rows;
    int first_page;  // in a group's `pages`
    int trunk;
    Run selected;

    Run run(bool only_selected) const { return only_selected ? selected : Run{first_row, rows, first_row}; }
  };

  struct Limits {
    int rows;
    int vocabulary = INT32_MAX;       // of the shortest embedding
    std::vector<size_t> inputs = {};  // their widths
    size_t stand_in = 0;              // the width of one
  };

  void prepare(std::span<const Segment> batch, const Groups& groups, const Limits& limits);

  std::vector<Row> rows;
  std::vector<int> selected;  // the rows that want logits
  std::vector<Sequence> sequences;
  std::vector<std::vector<Page>> pages;           // by group; those behind its window are null
  std::vector<std::vector<const float*>> inputs;  // [input][row]
  std::vector<int> branches;

 private:
  void add_pages(const Segment& segment, const Groups& groups);
  void add_rows(const Segment& segment, const Limits& limits);
};

}  // namespace forerun
