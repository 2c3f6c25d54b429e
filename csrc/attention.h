// The ops that touch the cache: writing a step's keys and values, picking among them, and attending to them.
#pragma once

#include <array>
#include <deque>
#include <optional>

#include "norm.h"
#include "pacer.h"
#include "scan.h"

namespace forerun {

// As the last step left them.
struct AttentionCounts {
  int scans = 0;
  int fix_ups = 0;
  int64_t tiles = 0;  // of one head, as often as they were listed
};

// A rope's turn for each row of the step.
struct Turns {
  float* data;     // [row][cosines, sines]
  float* factors;  // [row], of its queries; or null
  size_t size;     // the first dimensions of a head, which are turned
};

using HeadNorms = std::array<std::optional<Norm>, 2>;  // of each head of the queries, and of the keys

// A paged group, and a layer of that group.
struct CacheLayer {
  int group, layer;
};

// For each row, the numbers of the blocks of positions that it sees, as forerun.plan.ops.Indexer gives them.
struct Picks : Rows {
  int count;  // the most blocks
  int block;  // positions in one

  bool hold_all(const Step::Row& row) const { return (row.position + 1) / block <= count; }
};

class AttentionOps {
 public:
  AttentionOps(const Kernels& kernels, Pool& pool, const Groups& groups, const Step& step, Pacer& pacer);

  // The scan that all layers with this key share.
  Scan& scan_for(Scan::Key key);
  void begin_step();

  // Leaves the turned queries in `out` in the compute layout's order, which only `attend` reads. `k` and `v`
  // may be null, and then the buffers may be `selected`.
  void rope_cache(Rows out, Rows q, Rows k, Rows v, const HeadNorms& norms, const Turns& turns, int group,
                  CacheLayer at, bool selected) const;
  void attend(Rows out, Rows q, Scan& scan, int layer, float scale, const float* sinks);
  // These two are in sparse.cpp.
  void pick(Picks out, Rows q, int heads, CacheLayer at);
  void attend_picked(Rows out, Rows q, Picks picks, Scan& scan, int layer, float scale);

  Schedule schedule;
  AttentionCounts counts;

 private:
  struct QueryOrder {
    size_t row, head;  // strides
  };

  size_t rows_of(bool selected) const { return selected ? step_.selected.size() : step_.rows.size(); }
  QueryOrder query_order(Rows q, size_t size, bool selected) const;
  float* room_for_partials(size_t floats);
  const Step::Sequence& sequence_of(int row) const;
  int slot_at(int row, int position) const;

  const Kernels& kernels_;
  Pool& pool_;
  const Groups& groups_;
  const Step& step_;
  Pacer& pacer_;
  Arena arena_;
  Scratch* scratch_;  // [thread]
  std::deque<Scan> scans_;
  float* partials_ = nullptr;
  size_t partial_room_ = 0;
  std::vector<float> index_scores_;       // [row in hand][slot]
  std::vector<std::vector<int>> listed_;  // [thread]: blocks, or slots
};

}  // namespace forerun
