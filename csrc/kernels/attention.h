// Flash attention over pages: an online softmax over the tiles of each span, and a fold of spans in order.
// Tiles and spans are fixed by positions in the text, so neither a tree nor a split changes a bit.
#pragma once

#include "kernels/products.h"
#include "kernels/rows.h"

namespace forerun {
namespace {

static_assert(kPage == kChunk && kSpan % kPage == 0);

constexpr size_t kFetchAhead = 4096;  // bytes, rounded up to whole tiles

void rescale(float* x, int size, float factor) {
  for (int d = 0; d < size; d += kLanes) store(x + d, load<Floats>(x + d) * factor);
}

// A query's values over some positions, scaled by exp(-largest) as their sum of shares is.
struct Partial {
  float* values;
  int size;

  float& largest() const { return values[size]; }
  float& sum() const { return values[size + 1]; }  // zero only if the query saw none of the positions

  void clear() const {
    __builtin_memset(values, 0, size * sizeof(float));
    largest() = -kInfinity, sum() = 0;
  }

  void fold_in(const Partial& later) const {
    if (later.sum() == 0) return;
    if (sum() == 0) return void(__builtin_memcpy(values, later.values, (size + 2) * sizeof(float)));
    const float top = max(largest(), later.largest());
    const float before = exp(largest() - top), now = exp(later.largest() - top);
    for (int d = 0; d < size; d += kLanes)
      store(values + d, load<Floats>(values + d) * before + load<Floats>(later.values + d) * now);
    largest() = top, sum() = sum() * before + later.sum() * now;
  }
};

Partial partial(float* partials, size_t index, int size) {
  return {partials + index * (size + kPartialExtra), size};
}

void write_outputs(const Attention& piece, float* totals) {
  const int size = piece.shape.size;
  for (int i = 0; i < piece.heads * piece.count; ++i) {
    const Partial total = partial(totals, i, size);
    const Query& query = piece.queries[i % piece.count];
    const size_t offset = i / piece.count * piece.out_stride;
    if (query.sink) total.sum() += exp(query.sink[offset / size] - total.largest());
    rescale(total.values, size, 1 / total.sum());
    if (piece.shape.forms[kValues] != Form::f16) hadamard(total.values, size);
    __builtin_memcpy(query.out + offset, total.values, size * sizeof(float));
  }
}

class Attender {
 public:
  Attender(const Attention& piece, Scratch& scratch)
      : piece_(piece), scratch_(scratch), size_(piece.shape.size), held_(piece.heads * piece.count) {
    for (int q = 0; q < piece.count; ++q) {
      const Query& query = piece.queries[q];
      some_ = {min(some_.first, query.first), max(some_.end, query.position + 1)};
      all_ = {max(all_.first, query.first), min(all_.end, query.branch ? piece.trunk : query.position + 1)};
    }
    window_ = some_.first / kPage * kPage;
    some_ = {max(piece.prefix ? 0 : window_, piece.first_span * kSpan),
             min(some_.end, piece.end_span * kSpan)};
    with_stored<kKeys>(piece.shape, [&]<class T>(T) {
      query_stride_ = query_stride<T>(size_);
      for (int i = 0; i < held_; ++i) {
        stage_query<T>(piece.queries[i % piece.count].q + i / piece.count * piece.q_stride, size_,
                       scratch.queries + i * query_stride_);
      }
    });
    size_t tile_bytes = 0;
    for_sides(piece.shape, [&]<class T>(T) { tile_bytes += T::bytes(size_); });
    later_ = {some_.first, piece.first_head, piece.first_head};
    for (size_t lead = tile_bytes; lead < kFetchAhead; lead += tile_bytes) advance_later();
  }

