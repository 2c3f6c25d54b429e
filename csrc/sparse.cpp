// Sparse attention. A row's picked positions are gathered into tiles, just as a tree's row gathers its path.
// So a row that picks every block has the bits of dense attention, and the dense path may serve it.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "attention.h"

namespace forerun {
namespace {

constexpr int kTilesAtOnce = 16;

}  // namespace

const Step::Sequence& AttentionOps::sequence_of(int row) const {
  return *std::prev(std::ranges::upper_bound(step_.sequences, row, {}, &Step::Sequence::first_row));
}

// The slot that holds a position of the row's own path.
int AttentionOps::slot_at(int row, int position) const {
  const int branch = step_.rows[row].branch;
  const int past_trunk = branch < 0 ? -1 : position - sequence_of(row).trunk;
  return past_trunk < 0 ? position : step_.branches[branch + past_trunk];
}

void AttentionOps::pick(Picks out, Rows q, int heads, CacheLayer at) {
  const int size = groups_[at.group]->shape.size, rows = int(step_.rows.size());
  const QueryOrder order = query_order(q, size, false);
  const auto tiles_of = [&](int row) {
    const Step::Row& place = step_.rows[row];
    return out.hold_all(place) ? 0 : slot_at(row, place.position) / kPage + 1;
  };
  // A few rows at a time, since each needs a score for every slot.
  for (int first = 0, count; first < rows; first += count) {
    count = std::min(2 * pool_.threads(), rows - first);
    int tiles = 0;
    for (int row = first; row < first + count; ++row) tiles = std::max(tiles, tiles_of(row));
    index_scores_.resize(std::max(index_scores_.size(), size_t(count) * tiles * kPage));
    const auto scores_of = [&](int row) {
      return index_scores_.data() + size_t(row - first) * tiles * kPage;
    };

    pool_.run(count * divide_up(tiles, kTilesAtOnce), [&](int task, int thread) {
      const int row = first + task % count, start = task / count * kTilesAtOnce;
      const Page* const pages = &step_.pages[at.group][sequence_of(row).first_page];
      Scratch& scratch = scratch_[thread];
      for (int head = 0; head < heads; ++head)
        std::copy_n(q.data + row * order.row + head * order.head, size, scratch.queries + head * size);
      for (int tile = start, end = std::min(start + kTilesAtOnce, tiles_of(row)); tile < end; ++tile)
        kernels_.index({pages[tile], at.layer, 0}, size, heads, scratch, scores_of(row) + tile * kPage);
    });

    pool_.run(count, [&](int task, int thread) {
      const int row = first + task;
      std::vector<int>& blocks = listed_[thread];
      blocks.resize((step_.rows[row].position + 1) / out.block);
      std::iota(blocks.begin(), blocks.end(), 0);
      if (!out.hold_all(step_.rows[row])) {
        float* const scores = scores_of(row);  // by slot, and from here on by block
        for (const int block : blocks) {
          const float score = scores[slot_at(row, (block + 1) * out.block - 1)];
          scores[block] = std::isnan(score) ? INFINITY : score;
        }
        std::ranges::nth_element(blocks, blocks.begin() + out.count, [&](int a, int b) {
          return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
        });
        blocks.resize(out.count);
        std::ranges::sort(blocks);
      }
      blocks.resize(out.count, -1);
      std::ranges::copy(blocks, out.data + row * out.stride);
    });
  }
}

void AttentionOps::attend_picked(Rows out, Rows q, Picks picks, Scan& scan, int layer, float scale) {
  if (std::ranges::all_of(step_.rows, [&](const Step::Row& row) { return picks.hold_all(row); }))
    return attend(out, q, scan, layer, scale, nullptr);

  const Cache& cache = *groups_[scan.key.cache];
  const int size = cache.shape.size, group = scan.key.group;
  const QueryOrder order = query_order(q, size, false);
  // An output is one row's queries for one KV head. If there are few, each of their spans is a task.
  const int outputs = int(step_.rows.size()) * cache.kv_heads;
  const int cuts = outputs < 2 * pool_.threads() ? divide_up((picks.count + 1) * picks.block, kSpan) : 1;
  const size_t piece_size = size_t(group) * (size + kPartialExtra);
  float* const partials = room_for_partials(cuts > 1 ? outputs * cuts * piece_size : 0);

  const auto describe = [&](int output, Query* queries, std::vector<int>& slots) -> Attention {
    const int row = output / cache.kv_heads, kv_head = output % cache.kv_heads;
    const Step::Row& place = step_.rows[row];
    const int blocks = (place.position + 1) / picks.block;
    slots.clear();
    for (int i = 0; i < std::min(blocks, picks.count); ++i) {
      const float picked = picks.data[row * picks.stride + i];
      const int start = (picked >= 0 && picked < float(blocks) ? int(picked) : 0) * picks.block;
      for (int at = start; at < start + picks.block; ++at) slots.push_back(slot_at(row, at));
    }
    for (int at = blocks * picks.block; at <= place.position; ++at) slots.push_back(slot_at(row, at));

    const int seen = int(slots.size());
    int in_place = 0;
    while (in_place < seen && slots[in_place] == in_place) ++in_place;
    for (int i = 0; i < group; ++i) {
      const size_t head = kv_head * group + i;
      queries[i] = {q.data + row * order.row + head * order.head,
                    out.data + row * out.stride + head * size,
                    0,
                    seen - 1,
                    nullptr,
                    in_place < seen ? &slots[in_place] : nullptr};
    }
    return {.pages = &step_.pages[scan.key.cache][sequence_of(row).first_page],
            .layer = layer,
            .shape = cache.shape,
            .scale = scale,
            .trunk = in_place,
            .prefix = 0,
            .first_head = kv_head,
            .heads = 1,
            .next_head = -1,
            .queries = queries,
            .count = group,
            .q_stride = 0,
            .out_stride = 0,
            .first_span = 0,
            .end_span = divide_up(seen, kSpan),
            .role = Role::whole,
            .partials = cuts > 1 ? partials + output * cuts * piece_size : nullptr};
  };
  pool_.run(outputs * cuts, [&](int task, int thread) {
    Query queries[kMaxQueries];
    Attention piece = describe(task / cuts, queries, listed_[thread]);
    if (cuts > 1) {
      const int span = task % cuts;
      if (span >= piece.end_span) return;
      piece.first_span = span, piece.end_span = span + 1, piece.partials += span * piece_size;
      piece.role = span ? Role::closing : Role::opening;
    }
    kernels_.attend(piece, scratch_[thread]);
  });
  pool_.run(cuts > 1 ? outputs : 0, [&](int output, int thread) {
    Query queries[kMaxQueries];
    kernels_.close(describe(output, queries, listed_[thread]));
  });
}

}  // namespace forerun
