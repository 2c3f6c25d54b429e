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
};

struct Step {
  struct Row {
    int token;
    int position;
    Page page;
    int offset;  // in the page
    int branch;  // where its slots past the trunk begin, in `branches`; -1 if each is its position
  };

  struct Sequence {
    int first_row, rows;
    int first_page;  // in `pages`
    int trunk;
  };

  void prepare(std::span<const Segment> batch, const Cache& cache, int most_rows, int vocabulary);

  std::vector<Row> rows;
  std::vector<int> selected;  // the rows that want logits
  std::vector<Sequence> sequences;
  std::vector<Page> pages;
  std::vector<int> branches;
};

}  // namespace forerun