  void run() {
    float* const totals = piece_.role == Role::whole ? scratch_.totals : piece_.partials;
    const bool folds = piece_.role != Role::closing;
    for (int span = piece_.first_span; span < piece_.end_span; ++span) {
      const size_t number = span - piece_.first_span;
      if (folds && number && live(span * kSpan) >= (span + 1) * kSpan) continue;
      spans_ = folds && number ? scratch_.spans : partial(totals, number * held_, size_).values;
      for (int i = 0; i < held_; ++i) partial(spans_, i, size_).clear();
      __builtin_memset(scratch_.sums, 0, held_ * sizeof scratch_.sums[0]);
      const int end = min((span + 1) * kSpan, some_.end);
      for (int start = live(max(span * kSpan, some_.first)); start < end; start = live(start + kPage)) {
        const int run = goes_abreast(start) ? piece_.heads / kAbreast : 0;
        for (int head = 0; head < run; ++head) visit_abreast(start, head, run);
        for (int head = run * kAbreast; head < piece_.heads; ++head) visit(start, head);
      }
      for (int i = 0; i < held_; ++i) {
        partial(spans_, i, size_).sum() = load<Sum16>(scratch_.sums[i]).total();
        if (spans_ == scratch_.spans) partial(totals, i, size_).fold_in(partial(spans_, i, size_));
      }
    }
    if (piece_.role == Role::whole) write_outputs(piece_, totals);
  }

 private:
  struct Sides {
    const uint8_t* bytes[2];
  };

  Tile tile_at(int slot, int head) const { return {piece_.pages[slot / kPage], piece_.layer, head}; }

  // This tile, or the next that a query sees.
  int live(int start) const { return start < piece_.prefix ? start : max(start, window_); }

  // Moves the place that is being fetched one tile on. Past this piece it goes on to the next heads.
  void advance_later() {
    Later next = later_;
    if (++next.head == next.first_head + piece_.heads)
      next.head = next.first_head, next.start = live(next.start + kPage);
    if (next.start >= some_.end) {
      if (piece_.next_head < 0 || next.first_head == piece_.next_head) return;
      next = {some_.first, piece_.next_head, piece_.next_head};
    }
    later_ = next;
  }

  bool all_see(int start) const {
    return (start >= all_.first || start + kPage <= piece_.prefix) && start + kPage <= all_.end;
  }

  bool goes_abreast(int start) const {
    const Form* const forms = piece_.shape.forms;
    return piece_.count == 1 && !piece_.shape.latent && forms[kKeys] == Form::f16 &&
           forms[kValues] == Form::f16 && size_ % 64 == 0 && all_see(start) &&
           piece_.pages[start / kPage].geometry->tiled;
  }

  // Runs the tiles of heads that lie `run` apart. Tiled heads follow each other, so each stream goes on.
  void visit_abreast(int start, int head, int run) {
    Abreast keys, values;
    for (int s = 0; s < kAbreast; ++s, head += run) {
      advance_later();
      const Tile tile = tile_at(start, piece_.first_head + head);
      const Grid* const sides = tile.page.geometry->scales;
      keys.a[s] = scratch_.queries + head * size_;
      keys.b[s] = reinterpret_cast<const Half*>(address(tile, sides[kKeys]));
      values.a[s] = keys.c[s] = scratch_.scores[s];
      values.b[s] = reinterpret_cast<const Half*>(address(tile, sides[kValues]));
      values.c[s] = partial(spans_, head, size_).values;
    }
    __builtin_memset(scratch_.scores, 0, kAbreast * sizeof scratch_.scores[0]);
    accumulate_abreast(keys, size_, kPage);
    soften(head - kAbreast * run, run, kAbreast, nullptr);
    accumulate_abreast(values, kPage, size_);
  }

