// The matmul's tile for a set that multiplies two rows by two outputs in one instruction. It reads NEON's
// panels through the same forms, and each output has the same sums in the same order.
//
// That instruction wants the weights shuffled. So a group's weights are decoded and shuffled once, and stay
// in registers while all the tile's rows go by; it is the rows' sums that lie in memory.
#pragma once

#include "kernels/indexed_tile.h"
#include "kernels/matmul.h"
#include "simd/i8mm.h"

namespace forerun {
namespace {

constexpr int kPairedRows = 64;         // in a tile
constexpr int kSquares = 2 * kVectors;  // a square is a vector of two rows by two outputs
constexpr int kEights = kGroup / 8;

// The inputs that are multiplied at once are this step and the next but one, which lie alike in their bytes.
constexpr int first_step(int eight) { return eight / 2 * 4 + eight % 2; }

// Two rows' group of activations. These lie [tile][group][pair], and a last odd row is paired with itself.
struct PairedGroup {
  int8_t x[kEights][2][8];
  float scale[kLanes];  // in a span's first group
  union {
    int32_t seeds[2][kLanes];  // by run
    // In a form with minima, group n of a span has the sums of the activations under the nth eight of those,
    // as their top bits and their low seven.
    int8_t sums[2][2][8];
  };
};
static_assert(sizeof(PairedGroup) <= kStagedBytes);  // so a tile starts at its first row's place

// Whether pairs beat NEON's tile, by LLVM's models of the Neoverse cores. It takes four rows to pay for the
// shuffles, or two in q4, which has half as many. They never do where each group has minima of its own.
bool is_paired(Form form, int rows) {
  const Coding& coding = kForms[int(form)].coding;
  if (form < Form::q8 || (coding.minima && !coding.sub)) return false;
  return rows >= (form == Form::q4 ? 2 : 4);
}

// Where each group is a whole span, its product starts at these bits, and so is a float as it stands.
constexpr int32_t kFloatSeed = __builtin_bit_cast(int32_t, kRounder);

// `group` is as another tile reads it.
template <class Group>
FORERUN_INLINE void deal_group(const Group& group, int32_t seed, int32_t next, PairedGroup& pair, int side) {
  FORERUN_UNROLL
  for (int i = 0; i < kSteps; ++i)
    store(pair.x[i / 2][side] + i % 2 * 4, load<int32_t>(group.x + 4 * (first_step(i / 2) + i % 2 * 2)));
  for (int lane = 2 * side; lane < 2 * side + 2; ++lane)
    pair.scale[lane] = group.scale, pair.seeds[0][lane] = seed, pair.seeds[1][lane] = next;
}

// Rounds at most kMaxBlock columns as the other tiles do, and deals them to one side of their pairs.
void stage_side(Form form, const float* x, int columns, PairedGroup* out, size_t pairs, int side) {
  const Coding& coding = kForms[int(form)].coding;
  const RowPart block = {x, columns, 0, columns, 0, 1};
  const int count = columns / kGroup;
  if (!is_coded(form)) {
    Staged<int8_t> groups[kSpanGroups] = {};
    stage_plain(form, block, groups);
    for (int g = 0; g < count; ++g)
      deal_group(groups[g], kFloatSeed + groups[g].seed, 0, out[g * pairs], side);
  } else if (is_indexed(coding)) {
    IndexedGroup groups[kSpanGroups] = {};
    stage_indexed(coding, block, groups);
    for (int g = 0; g < count; ++g) deal_group(groups[g], 0, 0, out[g * pairs], side);
  } else {
    CodedGroup groups[kSpanGroups] = {};
    stage_coded(coding, block, groups);
    const int32_t start = coding.span == kGroup ? kFloatSeed : 0;
    for (int g = 0; g < count; ++g)
      deal_group(groups[g], start + groups[g].seeds[0], groups[g].seeds[1], out[g * pairs], side);
    for (int sub = 0; coding.minima && sub < kMaxBlock / coding.sub; ++sub) {
      const int sum = groups[sub / 2 * coding.sub / 16].sums[sub % 2];
      auto& sums = out[sub / 8 * pairs].sums;
      sums[0][side][sub % 8] = int8_t(sum >> 7), sums[1][side][sub % 8] = sum & 127;
    }
  }
}

void stage_paired(Form form, const RowPart part, void* staged) {
  const Tiling tiling(part.rows, kPairedRows, kPairedRows);
  const int tile = tiling.tile_of(part.row), first = tiling.first_row(tile), count = tiling.rows(tile);
  const size_t own = part.row - first, pairs = (count + 1) / 2;
  PairedGroup* const out =
      static_cast<PairedGroup*>(staged) + size_t(first) * (part.columns / kGroup) + own / 2;
  for (int side = own % 2, last = part.row == first + count - 1 ? 1 : side; side <= last; ++side) {
    for (int at = part.first; at < part.end; at += kMaxBlock)
      stage_side(form, part.x + at, min(kMaxBlock, part.end - at), out + at / kGroup * pairs, pairs, side);
  }
}

template <class V>
using PairedSums = V[kPairedRows / 2][kSquares];

// A vector of outputs as it meets one of its two squares.
template <class V>
FORERUN_INLINE V for_square(V outputs, int square) {
  return zip_halves(outputs, outputs, square % 2);
}

// The tiles below take a group's weights from a source, which has:
//   bytes(step, v)      a vector's bytes that hold the step
//   levels(bytes, step) the step's weights among those. It works byte by byte, so it may follow the shuffle.
template <class F>
struct PlainSource {
  FORERUN_INLINE Ints bytes(int step, int v) const {
    return load<Ints>(panel.unit(group, step % Panel<F>::kUnits, v * kLanes));
  }
  FORERUN_INLINE Ints levels(Ints bytes, int step) const {
    return F::field_of(bytes, step / Panel<F>::kUnits);
  }

