// A mixture of experts. Each expert multiplies all the rows that chose it at once, so it is read once.
#pragma once

#include <vector>

#include "arena.h"
#include "kernels.h"
#include "pool.h"

namespace forerun {

struct Mixture {
  std::vector<Matrix> gates, ups, downs;  // each list of one shape
  int active;
  bool renormalized;
};

class Experts {
 public:
  Experts(const Kernels& kernels, Pool& pool, int most_rows)
      : kernels_(kernels), pool_(pool), most_rows_(most_rows) {}

  void make_room(const Mixture& mixture);
  void run(const Mixture& mixture, int rows, Rows out, Rows x, Rows scores, Rows residual);

 private:
  // A row's choice of an expert. Places number all choices, expert by expert.
  struct Choice {
    int expert;
    float share;
    int place;
  };

  struct Busy {
    int expert, first_place, rows;
  };

  void route(const Mixture& mixture, const float* scores, Choice* choices) const;
  // `input(choice)` is the row that the choice with that number multiplies.
  template <class Input>
  void multiply(const std::vector<Matrix>& matrices, Input input, Finish finish, Rows out);

  const Kernels& kernels_;
  Pool& pool_;
  const int most_rows_;
  Arena arena_;
  size_t most_active_ = 0, widest_ = 0;
  Rows inner_ = {}, outer_ = {};  // by place
  uint8_t* staged_ = nullptr;
  std::vector<Choice> choices_;   // [row][rank]
  std::vector<Busy> all_, busy_;  // by expert; and those with rows
};

}  // namespace forerun
