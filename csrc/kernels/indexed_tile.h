// The matmul for the forms that keep their codebook indices. Looking those up costs more than multiplying a
// row, so a span is expanded to its levels once, and then meets many rows while it is in the first cache.
// The sums are those of the coded tile.
#pragma once

#include "kernels/coded_tile.h"

namespace forerun {
namespace {

constexpr int kTilesAtOnce = 32;  // that share an expansion

constexpr size_t kExpandedBytes = kGroup * kPanel;  // a group's levels, as [step][output][4]

// The inputs that are added before a sub-scale multiplies them. Half of a short sum holds 4 * 62 * 127.
constexpr int kRun = NarrowDot::kShort ? 8 : 16, kRunSteps = kRun / 4;

// These lie [span][tile][group][row], in the order of their use.
struct IndexedGroup {
  int8_t x[kGroup];
  int32_t seeds[kGroup / kRun];
  float scale;  // in a span's first group
};
static_assert(sizeof(IndexedGroup) <= kStagedBytes);

// A group's inputs go in the order in which entries of this width give their codes.
template <int kWidth>
void stage_for_entries(const Coding& coding, const RowPart part, void* staged) {
  const Tiling tiling(part.rows);
  const int tile = tiling.tile_of(part.row), first = tiling.first_row(tile), stride = tiling.rows(tile);
  IndexedGroup* out = static_cast<IndexedGroup*>(staged) + size_t(part.first / kGroup) * part.rows +
                      first * kSpanGroups + (part.row - first);
  for (const float *x = part.x + part.first, *end = part.x + part.end; x < end;
       x += kMaxBlock, out += part.rows * kSpanGroups) {
    const float largest = magnitude(x, kMaxBlock), inverse = inverse_scale(largest);
    out->scale = largest / 127 * coding.unit;
    for (int g = 0; g < kSpanGroups; ++g) {
      int32_t integers[kGroup];
      for (int i = 0; i < kGroup; i += kLanes)
        store(integers + i, nearest_byte(load<Floats>(x + g * kGroup + i) * inverse));
      IndexedGroup& group = out[g * stride];
      int8_t bytes[kGroup];
      for (int i = 0; i < kGroup; ++i) bytes[i] = int8_t(integers[i]);
      FORERUN_UNROLL
      for (int i = 0; i < kGroup; i += 2)
        store(group.x + i, load<int16_t>(bytes + EntryLayout({8, kWidth}).input(i)));
      for (int run = 0; run < kGroup / kRun; ++run) {
        int halves[2] = {};  // as a short sum parts them
        for (int i = 0; i < kRun; ++i) halves[i / 2 % 2] -= group.x[run * kRun + i];
        group.seeds[run] = NarrowDot::seeds(level_offset(1) * halves[0], level_offset(1) * halves[1]);
      }
    }
  }
}

void stage_indexed(const Coding& coding, const RowPart part, void* staged) {
  (coding.codebook.width == 8 ? stage_for_entries<8> : stage_for_entries<4>)(coding, part, staged);
}

// Expands the groups of a panel. It serves every form whose groups lie as kForm's do.
template <Form kForm>
struct Expander {
  static constexpr Coding kCoding = kForms[int(kForm)].coding;
  static constexpr CodebookShape kShape = kCoding.codebook;
  static constexpr EntryLayout kLayout{kShape};
  static constexpr size_t kGroupBytes = 4 * kLayout.words * kPanel;
  static constexpr int kAtOnce = Indices<kShape.index_bits>::kSetAhead ? kSpanGroups : 1;  // groups to read
  using GroupIndices = Indices<kShape.index_bits>[kLayout.pairs][kVectors];

  // A 2-bit code and its sign stay where they lie in a nibble, so each word has a table of its own.
  static constexpr struct WordLevels {
    uint8_t of[4][16];
  } kWordLevels = [] {
    WordLevels levels = {};
    for (int word = 0; word < 4; ++word) {
      for (int n = 0; n < 16; ++n) {
        const int code = (n >> word % 2 * 2 & 3) | (n >> kLayout.sign_bit(word) & 1) << 3;
        levels.of[word][n] = kPassLevels.of[int(kCoding.table)][0][kShape.width == 8 ? code : n];
      }
    }
    return levels;
  }();

  FORERUN_INLINE static Halves word_of(const uint8_t* words, int word, int v) {
    return load<Halves>(words + (word * kVectors + v) * sizeof(Halves));
  }

  FORERUN_INLINE const uint8_t* words(int span, int g) const {
    const size_t group = panel.first_group + span * kSpanGroups + g;
    return panel.data + group % kStreams * panel.stream_bytes + group / kStreams * kGroupBytes;
  }

