// What the matmul does alike for every form: it rounds activations, and takes a panel's rows tile by tile.
#pragma once

#include "kernels/finish.h"
#include "kernels/pack.h"

namespace forerun {
namespace {

// Rows are dealt evenly into tiles; the first `longer` of them have one more. Staged activations lie
// [tile][group][row], so a tile reads one stream.
struct Tiling {
  explicit Tiling(int rows, int lone = kTileRows, int most = kTileRows)  // up to `lone` rows are one tile
      : tiles(rows <= lone ? 1 : (rows + most - 1) / most), size(rows / tiles), longer(rows % tiles) {}
  int first_row(int tile) const { return tile * size + min(tile, longer); }
  int rows(int tile) const { return size + (tile < longer); }
  int tile_of(int row) const { return row < longer * (size + 1) ? row / (size + 1) : (row - longer) / size; }

  int tiles, size, longer;
};

// Columns [first, end) of one of `rows` rows of activations.
struct RowPart {
  const float* x;  // column 0
  int columns, first, end, row, rows;
};

FORERUN_INLINE float inverse_scale(float largest, float reach = 127) {
  return largest > 1e-30f ? reach / largest : 0;
}
FORERUN_INLINE Ints nearest_byte(Floats x) { return Ints(Words(x + kRounder) << 24) >> 24; }

// Fetches weights ahead at an even pace through all of a panel's tiles, so that memory never waits for
// arithmetic. It may run past the matrix: a prefetch cannot fault.
struct Prefetcher {
  size_t lead;  // bytes past the panel's start in each stream, at the first group
  size_t hop;   // bytes further for each cache line that is read

  static void fetch(const uint8_t* stream, size_t offset) {
    __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(stream) + offset));
  }
};

// Calls `visit` with a count from 1 to kMost as a template argument.
template <int kMost, class Visitor>
FORERUN_INLINE void with_count(int count, Visitor visit) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, visit);
  }
  visit.template operator()<kMost>();
}

// `bytes` is the panel's size in each stream.
template <int kLone = kTileRows, int kMost = kTileRows, class Multiply>
FORERUN_INLINE void for_tiles(const Product& product, size_t panel, int rows, size_t bytes,
                              Multiply multiply) {
  const Tiling tiling(rows, kLone, kMost);
  const size_t hop = (64 + tiling.tiles - 1) / tiling.tiles, share = bytes / tiling.tiles;
  // The first tile reads the whole panel, so the other tiles' shares must have arrived before it starts.
  const size_t lead = (tiling.tiles - 1) * share + kPrefetchAhead;
  for (int tile = 0; tile < tiling.tiles; ++tile) {
    const int first = tiling.first_row(tile), count = tiling.rows(tile);
    Floats totals[kLone][kVectors];
    for (int r = 0; r < count; ++r) fetch_outputs(product, first + r, panel * kPanel, kPanel);
    multiply(first, count, Prefetcher{lead + tile * share, hop}, totals);
    finish(product, first, count, panel * kPanel, totals);
  }
}

}  // namespace
}  // namespace forerun
