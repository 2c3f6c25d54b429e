// The recurrent layers of one program.
//
// A trunk's rows advance their state in place. A tree's rows run on scratch copies, and their inputs are
// logged; accepting a path runs its rows again from the log, as a trunk. So a rejected guess needs no
// undoing.
#pragma once

#include <span>
#include <vector>

#include "states.h"
#include "step.h"

namespace forerun {

class Recurrence {
 public:
  enum class Rule { short_convolution, delta_net, mamba2 };

  // What its rule has no use for is empty.
  struct Layer {
    Rule rule;
    int number;
    std::vector<float> taps;  // [channel][tap]; held as [tap][channel]
    std::vector<float> rates, bias, shift, skips;
  };

  Recurrence(const Kernels& kernels, Pool& pool, States& states, int most_rows);

  // Returns what `run` takes for it.
  int add_layer(Layer layer);
  void begin_step(std::span<const Segment> batch);
  // An input that the rule lacks is null.
  void run(int layer, Rows out, Rows mixed, Rows a, Rows b);
  void accept(int state, std::span<const int> nodes);

 private:
  // One sequence's rows: its trunk, then its tree.
  struct Run {
    int state;
    bool empty;  // its state holds no text yet
    int first_row, trunk;
    std::vector<int> parents;
    size_t first_entry;  // in the log

    int rows() const { return trunk + int(parents.size()); }
    // The row before, counting back into the state's past inputs below 0.
    int before(int row) const { return row < trunk ? row - 1 : trunk + parents[row - trunk]; }
  };

  struct Input {
    const float *mixed, *a, *b;
  };

  float* entry(size_t index, int layer) { return &log_[(index * layers_.size() + layer) * entry_size_]; }
  void advance(const Layer& layer, std::span<const Run> runs, Rows out);
  void convolve(const Layer& layer, const Run& run, int head, Rows out);
  void recur(const Layer& layer, const Run& run, int head, Rows out, int thread);

  const Kernels& kernels_;
  Pool& pool_;
  States& states_;
  const StateShape shape_;
  const size_t entry_size_;
  Arena arena_;
  uint8_t* zeros_;
  float* convolved_;  // [row][channel]
  std::vector<Layer> layers_;
  std::vector<Run> runs_;
  std::vector<Input> inputs_;  // [row]
  std::vector<float> log_;     // [tree row][layer][mixed, a, b]
  size_t most_nodes_ = 0;
  uint8_t* scratch_ = nullptr;  // [thread][node][block]
};

}  // namespace forerun