  // A pair's high bits, at the top.
  FORERUN_INLINE Halves highs(int span, int g, int pair, int v) const {
    if (!kLayout.high_bits) return Halves{};
    const unsigned above = g * kLayout.pairs * kLayout.high_bits;
    const Halves all = word_of(panel.header(span) + panel.index_highs, above / 16, v);
    return Halves(Words(all) << above % 16) << pair * kLayout.high_bits;
  }

  FORERUN_INLINE void read(int span, int g, GroupIndices& indices) const {
    const uint8_t* const group = words(span, g);
    for (size_t at = 0; at < kGroupBytes; at += 64) Prefetcher::fetch(group, kPrefetchAhead + at);
    FORERUN_UNROLL
    for (int turn = 0; turn < kLayout.pairs * kVectors; ++turn) {
      const int pair = turn / kVectors, v = turn % kVectors;
      const Halves high = highs(span, g, pair, v) << !kShape.signs;  // past a shared sign
      indices[pair][v].set(word_of(group, pair / 2, v) >> pair % 2 * 8, high);
    }
  }

  // A span's groups must come in order.
  FORERUN_INLINE void expand(int span, int g, GroupIndices (&ready)[kAtOnce], uint8_t* __restrict to) const {
    if (g % kAtOnce == 0) {
      FORERUN_ROLLED
      for (int i = 0; i < kAtOnce; ++i) read(span, g + i, ready[i]);
    }
    const GroupIndices& indices = ready[g % kAtOnce];
    FORERUN_UNROLL
    for (int turn = 0; turn < kLayout.pairs * kVectors; ++turn) {
      const int pair = turn / kVectors, v = turn % kVectors, fields = kShape.width / 4;
      const Words entries = Words(indices[pair][v].entries(codebook));
      const Words signs = kShape.signs ? Words(word_of(words(span, g), kLayout.words - 1, v))
                                       : Words(Shorts(highs(span, g, pair, v)) >> 15);
      FORERUN_UNROLL
      for (int step = 2 * pair * fields; step < 2 * (pair + 1) * fields; ++step) {
        const int word = step / 2;
        const uint32_t own = fields == 1 ? 0x77777777 : 0x33333333 << word % 2 * 2;
        const Words beside = fields == 1 ? signs << (3 - kLayout.sign_bit(word)) : signs;
        const Words codes = ((entries ^ beside) & own) ^ beside;  // `own` from one, the rest from the other
        store(to + step * 4 * kPanel + v * sizeof(Ints),
              look_up(kWordLevels.of[fields == 1 ? 0 : word], Ints(codes >> step % 2 * 4 & 0x0f0f0f0f)));
      }
    }
  }

  const CodedPanel& panel;
  const uint16_t* codebook;
};

template <class Visitor>
FORERUN_INLINE void with_expander(const Matrix& matrix, const CodedPanel& panel, Visitor visit) {
  switch (matrix.form) {
    case Form::iq1_s:
    case Form::iq1_m:
      return visit(Expander<Form::iq1_m>{panel, matrix.codebook});
    case Form::iq2_xxs:
      return visit(Expander<Form::iq2_xxs>{panel, matrix.codebook});
    case Form::iq2_xs:
      return visit(Expander<Form::iq2_xs>{panel, matrix.codebook});
    case Form::iq2_s:
      return visit(Expander<Form::iq2_s>{panel, matrix.codebook});
    default:
      return visit(Expander<Form::iq3_xxs>{panel, matrix.codebook});
  }
}

struct SpanScales {
  FORERUN_INLINE SpanScales(const CodedPanel& panel, int span) : scales(panel.header(span)) {
    for (size_t at = 0; at < panel.header_bytes; at += 64) Prefetcher::fetch(scales, kHeadersAhead + at);
    if (panel.subs == kSpanGroups)
      widen_sub_scales<kSpanGroups, 2>(scales + panel.sub_scales, sub_scales);
    else
      widen_sub_scales<2 * kSpanGroups>(scales + panel.sub_scales, sub_scales);
  }

