// The few shapes of code that the matmul reads, and activations staged for them.
#pragma once

#include "kernels/tiling.h"

namespace forerun {
namespace {

struct CodedGroup {
  int8_t x[kGroup];
  int32_t seeds[2];  // where the sum of each run that starts here starts: it takes back the codes' offset
  int16_t sums[2];   // of the activations under a pair of sub-minima, in the first group of that pair
  float scale;       // in a span's first group
};
static_assert(sizeof(CodedGroup) <= kStagedBytes);

// IQ4's levels are too wide for a short sum, so there each is taken as two nibbles, in a pass each.
constexpr int passes_of(LevelTable table) {
  return table == LevelTable::none ? 0 : table == LevelTable::iq4 && NarrowDot::kShort ? 2 : 1;
}

// Makes a level unsigned, where the dot product wants that. Two products of 127 * 127 still fit 16 bits.
constexpr int level_offset(int passes) { return passes == 2 ? 8 : NarrowDot::kShort ? 64 : WideDot::kBias; }

// A table's levels as the tile multiplies them, by pass.
using PassLevels = uint8_t[2][16];

constexpr struct AllPassLevels {
  PassLevels of[sizeof kLevels / sizeof kLevels[0]];
} kPassLevels = [] {
  AllPassLevels all = {};
  for (size_t table = 0; table < sizeof kLevels / sizeof kLevels[0]; ++table) {
    const int passes = passes_of(LevelTable(table));
    for (int i = 0; i < 16; ++i) {
      const int level = kLevels[table][i];
      all.of[table][0][i] = uint8_t((passes == 2 ? level >> 4 : level) + level_offset(passes));
      all.of[table][1][i] = level & 15;
    }
  }
  return all;
}();

// What is compiled in; the rest of a Coding is read as the tile runs. With no kSub, a whole span is one run.
//
// A run is the inputs whose products are added before a sub-scale multiplies them. With short sums each half
// of a lane takes half of them, and must end within 16 bits, though it may wrap on the way:
//   2 bits: 64 * 2 * 127    4 bits: 16 * 15 * 127    5 bits: 16 * 16 * 127, or 8 * 31 * 127 beside minima
//   6 bits: 8 * 32 * 127
template <int kCodeBits, int kSubSize, int kTablePasses = 0>
struct Coded {
  static constexpr int kBits = kCodeBits, kSub = kSubSize;
  static constexpr bool kTable = kTablePasses > 0;
  static constexpr int kRun = !kSub ? kGroup : NarrowDot::kShort && kBits == 5 ? 16 : kSub;
  static constexpr int kPasses = kTable ? kTablePasses : 1;
  static constexpr bool kMinima = kSub && !kTable && kBits % 3 != 0;  // whether any such form has them
  static constexpr bool kSeeded = !kMinima;                           // likewise, an offset

  // Narrowed to what such forms have, so that the other cases are not compiled.
  static int scale_bytes(const Coding& coding) {
    constexpr int kOther = kSub ? 2 : kTable ? 1 : 4;
    return coding.scale_bytes == kOther ? kOther : 2;
  }

  FORERUN_INLINE static Ints weights(const uint8_t* words, int step, const uint8_t* levels) {
    const Pieces& pieces = kStepsOf<kBits>.of[step];
    Words codes = {};
    FORERUN_UNROLL
    for (int p = 0; p < pieces.count; ++p)
      codes |= bit_field(load<Words>(words + pieces.of[p].word * 4 * kPanel), pieces.of[p].shift,
                         pieces.of[p].mask);
    return kTable ? look_up(levels, Ints(codes)) : Ints(codes);
  }
};

template <class Visitor>
FORERUN_INLINE void with_coding(const Coding& coding, Visitor visit) {
  if (passes_of(coding.table) == 1) return coding.sub ? visit(Coded<4, 32, 1>{}) : visit(Coded<4, 0, 1>{});
  if constexpr (NarrowDot::kShort) {
    if (passes_of(coding.table) == 2) return visit(Coded<4, 32, 2>{});
  }
  switch (coding.bits) {
    case 2:
      return coding.sub ? visit(Coded<2, 16>{}) : visit(Coded<2, 0>{});
    case 3:
      return visit(Coded<3, 16>{});
    case 4:
      return visit(Coded<4, 32>{});
    case 5:
      return coding.minima ? visit(Coded<5, 32>{}) : visit(Coded<5, 0>{});
    default:
      return visit(Coded<6, 16>{});
  }
}

void stage_coded(const Coding& coding, const RowPart part, void* staged) {
  int run = 0, offset = 0;
  with_coding(coding, [&]<class C>(C) {
    run = C::kSub ? C::kRun : coding.span;
    offset = C::kTable ? level_offset(C::kPasses) : coding.offset;
  });
  const Tiling tiling(part.rows);
  const int tile = tiling.tile_of(part.row), first = tiling.first_row(tile), stride = tiling.rows(tile);
  CodedGroup* out = static_cast<CodedGroup*>(staged) + size_t(first) * (part.columns / kGroup) +
                    size_t(part.first / kGroup) * stride + (part.row - first);
  const Ints halves = (lane_numbers() & 2) == 0 ? splat(1) : splat(1 << 16);  // as a short sum parts them
  for (const float *x = part.x + part.first, *end = part.x + part.end; x < end;
       x += coding.span, out += coding.span / kGroup * stride) {
    const float largest = magnitude(x, coding.span), inverse = inverse_scale(largest);
    int lows[kMaxBlock / 16 + 1] = {}, highs[kMaxBlock / 16 + 1] = {};  // sums of all before each 16
    for (int at = 0; at < coding.span; at += kGroup) {
      int32_t integers[kGroup];
      for (int half = 0; half < kGroup; half += 16) {
        Ints total = {};
        for (int i = half; i < half + 16; i += kLanes) {
          const Ints rounded = nearest_byte(load<Floats>(x + at + i) * inverse);
          store(integers + i, rounded);
          total += rounded;
        }
        const int both = sum_of_lanes(total * halves), n = (at + half) / 16;
        lows[n + 1] = lows[n] + int16_t(both), highs[n + 1] = highs[n] + ((both - int16_t(both)) >> 16);
      }
      int8_t* const to = out[at / kGroup * stride].x;
      for (int i = 0; i < kGroup; ++i) to[i] = int8_t(integers[i]);
    }
    out->scale = largest / 127 * coding.unit;
    const int parts = coding.span / 16, sub = coding.sub == 32 ? 2 : 1;
    for (int n = 0, m = run / 16; n < parts; n += m) {
      out[n / 2 * stride].seeds[n % 2] =
          NarrowDot::seeds(offset * (lows[n] - lows[n + m]), offset * (highs[n] - highs[n + m]));
    }
    for (int n = 0; coding.minima && n < parts; n += 2 * sub) {
      for (int i = 0, m = n; i < 2; ++i, m += sub)
        out[n / 2 * stride].sums[i] = int16_t(lows[m + sub] - lows[m] + highs[m + sub] - highs[m]);
    }
  }
}

}  // namespace
}  // namespace forerun
