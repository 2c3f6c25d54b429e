// A tile's keys and values as the arithmetic reads them, and the way there from every other layout.
//
// Each side is its scales as [group][position], if it has any, then its numbers as [run][lane][step]. For K a
// lane is a position and sums run over dimensions; for V it is the other way round. One load thus gives each
// lane the next `kStep` terms of its own sum.
#pragma once

#include "kernels/encode.h"

namespace forerun {
namespace {

template <class F, Side kWhich>
struct Stored {
  using Dot = F;
  static constexpr Side kSide = kWhich;
  static constexpr bool kQuantized = F::kQuantized;
  static constexpr int kGroupBytes = F::kGroupBytes, kElement = kQuantized ? 1 : 2;
  static constexpr int kStep = !kQuantized ? 1 : kSide == kKeys ? F::kStep : 2;
  // Added to a q8 byte, or to the high half of a q4 one. The low half always has 8 added.
  static constexpr int kOffset = [] {
    if constexpr (kQuantized && kSide == kKeys) return F::kOffset;
    return 0;
  }();

  static int groups(int size) { return kQuantized ? size / kGroup : 0; }
  static int elements(int size) { return size * kGroupBytes / (kGroup * kElement); }
  static size_t scale_bytes(int size) { return groups(size) * kPage * sizeof(Half); }
  static size_t bytes(int size) { return scale_bytes(size) + elements(size) * kPage * kElement; }
};

template <Side kSide, class Visitor>
FORERUN_INLINE auto with_stored(const HeadShape& shape, Visitor visit) {
  switch (shape.forms[kSide]) {
    case Form::q8:
      return visit(Stored<Q8, kSide>{});
    case Form::q4:
      return visit(Stored<Q4, kSide>{});
    default:
      return visit(Stored<Floating<Form::f16>, kSide>{});
  }
}

template <class Visitor>
FORERUN_INLINE void for_sides(const HeadShape& shape, Visitor visit) {
  with_stored<kKeys>(shape, visit);
  if (!shape.latent) with_stored<kValues>(shape, visit);
}

FORERUN_INLINE uint8_t* address(const Tile& tile, const Grid& grid) {
  return tile.page.slab + tile.layer * tile.page.geometry->layer + grid.start + tile.page.index * grid.page +
         tile.head * grid.head;
}

// Calls `visit(in_tile, in_slot, bytes)` for each piece of a position in a side in the arithmetic's order.
template <class T, class Visitor>
FORERUN_INLINE void for_tiled(uint8_t* side, int size, int position, Slot& slot, Visitor visit) {
  for (int g = 0; g < T::groups(size); ++g) visit(side + (g * kPage + position) * 2, slot.scales + g, 2);
  uint8_t* const numbers = side + T::scale_bytes(size);
  const int count = T::elements(size);
  constexpr int kUnit = T::kStep * T::kElement;
  if constexpr (T::kSide == kKeys) {
    for (int u = 0; u < count / T::kStep; ++u)
      visit(numbers + (u * kPage + position) * kUnit, slot.numbers + u * kUnit, kUnit);
  } else if constexpr (T::kStep == 1) {
    visit(numbers + position * count * kUnit, slot.numbers, count * kUnit);
  } else {
    uint8_t* const row = numbers + position / T::kStep * count * kUnit + position % T::kStep;
    for (int e = 0; e < count; ++e) visit(row + e * kUnit, slot.numbers + e, 1);
  }
}

// The same for a page of any layout.
template <class T, class Visitor>
FORERUN_INLINE void for_slot(const Tile& tile, int size, int position, Slot& slot, Visitor visit) {
  const Geometry& geometry = *tile.page.geometry;
  const Grid scales = geometry.scales[T::kSide], numbers = geometry.numbers[T::kSide];
  if (geometry.tiled) return for_tiled<T>(address(tile, scales), size, position, slot, visit);
  uint8_t* at = address(tile, scales) + position * scales.position;
  for (int g = 0; g < T::groups(size); ++g) visit(at + g * scales.element, slot.scales + g, 2);
  at = address(tile, numbers) + position * numbers.position;
  for (int e = 0; e < T::elements(size); ++e)
    visit(at + e * numbers.element, slot.numbers + e * T::kElement, T::kElement);
}

constexpr auto kGet = [](const uint8_t* tile, void* slot, int bytes) { __builtin_memcpy(slot, tile, bytes); };
constexpr auto kPut = [](uint8_t* tile, const void* slot, int bytes) { __builtin_memcpy(tile, slot, bytes); };

void write_slot(const HeadShape& shape, Side side, float* x, const Tile& tile, int offset) {
  for_sides(shape, [&]<class T>(T) {
    if (T::kSide != side) return;
    Slot slot;
    encode<T>(x, shape.size, slot);
    for_slot<T>(tile, shape.size, offset, slot, kPut);
  });
}

void copy_slot(const HeadShape& shape, const Tile& from, int source, const Tile& to, int target) {
  for_sides(shape, [&]<class T>(T) {
    Slot slot;
    for_slot<T>(from, shape.size, source, slot, kGet);
    for_slot<T>(to, shape.size, target, slot, kPut);
  });
}

using Bytes16 = uint8_t __attribute__((vector_size(16)));

// The first or second halves of a and b, in alternating units.
template <int kUnit, int kHalf>
FORERUN_INLINE Bytes16 zip(Bytes16 a, Bytes16 b) {
#define FORERUN_PICK(i) (i / kUnit % 2 * 16 + kHalf * 8 + i / (2 * kUnit) * kUnit + i % kUnit)
#define FORERUN_FOUR(i) FORERUN_PICK(i), FORERUN_PICK((i + 1)), FORERUN_PICK((i + 2)), FORERUN_PICK((i + 3))
#define FORERUN_PICKS FORERUN_FOUR(0), FORERUN_FOUR(4), FORERUN_FOUR(8), FORERUN_FOUR(12)
#ifdef __clang__
  return __builtin_shufflevector(a, b, FORERUN_PICKS);
#else
  return __builtin_shuffle(a, b, Bytes16{FORERUN_PICKS});
#endif
}

// Reads 16 bytes of each of kRows rows, and writes their units column by column, 16 bytes at a time.
template <int kUnit, int kRows>
FORERUN_INLINE void weave(const uint8_t* from, size_t from_stride, uint8_t* to, size_t to_stride) {
  Bytes16 rows[kRows];
  FORERUN_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = load<Bytes16>(from + r * from_stride);
  FORERUN_UNROLL
  for (int woven = 1; woven < kRows; woven *= 2) {
    Bytes16 next[kRows];
    FORERUN_UNROLL
    for (int r = 0; r < kRows / 2; ++r) {
      next[2 * r] = zip<kUnit, 0>(rows[r], rows[r + kRows / 2]);
      next[2 * r + 1] = zip<kUnit, 1>(rows[r], rows[r + kRows / 2]);
    }
    FORERUN_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = next[r];
  }
  FORERUN_UNROLL
  for (int r = 0; r < kRows; ++r) store(to + r * to_stride, rows[r]);
}

struct Axis {
  int count;
  size_t stride;
};

// Copies a strided array to [run / kStep][lane][kStep], fetching the one that lies `ahead` bytes on.
template <int kElement, int kStep>
void load_grid(const uint8_t* from, uintptr_t ahead, Axis run, Axis lane, uint8_t* to) {
  constexpr int kUnit = kElement * kStep, kSquare = 16 / kUnit;
  const size_t row = lane.count * kUnit;
  const auto fetch = [&](const uint8_t* at, int rows, size_t stride, int bytes) {
    for (int r = 0; r < rows; ++r) {
      for (int line = 0; line < bytes; line += 64)
        __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(at) + ahead + r * stride + line), 0, 2);
    }
  };
  if (lane.stride == kElement && lane.count * kElement % 16 == 0) {
    for (int r = 0; r < run.count; r += kStep, from += kStep * run.stride, to += row) {
      fetch(from, kStep, run.stride, lane.count * kElement);
      for (int at = 0; at < lane.count * kElement; at += 16)
        weave<kElement, kStep>(from + at, run.stride, to + at * kStep, 16);
    }
  } else if (run.stride == kElement && run.count * kElement % 16 == 0 && lane.count % kSquare == 0) {
    for (int l = 0; l < lane.count; l += kSquare, from += kSquare * lane.stride, to += 16) {
      fetch(from, kSquare, lane.stride, run.count * kElement);
      for (int at = 0; at < run.count * kElement; at += 16)
        weave<kUnit, kSquare>(from + at, lane.stride, to + at / kUnit * row, row);
    }
  } else {
    for (int l = 0; l < lane.count; ++l) {
      fetch(from + l * lane.stride, 1, 0, 1);
      for (int r = 0; r < run.count; ++r) {
        __builtin_memcpy(to + r / kStep * row + l * kUnit + r % kStep * kElement,
                         from + r * run.stride + l * lane.stride, kElement);
      }
    }
  }
}

// A side of a tile in the arithmetic's order: in place if it is tiled, and else its raw bytes in `room`.
template <class T>
const uint8_t* load_side(const Tile& tile, const Tile& next, int size, uint8_t* room) {
  const Geometry& geometry = *tile.page.geometry;
  const Grid &scales = geometry.scales[T::kSide], &numbers = geometry.numbers[T::kSide];
  if (geometry.tiled) return address(tile, scales);
  const Geometry& later = *next.page.geometry;
  if constexpr (T::kQuantized) {
    const uint8_t* const from = address(tile, scales);
    load_grid<2, 1>(from, uintptr_t(address(next, later.scales[T::kSide])) - uintptr_t(from),
                    {T::groups(size), scales.element}, {kPage, scales.position}, room);
  }
  const uint8_t* const from = address(tile, numbers);
  const Axis elements = {T::elements(size), numbers.element}, positions = {kPage, numbers.position};
  load_grid<T::kElement, T::kStep>(from, uintptr_t(address(next, later.numbers[T::kSide])) - uintptr_t(from),
                                   T::kSide == kKeys ? elements : positions,
                                   T::kSide == kKeys ? positions : elements, room + T::scale_bytes(size));
  return room;
}

}  // namespace
}  // namespace forerun
