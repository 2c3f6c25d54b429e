// The matmul's tile for the coded forms. A span's sum is an exact integer, whichever way a set comes by it,
// and a lane adds its spans in order.
#pragma once

#include "kernels/coded_forms.h"

namespace forerun {
namespace {

constexpr size_t kHeadersAhead = 1024;  // bytes

// Stands for the sub-scales and sub-minima of a form that has none.
constexpr struct Ones {
  uint8_t of[2 * kPanel];
} kOnes = [] {
  Ones ones = {};
  for (uint8_t& one : ones.of) one = 1;
  return ones;
}();

// A span's sub-scales as [sub][output], from the nibbles of a form that has a codebook. Each comes kTimes.
template <int kSubs, int kTimes = 1>
FORERUN_INLINE void widen_sub_scales(const uint8_t* nibbles, uint8_t* to) {
  using Row = uint32_t __attribute__((vector_size(kPanel)));
  FORERUN_UNROLL
  for (int i = 0; i < kSubs * kTimes; ++i) {
    const Row pair = load<Row>(nibbles + i / kTimes / 2 * kPanel);
    store(to + i * kPanel, ((i / kTimes % 2 ? pair >> 3 : pair << 1) & 0x1e1e1e1e) | 0x01010101);
  }
}

// Returns a span's sub-scales, which may lie in `widened`, and fetches a later header.
template <class C>
FORERUN_INLINE const uint8_t* read_header(const CodedPanel& panel, const uint8_t* header, uint8_t* widened) {
  for (size_t at = 0; at < (C::kSub ? panel.header_bytes : 1); at += 64)
    Prefetcher::fetch(header, kHeadersAhead + at);
  const uint8_t* sub_scales = panel.subs ? header + panel.sub_scales : kOnes.of;
  if (C::kSub && C::kTable && C::kPasses == 1 && has_codebook(panel.coding)) {
    widen_sub_scales<kSpanGroups>(sub_scales, widened);
    sub_scales = widened;
  }
  return sub_scales;
}

// Returns a group's words, and fetches as many at `lead`, which counts bytes over all streams. With kByLine
// the streams take turns line by line, which Zen 3 reads a tenth faster. Tiles of many rows gain nothing.
template <class C, bool kByLine = false>
FORERUN_INLINE const uint8_t* read_group(const CodedPanel& panel, size_t group, size_t lead, size_t hop) {
  constexpr size_t kGroupBytes = 4 * C::kBits * kPanel, kLines = (kGroupBytes + 63) / 64;
  const auto stream = [&](size_t turn) { return panel.data + turn % kStreams * panel.stream_bytes; };
  for (size_t line = 0; line < kLines; ++line) {
    if constexpr (kByLine)
      Prefetcher::fetch(stream(group * kLines + line), (lead + line * hop) / kStreams);
    else
      Prefetcher::fetch(stream(group), lead / kStreams + line * hop);
  }
  return stream(group) + group / kStreams * kGroupBytes;
}

// Adds the products of a group's steps [first, first + kRun / 4).
template <class C, int kRows>
FORERUN_INLINE void add_run(const uint8_t* words, const uint8_t* levels, const CodedGroup* x, int first,
                            Ints (&sums)[kRows][kVectors]) {
  FORERUN_UNROLL
  for (int i = 0; i < C::kRun / 4; ++i) {
    Ints weights[kVectors];
    FORERUN_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = C::weights(words + v * sizeof(Ints), first + i, levels);
    FORERUN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto inputs = NarrowDot::inputs(x[r].x, first + i);
      for (int v = 0; v < kVectors; ++v) sums[r][v] = NarrowDot::add(sums[r][v], weights[v], inputs);
    }
  }
}

template <class C, int kRows>
FORERUN_INLINE void add_scaled_group(const uint8_t* words, const PassLevels& levels,
                                     const uint8_t* sub_scales, const CodedGroup* x,
                                     Ints (&sums)[kRows][kVectors]) {
  FORERUN_UNROLL
  for (int turn = 0; turn < kGroup / C::kRun * C::kPasses; ++turn) {
    const int run = turn / C::kPasses, pass = turn % C::kPasses;
    Ints parts[kRows][kVectors];
    FORERUN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) parts[r][v] = C::kSeeded && !pass ? splat(x[r].seeds[run]) : Ints{};
    }
    add_run<C>(words, levels[pass], x, run * C::kRun / 4, parts);
    FORERUN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Ints scales = load_signed(sub_scales + run * C::kRun / C::kSub * kPanel + v * kLanes);
      const Ints factors = NarrowDot::factors(pass < C::kPasses - 1 ? scales * 16 : scales);
      FORERUN_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][v] = NarrowDot::add_scaled(sums[r][v], parts[r][v], factors);
    }
  }
}