  // Runs one tile of one head, for each run of queries that see the same slots at its positions.
  void visit(int start, int head) {
    advance_later();
    const Tile tile = tile_at(start, piece_.first_head + head), later = tile_at(later_.start, later_.head);
    Sides stored = {}, ahead = {};
    for (const Side side : kSides) {
      if (later.page.geometry->tiled && !(side == kValues && piece_.shape.latent))
        ahead.bytes[side] = address(later, later.page.geometry->scales[side]);
    }
    const auto in_place = [&] {
      if (stored.bytes[kKeys]) return stored;
      for_sides(piece_.shape, [&]<class T>(T) {
        stored.bytes[T::kSide] = load_side<T>(tile, later, size_, scratch_.loaded[T::kSide]);
      });
      return stored;
    };
    if (all_see(start)) return attend_tile(in_place(), ahead, head * piece_.count, piece_.count, nullptr);

    Seen seen[kMaxQueries];
    for (int q = 0; q < piece_.count; ++q) {
      const Query& query = piece_.queries[q];
      seen[q] = piece_.prefix && start < query.first
                    ? Seen{0, min(piece_.prefix - start, kPage)}
                    : Seen{max(query.first - start, 0), min(query.position + 1 - start, kPage)};
    }
    const auto branch = [&](int q) {
      return start + kPage > piece_.trunk ? piece_.queries[q].branch : nullptr;
    };
    const auto sees = [&](int q) { return seen[q].first < seen[q].end; };
    bool begun = false;
    for (int first = 0, end; first < piece_.count; first = end) {
      end = first + 1;
      if (!sees(first)) continue;
      while (end < piece_.count && sees(end) && branch(end) == branch(first)) ++end;
      if (branch(first) && !begun) begin_gathering(start < piece_.trunk ? in_place() : Sides{}), begun = true;
      attend_tile(branch(first) ? gather(start, tile.head, branch(first), seen[first]) : in_place(), ahead,
                  head * piece_.count + first, end - first, seen + first);
      ahead = {};
    }
  }

  void begin_gathering(Sides trunk) {
    for (int& slot : gathered_) slot = -1;
    for_sides(piece_.shape, [&]<class T>(T) {
      if (const uint8_t* from = trunk.bytes[T::kSide])
        __builtin_memcpy(scratch_.gathered[T::kSide], from, T::bytes(size_));
    });
  }

  // The tile as it would be if this branch were plain text. Only what the last branch lacks is copied.
  Sides gather(int start, int head, const int* branch, Seen seen) {
    for (int i = max(piece_.trunk - start, seen.first); i < seen.end; ++i) {
      const int slot = branch[start + i - piece_.trunk];
      if (gathered_[i] == slot) continue;
      gathered_[i] = slot;
      for_sides(piece_.shape, [&]<class T>(T) {
        Slot raw;
        for_slot<T>(tile_at(slot, head), size_, slot % kPage, raw, kGet);
        for_tiled<T>(scratch_.gathered[T::kSide], size_, i, raw, kPut);
      });
    }
    return {{scratch_.gathered[kKeys], scratch_.gathered[kValues]}};
  }

  // For `count` of the held queries, from `first`. Without `seen`, they all see the whole tile.
  void attend_tile(Sides tile, Sides ahead, int first, int count, const Seen* seen) {
    const auto fetcher = [&](Side side) {
      return ahead.bytes[side] ? Fetcher(ahead.bytes[side]) : Fetcher();
    };
    with_stored<kKeys>(piece_.shape, [&]<class T>(T) {
      score<T>(scratch_.queries + first * query_stride_, count, tile.bytes[kKeys], size_, scratch_.scores,
               fetcher(kKeys));
    });
    Seen all = {0, kPage};
    for (int q = 0; q < count && seen; ++q) all = {max(all.first, seen[q].first), min(all.end, seen[q].end)};
    soften(first, 1, count, seen);
    if (piece_.shape.latent) {  // a lane of the values is a dimension, so the keys are transposed
      load_grid<sizeof(Half), 1>(tile.bytes[kKeys], 0, {kPage, sizeof(Half)}, {size_, kPage * sizeof(Half)},
                                 scratch_.loaded[kValues]);
      tile.bytes[kValues] = scratch_.loaded[kValues];
    }
    with_stored<kValues>(piece_.shape, [&]<class T>(T) {
      weigh<T>(tile.bytes[kValues], size_, seen, all, count,
               {partial(spans_, first, size_).values, size_t(size_ + kPartialExtra)}, scratch_,
               fetcher(kValues));
    });
  }

