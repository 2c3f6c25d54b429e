// The encodings of weights, as a checkpoint stores them and as the matmul reads them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

inline constexpr int kGroup = 32;  // inputs that share a scale

enum class Form { f32, f16, bf16, q8, q4 };

struct FormFacts {
  const char* name;  // as Python spells it
  int block;         // a row holds whole blocks of this many weights
  int block_bytes;   // as a checkpoint stores them
};

inline constexpr FormFacts kForms[] = {
    {"F32", 32, 128}, {"F16", 32, 64}, {"BF16", 32, 64}, {"Q8", 32, 34}, {"Q4", 32, 18}};

// Whether `pack` can make a matrix of this form from rows that are stored so.
constexpr bool can_pack(Form, Form) { return true; }

// The most that a staged group of activations takes, in any form.
inline constexpr int kStagedBytes = 136;

}  // namespace forerun
