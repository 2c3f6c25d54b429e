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
};

// What a 4-bit code stands for, where the levels are not evenly spaced.
enum class LevelTable { none, iq4, fp4 };

inline constexpr int8_t kLevels[][16] = {
    {},
    {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
    {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},
};

// What a coded form, which is any after q4, becomes in memory. A weight is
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
};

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
};

// These are static so that no instruction set's copy can stand in for another's.
static constexpr bool is_coded(Form form) { return kForms[int(form)].coding.bits != 0; }

// Whether `pack` can make a matrix of this form from rows that are stored so.
static constexpr bool can_pack(Form stored, Form form) {
  return stored == form || !is_coded(form) || form == Form::q5_0;
}

// The most that a staged group of activations takes, in any form.
inline constexpr int kStagedBytes = 136;

}  // namespace forerun
