// How the coded forms lie in memory. It depends on the instruction set only through a Panelling, so packing
// is compiled once.
//
// A group of 32 codes is `bits` words for each output, as [word][output], and groups are dealt in turn to
// the streams. One more has a header for each span: scales, minima, sub-scales as [sub][output], and
// sub-minima as [pair of subs][output][2]. A form with a codebook has sub-scales 2n + 1, and holds the n of
// two neighbours in a byte.
//
// An indexed form keeps, in place of a group's codes, the low bytes of its indices and then its signs, if
// each weight has one. The indices' high bits end the header, as [word][output]. Indices go in pairs, which
// lie alike in the two halves of a word: low bytes from the bottom up, and high bits from the top down.
#pragma once

#include "kernels.h"

namespace forerun {

// One block of any coded form, taken apart.
struct Block {
  alignas(16) uint8_t codes[kMaxBlock];
  int8_t sub_scales[16], sub_minima[16];
  uint8_t scale[4];  // its first Coding::scale_bytes
  Half minimum;
  uint16_t indices[kMaxBlock / 4];
  uint8_t signs[kMaxBlock / 8];  // a bit for each weight, in order
};

struct Panelling {
  size_t width;    // outputs in a panel
  size_t streams;  // of weights; a power of two
};

void read_block(Form form, const uint16_t* codebook, const uint8_t* stored, Block& block);
void pack_coded(const Matrix& matrix, Panelling panelling, int row, int first_column, int columns,
                const uint8_t* source);
void unpack_span(const Matrix& matrix, Panelling panelling, int row, int span, Block& block);

namespace {

constexpr size_t kSkew = 17 * 64;  // between streams, so that they do not march through the same cache sets
constexpr int kSpanGroups = kMaxBlock / kGroup;  // in a form that has a codebook
constexpr int kSteps = kGroup / 4;               // a step is four codes, one in each byte of a word

// A step is the union of its pieces, each `words[word] >> shift & mask`.
struct Pieces {
  int count;
  struct {
    int word, shift;
    uint32_t mask;
  } of[3];
};

struct Steps {
  Pieces of[kSteps];
};

// Bytes hold as many whole codes as fit. The last steps are put together from the top bits that are left.
constexpr Steps steps_of(int bits) {
  const int fields = 8 / bits, used = fields * bits;
  Steps steps = {};
  for (int step = 0, word = 0, from = used; step < kSteps; ++step) {
    Pieces& pieces = steps.of[step];
    if (step < used) {
      pieces.of[pieces.count++] = {step / fields, step % fields * bits, ((1u << bits) - 1) * 0x01010101};
      continue;
    }
    for (int to = 0; to < bits;) {
      const int taken = bits - to < 8 - from ? bits - to : 8 - from;
      pieces.of[pieces.count++] = {word, from - to, (((1u << taken) - 1) << to) * 0x01010101};
      to += taken, from += taken;
      if (from == 8) ++word, from = used;
    }
  }
  return steps;
}

template <int kBits>
constexpr Steps kStepsOf = steps_of(kBits);

// How a form with a codebook lies. An entry is 16 bits, so two that are looked up side by side make a word
// of codes, of which a step takes two neighbours from each.
struct EntryLayout {
  constexpr explicit EntryLayout(const CodebookShape& shape)
      : width(shape.width),
        mask(width == 8 ? 3 : 7),
        pairs(kGroup / 2 / width),
        words(pairs / 2 + shape.signs),
        high_bits(shape.index_bits + !shape.signs - 8) {}

  // Of an entry's code.
  constexpr int shift(int code) const { return code % 2 * 8 + code / 2 * (16 / width); }

  // The input of a group that is multiplied in this place, which is 4 * step + byte. Steps 2w and 2w + 1 are
  // the low and high nibbles of the group's word w. With 2-bit codes, a pair of entries makes two words.
  constexpr int input(int place) const {
    const int word = place / 8, nibble = place / 4 % 2, byte = place % 4, fields = width / 4;
    return (word / fields * 2 + byte / 2) * width + (nibble * fields + word % fields) * 2 + byte % 2;
  }

  // The bit of each nibble of the signs that belongs to a word. It lies where the word's 2-bit codes do not.
  static constexpr int sign_bit(int word) { return (word % 2 ? 0 : 2) + word / 2; }

  int width, mask;   // of an entry, and of its codes
  int pairs, words;  // of entries in a group, and the words that a group takes for each output
  int high_bits;     // of an index, with a shared sign; a span's take as many words
};

// The panel of a coded matrix that has this index.
struct CodedPanel {
  CodedPanel(const Matrix& matrix, Panelling panelling, size_t index)
      : coding(kForms[int(matrix.form)].coding), data(matrix.data), streams(panelling.streams) {
    const size_t width = panelling.width;
    const size_t panels = (matrix.rows + width - 1) / width, groups = matrix.columns / kGroup;
    spans = matrix.columns / coding.span;
    subs = coding.sub ? coding.span / coding.sub : 0;
    first_group = index * groups;
    group_bytes = 4 * (is_indexed(coding) ? EntryLayout(coding.codebook).words : coding.bits) * width;
    stream_bytes = (panels * groups + streams - 1) / streams * group_bytes + kSkew;
    minima = coding.scale_bytes * width;
    sub_scales = minima + coding.minima * sizeof(Half) * width;
    sub_minima = sub_scales + (has_codebook(coding) ? subs / 2 : subs) * width;
    index_highs = sub_minima + coding.minima * subs * width;
    header_bytes =
        index_highs + (is_indexed(coding) ? 4 * EntryLayout(coding.codebook).high_bits * width : 0);
    first_header = streams * stream_bytes + index * spans * header_bytes;
    matrix_bytes = streams * stream_bytes + panels * spans * header_bytes;
  }

  uint8_t* header(size_t span) const { return data + first_header + span * header_bytes; }
  // Groups are counted through the whole matrix.
  uint8_t* words(size_t group) const {
    return data + (group & (streams - 1)) * stream_bytes + (group >> __builtin_ctzll(streams)) * group_bytes;
  }

  Coding coding;
  uint8_t* data;
  size_t streams;
  int spans, subs;
  size_t first_group, group_bytes, stream_bytes;
  size_t minima, sub_scales, sub_minima, index_highs;  // where each starts in a header
  size_t first_header, header_bytes, matrix_bytes;
};

}  // namespace
}  // namespace forerun
