// Flash attention over pages. For K a lane is a position and for V a dimension, so every sum runs in one
// order: over dimensions, or over positions as the text has them. An unseen position is never multiplied in.
#pragma once

#include "kernels/matmul.h"
#include "kernels/rows.h"

namespace forerun {
namespace {

static_assert(kPage == kChunk && kSpan % kPage == 0);

void write_cache(const float* k, const float* v, int head_size, int offset, Half* tile) {
  Half key[kMaxHeadSize];
  Half* const value = tile + (kPage + offset) * head_size;
  for (int d = 0; d < head_size; d += kLanes) {
    store_half(key + d, load<Floats>(k + d));
    store_half(value + d, load<Floats>(v + d));
  }
  for (int d = 0; d < head_size; ++d) tile[d * kPage + offset] = key[d];
}

// c[query][column] += a[query][i] * b[i][column], for i in order.
struct Accumulation {
  const float* const* a;
  float* const* c;
  const Half* b;
  int depth, width;
  bool fresh;        // c starts from zero
  const Half* next;  // a tile of b's size to prefetch
};

template <int kQueries, int kWide>
FORERUN_INLINE void accumulate_columns(const Accumulation& job, int column) {
  Floats sums[kQueries][kWide];
  const float* a[kQueries];
  FORERUN_UNROLL
  for (int q = 0; q < kQueries; ++q) {
    a[q] = job.a[q];
    FORERUN_UNROLL
    for (int v = 0; v < kWide; ++v)
      sums[q][v] = job.fresh ? Floats{} : load<Floats>(job.c[q] + column + v * kLanes);
  }
  const Half* b = job.b + column;
  const Half* next = job.next + column * job.depth;
  for (int i = 0; i < job.depth; ++i, b += job.width, next += kWide * kLanes) {
    for (int line = 0; line < kWide * kLanes; line += 32) __builtin_prefetch(next + line);
    FORERUN_UNROLL
    for (int v = 0; v < kWide; ++v) {
      const Floats row = load_half(b + v * kLanes);
      FORERUN_UNROLL
      for (int q = 0; q < kQueries; ++q) sums[q][v] = fma(splat(a[q][i]), row, sums[q][v]);
    }
  }
  FORERUN_UNROLL
  for (int q = 0; q < kQueries; ++q) {
    FORERUN_UNROLL
    for (int v = 0; v < kWide; ++v) store(job.c[q] + column + v * kLanes, sums[q][v]);
  }
}

template <int kQueries, int kWide = 8>
FORERUN_INLINE void accumulate_from(const Accumulation& job, int column) {
  if constexpr (kQueries * kWide <= kAccumulators) {
    for (; column + kWide * kLanes <= job.width; column += kWide * kLanes) {
      accumulate_columns<kQueries, kWide>(job, column);
    }
  }
  if constexpr (kWide > 1) accumulate_from<kQueries, kWide / 2>(job, column);
}

[[gnu::noinline]] void accumulate(Accumulation job, int queries) {
  constexpr int kMost = kAccumulators / 4;
  for (; queries > 0; queries -= kMost, job.a += kMost, job.c += kMost) {
    with_count<kMost>(queries, [&]<int kQueries>() { accumulate_from<kQueries>(job, 0); });
    if (queries <= kMost) break;
  }
}

// One query's softmax so far: the weighted values that go with it are scaled by exp(-largest) too.
struct Running {
  Sum16 sum;
  float largest = -kInfinity;
};

class Attender {
 public:
  Attender(const Attention& task, Scratch& scratch) : task_(task), scratch_(scratch), size_(task.head_size) {
    for (int q = 0; q < task.count; ++q) {
      queries_[q] = task.queries[q].q;
      shares_[q] = scratch.scores[q];
      values_[q] = scratch.values + q * size_;
      end_ = max(end_, task.queries[q].position + 1);
      shared_ = min(shared_, task.queries[q].position + 1);
    }
  }

  void run() {
    float largest[kMaxQueries], sums[kMaxQueries];
    for (int span = 0; span < end_; span += kSpan) {
      Running running[kMaxQueries];
      __builtin_memset(scratch_.values, 0, task_.count * size_ * sizeof(float));
      for (int start = span; start < min(span + kSpan, end_); start += kPage) {
        score(start);
        for (int q = 0; q < task_.count; ++q) soften(q, start, running[q]);
        weigh(start);
      }
      for (int q = 0; q < task_.count; ++q) {
        if (task_.queries[q].position >= span) fold_span(q, span == 0, running[q], largest[q], sums[q]);
      }
    }
    for (int q = 0; q < task_.count; ++q) rescale(task_.queries[q].out, 1 / sums[q]);
  }

