// Attention's work for one step, in the manner of stream-k: the live spans of all sequences and heads form
// one list, which is cut into even shares. An output tile that a cut runs through is folded in a fix-up.
#pragma once

#include <vector>

#include "step.h"

namespace forerun {

// How attention is scheduled. Nothing here changes a result.
struct Schedule {
  bool heads_outermost = true;  // compute layout 0213, as against 0123
  bool scan_once = true;
  bool alignment = true;
};

// As forerun.plan.ops.Mask describes it.
struct Mask {
  int window = INT32_MAX;
  int prefix = 0;
  bool spans = false;
  bool symmetric = false;

  int first_seen(const Step::Row& row) const {
    const int first = row.position < window ? 0 : row.position + 1 - window;
    return prefix ? first / kPage * kPage : first;
  }
  int last_seen(const Step::Row& row) const {
    if (!spans) return row.position;
    return symmetric && row.span_last - row.position >= window ? row.position + window - 1 : row.span_last;
  }
  bool operator==(const Mask&) const = default;
};

struct Scan {
  // What a scan depends on besides the step. Layers with one key share one scan.
  struct Key {
    int cache;  // which paged group
    int group;  // query heads for each KV head
    Mask mask;
    bool selected = false;  // only the rows that want logits have queries
    bool operator==(const Key&) const = default;
  };

  // A block of one sequence's queries, which are numbered [row][head of the group], for some KV heads.
  struct Output {
    int sequence;
    int first_query, count;
    int first_head, heads;
    int first, end;  // its live positions, besides the mask's prefix
  };

  struct Piece {
    int output;
    int first_span, end_span;
    Role role;
    size_t partials;  // the number of its first
  };

  // If the step runs in slices, no share is long.
  void build(const Step& step, const Cache& cache, const Schedule& schedule, int threads, bool sliced);

  Key key;
  bool fresh = false;  // built for the step in hand
  std::vector<Output> outputs;
  std::vector<Piece> pieces;
  std::vector<int> shares;     // share i is pieces shares[i] to shares[i + 1]
  std::vector<Piece> fix_ups;  // their spans count rows of partials
  size_t partials = 0;
  double bytes = 0;  // of the keys and values that one layer reads

 private:
  void list_outputs(const Step& step, const Cache& cache, const Schedule& schedule, int threads);
  void cut(int count, int64_t longest, bool aligned, bool splits);
  void assign_partials();
};

}  // namespace forerun
