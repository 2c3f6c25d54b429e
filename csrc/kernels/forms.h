// The packed forms: how each lies in a panel, and how the one microkernel reads it.
//
// A panel is kPanel outputs, with a block for each group: the outputs' f16 scales, if any, and then
// [unit][output][kUnit bytes], so that one load gives every lane of a vector its next few weights.
// Even groups lie in the first half of a matrix and odd ones in the second, panel after panel: a core reads
// two streams faster than one.
#pragma once

#include "kernels/math.h"

namespace forerun {
namespace {

constexpr int kPanel = kVectors * kLanes;
static_assert(kMaxPanel % kPanel == 0);

// One row's group of activations, ready for a form.
template <class Input>
struct Staged {
  Input x[kGroup];
  float scale;
  int32_t seed;  // where a sum starts: it takes back the offset of unsigned weights
};

template <class Dot, int kBits, int kWeightOffset>
struct Quantized {
  using Input = typename Dot::Input;
  using Sum = Ints;
  static constexpr bool kQuantized = true;
  static constexpr int kStep = Dot::kStep, kUnit = Dot::kStep, kOffset = kWeightOffset;
  static constexpr int kFields = 8 / kBits;  // field f of a byte is input f * kGroup / kFields + its place
  static constexpr int kGroupBytes = kGroup / kFields;

  static int32_t seed(int32_t total) { return Dot::seed(-kOffset * total); }
  static Sum start(const Staged<Input>& x) { return kOffset ? splat(x.seed) : Sum{}; }
  static Ints inputs(const Input* x) { return splat(load<int32_t>(x)); }
  static Ints weights(const uint8_t* from, int field) {
    const Ints bytes = Dot::weights(from);
    return kFields == 1 ? bytes : Ints(Words(bytes) >> (4 * field)) & 0x0f0f0f0f;
  }
  static Sum add(Sum sum, Ints w, Ints x) { return Dot::add(sum, w, x); }
  static Floats finish(Sum sum) { return __builtin_convertvector(Dot::finish(sum), Floats); }
};

using Q8 = Quantized<WideDot, 8, WideDot::kBias>;
using Q4 = Quantized<NarrowDot, 4, 8>;

template <Form kForm>
struct Floating {
  using Input = float;
  using Sum = Floats;
  static constexpr bool kQuantized = false;
  static constexpr int kStep = 1, kUnit = kForm == Form::f32 ? 4 : 2, kFields = 1;
  static constexpr int kGroupBytes = kGroup * kUnit;

  static Sum start(const Staged<Input>&) { return Sum{}; }
  static Floats inputs(const Input* x) { return splat(*x); }
  static Floats weights(const uint8_t* from, int) {
    if constexpr (kForm == Form::f32) return load<Floats>(from);
    if constexpr (kForm == Form::f16) return load_half(from);
    return load_bfloat(from);
  }
  static Sum add(Sum sum, Floats w, Floats x) { return fma(w, x, sum); }
};

template <class Visitor>
FORERUN_INLINE auto with_form(Form form, Visitor visit) {
  switch (form) {
    case Form::f32:
      return visit(Floating<Form::f32>{});
    case Form::f16:
      return visit(Floating<Form::f16>{});
    case Form::bf16:
      return visit(Floating<Form::bf16>{});
    case Form::q8:
      return visit(Q8{});
    default:
      return visit(Q4{});
  }
}

template <class F>
struct Block {
  static constexpr size_t kScaleBytes = F::kQuantized ? kPanel * sizeof(Half) : 0;
  static constexpr size_t kBytes = kScaleBytes + F::kGroupBytes * kPanel;
  static constexpr int kUnits = F::kGroupBytes / F::kUnit;

  uint8_t* scale(int output) const { return start + output * sizeof(Half); }
  uint8_t* unit(int unit, int output) const {
    return start + kScaleBytes + (unit * kPanel + output) * F::kUnit;
  }

  uint8_t* start;
};

template <class F>
struct Panel {
  Panel(const Matrix& matrix, size_t index) : groups(matrix.columns / kGroup) {
    const size_t panels = (matrix.rows + kPanel - 1) / kPanel, evens = (groups + 1) / 2, odds = groups / 2;
    streams[0] = matrix.data + index * evens * Block<F>::kBytes;
    streams[1] = matrix.data + (panels * evens + index * odds) * Block<F>::kBytes;
  }

  Block<F> block(size_t group) const { return {streams[group % 2] + group / 2 * Block<F>::kBytes}; }

  int groups;
  uint8_t* streams[2];
};

size_t panel_bytes(Form form, int columns) {
  return with_form(form, [&]<class F>(F) { return columns / kGroup * Block<F>::kBytes; });
}

}  // namespace
}  // namespace forerun
