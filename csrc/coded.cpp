// The stored layouts are those of ggml and of PrismML's fork of it; plan/blocks.py reads the same in NumPy.
#include "coded.h"

#include <array>
#include <cstring>

namespace forerun {
namespace {

// For each kRun bytes: the lowest field of every byte, then the next field of every byte, and so on. With a
// kShift, they go above the bits that `to` already has.
template <int kCount, int kBits, int kRun, int kShift = 0>
void fields(const uint8_t* __restrict from, uint8_t* __restrict to) {
  constexpr int kFields = 8 / kBits;
  for (int run = 0; run < kCount / kFields; run += kRun) {
    for (int field = 0; field < kFields; ++field) {
      for (int i = 0; i < kRun; ++i) {
        const uint8_t value = from[run + i] >> field * kBits & ((1 << kBits) - 1);
        uint8_t& code = to[run * kFields + field * kRun + i];
        code = kShift ? code | value << kShift : value;
      }
    }
  }
}

// A byte is a fraction of 256, and its digits in base 3 are taken as `fields` takes fields.
template <int kRun, int kDigits>
void trits(const uint8_t* __restrict from, uint8_t* __restrict to) {
  uint8_t rest[kRun];
  std::memcpy(rest, from, kRun);
  for (int digit = 0; digit < kDigits; ++digit) {
    for (int i = 0; i < kRun; ++i) {
      to[digit * kRun + i] = (rest[i] > 85) + (rest[i] > 170);
      rest[i] *= 3;
    }
  }
}

template <int kUnit>
void base_three(const uint8_t* from, Block& block) {
  trits<8 * kUnit, 5>(from, block.codes);
  trits<4 * kUnit, 5>(from + 8 * kUnit, block.codes + 40 * kUnit);
  trits<kUnit, 4>(from + 12 * kUnit, block.codes + 60 * kUnit);
  std::memcpy(block.scale, from + 13 * kUnit, 2);
}

// Neighbours share a byte.
void two_bits(const uint8_t* from, int count, uint8_t* codes) {
  for (int at = 0; at < count; at += 8) {
    uint64_t eight = from[at / 4] | uint64_t{from[at / 4 + 1]} << 32;
    eight |= eight << 12;
    eight = (eight | eight << 6) & 0x0303030303030303;
    std::memcpy(codes + at, &eight, 8);
  }
}

// A bit to a byte. Each byte of the product keeps its own bit, which a carry moves to the top.
uint64_t spread_bits(uint8_t bits) {
  const uint64_t own = bits * uint64_t{0x0101010101010101} & 0x8040201008040201;
  return (own + 0x7f7f7f7f7f7f7f7f) >> 7 & 0x0101010101010101;
}

void five_bits(const uint8_t* from, uint8_t* codes) {
  fields<32, 4, 16>(from + 4, codes);
  for (int i = 0; i < 4; ++i) {
    uint64_t eight;
    std::memcpy(&eight, codes + 8 * i, 8);
    eight |= spread_bits(from[i]) << 4;
    std::memcpy(codes + 8 * i, &eight, 8);
  }
}

Half half_at(const uint8_t* from) { return Half(from[0] | from[1] << 8); }
Half negated(Half x) { return x ^ 0x8000; }

// Of eight 6-bit numbers, the last four keep their top bits above the first four.
void scales_and_minima(const uint8_t* from, Block& block) {
  block.minimum = negated(half_at(from + 2));
  for (int i = 0; i < 4; ++i) {
    const uint8_t scale = from[4 + i], minimum = from[8 + i], late = from[12 + i];
    block.sub_scales[i] = scale & 63, block.sub_scales[4 + i] = (late & 15) | scale >> 6 << 4;
    block.sub_minima[i] = minimum & 63, block.sub_minima[4 + i] = late >> 4 | minimum >> 6 << 4;
  }
}

template <int kCount, int kLowRun, int kHighRun>
void centred_scales(const uint8_t* low, const uint8_t* high, Block& block) {
  uint8_t scales[kCount];
  fields<kCount, 4, kLowRun>(low, scales);
  fields<kCount, 2, kHighRun, 4>(high, scales);
  for (int i = 0; i < kCount; ++i) block.sub_scales[i] = int8_t(scales[i] - 32);
}

uint32_t word_at(const uint8_t* from) { return half_at(from) | uint32_t{half_at(from + 2)} << 16; }
int8_t odd(int n) { return int8_t(2 * n + 1); }

void odd_scales(const uint8_t* from, int count, Block& block) {
  for (int i = 0; i < count; ++i) block.sub_scales[i] = odd(from[i / 2] >> i % 2 * 4 & 15);
}

// An eighth sign makes the count of minuses even.
uint8_t seven_signs(uint32_t bits) { return uint8_t((bits & 127) | __builtin_parity(bits & 127) << 7); }

// In the XXS forms, a word has a group's signs and its sub-scale.
void signs_and_scale(uint32_t word, int group, Block& block) {
  for (int i = 0; i < 4; ++i) block.signs[4 * group + i] = seven_signs(word >> 7 * i);
  block.sub_scales[group] = odd(word >> 28);
}

template <int kCount, int kHighBits>
void split_indices(const uint8_t* low, const uint8_t* high, Block& block) {
  for (int i = 0, at = 0; i < kCount; ++i, at += kHighBits)
    block.indices[i] = uint16_t(low[i] | (high[at / 8] >> at % 8 & ((1 << kHighBits) - 1)) << 8);
}

// In the IQ1 forms, the top bit of an index says which way its trits are moved.
void read_indices(Form form, const uint8_t* from, Block& block) {
  std::memcpy(block.scale, from, 2);
  switch (form) {
    case Form::iq1_s:
      for (int i = 0; i < 32; ++i) {
        const Half rest = half_at(from + 34 + i / 4 * 2);
        block.indices[i] = uint16_t(from[2 + i] | (rest >> i % 4 * 3 & 7) << 8 | rest >> 15 << 11);
        block.sub_scales[i / 4] = odd(rest >> 12 & 7);
      }
      return;
    case Form::iq1_m:  // its scale is the top nibbles of the sub-scales' words
      for (int i = 0; i < 2; ++i) block.scale[i] = from[49 + 4 * i] >> 4 | (from[51 + 4 * i] & 0xf0);
      for (int i = 0; i < 16; ++i) block.sub_scales[i] = odd(half_at(from + 48 + i / 4 * 2) >> i % 4 * 3 & 7);
      return split_indices<32, 4>(from, from + 32, block);
    case Form::iq2_xxs:
      for (int i = 0; i < 32; ++i) block.indices[i] = from[2 + i / 4 * 8 + i % 4];
      for (int g = 0; g < 8; ++g) signs_and_scale(word_at(from + 6 + 8 * g), g, block);
      return;
    case Form::iq2_xs:
      for (int i = 0; i < 32; ++i) {
        const Half both = half_at(from + 2 + 2 * i);
        block.indices[i] = both & 511, block.signs[i] = seven_signs(both >> 9);
      }
      return odd_scales(from + 66, 16, block);
    case Form::iq2_s:
      split_indices<32, 2>(from + 2, from + 66, block);
      std::memcpy(block.signs, from + 34, 32);
      return odd_scales(from + 74, 16, block);
    case Form::iq3_xxs:
      for (int i = 0; i < 64; ++i) block.indices[i] = from[2 + i];
      for (int g = 0; g < 8; ++g) signs_and_scale(word_at(from + 66 + 4 * g), g, block);
      return;
    default:
      split_indices<64, 1>(from + 2, from + 66, block);
      std::memcpy(block.signs, from + 74, 32);
      return odd_scales(from + 106, 8, block);
  }
}

// From a block's indices and signs.
void look_up_codes(const CodebookShape& shape, const uint16_t* codebook, Block& block) {
  for (int i = 0; i < kMaxBlock / 8; ++i) {
    uint64_t eight;
    if (shape.width == 8) {
      eight = codebook[block.indices[i] & ((1 << shape.index_bits) - 1)];
      eight |= eight >> 4 << 32;
      eight = (eight & 0x030300000303) | (eight << 14 & 0x0303000003030000);
    } else {
      eight = codebook[block.indices[2 * i]] | uint64_t{codebook[block.indices[2 * i + 1]]} << 32;
      eight = (eight & 0x070700000707) | (eight << 12 & 0x0707000007070000);
    }
    const uint8_t signs = shape.signs ? block.signs[i] : 255 * (block.indices[i] >> shape.index_bits);
    eight |= spread_bits(signs) << 3;
    std::memcpy(block.codes + 8 * i, &eight, 8);
  }
}

using Signs = uint32_t __attribute__((vector_size(4 * kSpanGroups)));  // of a span

// Between a group's signs in order and as EntryLayout has them. Those that move as far are moved together.
template <int kWidth, bool kPacking>
Signs moved_signs(Signs signs) {
  static constexpr auto kByDistance = [] {
    std::array<uint32_t, kGroup> masks = {};
    for (int place = 0; place < kGroup; ++place) {
      const int input = EntryLayout({8, kWidth}).input(place),
                bit = place % 4 * 8 + place / 4 % 2 * 4 + EntryLayout::sign_bit(place / 8);
      masks[(kPacking ? bit - input : input - bit) & 31] |= 1u << (kPacking ? input : bit);
    }
    return masks;
  }();
  Signs moved = signs & kByDistance[0];
#pragma GCC unroll 32
  for (int distance = 1; distance < kGroup; ++distance) {
    const Signs alike = signs & kByDistance[distance];
    moved |= alike << distance | alike >> (kGroup - distance);
  }
  return moved;
}

uint32_t pair_at(const uint16_t* indices) { return indices[0] | uint32_t{indices[1]} << 16; }

// The words of one output, where words lie as [word][output].
struct Column {
  uint32_t get(int word) const { return word_at(at + 4 * width * word); }
  void set(int word, uint32_t value) const { std::memcpy(at + 4 * width * word, &value, 4); }

