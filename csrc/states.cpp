#include "states.h"

#include <cstring>

#include "require.h"

namespace forerun {

States::States(StateShape shape) : shape(shape) {
  require(shape.layers > 0 && shape.layers <= 4096 && shape.key_heads > 0 && shape.value_heads > 0 &&
              shape.value_heads <= 4096 && shape.value_heads % shape.key_heads == 0,
          "recurrent layers and heads number 1 to 4096, and value heads divide among key heads");
  for (const int size : {shape.key_size, shape.value_size})
    require(shape.value_size > 0 && size >= 0 && size <= kMaxHeadSize && size % 16 == 0,
            "a recurrent head's size must be a multiple of 16, up to 576");
  require(shape.taps > 0 && shape.taps <= kMaxTaps, "a convolution has 1 to 16 taps");
  require(shape.form == Form::f32 || shape.form == Form::f16, "a recurrent state is f32 or f16");
  past_bytes_ = (shape.taps - 1) * shape.channels() * sizeof(float);
  layer_bytes_ = past_bytes_ + shape.value_heads * (shape.value_size / kStateColumns) * shape.block_bytes();
}

void States::add(int count) {
  require(count > 0 && count <= 65536, "states come 1 to 65536 at a time");
  const size_t bytes = shape.layers * layer_bytes_;
  uint8_t* const slab = arena_.take<uint8_t>(count * bytes);
  for (int i = 0; i < count; ++i) states_.push_back(slab + i * bytes);
}

void States::copy(int source, int target, Pool& pool) {
  check(source), check(target);
  pool.run(shape.layers,
           [&](int layer, int) { std::memmove(past(target, layer), past(source, layer), layer_bytes_); });
}

std::span<uint8_t> States::bytes(int state) const {
  check(state);
  return {states_[state], shape.layers * layer_bytes_};
}

void States::check(int state) const {
  require(state >= 0 && size_t(state) < states_.size(), "a state is out of range");
}

}  // namespace forerun
