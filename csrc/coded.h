// How the coded forms lie in memory. It depends on the instruction set only through a Panelling, so packing
// is compiled once.
//
// A group of 32 codes is `bits` words for each output, as [word][output], and groups are dealt in turn to
// the streams. One more has a header for each span: scales, minima, sub-scales as [sub][output], and
// sub-minima as [pair of subs][output][2]. A form with a codebook has sub-scales 2n + 1, and holds the n of
// two neighbours in a byte.
//
// A codebook's entry is a word of 4-bit codes, laid as a group's are; an entry of 4 has the low nibbles
// alone. An indexed form keeps, in place of a group's codes, a word of signs if it has them, and then its
// indices end to end: whole words as [word][output], and what is left as [byte][output].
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
  uint32_t signs[kMaxBlock / kGroup];  // bit w of a nibble tops that nibble in the group's word w
};

struct Panelling {
  size_t width;    // outputs in a panel
  size_t streams;  // of weights; a power of two
};

void read_block(Form form, const uint32_t* codebook, const uint8_t* stored, Block& block);
void pack_coded(const Matrix& matrix, Panelling panelling, int row, int first_column, int columns,
                const uint8_t* source);
void unpack_span(const Matrix& matrix, Panelling panelling, int row, int span, Block& block);

namespace {

constexpr size_t kSkew = 17 * 64;   // between streams, so that they do not march through the same cache sets
constexpr int kSteps = kGroup / 4;  // a step is four codes, one in each byte of a word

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

// How an indexed form's group lies.
struct IndexLayout {
  constexpr explicit IndexLayout(const CodebookShape& shape)
      : count(kGroup / shape.width),
        bits((shape.index_bits + 1) / 2 * 2),
        first(shape.signs ? 32 : 0),
        bytes((first + count * bits) / 8) {}

  // Of a byte, from the start of a group that has `width` outputs.
  constexpr size_t place(int byte, size_t width, size_t output) const {
    return byte < bytes / 4 * 4 ? (byte / 4 * width + output) * 4 + byte % 4 : byte * width + output;
  }

  int count, bits;  // of the indices; even bits make whole bytes
  int first;        // the bit at which they start
  int bytes;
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
    group_bytes = (is_indexed(coding) ? IndexLayout(coding.codebook).bytes : 4 * coding.bits) * width;
    stream_bytes = (panels * groups + streams - 1) / streams * group_bytes + kSkew;
    minima = coding.scale_bytes * width;
    sub_scales = minima + coding.minima * sizeof(Half) * width;
    sub_minima = sub_scales + (has_codebook(coding) ? subs / 2 : subs) * width;
    header_bytes = sub_minima + coding.minima * subs * width;
    first_header = streams * stream_bytes + index * spans * header_bytes;
    matrix_bytes = streams * stream_bytes + panels * spans * header_bytes;
  }

  uint8_t* header(size_t span) const { return data + first_header + span * header_bytes; }
  // Groups are counted through the whole matrix.
  uint8_t* words(size_t group) const {
    return data + (group & (streams - 1)) * stream_bytes + (group >> __builtin_ctzl(streams)) * group_bytes;
  }

  Coding coding;
  uint8_t* data;
  size_t streams;
  int spans, subs;
  size_t first_group, group_bytes, stream_bytes;
  size_t minima, sub_scales, sub_minima;  // where each starts in a header
  size_t first_header, header_bytes, matrix_bytes;
};

}  // namespace
}  // namespace forerun
