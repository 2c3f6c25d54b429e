// Matrices that multiply one input, in one job: the input is staged as their forms read it, and then the
// threads share out their panels.
#pragma once

#include <optional>
#include <vector>

#include "norm.h"
#include "pacer.h"
#include "weights.h"

namespace forerun {

class Matmuls {
 public:
  // `other` is what `finish` reads, if it reads anything.
  struct Part {
    const ShardedMatrix& matrix;
    Finish finish;
    Rows out, other;
    bool follows;  // it reads what the part before wrote, and so runs panel by panel in the same task
  };

  struct Step {
    Product product;  // of a shard
    int input;        // among the staged ones
  };

  struct Chain {
    std::vector<Step> steps;
    int first_panel;  // counted over all chains
  };

  struct Job {
    Rows x;
    int width, heads;
    std::optional<Norm> norm;
    std::vector<Form> forms = {};    // x is staged for each
    std::vector<Chain> chains = {};  // node by node, as the pool's threads are
    int panels = 0;
    double bytes = 0;
  };

  Matmuls(const Kernels& kernels, Pool& pool, Pacer& pacer, int most_rows)
      : kernels_(kernels), pool_(pool), pacer_(pacer), most_rows_(most_rows) {}

  // With several heads, each multiplies its own columns of x by its own rows of the one matrix.
  Job plan(Rows x, int width, std::optional<Norm> norm, const std::vector<Part>& parts, int heads);
  void run(const Job& job, int rows);

 private:
  const Kernels& kernels_;
  Pool& pool_;
  Pacer& pacer_;
  const int most_rows_;
  Arena arena_;
  size_t staged_width_ = 0, normed_width_ = 0;
  uint8_t* staged_ = nullptr;  // [form][head][block of rows]
  float* normed_ = nullptr;    // [thread][normed_width_]
};

}  // namespace forerun
