// Packed matrices, which several programs may read.
#pragma once

#include <span>
#include <vector>

#include "arena.h"
#include "kernels.h"

namespace forerun {

inline constexpr int kMaxWidth = 1 << 24;

class Weights {
 public:
  explicit Weights(const Kernels& kernels) : kernels(kernels) {}

  int add(Form form, int rows, int columns);
  // Several threads may pack at once, if their rows differ and nothing else is called.
  void pack(int matrix, int first_row, Form stored, std::span<const uint8_t> source);
  Matrix matrix(int index) const;

  const Kernels& kernels;

 private:
  Arena arena_;
  std::vector<Matrix> matrices_;
};

}  // namespace forerun