  uint8_t* at;
  size_t width;
};

void pack_indices(const CodedPanel& panel, size_t width, size_t output, int span, const Block& block) {
  const EntryLayout layout(panel.coding.codebook);
  Signs signs;
  std::memcpy(&signs, block.signs, sizeof signs);
  signs = layout.width == 8 ? moved_signs<8, true>(signs) : moved_signs<4, true>(signs);
  const uint16_t* index = block.indices;
  for (int g = 0; g < kSpanGroups; ++g) {
    const Column words = {panel.words(panel.first_group + span * kSpanGroups + g) + 4 * output, width};
    for (int word = 0; word < layout.pairs / 2; ++word, index += 4)
      words.set(word, (pair_at(index) & 0x00ff00ff) | (pair_at(index + 2) & 0x00ff00ff) << 8);
    if (layout.words > layout.pairs / 2) words.set(layout.words - 1, signs[g]);
  }
  const Column highs = {panel.header(span) + panel.index_highs + 4 * output, width};
  index = block.indices;
  for (int word = 0; word < layout.high_bits; ++word) {
    uint32_t bits = 0;
    for (int taken = 0; taken < 16; taken += layout.high_bits, index += 2)
      bits = bits << layout.high_bits | (pair_at(index) >> 8 & 0x00ff00ff);
    highs.set(word, bits);
  }
}

void unpack_indices(const CodedPanel& panel, size_t width, size_t output, int span, Block& block) {
  const EntryLayout layout(panel.coding.codebook);
  Signs signs = {};
  uint16_t* index = block.indices;
  for (int g = 0; g < kSpanGroups; ++g) {
    const Column words = {panel.words(panel.first_group + span * kSpanGroups + g) + 4 * output, width};
    for (int i = 0; i < 2 * layout.pairs; ++i)
      *index++ = words.get(i / 4) >> (i % 2 * 16 + i / 2 % 2 * 8) & 255;
    if (layout.words > layout.pairs / 2) signs[g] = words.get(layout.words - 1);
  }
  signs = layout.width == 8 ? moved_signs<8, false>(signs) : moved_signs<4, false>(signs);
  std::memcpy(block.signs, &signs, sizeof signs);
  const Column highs = {panel.header(span) + panel.index_highs + 4 * output, width};
  index = block.indices;
  for (int word = 0; word < layout.high_bits; ++word) {
    for (int shift = 16 - layout.high_bits; shift >= 0; shift -= layout.high_bits) {
      for (const int half : {0, 16})
        *index++ |= (highs.get(word) >> (half + shift) & ((1 << layout.high_bits) - 1)) << 8;
    }
  }
}

template <int kBits>
void pack_group(const uint8_t* codes, uint8_t* to, size_t stride) {
  uint32_t words[kBits] = {};
#pragma GCC unroll 8
  for (int step = 0; step < kSteps; ++step) {
    const Pieces& pieces = kStepsOf<kBits>.of[step];
    uint32_t four;
    std::memcpy(&four, codes + 4 * step, 4);
    for (int p = 0; p < pieces.count; ++p)
      words[pieces.of[p].word] |= (four & pieces.of[p].mask) << pieces.of[p].shift;
  }
  for (int word = 0; word < kBits; ++word) std::memcpy(to + word * stride, words + word, 4);
}

template <int kBits>
void pack_row(const Matrix& matrix, const CodedPanel panel, size_t width, size_t output, int first,
              int columns, const uint8_t* source) {
  const FormFacts& facts = kForms[int(matrix.form)];
  const Coding& coding = panel.coding;
  Block block = {};
  size_t group = panel.first_group + first / kGroup;
  for (int span = first / coding.span, end = span + columns / coding.span; span < end;
       source += facts.block_bytes) {
    if (is_indexed(coding)) {
      read_indices(matrix.form, source, block);
      pack_indices(panel, width, output, span, block);
    } else {
      read_block(matrix.form, matrix.codebook, source, block);
      for (int at = 0; at < facts.block; at += kGroup)
        pack_group<kBits>(block.codes + at, panel.words(group++) + 4 * output, 4 * width);
    }
    for (int at = 0; at < facts.block; at += coding.span) {
      uint8_t* const header = panel.header(span++);
      if (coding.scale_bytes == 4)
        std::memcpy(header + 4 * output, block.scale, 4);
      else if (coding.scale_bytes == 2)
        std::memcpy(header + 2 * output, block.scale, 2);
      else
        header[output] = block.scale[0];
      uint8_t* const sub_scales = header + panel.sub_scales + output;
      if (has_codebook(coding)) {
        for (int s = 0; s < panel.subs; s += 2)
          sub_scales[s / 2 * width] = uint8_t(block.sub_scales[s] / 2 | block.sub_scales[s + 1] / 2 << 4);
      } else {
        for (int s = 0; s < panel.subs; ++s) sub_scales[s * width] = block.sub_scales[s];
      }
      if (!coding.minima) continue;
      std::memcpy(header + panel.minima + 2 * output, &block.minimum, 2);
      for (int s = 0; s < panel.subs; s += 2)
        std::memcpy(header + panel.sub_minima + s * width + 2 * output, block.sub_minima + s, 2);
    }
  }
}

}  // namespace

void read_block(Form form, const uint16_t* codebook, const uint8_t* from, Block& block) {
  uint8_t* const codes = block.codes;
  std::memcpy(block.scale, from, 4);  // where most forms have it
  if (const Coding& coding = kForms[int(form)].coding; has_codebook(coding)) {
    read_indices(form, from, block);
    return look_up_codes(coding.codebook, codebook, block);
  }
  switch (form) {
    case Form::q4_1:
      block.minimum = half_at(from + 2);
      return fields<32, 4, 16>(from + 4, codes);
    case Form::q5_0:
      return five_bits(from + 2, codes);
    case Form::q5_1:
      block.minimum = half_at(from + 2);
      return five_bits(from + 4, codes);
    case Form::q2_k:
      std::memcpy(block.scale, from + 80, 2);
      block.minimum = negated(half_at(from + 82));
      for (int i = 0; i < 16; ++i) block.sub_scales[i] = from[i] & 15, block.sub_minima[i] = from[i] >> 4;
      return fields<256, 2, 32>(from + 16, codes);
    case Form::q3_k:
      std::memcpy(block.scale, from + 108, 2);
      centred_scales<16, 8, 4>(from + 96, from + 104, block);
      fields<256, 2, 32>(from + 32, codes);
      return fields<256, 1, 32, 2>(from, codes);
    case Form::q4_k:
      scales_and_minima(from, block);
      return fields<256, 4, 32>(from + 16, codes);
    case Form::q5_k:
      scales_and_minima(from, block);
      fields<256, 4, 32>(from + 48, codes);
      return fields<256, 1, 32, 4>(from + 16, codes);
    case Form::q6_k:
      std::memcpy(block.scale, from + 208, 2);
      std::memcpy(block.sub_scales, from + 192, 16);
      fields<256, 4, 64>(from, codes);
      return fields<256, 2, 32, 4>(from + 128, codes);
    case Form::iq4_nl:
      return fields<32, 4, 16>(from + 2, codes);
    case Form::mxfp4:
      return fields<32, 4, 16>(from + 1, codes);
    case Form::iq4_xs:
      centred_scales<8, 1, 1>(from + 4, from + 2, block);
      return fields<256, 4, 16>(from + 8, codes);
    case Form::tq1_0:
      return base_three<4>(from, block);
    case Form::ptq1_0:
      return base_three<2>(from, block);
    case Form::tq2_0:
      std::memcpy(block.scale, from + 64, 2);
      return fields<256, 2, 32>(from, codes);
    default:
      const FormFacts& facts = kForms[int(form)];
      two_bits(from + facts.coding.scale_bytes, facts.block, codes);
  }
}

void pack_coded(const Matrix& matrix, Panelling panelling, int row, int first_column, int columns,
                const uint8_t* source) {
  const size_t width = panelling.width;
  constexpr decltype(&pack_row<2>) kByBits[] = {pack_row<2>, pack_row<3>, pack_row<4>, pack_row<5>,
                                                pack_row<6>};
  const CodedPanel panel(matrix, panelling, row / width);
  kByBits[panel.coding.bits - 2](matrix, panel, width, row % width, first_column, columns, source);
}

void unpack_span(const Matrix& matrix, Panelling panelling, int row, int span, Block& block) {
  const size_t width = panelling.width;
  static constexpr Steps kByBits[] = {steps_of(2), steps_of(3), steps_of(4), steps_of(5), steps_of(6)};
  const CodedPanel panel(matrix, panelling, row / width);
  const Coding& coding = panel.coding;
  const int output = row % width;
  if (is_indexed(coding)) {
    unpack_indices(panel, width, output, span, block);
    look_up_codes(coding.codebook, matrix.codebook, block);
  }
  for (int at = 0; !is_indexed(coding) && at < coding.span; at += 4) {
    const uint8_t* const words = panel.words(panel.first_group + (span * coding.span + at) / kGroup);
    const Pieces& pieces = kByBits[coding.bits - 2].of[at / 4 % kSteps];
    uint32_t four = 0, word;
    for (int p = 0; p < pieces.count; ++p) {
      std::memcpy(&word, words + 4 * (pieces.of[p].word * width + output), 4);
      four |= word >> pieces.of[p].shift & pieces.of[p].mask;
    }
    std::memcpy(block.codes + at, &four, 4);
  }
  const uint8_t* const header = panel.header(span);
  std::memcpy(block.scale, header + coding.scale_bytes * output, coding.scale_bytes);
  const uint8_t* const sub_scales = header + panel.sub_scales + output;
  for (int s = 0; s < panel.subs; ++s)
    block.sub_scales[s] = has_codebook(coding) ? odd(sub_scales[s / 2 * width] >> s % 2 * 4 & 15)
                                               : int8_t(sub_scales[s * width]);
  if (!coding.minima) return;
  block.minimum = half_at(header + panel.minima + 2 * output);
  for (int s = 0; s < panel.subs; s += 2)
    std::memcpy(block.sub_minima + s, header + panel.sub_minima + s * width + 2 * output, 2);
}

}  // namespace forerun