// A lone exponent of 0 comes out as 0 and not as 2^-127, whose products would be subnormal and slow.
FORERUN_INLINE Floats load_scales(const uint8_t* from, int bytes) {
  if (bytes == 1) return Floats((load_signed(from) & 0xff) << 23);
  return bytes == 4 ? load<Floats>(from) : load_half(from);
}

template <int kRows, class Group>
FORERUN_INLINE void add_span(const uint8_t* scales, int bytes, const Group* x,
                             const Ints (&sums)[kRows][kVectors], Floats (*totals)[kVectors]) {
  FORERUN_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Floats scale = load_scales(scales + v * bytes * kLanes, bytes);
    FORERUN_UNROLL
    for (int r = 0; r < kRows; ++r)
      totals[r][v] = fma(__builtin_convertvector(sums[r][v], Floats), scale * x[r].scale, totals[r][v]);
  }
}

template <class C, int kRows>
FORERUN_INLINE void add_minima(const CodedPanel& panel, const uint8_t* header, const CodedGroup* x,
                               Floats (*totals)[kVectors]) {
  const uint8_t* const minima = panel.subs ? header + panel.sub_minima : kOnes.of;
  Ints sums[kRows][kVectors] = {};
  const int pairs = max(panel.subs / 2, 1);
  FORERUN_ROLLED
  for (int pair = 0; pair < pairs; ++pair) {
    FORERUN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Shorts both = load_bytes(minima + 2 * (pair * kPanel + v * kLanes));
      FORERUN_UNROLL
      for (int r = 0; r < kRows; ++r)
        sums[r][v] =
            dot_pairs(sums[r][v], both, splat(load<int32_t>(x[pair * C::kSub / 16 * kRows + r].sums)));
    }
  }
  add_span(header + panel.minima, sizeof(Half), x, sums, totals);
}

template <class C, int kRows>
[[gnu::noinline]] void multiply_coded(const CodedPanel& panel, const CodedGroup* x, Prefetcher ahead,
                                      Floats (*out)[kVectors]) {
  constexpr size_t kGroupBytes = 4 * C::kBits * kPanel;
  const int groups = panel.coding.span / kGroup;
  size_t group = panel.first_group, lead = group * kGroupBytes + ahead.lead * kStreams;  // over all streams
  const PassLevels& levels = kPassLevels.of[int(panel.coding.table)];
  Floats totals[kRows][kVectors] = {};
  const uint8_t* header = panel.header(0);
  for (int span = 0; span < panel.spans; ++span, header += panel.header_bytes) {
    alignas(64) uint8_t widened[kSpanGroups * kPanel];
    const uint8_t* sub_scales = read_header<C>(panel, header, widened);
    const CodedGroup* const first = x;
    Ints sums[kRows][kVectors];
    FORERUN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) sums[r][v] = C::kSub ? Ints{} : splat(x[r].seeds[0]);
    }
    FORERUN_ROLLED
    for (const size_t end = group + groups; group < end;
         ++group, x += kRows, lead += ahead.hop * kGroupBytes / 64) {
      const uint8_t* const words = read_group<C, kRows <= 3>(panel, group, lead, ahead.hop);
      if constexpr (C::kSub) {
        add_scaled_group<C>(words, levels, sub_scales, x, sums);
        sub_scales += kGroup / C::kSub * kPanel;
      } else {
        add_run<C>(words, levels[0], x, 0, sums);
      }
    }
    FORERUN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors && !C::kSub; ++v) sums[r][v] = NarrowDot::finish(sums[r][v]);
    }
    add_span(header, C::scale_bytes(panel.coding), first, sums, totals);
    if (C::kMinima && panel.coding.minima) add_minima<C, kRows>(panel, header, first, totals);
  }
  FORERUN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) out[r][v] = totals[r][v];
  }
}

void matmul_coded(const Product& product, int index, const void* staged, int rows) {
  const CodedPanel panel(product.matrix, kPanelling, index);
  const size_t groups = product.matrix.columns / kGroup;
  for_tiles(product, index, rows, groups * panel.group_bytes / kStreams,
            [&](int first, int count, Prefetcher ahead, Floats(*totals)[kVectors]) {
              const auto* x = static_cast<const CodedGroup*>(staged) + first * groups;
              with_coding(panel.coding, [&]<class C>(C) {
                with_count<kTileRows>(
                    count, [&]<int kRows>() { multiply_coded<C, kRows>(panel, x, ahead, totals); });
              });
            });
}

}  // namespace
}  // namespace forerun
