#include "attention.h"

#include <algorithm>
#include <cstring>

namespace forerun {
namespace {

constexpr int kRowsAtOnce = 16;

void fetch(const float* x, size_t count) {
  for (size_t i = 0; i < count; i += 16) __builtin_prefetch(x + i);
}

}  // namespace

AttentionOps::AttentionOps(const Kernels& kernels, Pool& pool, const Groups& groups, const Step& step,
                           Pacer& pacer)
    : kernels_(kernels),
      pool_(pool),
      groups_(groups),
      step_(step),
      pacer_(pacer),
      scratch_(arena_.take<Scratch>(pool.threads())),
      listed_(pool.threads()) {}

Scan& AttentionOps::scan_for(Scan::Key key) {
  const auto found = std::ranges::find(scans_, key, &Scan::key);
  if (found != scans_.end()) return *found;
  scans_.emplace_back().key = key;
  return scans_.back();
}

void AttentionOps::begin_step() {
  counts = {};
  for (Scan& scan : scans_) scan.fresh = false;
}

AttentionOps::QueryOrder AttentionOps::query_order(Rows q, size_t size, bool selected) const {
  return schedule.heads_outermost ? QueryOrder{size, rows_of(selected) * size} : QueryOrder{q.stride, size};
}

float* AttentionOps::room_for_partials(size_t floats) {
  if (floats > partial_room_) {
    partials_ = arena_.take<float>(2 * floats);
    partial_room_ = 2 * floats;
  }
  return partials_;
}

void AttentionOps::rope_cache(Rows out, Rows q, Rows k, Rows v, const HeadNorms& norms, const Turns& turns,
                              int group, CacheLayer at, bool selected) const {
  const Cache& cache = *groups_[at.group];
  const size_t size = cache.shape.size;
  const int rows = int(rows_of(selected)), blocks = (rows + kRowsAtOnce - 1) / kRowsAtOnce;
  const QueryOrder order = query_order(out, size, selected);
  // A task is one head of a few rows. A KV head's keys come first, as the slowest to write; then its values
  // and its queries.
  const int sides = !!k.data + !!v.data, each = sides + group;
  const auto visit = [&](int task, int) {
    const int part = task % each, kv_head = task / each % cache.kv_heads;
    const int first = task / each / cache.kv_heads * kRowsAtOnce, end = std::min(first + kRowsAtOnce, rows);
    const bool queries = part >= sides;
    const size_t head = queries ? kv_head * group + part - sides : kv_head;
    const Rows from = queries ? q : part == kKeys ? k : v;
    for (int row = first; row < end; ++row) {  // short pieces, far apart, and often in another core's cache
      fetch(from.data + row * from.stride + head * size, size);
      if (queries) fetch(out.data + row * order.row + head * order.head, size);
    }
    for (int row = first; row < end; ++row) {
      const int in_step = selected ? step_.selected[row] : row;
      const float* x = from.data + row * from.stride + head * size;
      float normed[kMaxHeadSize], written[kMaxHeadSize];
      float* const to = queries ? out.data + row * order.row + head * order.head : written;
      size_t turned = 0;
      if (queries || part == kKeys) {
        if (const auto& norm = norms[!queries]) norm->apply(kernels_, x, 0, int(size), normed), x = normed;
        kernels_.rope(x, turns.data + in_step * turns.size, int(turned = turns.size), to);
      }
      std::copy(x + turned, x + size, to + turned);
      if (!queries) {
        const Step::Row& place = step_.rows[row];
        const Tile tile = {step_.pages[at.group][place.page], at.layer, kv_head};
        kernels_.write_slot(cache.shape, Side(part), to, tile, place.offset);
      } else if (turns.factors) {
        kernels_.elementwise(Finish::scale, turns.factors[in_step], to, nullptr, nullptr, int(size), to);
      }
    }
  };
  pool_.run(blocks * cache.kv_heads * each, visit, {each});
}

void AttentionOps::attend(Rows out, Rows q, Scan& scan, int layer, float scale, const float* sinks) {
  const Cache& cache = *groups_[scan.key.cache];
  const Mask mask = scan.key.mask;
  const size_t size = cache.shape.size, partial_size = size + kPartialExtra;
  if (!scan.fresh && !pacer_.unfinished()) {
    scan.build(step_, cache, schedule, pool_.threads(), pacer_.deadline.has_value());
    scan.fresh = schedule.scan_once;
    ++counts.scans;
    counts.fix_ups += int(scan.fix_ups.size());
    for (const Scan::Output& it : scan.outputs)
      counts.tiles += int64_t{it.heads} * ((it.end - 1) / kPage + 1 - it.first / kPage);
  }
  float* const partials = room_for_partials(scan.partials * partial_size);
  const int group = scan.key.group;
  const QueryOrder order = query_order(q, size, scan.key.selected);
  const auto describe = [&](const Scan::Piece& piece, Query* queries) -> Attention {
    const Scan::Output& output = scan.outputs[piece.output];
    const Step::Sequence& sequence = step_.sequences[output.sequence];
    const Step::Run run = sequence.run(scan.key.selected);
    for (int i = 0; i < output.count; ++i) {
      const size_t row = run.place + (output.first_query + i) / group;
      const size_t head = output.first_head * group + (output.first_query + i) % group;
      const Step::Row& place = step_.rows[row - run.place + run.first_row];
      queries[i] = {q.data + row * order.row + head * order.head,
                    out.data + row * out.stride + head * size,
                    mask.first_seen(place),
                    mask.last_seen(place),
                    sinks ? sinks + head : nullptr,
                    place.branch < 0 ? nullptr : step_.branches.data() + place.branch};
    }
    const int next_head = output.first_head + output.heads;
    const bool goes_on = piece.role == Role::whole && next_head + output.heads <= cache.kv_heads;
    return {.pages = &step_.pages[scan.key.cache][sequence.first_page],
            .layer = layer,
            .shape = cache.shape,
            .scale = scale,
            .trunk = sequence.trunk,
            .prefix = mask.prefix,
            .first_head = output.first_head,
            .heads = output.heads,
            .next_head = goes_on ? next_head : -1,
            .queries = queries,
            .count = output.count,
            .q_stride = group * order.head,
            .out_stride = group * size,
            .first_span = mask.prefix ? 0 : piece.first_span,
            .end_span = piece.end_span,
            .role = piece.role,
            .partials = partials + piece.partials * partial_size};
  };
  pacer_.run(pool_, int(scan.shares.size()) - 1,
             [&](int share, int thread) {
               Query queries[kMaxQueries];
               for (int piece = scan.shares[share]; piece < scan.shares[share + 1]; ++piece)
                 kernels_.attend(describe(scan.pieces[piece], queries), scratch_[thread]);
             },
             {.bytes = scan.bytes});
  if (pacer_.unfinished()) return;
  pool_.run(int(scan.fix_ups.size()), [&](int fix_up, int) {
    Query queries[kMaxQueries];
    kernels_.close(describe(scan.fix_ups[fix_up], queries));
  });
}

}  // namespace forerun
