// The stored layouts are those of ggml and of PrismML's fork of it; plan/blocks.py reads the same in NumPy.
#include "coded.h"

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

void five_bits(const uint8_t* from, uint8_t* codes) {
  fields<32, 4, 16>(from + 4, codes);
  for (int i = 0; i < 4; ++i) {  // each byte of the product keeps its own bit, which a carry moves to the top
    const uint64_t own = from[i] * uint64_t{0x0101010101010101} & 0x8040201008040201;
    uint64_t eight;
    std::memcpy(&eight, codes + 8 * i, 8);
    eight |= (own + 0x7f7f7f7f7f7f7f7f) >> 3 & 0x1010101010101010;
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
void pack_row(Form form, const CodedPanel panel, size_t width, size_t output, int first, int columns,
              const uint8_t* source) {
  const FormFacts& facts = kForms[int(form)];
  const Coding& coding = panel.coding;
  Block block = {};
  size_t group = panel.first_group + first / kGroup;
  for (int span = first / coding.span, end = span + columns / coding.span; span < end;
       source += facts.block_bytes) {
    read_block(form, source, block);
    for (int at = 0; at < facts.block; at += kGroup)
      pack_group<kBits>(block.codes + at, panel.words(group++) + 4 * output, 4 * width);
    for (int at = 0; at < facts.block; at += coding.span) {
      uint8_t* const header = panel.header(span++);
      if (coding.scale_bytes == 4)
        std::memcpy(header + 4 * output, block.scale, 4);
      else if (coding.scale_bytes == 2)
        std::memcpy(header + 2 * output, block.scale, 2);
      else
        header[output] = block.scale[0];
      for (int s = 0; s < panel.subs; ++s)
        header[panel.sub_scales + s * width + output] = block.sub_scales[s];
      if (!coding.minima) continue;
      std::memcpy(header + panel.minima + 2 * output, &block.minimum, 2);
      for (int s = 0; s < panel.subs; s += 2)
        std::memcpy(header + panel.sub_minima + s * width + 2 * output, block.sub_minima + s, 2);
    }
  }
}

}  // namespace

void read_block(Form form, const uint8_t* from, Block& block) {
  uint8_t* const codes = block.codes;
  std::memcpy(block.scale, from, 4);  // where most forms have it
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
  kByBits[panel.coding.bits - 2](matrix.form, panel, width, row % width, first_column, columns, source);
}

void unpack_span(const Matrix& matrix, Panelling panelling, int row, int span, Block& block) {
  const size_t width = panelling.width;
  static constexpr Steps kByBits[] = {steps_of(2), steps_of(3), steps_of(4), steps_of(5), steps_of(6)};
  const CodedPanel panel(matrix, panelling, row / width);
  const Coding& coding = panel.coding;
  const int output = row % width;
  for (int at = 0; at < coding.span; at += 4) {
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
  for (int s = 0; s < panel.subs; ++s)
    block.sub_scales[s] = int8_t(header[panel.sub_scales + s * width + output]);
  if (!coding.minima) return;
  block.minimum = half_at(header + panel.minima + 2 * output);
  for (int s = 0; s < panel.subs; s += 2)
    std::memcpy(block.sub_minima + s, header + panel.sub_minima + s * width + 2 * output, 2);
}

}  // namespace forerun
