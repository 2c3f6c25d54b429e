// The memory of recurrent states. Python decides who uses which.
#pragma once

#include <span>
#include <vector>

#include "arena.h"
#include "kernels.h"
#include "pool.h"

namespace forerun {

// As forerun.plan.shapes.StateGroup describes it.
struct StateShape {
  int layers, key_heads, value_heads, key_size, value_size, taps;
  Form form;
  bool cyclic;

  size_t channels() const { return 2 * key_heads * key_size + value_heads * value_size; }
  // Of kStateColumns value dimensions of one head.
  size_t block_bytes() const {
    return key_size * kStateColumns * (form == Form::f16 ? sizeof(Half) : sizeof(float));
  }
};

// A state is, for each layer, the convolution's past inputs and then the blocks of every head.
class States {
 public:
  explicit States(StateShape shape);

  void add(int count);
  void copy(int source, int target, Pool& pool);
  void check(int state) const;
  std::span<uint8_t> bytes(int state) const;

  // [taps - 1][channels], the oldest first
  float* past(int state, int layer) const {
    return reinterpret_cast<float*>(states_[state] + layer * layer_bytes_);
  }
  uint8_t* blocks(int state, int layer) const { return states_[state] + layer * layer_bytes_ + past_bytes_; }

  const StateShape shape;

 private:
  size_t past_bytes_, layer_bytes_;
  Arena arena_;
  std::vector<uint8_t*> states_;
};

}  // namespace forerun