  const Panel<F>& panel;
  size_t group;
};

template <class C>
struct CodedSource {
  static constexpr bool kNibbles = C::kBits == 4;
  FORERUN_INLINE Ints bytes(int step, int v) const {
    const uint8_t* const own = words + v * sizeof(Ints);
    return kNibbles ? load<Ints>(own + step / 2 * 4 * kPanel) : C::weights(own, step, table);
  }
  FORERUN_INLINE Ints levels(Ints bytes, int step) const {
    if constexpr (!kNibbles) return bytes;
    const Ints codes = Q4::field_of(bytes, step % 2);
    return C::kTable ? look_up(table, codes) : codes;
  }

  const uint8_t *words, *table;
};

struct ExpandedSource {
  FORERUN_INLINE Ints bytes(int step, int v) const {
    return load<Ints>(words + step * 4 * kPanel + v * sizeof(Ints));
  }
  FORERUN_INLINE Ints levels(Ints bytes, int) const { return bytes; }

  const uint8_t* words;
};
static_assert(level_offset(1) == 0, "a table's levels are signed, so their sums need no seed");

// Multiplies a group by every pair of rows. The product of each run of kRunSize inputs goes into the sums as
// `add(sum, product, factor(run, v), pair)`.
template <int kRunSize, bool kSeeded, class Source, class V, class Factor, class Add>
FORERUN_INLINE void add_pairs(const Source source, const PairedGroup* x, int pairs, PairedSums<V>& sums,
                              Factor factor, Add add) {
  constexpr int kRuns = kGroup / kRunSize, kRunEights = kEights / kRuns;
  constexpr int kHeld = 4;  // squares whose weights are in registers
  FORERUN_ROLLED
  for (int first = 0; first < kSquares; first += kHeld) {
    Ints weights[kHeld][kEights];
    V factors[kHeld][kRuns];
    FORERUN_UNROLL
    for (int s = 0; s < kHeld; ++s) {
      const int v = first / 2 + s / 2;
      FORERUN_UNROLL
      for (int e = 0; e < kEights; ++e) {
        const int step = first_step(e);
        weights[s][e] =
            source.levels(zip_lanes(source.bytes(step, v), source.bytes(step + 2, v), s % 2), step);
      }
      for (int run = 0; run < kRuns; ++run) factors[s][run] = for_square(factor(run, v), s);
    }
    V* own = sums[0] + first;
    const PairedGroup* pair = x;
    do {
      V held[kHeld];  // stored last, or the compiler would read the inputs again after each
      FORERUN_UNROLL
      for (int s = 0; s < kHeld; ++s) {
        held[s] = own[s];
        FORERUN_UNROLL
        for (int run = 0; run < kRuns; ++run) {
          Ints product = kSeeded ? load_afresh(pair->seeds[run]) : Ints{};
          FORERUN_UNROLL
          for (int e = run * kRunEights; e < (run + 1) * kRunEights; ++e)
            product = dot_square(product, weights[s][e], load<Ints>(pair->x[e]));
          held[s] = add(held[s], product, factors[s][run], *pair);
        }
      }
      for (int s = 0; s < kHeld; ++s) own[s] = held[s];
      own += kSquares;
    } while (++pair < x + pairs);
  }
}

FORERUN_INLINE Floats add_product(Floats total, Floats product, Floats scales, const PairedGroup& x) {
  return fma(product, scales * load<Floats>(x.scale), total);
}

// A group that is a whole span.
template <class Source>
FORERUN_INLINE void add_paired_group(const Source source, const uint8_t* scales, int bytes,
                                     const PairedGroup* x, int pairs, PairedSums<Floats>& totals) {
  const auto factor = [&](int, int v) { return load_scales(scales + v * bytes * kLanes, bytes); };
  add_pairs<kGroup, true>(source, x, pairs, totals, factor,
                          [](Floats total, Ints product, Floats factors, const PairedGroup& pair) {
                            return add_product(total, Floats(product) - kRounder, factors, pair);
                          });
}

// A group of a longer span, with a sub-scale for each kSub inputs.
template <int kSub, bool kSeeded, class Source>
FORERUN_INLINE void add_paired_subs(const Source source, const uint8_t* sub_scales, const PairedGroup* x,
                                    int pairs, PairedSums<Ints>& sums) {
  const auto factor = [&](int run, int v) { return load_signed(sub_scales + run * kPanel + v * kLanes); };
  add_pairs<kSub, kSeeded>(
      source, x, pairs, sums, factor,
      [](Ints sum, Ints product, Ints factors, const PairedGroup&) { return sum + product * factors; });
}

// Adds `sum(pair, square)` of a span to the totals.
template <class Sum>
FORERUN_INLINE void add_paired_span(const uint8_t* scales, int bytes, const PairedGroup* x, int pairs,
                                    PairedSums<Floats>& totals, Sum sum) {
  Floats factors[kSquares];
  FORERUN_UNROLL
  for (int s = 0; s < kSquares; ++s)
    factors[s] = for_square(load_scales(scales + s / 2 * bytes * kLanes, bytes), s);
  for (int pair = 0; pair < pairs; ++pair) {
    Floats held[kSquares];
    FORERUN_UNROLL
    for (int s = 0; s < kSquares; ++s)
      held[s] =
          add_product(totals[pair][s], __builtin_convertvector(sum(pair, s), Floats), factors[s], x[pair]);
    for (int s = 0; s < kSquares; ++s) totals[pair][s] = held[s];
  }
}

template <int kSub>
FORERUN_INLINE void add_paired_minima(const CodedPanel& panel, const uint8_t* header, const PairedGroup* x,
                                      int pairs, PairedSums<Floats>& totals) {
  constexpr int kParts = kMaxBlock / kSub / 8;
  Ints minima[kSquares][kParts];  // eight for each of a square's outputs
  FORERUN_UNROLL
  for (int i = 0; i < kSquares * kParts; ++i) {
    const int s = i / kParts, part = i % kParts;
    const auto twos = [&](int two) {
      return load<Ints>(header + panel.sub_minima + 2 * ((4 * part + two) * kPanel + s / 4 * 8));
    };
    minima[s][part] =
        zip_lanes(zip_shorts(twos(0), twos(1), s / 2 % 2), zip_shorts(twos(2), twos(3), s / 2 % 2), s % 2);
  }
  add_paired_span(header + panel.minima, sizeof(Half), x, pairs, totals,
                  [&](int pair, int s) __attribute__((always_inline)) {
                    Ints sum = {};
                    FORERUN_UNROLL
                    for (int i = 0; i < 2 * kParts; ++i)
                      sum = dot_square(i == kParts ? sum * 128 : sum, minima[s][i % kParts],
                                       load<Ints>(x[i % kParts * pairs + pair].sums[i / kParts]));
                    return sum;
                  });
}

// Adds a span's sums to the totals, and leaves them at zero.
[[gnu::noinline]] void close_span(const uint8_t* scales, int bytes, const PairedGroup* x, int pairs,
                                  PairedSums<Ints>& sums, PairedSums<Floats>& totals) {
  add_paired_span(scales, bytes == 4 ? 4 : 2, x, pairs, totals,
                  [&](int pair, int s) { return sums[pair][s]; });
  __builtin_memset(sums, 0, pairs * sizeof sums[0]);
}

template <class F>
[[gnu::noinline]] void pair_plain(const Panel<F> panel, const PairedGroup* x, int pairs, Prefetcher ahead,
                                  PairedSums<Floats>& totals) {
  using P = Panel<F>;
  for (size_t g = 0; g < panel.groups; ++g, x += pairs, ahead.lead += ahead.hop * P::kSliceBytes / 64) {
    ahead.fetch(panel.scales, ahead.lead / (P::kSliceBytes / P::kScaleBytes) + 128);
    for (const uint8_t* stream : panel.streams) {
      for (size_t line = 0; line < P::kSliceBytes / 64; ++line)
        ahead.fetch(stream, ahead.lead + line * ahead.hop);
    }
    add_paired_group(PlainSource<F>{panel, g}, panel.scale(g, 0), sizeof(Half), x, pairs, totals);
  }
}

template <class C>
[[gnu::noinline]] void pair_coded(const CodedPanel& panel, const PairedGroup* x, int pairs, Prefetcher ahead,
                                  PairedSums<Floats>& totals) {
  constexpr size_t kGroupBytes = 4 * C::kBits * kPanel;
  constexpr bool kLoneGroups =
      !C::kSub && C::kBits > 2;  // only the ternary forms have longer spans without subs
  const int groups = kLoneGroups ? 1 : panel.coding.span / kGroup;
  size_t group = panel.first_group, lead = group * kGroupBytes + ahead.lead * kStreams;
  const uint8_t* const table = kPassLevels.of[int(panel.coding.table)][0];
  PairedSums<Ints> sums;
  if (!kLoneGroups) __builtin_memset(sums, 0, pairs * sizeof sums[0]);
  const uint8_t* header = panel.header(0);
  for (int span = 0; span < panel.spans; ++span, header += panel.header_bytes) {
    alignas(64) uint8_t widened[kSpanGroups * kPanel];
    const uint8_t* sub_scales = read_header<C>(panel, header, widened);
    const PairedGroup* const first = x;
    FORERUN_ROLLED
    for (const size_t end = group + groups; group < end;
         ++group, x += pairs, lead += ahead.hop * kGroupBytes / 64) {
      const CodedSource<C> source = {read_group<C>(panel, group, lead, ahead.hop), table};
      if constexpr (kLoneGroups) {
        add_paired_group(source, header, C::scale_bytes(panel.coding), x, pairs, totals);
      } else {
        add_paired_subs<C::kRun, C::kSeeded && !C::kTable>(source, sub_scales, x, pairs, sums);
        if constexpr (C::kSub) sub_scales += kGroup / C::kSub * kPanel;
      }
    }
    if (!kLoneGroups) close_span(header, C::scale_bytes(panel.coding), first, pairs, sums, totals);
    if constexpr (C::kMinima) add_paired_minima<C::kSub>(panel, header, first, pairs, totals);
  }
}

[[gnu::noinline]] void pair_indexed(const Matrix& matrix, const CodedPanel& panel, const PairedGroup* x,
                                    int pairs, PairedSums<Floats>& totals) {
  PairedSums<Ints> sums;
  __builtin_memset(sums, 0, pairs * sizeof sums[0]);
  for (int span = 0; span < panel.spans; ++span, x += kSpanGroups * pairs) {
    alignas(64) uint8_t levels[kSpanGroups * kExpandedBytes];
    const SpanScales scales(panel, span);
    with_expander(matrix, panel, [&](auto it) { expand_span(it, span, levels); });
    FORERUN_ROLLED
    for (int g = 0; g < kSpanGroups; ++g) {
      add_paired_subs<kRun, false>(ExpandedSource{levels + g * kExpandedBytes},
                                   scales.sub_scales + 2 * g * kPanel, x + g * pairs, pairs, sums);
    }
    close_span(scales.scales, sizeof(Half), x, pairs, sums, totals);
  }
}

void matmul_paired(const Product& product, int index, const void* staged, int rows) {
  const Matrix& matrix = product.matrix;
  const size_t groups = matrix.columns / kGroup;
  const auto for_pairs = [&](size_t bytes, auto multiply) {
    for_tiles<kPairedRows, kPairedRows>(
        product, index, rows, bytes, [&](int first, int count, Prefetcher ahead, Floats(*out)[kVectors]) {
          const int pairs = (count + 1) / 2;
          PairedSums<Floats> totals;
          __builtin_memset(totals, 0, pairs * sizeof totals[0]);
          multiply(static_cast<const PairedGroup*>(staged) + first * groups, pairs, ahead, totals);
          for (int pair = 0; pair < pairs; ++pair) {
            FORERUN_UNROLL
            for (int s = 0; s < kSquares; ++s)
              out[2 * pair + s % 2][s / 2] =
                  zip_halves(totals[pair][s / 2 * 2], totals[pair][s / 2 * 2 + 1], s % 2);
          }
        });
  };
  const auto plain = [&]<class F>(F) {
    const Panel<F> panel(matrix, index);
    for_pairs(groups * panel.kSliceBytes, [&](const PairedGroup* x, int pairs, Prefetcher ahead,
                                              auto& totals) { pair_plain(panel, x, pairs, ahead, totals); });
  };
  // Here, headroom changes only the rounding.
  if (!is_coded(matrix.form)) return matrix.form == Form::q4 ? plain(Q4{}) : plain(Q8{});
  const CodedPanel panel(matrix, kPanelling, index);
  for_pairs(groups * panel.group_bytes / kStreams,
            [&](const PairedGroup* x, int pairs, Prefetcher ahead, auto& totals) {
              if (is_indexed(panel.coding)) return pair_indexed(matrix, panel, x, pairs, totals);
              with_coding(panel.coding, [&]<class C>(C) { pair_coded<C>(panel, x, pairs, ahead, totals); });
            });
}

}  // namespace
}  // namespace forerun