  // Turns a tile's scores into shares, and brings what was summed before to their scale. The rows of scores
  // are those of held queries `step` apart.
  void soften(int first, int step, int count, const Seen* seen) {
    const float scale = piece_.scale;
    float fades[kMaxQueries + kLanes];
    int risen[kMaxQueries], rises = 0;
    for (int q = 0; q < count; ++q) {
      float* const x = scratch_.scores[q];
      Floats peaks = splat(-kInfinity);
      FORERUN_UNROLL
      for (int i = 0; i < kPage; i += kLanes) {
        Floats scores = load<Floats>(x + i) * scale;
        if (seen) {
          const Ints at = lane_numbers() + i;
          scores = ((at >= seen[q].first) & (at < seen[q].end)) ? scores : splat(-kInfinity);
        }
        peaks = max(scores, peaks);  // passes NaN over
        store(x + i, scores);
      }
      // A branch here would often be mispredicted, so those whose largest score has risen are listed.
      float& largest = partial(spans_, first + q * step, size_).largest();
      const float before = largest, peak = largest_lane(peaks);
      risen[rises] = first + q * step, fades[rises] = before - peak;
      rises += peak > before;
      largest = max(peak, before);
    }
    store(fades + rises, Floats{});
    for (int i = 0; i < rises; i += kLanes) store(fades + i, exp(load<Floats>(fades + i)));
    for (int i = 0; i < rises; ++i) {
      rescale(scratch_.sums[risen[i]], 16, fades[i]);
      rescale(partial(spans_, risen[i], size_).values, size_, fades[i]);
    }
    for (int q = 0; q < count; ++q) {
      float* const x = scratch_.scores[q];
      const float largest = partial(spans_, first + q * step, size_).largest();
      Sum16 sum = load<Sum16>(scratch_.sums[first + q * step]);
      FORERUN_UNROLL
      for (int at = 0; at < kPage; at += 4 * kLanes) {
        Floats shares[4];
        for (int v = 0; v < 4; ++v) shares[v] = load<Floats>(x + at + v * kLanes) - largest;
        exp_each<false>(shares);
        for (int v = 0; v < 4; ++v) {
          sum.parts[v % Sum16::kParts] += shares[v];
          store(x + at + v * kLanes, shares[v]);
        }
      }
      store(scratch_.sums[first + q * step], sum);
    }
  }

  static constexpr Side kSides[] = {kKeys, kValues};

  const Attention& piece_;
  Scratch& scratch_;
  const int size_, held_;
  int query_stride_;
  Seen some_ = {INT32_MAX, 0};  // this piece's positions that some query sees, from the start of a tile
  Seen all_ = {0, INT32_MAX};   // positions that every query sees, in the slots of the same number
  int window_;                  // the first tile past the prefix that some query sees
  float* spans_;                // the partials of the span in hand, [head][query]
  int gathered_[kPage];         // the slot at each position of the gathered tile
  struct Later {
    int start, first_head, head;
  } later_;
};

void attend(const Attention& piece, Scratch& scratch) { Attender(piece, scratch).run(); }

void close(const Attention& output) {
  const size_t held = output.heads * output.count, size = output.shape.size;
  for (int span = 1; span < output.end_span - output.first_span; ++span) {
    for (size_t i = 0; i < held; ++i)
      partial(output.partials, i, size).fold_in(partial(output.partials, span * held + i, size));
  }
  write_outputs(output, output.partials);
}

void index_tile(const Tile& tile, int size, int count, Scratch& scratch, float* scores) {
  using Keys = Stored<Floating<Form::f16>, kKeys>;
  const uint8_t* const keys = load_side<Keys>(tile, tile, size, scratch.loaded[kKeys]);
  score<Keys>(scratch.queries, count, keys, size, scratch.scores, {});
  for (int i = 0; i < kPage; i += kLanes) {
    Floats sum = {};
    for (int q = 0; q < count; ++q) sum += max(Floats{}, load<Floats>(scratch.scores[q] + i));  // keeps a NaN
    store(scores + i, sum);
  }
}

}  // namespace
}  // namespace forerun
