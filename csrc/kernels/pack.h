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

void decode_coded(const Coding& coding, const Block& block, int count, float* __restrict x) {
  const float scale = coding.scale_bytes == 4 ? load<float>(block.scale) : from_half(load<Half>(block.scale));
  const float minimum = coding.minima ? from_half(block.minimum) : 0;
  for (int at = 0; at < count; at += 16) {
    const int sub = coding.sub == 32 ? at / 32 : at / 16;
    const float step = coding.sub ? scale * block.sub_scales[sub] : scale;
    int32_t levels[16];
    for (int i = 0; i < 16; ++i) levels[i] = block.codes[at + i] - coding.offset;
    for (int i = 0; coding.table && i < 16; ++i) levels[i] = kLevels[levels[i]];
    for (int i = 0; i < 16; i += kLanes) {
      Floats values = __builtin_convertvector(load<Ints>(levels + i), Floats) * step;
      if (coding.minima) values += coding.sub ? minimum * block.sub_minima[sub] : minimum;
      store(x + at + i, values);
    }
  }
}

// One stored block.
void decode_block(Form form, const uint8_t* from, float* x) {
  if (is_coded(form)) {
    Block block;
    read_block(form, from, block);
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

// Both integer forms round as GGUF's reference quantizers do, so a checkpoint and its GGUF give the same
// bits.
void encode_integers(Form form, const float* x, uint8_t* to) {
  float peak = magnitude(x);
  if (form == Form::q4) {  // the first of the largest maps to -8, whatever its sign
    int at = 0;
    while (at < kGroup - 1 && __builtin_fabsf(x[at]) != peak) ++at;
    if (peak == peak) peak = x[at];
  }
  const float scale = form == Form::q8 ? peak / 127 : peak / -8;
  const bool usable = __builtin_fabsf(scale) > 1e-30f && __builtin_fabsf(scale) < kInfinity;
  int32_t integers[kGroup];
  for (int i = 0; i < kGroup; i += kLanes) {
    const Floats y = usable ? load<Floats>(x + i) * (1 / scale) : Floats{};
    const Floats under_half = Floats((Words(y) & 0x80000000) | 0x3effffff);  // ties go away from zero
    store(integers + i, form == Form::q8 ? __builtin_convertvector(y + under_half, Ints)
                                         : min(__builtin_convertvector(y + 8.5f, Ints), splat(15)));
  }
  store(to, to_half(scale));
  if (form == Form::q8) {
    for (int i = 0; i < kGroup; ++i) to[2 + i] = uint8_t(integers[i]);
  } else {
    for (int i = 0; i < kGroup / 2; ++i) to[2 + i] = uint8_t(integers[i] | integers[i + kGroup / 2] << 4);
  }
}

void encode_group(Form form, const float* x, uint8_t* to) {
  if (form == Form::f32) {
    __builtin_memcpy(to, x, kGroup * sizeof(float));
  } else if (form == Form::f16) {
    for (int i = 0; i < kGroup; i += kLanes) store_half(reinterpret_cast<Half*>(to) + i, load<Floats>(x + i));
  } else if (form == Form::bf16) {
    for (int i = 0; i < kGroup; ++i) {
      const uint32_t bits = load<uint32_t>(x + i);
      store(to + 2 * i, uint16_t(x[i] == x[i] ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0));
    }
  } else {
    encode_integers(form, x, to);
  }
}

// Flips the top bits of 8-bit weights where the dot product wants them unsigned.
template <class F>
FORERUN_INLINE void copy_unit(uint8_t* to, const uint8_t* from) {
  if constexpr (F::kQuantized) {
    if constexpr (F::kOffset == 128) return store(to, load<uint32_t>(from) ^ 0x80808080);
  }
  __builtin_memcpy(to, from, F::kUnit);
}

void pack(const Matrix& matrix, int first_row, int rows, Form stored, const uint8_t* source) {
  if (is_coded(matrix.form)) return pack_coded(matrix, kPanel, first_row, rows, source);
  with_form(matrix.form, [&]<class F>(F) {
    const FormFacts& facts = kForms[int(stored)];
    float x[kMaxBlock];
    for (int row = first_row; row < first_row + rows; ++row) {
      const Panel<F> panel(matrix, row / kPanel);
      for (size_t g = 0; g < panel.groups; ++g) {
        alignas(64) uint8_t converted[kGroup * sizeof(float)];
        const uint8_t* from = source;
        const size_t at = g * kGroup & (facts.block - 1);
        if (at == 0) source += facts.block_bytes;
        if (stored != matrix.form) {
          if (at == 0) decode_block(stored, from, x);
          encode_group(matrix.form, x + at, converted);
          from = converted;
        }
        if constexpr (F::kQuantized) {
          store(panel.scale(g, row % kPanel), load<Half>(from));
          from += sizeof(Half);
        }
        FORERUN_UNROLL
        for (int u = 0; u < panel.kUnits; ++u)
          copy_unit<F>(panel.unit(g, u, row % kPanel), from + u * F::kUnit);
      }
    }
  });
}

void unpack_row(const Matrix& matrix, int row, float* out) {
  if (const Coding& coding = kForms[int(matrix.form)].coding; is_coded(matrix.form)) {
    for (int span = 0; span < matrix.columns / coding.span; ++span) {
      Block block;
      unpack_span(matrix, kPanel, row, span, block);
      decode_coded(coding, block, coding.span, out + span * coding.span);
    }
    return;
  }
  with_form(matrix.form, [&]<class F>(F) {
    const Panel<F> panel(matrix, row / kPanel);
    for (size_t g = 0; g < panel.groups; ++g) {
      uint8_t group[kGroup * sizeof(float)];
      uint8_t* to = group;
      if constexpr (F::kQuantized) {
        store(to, load<Half>(panel.scale(g, row % kPanel)));
        to += sizeof(Half);
      }
      for (int u = 0; u < panel.kUnits; ++u) copy_unit<F>(to + u * F::kUnit, panel.unit(g, u, row % kPanel));
      decode_block(matrix.form, group, out + g * kGroup);
    }
  });
}

}  // namespace
}  // namespace forerun
