// The one matmul. A lane is an output, and it adds its groups' sums in order, so the bits depend neither on
// the vector's width nor on which rows share a tile. kernels/coded_tile.h has the tile of the coded forms.
#pragma once

#include <type_traits>

#include "kernels/tiling.h"

namespace forerun {
namespace {

template <class F>
constexpr bool kTwoSteps = requires { F::Dot::add_two; };

// Two steps at once hold twice the weights and inputs, and AVX2 has 16 registers.
template <class F>
constexpr int kUsualTile = kTwoSteps<F> && kLanes == 8 ? 4 : kTileRows;

// While reading the weights takes longer than the arithmetic, one tile that spills its totals beats two.
template <class F>
constexpr int kLoneTile = std::is_same_v<F, Q8> && kStreams == 1 ? 12 : kUsualTile<F>;

// The largest sum of like-signed inputs among those at 0, 1, 4 and 5 of each eight, or at 2, 3, 6 and 7.
FORERUN_INLINE float largest_quad(const float* x) {
  Ints largest = {};  // compared as integers, so that a NaN is never lost
  FORERUN_UNROLL
  for (int i = 0; i < kGroup; i += max(kLanes, 8)) {
    const auto sums = [&](float sign) {
      const auto part = [&](int at) { return max(Floats{}, load<Floats>(x + at) * sign); };
      Floats both = part(i);
      if constexpr (kLanes == 4)
        both += part(i + 4);
      else
        both += swap_lanes<4>(both);
      return Ints(both + swap_lanes<1>(both)) & 0x7fffffff;
    };
    largest = max(largest, max(sums(1), sums(-1)));
  }
  return __builtin_bit_cast(float, largest_lane(largest));
}

template <class F>
FORERUN_INLINE void stage_group(const float* x, Staged<typename F::Input>& out) {
  if constexpr (F::kQuantized) {
    constexpr bool kHeadroom = std::is_same_v<F, Q8Headroom>;
    constexpr float kReach = kHeadroom ? 126 : 127;  // rounding adds at most 2 to a sum of four
    const float largest = kHeadroom ? largest_quad(x) : magnitude(x);
    const float inverse = inverse_scale(largest, kReach);
    int32_t integers[kGroup];
    Ints total = {};
    for (int i = 0; i < kGroup; i += kLanes) {
      const Ints rounded = nearest_byte(load<Floats>(x + i) * inverse);
      store(integers + i, rounded);
      total += rounded;
    }
    for (int i = 0; i < kGroup; ++i) out.x[i] = typename F::Input(integers[i]);
    out.scale = largest / kReach;
    if constexpr (F::kOffset != 0) out.seed = F::seed(sum_of_lanes(total));
  } else {
    __builtin_memcpy(out.x, x, sizeof out.x);
  }
}

void stage_plain(Form form, const RowPart part, void* staged) {
  with_form(form, [&]<class F>(F) {
    static_assert(sizeof(Staged<typename F::Input>) <= kStagedBytes);
    const Tiling tiling(part.rows, kLoneTile<F>, kUsualTile<F>);
    const size_t groups = part.columns / kGroup;
    const int tile = tiling.tile_of(part.row), first = tiling.first_row(tile), stride = tiling.rows(tile);
    auto* out = static_cast<Staged<typename F::Input>*>(staged) + first * groups + (part.row - first);
    for (size_t g = part.first / kGroup, end = part.end / kGroup; g < end; ++g)
      stage_group<F>(part.x + g * kGroup, out[g * stride]);
  });
}

template <class F, int kRows>
[[gnu::noinline]] void multiply_tile(const Panel<F> panel, const Staged<typename F::Input>* x,
                                     Prefetcher ahead, Floats (*out)[kVectors]) {
  using P = Panel<F>;
  constexpr int kUnits = P::kUnits;
  constexpr bool kFetches = !kTwoSteps<F>;  // those meet many rows, and fetching only slows the arithmetic
  Floats totals[kRows][kVectors] = {};
  for (size_t g = 0; g < panel.groups; ++g, x += kRows, ahead.lead += ahead.hop * P::kSliceBytes / 64) {
    if constexpr (F::kQuantized && kFetches)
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
        if (kFetches && at % 64 == 0)
          ahead.fetch(panel.streams[unit / P::kSliceUnits], ahead.lead + at / 64 * ahead.hop);
      }
      if (kTwoSteps<F> && unit % 2 == 0) continue;  // the next step takes both
      typename F::Sum weights[kVectors], earlier[kVectors];
      for (int v = 0; v < kVectors; ++v) {
        weights[v] = F::weights(panel.unit(g, unit, v * kLanes), field);
        if constexpr (kTwoSteps<F>) earlier[v] = F::weights(panel.unit(g, unit - 1, v * kLanes), field);
      }
      FORERUN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const auto inputs = F::inputs(x[r].x, field * kUnits + unit);
        for (int v = 0; v < kVectors; ++v) {
          if constexpr (kTwoSteps<F>) {
            sums[r][v] =
                F::Dot::add_two(sums[r][v], earlier[v], F::inputs(x[r].x, unit - 1), weights[v], inputs);
          } else {
            sums[r][v] = F::add(sums[r][v], weights[v], inputs);
          }
        }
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

void matmul_plain(const Product& product, int index, const void* staged, int rows) {
  with_form(product.matrix.form, [&]<class F>(F) {
    const Panel<F> panel(product.matrix, index);
    for_tiles<kLoneTile<F>, kUsualTile<F>>(
        product, index, rows, panel.groups * panel.kSliceBytes,
        [&](int first, int count, Prefetcher ahead, Floats(*totals)[kVectors]) {
          const auto* x = static_cast<const Staged<typename F::Input>*>(staged) + first * panel.groups;
          with_count<kLoneTile<F>>(count,
                                   [&]<int kRows>() { multiply_tile<F, kRows>(panel, x, ahead, totals); });
        });
  });
}

}  // namespace
}  // namespace forerun
