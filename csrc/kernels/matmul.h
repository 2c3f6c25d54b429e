// The one matmul. A lane is an output, and it adds its groups' sums in order, so the bits depend neither on
// the vector's width nor on which rows share a tile.
#pragma once

#include "kernels/finish.h"
#include "kernels/pack.h"

namespace forerun {
namespace {

constexpr size_t kPrefetchAhead = 1024;  // in each stream

// Rows are dealt evenly into tiles; the first `longer` of them have one more. Staged activations lie
// [tile][group][row], so a tile reads one stream.
struct Tiling {
  explicit Tiling(int rows)
      : tiles((rows + kTileRows - 1) / kTileRows), size(rows / tiles), longer(rows % tiles) {}
  int first_row(int tile) const { return tile * size + min(tile, longer); }
  int rows(int tile) const { return size + (tile < longer); }
  int tile_of(int row) const { return row < longer * (size + 1) ? row / (size + 1) : (row - longer) / size; }

  int tiles, size, longer;
};

template <class F>
FORERUN_INLINE void stage_group(const float* x, Staged<typename F::Input>& out) {
  if constexpr (F::kQuantized) {
    const float largest = magnitude(x);
    const float inverse = largest > 1e-30f ? 127 / largest : 0;
    int32_t integers[kGroup];
    Ints total = {};
    for (int i = 0; i < kGroup; i += kLanes) {
      const Ints rounded = Ints(Words(load<Floats>(x + i) * inverse + kRounder) << 24) >> 24;
      store(integers + i, rounded);
      total += rounded;
    }
    for (int i = 0; i < kGroup; ++i) out.x[i] = typename F::Input(integers[i]);
    out.scale = largest / 127;
    if constexpr (F::kOffset != 0) out.seed = F::seed(sum_of_lanes(total));
  } else {
    __builtin_memcpy(out.x, x, sizeof out.x);
  }
}

void stage(Form form, const float* x, int columns, int row, int rows, void* staged) {
  with_form(form, [&]<class F>(F) {
    static_assert(sizeof(Staged<typename F::Input>) <= kStagedBytes);
    const Tiling tiling(rows);
    const size_t groups = columns / kGroup;
    const int tile = tiling.tile_of(row), first = tiling.first_row(tile), stride = tiling.rows(tile);
    auto* out = static_cast<Staged<typename F::Input>*>(staged) + first * groups + (row - first);
    for (size_t g = 0; g < groups; ++g) stage_group<F>(x + g * kGroup, out[g * stride]);
  });
}

// Fetches weights ahead at an even pace through all of a panel's tiles, so that memory never waits for
// arithmetic. It may run past the matrix: a prefetch cannot fault.
struct Prefetcher {
  size_t lead;  // bytes past the panel's start in each stream, at the first group
  size_t hop;   // bytes further for each cache line that is read

  static void fetch(const uint8_t* stream, size_t offset) {
    __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(stream) + offset));
  }
};

template <class F, int kRows>
[[gnu::noinline]] void multiply_tile(const Panel<F> panel, const Staged<typename F::Input>* x,
                                     Prefetcher ahead, Floats (*out)[kVectors]) {
  using P = Panel<F>;
  constexpr int kUnits = P::kUnits;
  Floats totals[kRows][kVectors] = {};
  for (size_t g = 0; g < panel.groups; ++g, x += kRows, ahead.lead += ahead.hop * P::kSliceBytes / 64) {
    if constexpr (F::kQuantized)
      ahead.fetch(panel.scales, ahead.lead / (P::kSliceBytes / P::kScaleBytes) + 128);
    typename F::Sum sums[kRows][kVectors];
    FORERUN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) sums[r][v] = F::start(x[r]);
    }
    FORERUN_UNROLL
    for (int step = 0; step < kUnits * F::kFields; ++step) {
      const int unit = step / F::kFields, field = step % F::kFields;
      for (size_t at = unit % P::kSliceUnits * P::kUnitBytes, end = at + P::kUnitBytes; !field && at < end;
           at += 64) {
        if (at % 64 == 0) ahead.fetch(panel.streams[unit / P::kSliceUnits], ahead.lead + at / 64 * ahead.hop);
      }
      typename F::Sum weights[kVectors];
      for (int v = 0; v < kVectors; ++v) weights[v] = F::weights(panel.unit(g, unit, v * kLanes), field);
      FORERUN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const auto inputs = F::inputs(x[r].x + (field * kUnits + unit) * F::kStep);
        for (int v = 0; v < kVectors; ++v) sums[r][v] = F::add(sums[r][v], weights[v], inputs);
      }
    }
    FORERUN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (F::kQuantized) {
        const Floats scales = load_half(panel.scale(g, v * kLanes));
        FORERUN_UNROLL
        for (int r = 0; r < kRows; ++r)
          totals[r][v] = fma(F::finish(sums[r][v]), scales * x[r].scale, totals[r][v]);
      } else {
        FORERUN_UNROLL
        for (int r = 0; r < kRows; ++r) totals[r][v] += sums[r][v];
      }
    }
  }
  FORERUN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) out[r][v] = totals[r][v];
  }
}

// Calls `visit` with a count from 1 to kMost as a template argument.
template <int kMost, class Visitor>
FORERUN_INLINE void with_count(int count, Visitor visit) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, visit);
  }
  visit.template operator()<kMost>();
}

void matmul(const Product& product, int index, const void* staged, int rows) {
  with_form(product.matrix.form, [&]<class F>(F) {
    const Panel<F> panel(product.matrix, index);
    const Tiling tiling(rows);
    const size_t groups = panel.groups, hop = (64 + tiling.tiles - 1) / tiling.tiles;
    const size_t share = groups * panel.kSliceBytes / tiling.tiles;
    // The first tile reads the whole panel, so the other tiles' shares must have arrived before it starts.
    const size_t lead = (tiling.tiles - 1) * share + kPrefetchAhead;
    for (int tile = 0; tile < tiling.tiles; ++tile) {
      const int first = tiling.first_row(tile), count = tiling.rows(tile);
      const auto* x = static_cast<const Staged<typename F::Input>*>(staged) + first * groups;
      Floats totals[kTileRows][kVectors];
      with_count<kTileRows>(
          count, [&]<int kRows>() { multiply_tile<F, kRows>(panel, x, {lead + tile * share, hop}, totals); });
      for (int r = 0; r < count; ++r) {
        for (int v = 0; v < kVectors; ++v)
          finish(product, first + r, size_t(index) * kPanel + v * kLanes, totals[r][v]);
      }
    }
  });
}

}  // namespace
}  // namespace forerun
