// Any little-endian CPU: the compiler's generic vectors, and software for the rest. Right, and slow.
#pragma once

namespace forerun {
namespace {

constexpr int kVectors = 2;
constexpr int kTileRows = 2;
constexpr int kAccumulators = 4;

#ifdef _WIN32
// Its C libraries' fmaf can round twice. The product is exact as a double, and the sum is rounded to odd.
inline float fused(float a, float b, float c) {
  const double product = double(a) * b, sum = product + c, part = sum - product;
  const double error = (product - (sum - part)) + (c - part);
  uint64_t bits = __builtin_bit_cast(uint64_t, sum);
  if ((error < 0 || error > 0) && bits % 2 == 0) bits += (error > 0) == (sum > 0) ? 1 : -1;
  return float(__builtin_bit_cast(double, bits));
}
#else
inline float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#endif

inline Floats fma(Floats a, Floats b, Floats c) {
  const auto lane = [&](int i) { return fused(a[i], b[i], c[i]); };
  return Floats{lane(0), lane(1), lane(2), lane(3)};
}

inline Floats load_bfloat(const void* from) { return Floats(widen(from) << 16); }

inline Floats load_half(const void* from) {
  const Words half = widen(from);
  const Words size = half & 0x7fff;
  const Words subnormal = Words(__builtin_convertvector(Ints(size), Floats) * 0x1p-24f);
  const Words normal = (size << 13) + ((127 - 15) << 23);
  const Words bits = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
  return Floats(bits | (half & 0x8000) << 16);
}

inline void store_half(Half* to, Floats x) {
  const Words size = Words(x) & 0x7fffffff;
  // Floats near 0.5 are as far apart as subnormal halves, so the addition rounds to one.
  const Words subnormal = Words(Floats(size) + 0.5f) - 0x3f000000;
  const Words normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words special = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words bits = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : special;
  for (int i = 0; i < kLanes; ++i) to[i] = Half(bits[i] | (Words(x)[i] >> 16 & 0x8000));
}

inline Shorts load_bytes(const void* from) { return widen_bytes(from); }
inline Ints load_signed(const void* from) { return widen_signed(from); }
inline Ints look_up(const uint8_t* table, Ints codes) {
  uint8_t bytes[sizeof codes];
  store(bytes, codes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Ints>(bytes);
}
inline Words bit_field(Words words, int shift, uint32_t mask) { return words >> shift & mask; }
inline Shorts narrow(Ints a, Ints b) { return low_halves(a, b); }

inline Ints dot_pairs(Ints sum, Shorts w, Ints x) {
  return sum + (Ints(Words(w) << 16) >> 16) * (Ints(Words(x) << 16) >> 16) + (Ints(w) >> 16) * (x >> 16);
}

struct NarrowDot : ByteDot {
  static Ints add(Ints sum, Ints w, Ints x) {
    for (int shift = 0; shift < 32; shift += 8) {
      sum += (Ints(Words(w) << shift) >> 24) * (Ints(Words(x) << shift) >> 24);
    }
    return sum;
  }
};

using WideDot = NarrowDot;
using HeadroomDot = WideDot;

template <int kBits>
using Indices = SingleIndices<kBits>;

}  // namespace
}  // namespace forerun
