// From a checkpoint's rows to panels, converting on the way if the forms differ, and back for an embedding.
#pragma once

#include "kernels/forms.h"

namespace forerun {
namespace {

constexpr int kGroupVectors = kGroup / kLanes;

// The largest magnitude. Compared as integers, a NaN is the largest of all, so it is never lost.
FORERUN_INLINE float magnitude(const float* x, int count = kGroup) {
  Ints largest = {};
  for (int i = 0; i < count; i += kLanes) largest = max(largest, load<Ints>(x + i) & 0x7fffffff);
  return __builtin_bit_cast(float, largest_lane(largest));
}

// With its unit. A lone exponent may stand for a subnormal or for 2^128, so it takes two factors.
FORERUN_INLINE float scale_of(const Coding& coding, const uint8_t* scale) {
  if (coding.scale_bytes > 1)
    return (coding.scale_bytes == 4 ? load<float>(scale) : from_half(load<Half>(scale))) * coding.unit;
  const auto power = [](int exponent) { return __builtin_bit_cast(float, (exponent + 127) << 23); };
  return power(*scale / 2 - 63) * coding.unit * power((*scale + 1) / 2 - 64);
}

void decode_coded(const Coding& coding, const Block& block, int count, float* __restrict x) {
  const float scale = scale_of(coding, block.scale);
  const float minimum = coding.minima ? from_half(block.minimum) : 0;
  for (int at = 0; at < count; at += 16) {
    const int sub = coding.sub == 32 ? at / 32 : at / 16;
    const float step = coding.sub ? scale * block.sub_scales[sub] : scale;
    int32_t levels[16];
    for (int i = 0; i < 16; ++i) levels[i] = block.codes[at + i] - coding.offset;
    for (int i = 0; coding.table != LevelTable::none && i < 16; ++i)
      levels[i] = kLevels[int(coding.table)][levels[i]];
    for (int i = 0; i < 16; i += kLanes) {
      Floats values = __builtin_convertvector(load<Ints>(levels + i), Floats) * step;
      if (coding.minima) values += coding.sub ? minimum * block.sub_minima[sub] : minimum;
      store(x + at + i, values);
    }
  }
}

// One stored block.
FORERUN_INLINE void decode_block(Form form, const uint16_t* codebook, const uint8_t* from,
                                 float* __restrict x) {
  if (is_coded(form)) {
    Block block;
    read_block(form, codebook, from, block);
    decode_coded(kForms[int(form)].coding, block, kForms[int(form)].block, x);
  } else if (form == Form::f32) {
    __builtin_memcpy(x, from, kGroup * sizeof(float));
  } else if (form == Form::f16 || form == Form::bf16) {
    for (int i = 0; i < kGroup; i += kLanes) {
      store(x + i, form == Form::f16 ? load_half(from + 2 * i) : load_bfloat(from + 2 * i));
    }
  } else if (const float scale = from_half(load<Half>(from)); form == Form::q8) {
    for (int i = 0; i < kGroup; ++i) x[i] = float(int8_t(from[2 + i])) * scale;
  } else {
    for (int i = 0; i < kGroup / 2; ++i) {
      x[i] = float((from[2 + i] & 15) - 8) * scale;
      x[i + kGroup / 2] = float((from[2 + i] >> 4) - 8) * scale;
    }
  }
}

// The first value of a group that has this magnitude. A search would mispredict its end in every group.
FORERUN_INLINE float first_as_large(const float* x, float peak) {
  Ints after = {};  // how many values follow it
  for (int i = 0; i < kGroup; i += kLanes) {
    const Ints found = (load<Ints>(x + i) & 0x7fffffff) == __builtin_bit_cast(int32_t, peak);
    after = max(after, found & (kGroup - 1 - i - lane_numbers()));
  }
  return x[kGroup - 1 - largest_lane(after)];
}

// The integer forms round as GGUF's reference quantizers do, so a checkpoint and its GGUF give the same bits.
// In q4 and q5 the first of the largest maps to the lowest level, whatever its sign.
template <Form kForm>
void encode_integers(const float* __restrict x, int groups, uint8_t* __restrict to) {
  constexpr int kLowest = kForm == Form::q4 ? -8 : -16;
  float scales[kMaxBlock / kGroup];  // found first: each is a long chain, and this way the chains overlap
  for (int g = 0; g < groups; ++g) scales[g] = magnitude(x + g * kGroup);
  for (int g = 0; kForm != Form::q8 && g < groups; ++g) {
    if (scales[g] == scales[g]) scales[g] = first_as_large(x + g * kGroup, scales[g]);
  }
  for (int g = 0; g < groups; ++g, x += kGroup, to += kForms[int(kForm)].block_bytes) {
    const float scale = scales[g] / (kForm == Form::q8 ? 127 : kLowest);
    const bool usable = __builtin_fabsf(scale) > 1e-30f && __builtin_fabsf(scale) < kInfinity;
    Ints integers[kGroupVectors];
    for (int v = 0; v < kGroupVectors; ++v) {
      const Floats y = usable ? load<Floats>(x + v * kLanes) * (1 / scale) : Floats{};
      const Floats under_half = Floats((Words(y) & 0x80000000) | 0x3effffff);  // ties go away from zero
      integers[v] = kForm == Form::q8
                        ? __builtin_convertvector(y + under_half, Ints)
                        : min(__builtin_convertvector(y + (0.5f - kLowest), Ints), splat(-2 * kLowest - 1));
    }
    store(to, to_half(scale));
    uint8_t* const numbers = to + (kForm == Form::q5_0 ? 6 : 2);
    if constexpr (kForm == Form::q5_0) {  // the fifth bits lie apart, in one word
      Words fifths = {};
      for (int v = 0; v < kGroupVectors; ++v) {
        fifths |= Words(integers[v] >> 4) << Words(lane_numbers() + v * kLanes);
        integers[v] &= 15;
      }
      store(to + 2, fold(Ints(fifths), [](Ints a, Ints b) { return a | b; }));
    }
    constexpr int kKept = kForm == Form::q8 ? kGroupVectors : kGroupVectors / 2;
    for (int v = kKept; v < kGroupVectors; ++v) integers[v - kKept] |= integers[v] << 4;
    int32_t bytes[kGroup];
    __builtin_memcpy(bytes, integers, sizeof bytes);
    for (int i = 0; i < kKept * kLanes; ++i) numbers[i] = uint8_t(bytes[i]);
  }
}

// At most kMaxBlock columns of one row, from one stored form to another.
void convert(Form stored, const uint16_t* codebook, const uint8_t* from, Form form, uint8_t* to,
             int columns) {
  const FormFacts& facts = kForms[int(stored)];
  alignas(64) float x[kMaxBlock];
  for (int at = 0; at < columns; at += facts.block, from += facts.block_bytes)
    decode_block(stored, codebook, from, x + at);
  if (form == Form::q8) {
    encode_integers<Form::q8>(x, columns / kGroup, to);
  } else if (form == Form::q4) {
    encode_integers<Form::q4>(x, columns / kGroup, to);
  } else if (form == Form::q5_0) {
    encode_integers<Form::q5_0>(x, columns / kGroup, to);
  } else if (form == Form::f32) {
    __builtin_memcpy(to, x, columns * sizeof(float));
  } else if (form == Form::f16) {
    for (int i = 0; i < columns; i += kLanes)
      store_half(reinterpret_cast<Half*>(to) + i, load<Floats>(x + i));
  } else {
    for (int i = 0; i < columns; ++i) {
      const uint32_t bits = load<uint32_t>(x + i);
      store(to + 2 * i, uint16_t(x[i] == x[i] ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0));
    }
  }
}

// The top bits of 8-bit weights, where the dot product wants them unsigned.
template <class F>
constexpr uint32_t flipped_bits() {
  if constexpr (F::kQuantized) return F::kOffset == 128 ? 0x80808080 : 0;
  return 0;
}

template <class F>
FORERUN_INLINE void copy_unit(uint8_t* to, const uint8_t* from) {
  if constexpr (flipped_bits<F>() != 0) return store(to, load<uint32_t>(from) ^ flipped_bits<F>());
  __builtin_memcpy(to, from, F::kUnit);
}

// 16 bytes, which every instruction set shuffles in one step.
using Line = uint32_t __attribute__((vector_size(16)));

// Lanes count through a, and on through b.
template <class V, int... kLane>
FORERUN_INLINE Line shuffled(Line a, Line b) {
#ifdef __clang__
  return Line(__builtin_shufflevector(V(a), V(b), kLane...));
#else
  return Line(__builtin_shuffle(V(a), V(b), V{kLane...}));
#endif
}

// Deals the units of a and b in turn into two lines.
template <int kUnit>
FORERUN_INLINE void interleave(Line a, Line b, Line* out) {
  static_assert(kUnit == 2 || kUnit == 4);
  using Pairs = uint16_t __attribute__((vector_size(sizeof(Line))));
  out[0] = kUnit == 4 ? shuffled<Line, 0, 4, 1, 5>(a, b) : shuffled<Pairs, 0, 8, 1, 9, 2, 10, 3, 11>(a, b);
  out[1] = kUnit == 4 ? shuffled<Line, 2, 6, 3, 7>(a, b) : shuffled<Pairs, 4, 12, 5, 13, 6, 14, 7, 15>(a, b);
}

// Transposes a square: a line of units from each of its rows becomes a line of outputs for each unit.
template <class F>
FORERUN_INLINE void place_square(const Panel<F>& panel, size_t group, int unit, int output,
                                 const uint8_t* from, size_t stride) {
  constexpr int kSide = sizeof(Line) / F::kUnit;
  Line lines[kSide], dealt[kSide];
  FORERUN_UNROLL
  for (int i = 0; i < kSide; ++i) lines[i] = load<Line>(from + i * stride) ^ flipped_bits<F>();
  FORERUN_UNROLL
  for (int round = 0; round < __builtin_ctz(kSide); ++round) {
    FORERUN_UNROLL
    for (int i = 0; i < kSide / 2; ++i) interleave<F::kUnit>(lines[i], lines[i + kSide / 2], dealt + 2 * i);
    FORERUN_UNROLL
    for (int i = 0; i < kSide; ++i) lines[i] = dealt[i];
  }
  FORERUN_UNROLL
  for (int i = 0; i < kSide; ++i) store(panel.unit(group, unit + i, output), lines[i]);
}

// One stored group of each of a panel's outputs [output, end), which lie `stride` bytes apart.
template <class F>
FORERUN_INLINE void place_group(const Panel<F>& panel, size_t group, int output, int end, const uint8_t* from,
                                size_t stride) {
  constexpr int kSide = sizeof(Line) / F::kUnit;
  if constexpr (F::kQuantized) {
    for (int i = output; i < end; ++i) store(panel.scale(group, i), load<Half>(from + (i - output) * stride));
    from += sizeof(Half);
  }
  for (; output + kSide <= end; output += kSide, from += kSide * stride) {
    FORERUN_UNROLL
    for (int u = 0; u < Panel<F>::kUnits; u += kSide)
      place_square(panel, group, u, output, from + u * F::kUnit, stride);
  }
  for (; output < end; ++output, from += stride) {
    for (int u = 0; u < panel.kUnits; ++u) copy_unit<F>(panel.unit(group, u, output), from + u * F::kUnit);
  }
}

size_t stored_bytes(Form form, int columns) {
  return size_t(columns / kForms[int(form)].block) * kForms[int(form)].block_bytes;
}

void pack_as_coded(const Matrix& matrix, int first_row, int rows, Form stored, const uint16_t* codebook,
                   const uint8_t* source) {
  constexpr int kAtOnce = 8 * kMaxBlock;
  uint8_t converted[kAtOnce];
  for (int row = first_row; row < first_row + rows; ++row) {
    for (int first = 0; first < matrix.columns; first += kAtOnce) {
      const int columns = min(kAtOnce, matrix.columns - first);
      for (int at = 0; stored != matrix.form && at < columns; at += kMaxBlock) {
        convert(stored, codebook, source + stored_bytes(stored, at), matrix.form,
                converted + stored_bytes(matrix.form, at), min(kMaxBlock, columns - at));
      }
      pack_coded(matrix, kPanelling, row, first, columns, stored == matrix.form ? source : converted);
      source += stored_bytes(stored, columns);
    }
  }
}

// It goes through a panel in the order of its bytes, so that each cache line is written once.
void pack(const Matrix& matrix, int first_row, int rows, Form stored, const uint16_t* codebook,
          const uint8_t* source) {
  if (is_coded(matrix.form)) return pack_as_coded(matrix, first_row, rows, stored, codebook, source);
  const size_t row_bytes = stored_bytes(stored, matrix.columns),
               group_bytes = stored_bytes(matrix.form, kGroup);
  alignas(64) uint8_t converted[kPanel][kMaxBlock * sizeof(float) + 64];  // padded, to spread over the cache
  with_form(matrix.form, [&]<class F>(F) {
    for (int row = first_row, count; row < first_row + rows; row += count, source += count * row_bytes) {
      const Panel<F> panel(matrix, row / kPanel);
      const int output = row % kPanel;
      count = min(kPanel - output, first_row + rows - row);
      for (int column = 0; column < matrix.columns; column += kMaxBlock) {
        const int columns = min(kMaxBlock, matrix.columns - column);
        const uint8_t* from = source + stored_bytes(stored, column);
        size_t stride = row_bytes;
        if (const Form form = as_stored(matrix.form); stored != form) {
          for (int i = 0; i < count; ++i)
            convert(stored, codebook, from + i * stride, form, converted[i], columns);
          from = reinterpret_cast<const uint8_t*>(converted), stride = sizeof converted[0];
        }
        for (int at = column; at < column + columns; at += kGroup, from += group_bytes)
          place_group(panel, at / kGroup, output, output + count, from, stride);
      }
    }
  });
}

void unpack_row(const Matrix& matrix, int row, float* out) {
  if (const Coding& coding = kForms[int(matrix.form)].coding; is_coded(matrix.form)) {
    for (int span = 0; span < matrix.columns / coding.span; ++span) {
      Block block;
      unpack_span(matrix, kPanelling, row, span, block);
      decode_coded(coding, block, coding.span, out + span * coding.span);
    }
    return;
  }
  with_form(matrix.form, [&]<class F>(F) {
    const Panel<F> panel(matrix, row / kPanel);
    for (size_t g = 0; g < panel.groups; ++g) {
      uint8_t group[kGroup * sizeof(float)] = {};
      uint8_t* to = group;
      if constexpr (F::kQuantized) {
        store(to, load<Half>(panel.scale(g, row % kPanel)));
        to += sizeof(Half);
      }
      for (int u = 0; u < panel.kUnits; ++u) copy_unit<F>(to + u * F::kUnit, panel.unit(g, u, row % kPanel));
      decode_block(as_stored(matrix.form), nullptr, group, out + g * kGroup);
    }
  });
}

}  // namespace
}  // namespace forerun
