// A mixture of experts. Each expert multiplies all the rows that chose it at once, so it is read once.
#pragma once

#include <span>
#include <vector>

#include "weights.h"

namespace forerun {

// As forerun.plan.ops.Route describes it. Its vectors may be empty.
struct Router {
  bool renormalized;
  std::vector<float> factors = {};
  bool sigmoid = false;
  std::vector<float> bias = {};
  int groups = 1, kept = 1;

  // Writes the numbers of one row's `active` best experts, and then their shares.
  void route(std::span<const float> scores, int active, float* out) const;
};

// One matrix of every expert, all of one shape.
struct Stack {
  Stack(const std::vector<const ShardedMatrix*>& matrices, std::vector<float> biases);

  const Shard& shard(int expert, size_t node) const { return shards[expert * nodes + node]; }

  int rows, columns;
  size_t nodes;
  std::vector<Form> forms;    // by expert
  std::vector<Shard> shards;  // [expert][node]
  std::vector<float> biases;  // [expert][output], and then a panel of padding; or none
};

struct Mixture {
  Mixture(std::vector<Stack> stacks, int active, Finish function);

  std::vector<Stack> stacks;  // the gates, if any, the ups and the downs
  int active;
  Finish function;
  bool paired;  // there are gates, and each has the form of its up
};

class Experts {
 public:
  Experts(const Kernels& kernels, Pool& pool, int most_rows)
      : kernels_(kernels), pool_(pool), most_rows_(most_rows) {}

  void run(const Mixture& mixture, int rows, Rows out, Rows x, Rows routes);

 private:
  // A row's choice of an expert. Places number all choices, expert by expert.
  struct Choice {
    int expert;
    int place;
  };

  struct Busy {
    int expert, first_place, rows;
  };

  // A stack, and what becomes of its products.
  struct Stage {
    const Stack& stack;
    Finish finish;
  };

  void lay_out(const Mixture& mixture);
  void sort(const Mixture& mixture, int rows, Rows routes);
  // `input(choice)` is the row that the choice with that number multiplies, and `one_input` says that it is
  // the same for all. An expert's stages share a form.
  template <class Input>
  void multiply(std::initializer_list<Stage> stages, Input input, bool one_input, Rows out);

  const Kernels& kernels_;
  Pool& pool_;
  const int most_rows_;
  Rows inner_ = {}, outer_ = {};  // by place, in the pool's scratch
  uint8_t* staged_ = nullptr;
  std::vector<Choice> choices_;   // [row][rank]
  std::vector<Busy> all_, busy_;  // by expert; and those with rows
};

}  // namespace forerun