 private:
  const Half* keys(int slot) const { return task_.pages[slot / kPage] + task_.offset; }
  const Half* value(int slot) const { return keys(slot) + (kPage + slot % kPage) * size_; }
  int seen(int q, int start) const { return min(task_.queries[q].position + 1 - start, kPage); }
  int slot_of(int q, int position) const {
    return position < task_.trunk ? position : task_.queries[q].branch[position - task_.trunk];
  }

  void score_slots(int start, float* const* out) const {
    accumulate({queries_, out, keys(start), size_, kPage, true, value(start)}, task_.count);
  }

  // Where a tree begins, all its slots are scored once, and each query gathers its own path from them.
  void score(int start) {
    const int base = task_.trunk / kPage * kPage;
    if (start < base || task_.trunk >= end_) return score_slots(start, shares_);
    for (int slot = base; start == base && slot < task_.slots; slot += kPage) {
      float* out[kMaxQueries];
      for (int q = 0; q < task_.count; ++q) out[q] = scratch_.tree_scores[q] + (slot - base);
      score_slots(slot, out);
    }
    for (int q = 0; q < task_.count; ++q) {
      const float* const scores = scratch_.tree_scores[q];
      if (start == base) __builtin_memcpy(shares_[q], scores, kPage * sizeof(float));
      for (int i = max(task_.trunk - start, 0); i < seen(q, start); ++i)
        shares_[q][i] = scores[slot_of(q, start + i) - base];
    }
  }

  // Turns a tile's scores into shares, and brings what was summed before to their scale.
  void soften(int q, int start, Running& running) {
    const int count = seen(q, start);
    if (count <= 0) return;
    float* const x = shares_[q];
    for (int i = 0; i < kPage; i += kLanes) {
      store(x + i, lane_numbers() < count - i ? load<Floats>(x + i) * task_.scale : splat(-kInfinity));
    }
    if (const float largest = largest_of_chunk(x); largest > running.largest) {
      const float fade = exp(running.largest - largest);
      for (Floats& part : running.sum.parts) part *= fade;
      rescale(values_[q], fade);
      running.largest = largest;
    }
    FORERUN_UNROLL
    for (int v = 0; v < kPage / kLanes; ++v) {
      const Floats share = exp(load<Floats>(x + v * kLanes) - running.largest);
      running.sum.parts[v % Sum16::kParts] += share;
      store(x + v * kLanes, share);
    }
  }

  // The positions that all queries see are weighed together; each query then finishes its own.
  void weigh(int start) {
    const int common = max(min(min(shared_, task_.trunk) - start, kPage), 0);
    const Half* const next = keys(start + kPage < end_ ? start + kPage : start);
    if (common) accumulate({shares_, values_, value(start), common, size_, false, next}, task_.count);
    for (int q = 0; q < task_.count && common < kPage; ++q) {
      for (int i = common, run; i < seen(q, start); i += run) {
        const int slot = slot_of(q, start + i);
        for (run = 1;
             i + run < seen(q, start) && (slot + run) % kPage && slot_of(q, start + i + run) == slot + run;)
          ++run;
        const float* const shares = shares_[q] + i;
        accumulate({&shares, values_ + q, value(slot), run, size_, false, value(slot)}, 1);
      }
    }
  }

  void fold_span(int q, bool first, const Running& span, float& largest, float& sum) const {
    float* const out = task_.queries[q].out;
    if (first) {
      __builtin_memcpy(out, values_[q], size_ * sizeof(float));
      largest = span.largest, sum = span.sum.total();
      return;
    }
    const float top = max(largest, span.largest), before = exp(largest - top), now = exp(span.largest - top);
    for (int d = 0; d < size_; d += kLanes) {
      store(out + d, load<Floats>(out + d) * before + load<Floats>(values_[q] + d) * now);
    }
    largest = top, sum = sum * before + span.sum.total() * now;
  }

  void rescale(float* x, float factor) const {
    for (int d = 0; d < size_; d += kLanes) store(x + d, load<Floats>(x + d) * factor);
  }

  const Attention& task_;
  Scratch& scratch_;
  const int size_;
  int end_ = 0;             // positions that some query sees
  int shared_ = INT32_MAX;  // positions that every query sees
  const float* queries_[kMaxQueries];
  float* shares_[kMaxQueries];
  float* values_[kMaxQueries];
};

void attend(const Attention& task, Scratch& scratch) { Attender(task, scratch).run(); }

}  // namespace
}  // namespace forerun
