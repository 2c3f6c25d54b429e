// A batch, checked and worked out once for all layers: each row's position, slot and branch.
#pragma once

#include <span>
#include <vector>

#include "cache.h"

namespace forerun {

// As forerun.plan.batch.Segment describes it.
struct Segment {
  std::vector<int> tokens;
  int start;
  std::vector<int> pages;
  std::vector<int> parents;
  int logits;
  int state = -1;
  int speculative = 0;
  std::span<const float> hidden = {};
};

struct Step {
  struct Row {
    int token;
    int position;
    Page page;
    int offset;  // in the page
    int branch;  // where its slots past the trunk begin, in `branches`; -1 if each is its position
    bool speculative;
    const float* hidden;
  };

  struct Sequence {
    int first_row, rows;
    int first_page;  // in `pages`
    int trunk;
  };

  struct Limits {
    int rows;
    int vocabulary = INT32_MAX;  // of the shortest embedding
    size_t hidden = 0;           // the width of a row's hidden input
  };

  void prepare(std::span<const Segment> batch, const Cache& cache, const Limits& limits);

  std::vector<Row> rows;
  std::vector<int> selected;  // the rows that want logits
  std::vector<Sequence> sequences;
  std::vector<Page> pages;
  std::vector<int> branches;
};

}  // namespace forerun
