// Times the loops of kernels/limits.h on a pool.
#pragma once

#include <memory>

#include "arena.h"
#include "kernels.h"
#include "pool.h"

namespace forerun {

class Probe {
 public:
  Probe(const Kernels& kernels, std::shared_ptr<Pool> pool, size_t bytes);

  // Bytes a second in one pass, with each thread reading `streams` places and prefetching `ahead` bytes.
  double read(int streams, int ahead);
  // Multiply-adds a second, with the instructions that this form's matmul uses.
  double multiply(Form form);
  // The same for the 16-bit products that weigh quantized values.
  double multiply_pairs();

 private:
  const Kernels& kernels_;
  const std::shared_ptr<Pool> pool_;
  Arena arena_;
  int pieces_;
  uint8_t* data_;
};

}  // namespace forerun
