// The plain forms: how each lies in a panel, and how the one microkernel reads it.
//
// A panel is kPanel outputs. For each group it has their f16 scales, if any, and their weights as
// [unit][output][kUnit bytes], so that one load gives every lane of a vector its next few weights.
// A group's units are dealt among kStreams streams, and its scales go to one more; each stream runs through
// the whole matrix, panel after panel.
#pragma once

#include "coded.h"
#include "kernels/math.h"

namespace forerun {
namespace {

constexpr int kPanel = kVectors * kLanes;
static_assert(kMaxPanel % kPanel == 0);

// Zen 3 and Skylake read four streams faster than one. Zen 5 reads one faster, if it is fetched far ahead.
#ifdef FORERUN_AVX512VNNI
constexpr int kStreams = 1;
#else
constexpr int kStreams = 4;
#endif
constexpr size_t kPrefetchAhead = kStreams == 1 ? 8192 : 1024;  // bytes, in each stream
constexpr Panelling kPanelling = {kPanel, kStreams};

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
  static auto inputs(const Input* group, int step) { return Dot::inputs(group, step); }
  static Ints field_of(Ints bytes, int field) {
    return kFields == 1 ? bytes : Ints(bit_field(Words(bytes), 4 * field, 0x0f0f0f0f));
  }
  static Ints weights(const uint8_t* from, int field) { return field_of(Dot::weights(from), field); }
  FORERUN_INLINE static Sum add(Sum sum, Ints w, auto x) { return Dot::add(sum, w, x); }
  static Floats finish(Sum sum) { return __builtin_convertvector(Dot::finish(sum), Floats); }
};

using Q8 = Quantized<WideDot, 8, WideDot::kBias>;
using Q4 = Quantized<NarrowDot, 4, 8>;

struct Q8Headroom : Quantized<HeadroomDot, 8, HeadroomDot::kBias> {
  using Dot = HeadroomDot;
};

template <Form kForm>
struct Floating {
  using Input = float;
  using Sum = Floats;
  static constexpr bool kQuantized = false;
  static constexpr int kStep = 1, kUnit = kForm == Form::f32 ? 4 : 2, kFields = 1;
  static constexpr int kGroupBytes = kGroup * kUnit;

  static Sum start(const Staged<Input>&) { return Sum{}; }
  static Floats inputs(const Input* group, int step) { return splat(group[step]); }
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
    case Form::q8_headroom:
      return visit(Q8Headroom{});
    default:
      return visit(Q4{});
  }
}

template <class F>
struct Panel {
  static constexpr int kUnits = F::kGroupBytes / F::kUnit, kSliceUnits = kUnits / kStreams;
  static constexpr size_t kUnitBytes = kPanel * F::kUnit;
  static constexpr size_t kSliceBytes = kSliceUnits * kUnitBytes;  // of one group in one stream
  static constexpr size_t kScaleBytes = F::kQuantized ? kPanel * sizeof(Half) : 0;

  static size_t slices(const Matrix& matrix) {
    return size_t(matrix.rows + kPanel - 1) / kPanel * (matrix.columns / kGroup);
  }
  static size_t stream_bytes(const Matrix& matrix) { return slices(matrix) * kSliceBytes + kSkew; }

  Panel(const Matrix& matrix, size_t index) : groups(matrix.columns / kGroup) {
    for (int s = 0; s < kStreams; ++s)
      streams[s] = matrix.data + s * stream_bytes(matrix) + index * groups * kSliceBytes;
    scales = matrix.data + kStreams * stream_bytes(matrix) + index * groups * kScaleBytes;
  }

  uint8_t* scale(size_t group, int output) const {
    return scales + group * kScaleBytes + output * sizeof(Half);
  }
  uint8_t* unit(size_t group, int unit, int output) const {
    return streams[unit / kSliceUnits] + group * kSliceBytes + unit % kSliceUnits * kUnitBytes +
           output * F::kUnit;
  }

  size_t groups;
  uint8_t* streams[kStreams];
  uint8_t* scales;
};

size_t matrix_bytes(const Matrix& matrix) {
  if (is_coded(matrix.form)) return CodedPanel(matrix, kPanelling, 0).matrix_bytes;
  return with_form(matrix.form, [&]<class F>(F) {
    return kStreams * Panel<F>::stream_bytes(matrix) + Panel<F>::slices(matrix) * Panel<F>::kScaleBytes;
  });
}

}  // namespace
}  // namespace forerun
