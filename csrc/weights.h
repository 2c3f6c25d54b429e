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

  // [entry][code]. It comes once, before any matrix is added in the form or packed from it.
  void set_codebook(Form form, std::span<const uint8_t> codes);
  int add(Form form, int rows, int columns);
  // Several threads may pack at once, if their rows differ and nothing else is called.
  void pack(int matrix, int first_row, Form stored, std::span<const uint8_t> source);
  Matrix matrix(int index) const;
  size_t size() const { return size_; }  // in bytes, of the matrices and codebooks

  const Kernels& kernels;

 private:
  const uint16_t* codebook(Form form) const;
  uint8_t* take(size_t bytes);

  Arena arena_;
  size_t size_ = 0;
  const uint16_t* codebooks_[std::size(kForms)] = {};
  std::vector<Matrix> matrices_;
};

}  // namespace forerun
