// The encodings of weights, as a checkpoint stores them and as the matmul reads them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

inline constexpr int kGroup = 32;  // inputs that share a scale
inline constexpr int kMaxBlock = 256;

enum class Form {
  f32,
  f16,
  bf16,
  q8,
  q4,
  q8_headroom,  // q8, for activations that are rounded with headroom: forerun.plan.rounding says how
  q4_1,
  q5_0,
  q5_1,
  q2_k,
  q3_k,
  q4_k,
  q5_k,
  q6_k,
  iq4_nl,
  iq4_xs,
  tq1_0,
  tq2_0,
  q2_0,
  pq2_0,
  ptq1_0,
  ternary_64,
  ternary_128,
  mxfp4,
  iq1_s,
  iq1_m,
  iq2_xxs,
  iq2_xs,
  iq2_s,
  iq3_xxs,
  iq3_s,
};

// What a 4-bit code stands for, where the levels are not evenly spaced.
enum class LevelTable { none, iq4, fp4, iq1, iq2, iq3_xxs, iq3_s };

inline constexpr int8_t kLevels[][16] = {
    {},
    {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
    {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},
    {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7},  // eighths: a trit, and then a step up or down
    {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43},
    {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62},
    {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15},
};

// Some forms store, for every few weights, an index into a codebook. It gives the low bits of their 4-bit
// codes, and a sign is the top bit. Their sub-scales are odd numbers up to 31. The codebooks themselves are
// handed over at run time.
struct CodebookShape {
  int index_bits = 0;
  int width = 0;      // codes in an entry: 4 or 8
  bool signs = true;  // whether each weight has its own; if not, an entry's share the bit above its index
  bool kept = true;   // whether memory holds the indices; if not, packing looks them up
};

// What a coded form, which is any from q4_1 on, becomes in memory. A weight is
//   scale * unit * sub_scale * level + minimum * sub_minimum,
// where the level is its code less the offset, or the code's entry in the table.
struct Coding {
  int bits = 0;  // of a code
  int span = 0;  // weights that share a scale; the activations that meet them share one too
  int sub = 0;   // weights that share a sub-scale and a sub-minimum; with 0, those are 1
  int offset = 0;
  bool minima = false;
  LevelTable table = LevelTable::none;
  int scale_bytes = 2;  // f32, f16, or an f32's exponent alone
  float unit = 1;       // a power of two, which lets the levels and sub-scales be integers
  CodebookShape codebook = {};
};

static constexpr Coding codebook_coding(LevelTable table, int sub, float unit, CodebookShape codebook) {
  return {.bits = 4, .span = 256, .sub = sub, .table = table, .unit = unit, .codebook = codebook};
}

struct FormFacts {
  const char* name;  // as Python spells it
  int block;         // a row holds whole blocks of this many weights
  int block_bytes;   // as a checkpoint stores them
  Coding coding = {};
};

inline constexpr FormFacts kForms[] = {
    {"F32", 32, 128},
    {"F16", 32, 64},
    {"BF16", 32, 64},
    {"Q8", 32, 34},
    {"Q4", 32, 18},
    {"Q8_HEADROOM", 32, 34},
    {"Q4_1", 32, 20, {.bits = 4, .span = 32, .minima = true}},
    {"Q5_0", 32, 22, {.bits = 5, .span = 32, .offset = 16}},
    {"Q5_1", 32, 24, {.bits = 5, .span = 32, .minima = true}},
    {"Q2_K", 256, 84, {.bits = 2, .span = 256, .sub = 16, .minima = true}},
    {"Q3_K", 256, 110, {.bits = 3, .span = 256, .sub = 16, .offset = 4}},
    {"Q4_K", 256, 144, {.bits = 4, .span = 256, .sub = 32, .minima = true}},
    {"Q5_K", 256, 176, {.bits = 5, .span = 256, .sub = 32, .minima = true}},
    {"Q6_K", 256, 210, {.bits = 6, .span = 256, .sub = 16, .offset = 32}},
    {"IQ4_NL", 32, 18, {.bits = 4, .span = 32, .table = LevelTable::iq4}},
    {"IQ4_XS", 256, 136, {.bits = 4, .span = 256, .sub = 32, .table = LevelTable::iq4}},
    {"TQ1_0", 256, 54, {.bits = 2, .span = 128, .offset = 1}},
    {"TQ2_0", 256, 66, {.bits = 2, .span = 128, .offset = 1}},
    {"Q2_0", 64, 18, {.bits = 2, .span = 64, .offset = 1}},
    {"PQ2_0", 128, 34, {.bits = 2, .span = 128, .offset = 1}},
    {"PTQ1_0", 128, 28, {.bits = 2, .span = 128, .offset = 1}},
    {"TERNARY_64", 64, 20, {.bits = 2, .span = 64, .offset = 1, .scale_bytes = 4}},
    {"TERNARY_128", 128, 36, {.bits = 2, .span = 128, .offset = 1, .scale_bytes = 4}},
    {"MXFP4", 32, 17, {.bits = 4, .span = 32, .table = LevelTable::fp4, .scale_bytes = 1, .unit = 0.5f}},
    {"IQ1_S", 256, 50, codebook_coding(LevelTable::iq1, 32, 0.125f, {11, 8, false})},
    {"IQ1_M", 256, 56, codebook_coding(LevelTable::iq1, 16, 0.125f, {11, 8, false})},
    {"IQ2_XXS", 256, 66, codebook_coding(LevelTable::iq2, 32, 0.125f, {8, 8})},
    {"IQ2_XS", 256, 74, codebook_coding(LevelTable::iq2, 16, 0.125f, {9, 8})},
    {"IQ2_S", 256, 82, codebook_coding(LevelTable::iq2, 16, 0.125f, {10, 8})},
    {"IQ3_XXS", 256, 98, codebook_coding(LevelTable::iq3_xxs, 32, 0.25f, {8, 4})},
    {"IQ3_S", 256, 110, codebook_coding(LevelTable::iq3_s, 32, 1, {9, 4, true, false})},
};

// These are static so that no instruction set's copy can stand in for another's.
static constexpr bool is_coded(Form form) { return kForms[int(form)].coding.bits != 0; }

static constexpr Form as_stored(Form form) { return form == Form::q8_headroom ? Form::q8 : form; }

static constexpr bool has_codebook(const Coding& coding) { return coding.codebook.width != 0; }
static constexpr bool is_indexed(const Coding& coding) {
  return has_codebook(coding) && coding.codebook.kept;
}

// Whether `pack` can make a matrix of this form from rows that are stored so.
static constexpr bool can_pack(Form stored, Form form) {
  return stored == form || !is_coded(form) || form == Form::q5_0;
}

// The most that a staged group of activations takes, in any form.
inline constexpr int kStagedBytes = 136;

}  // namespace forerun