  alignas(64) uint8_t sub_scales[2 * kSpanGroups * kPanel];
  const uint8_t* scales;
};

// Each row is finished before the next starts, so that its partial sums take few registers.
template <int kRows>
FORERUN_INLINE void add_expanded_run(const uint8_t* levels, const uint8_t* sub_scales, const IndexedGroup* x,
                                     int run, Ints (&sums)[kRows][kVectors]) {
  Ints factors[kVectors], weights[kRunSteps][kVectors];
  FORERUN_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    factors[v] = NarrowDot::factors(load_signed(sub_scales + run * kRun / 16 * kPanel + v * kLanes));
    for (int i = 0; i < kRunSteps; ++i)
      weights[i][v] = load<Ints>(levels + (run * kRunSteps + i) * 4 * kPanel + v * sizeof(Ints));
  }
  FORERUN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    Ints parts[kVectors];
    for (int v = 0; v < kVectors; ++v) parts[v] = level_offset(1) ? splat(x[r].seeds[run]) : Ints{};
    FORERUN_UNROLL
    for (int i = 0; i < kRunSteps; ++i) {
      const auto inputs = NarrowDot::inputs(x[r].x, run * kRunSteps + i);
      for (int v = 0; v < kVectors; ++v) parts[v] = NarrowDot::add(parts[v], weights[i][v], inputs);
    }
    for (int v = 0; v < kVectors; ++v) sums[r][v] = NarrowDot::add_scaled(sums[r][v], parts[v], factors[v]);
  }
}

// `levels(g)` gives the span's group g, expanded.
template <int kRows, class Levels>
FORERUN_INLINE void add_expanded(const SpanScales& span, Levels levels, const IndexedGroup* x,
                                 Floats (*totals)[kVectors]) {
  Ints sums[kRows][kVectors] = {};
  FORERUN_ROLLED
  for (int g = 0; g < kSpanGroups; ++g) {
    const uint8_t* const group = levels(g);
    FORERUN_UNROLL
    for (int run = 0; run < kGroup / kRun; ++run)
      add_expanded_run(group, span.sub_scales + 2 * g * kPanel, x + g * kRows, run, sums);
  }
  add_span(span.scales, sizeof(Half), x, sums, totals);
}

// A lone row is multiplied as it is expanded, so that its arithmetic runs beside the lookups.
template <class E>
[[gnu::noinline]] void multiply_row(const E expander, const IndexedGroup* x, Floats (*totals)[kVectors]) {
  typename E::GroupIndices indices[E::kAtOnce];
  alignas(64) uint8_t levels[kExpandedBytes];
  for (int span = 0; span < expander.panel.spans; ++span, x += kSpanGroups) {
    const auto expanded = [&](int g) { return expander.expand(span, g, indices, levels), levels; };
    add_expanded<1>(SpanScales(expander.panel, span), expanded, x, totals);
  }
}

template <class E>
[[gnu::noinline]] void expand_span(const E expander, int span, uint8_t* __restrict levels) {
  typename E::GroupIndices indices[E::kAtOnce];
  FORERUN_ROLLED
  for (int g = 0; g < kSpanGroups; ++g) expander.expand(span, g, indices, levels + g * kExpandedBytes);
}

template <int kRows>
[[gnu::noinline]] void multiply_span(const SpanScales& span, const uint8_t* levels, const IndexedGroup* x,
                                     Floats (*totals)[kVectors]) {
  add_expanded<kRows>(span, [&](int g) { return levels + g * kExpandedBytes; }, x, totals);
}

void matmul_indexed(const Product& product, int index, const void* staged, int rows) {
  const CodedPanel panel(product.matrix, kPanelling, index);
  const auto* const x = static_cast<const IndexedGroup*>(staged);
  const Tiling tiling(rows);
  for (int first_tile = 0; first_tile < tiling.tiles; first_tile += kTilesAtOnce) {
    const int end_tile = min(first_tile + kTilesAtOnce, tiling.tiles);
    const int first = tiling.first_row(first_tile), count = tiling.first_row(end_tile) - first;
    Floats totals[kTilesAtOnce * kTileRows][kVectors];
    __builtin_memset(totals, 0, count * sizeof totals[0]);
    for (int r = 0; r < count; ++r) fetch_outputs(product, first + r, index * kPanel, kPanel);
    if (rows == 1) with_expander(product.matrix, panel, [&](auto it) { multiply_row(it, x, totals); });
    for (int span = 0; rows > 1 && span < panel.spans; ++span) {
      alignas(64) uint8_t levels[kSpanGroups * kExpandedBytes];
      const SpanScales scales(panel, span);
      with_expander(product.matrix, panel, [&](auto it) { expand_span(it, span, levels); });
      for (int tile = first_tile; tile < end_tile; ++tile) {
        const int row = tiling.first_row(tile);
        with_count<kTileRows>(tiling.rows(tile), [&]<int kRows>() {
          multiply_span<kRows>(scales, levels, x + (size_t(span) * rows + row) * kSpanGroups,
                               totals + (row - first));
        });
      }
    }
    finish(product, first, count, index * kPanel, totals);
  }
}

}  // namespace
}  // namespace forerun
