// AVX-512 and AVX2, each with and without VNNI. FORERUN_SIMDE emulates the VNNI sets on AVX2, for tests.
#pragma once

#if defined(__GNUC__) && !defined(__clang__)  // GCC 12 warns of its own AVX-512 header
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#ifdef FORERUN_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/shuffle.h>
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#endif

namespace forerun {
namespace {

constexpr int kVectors = 2;

// Keeps a running sum in its register. Left alone, the compiler regroups integer sums and spills them.
FORERUN_INLINE Ints pinned(Ints sum) {
#ifndef FORERUN_SIMDE
  asm("" : "+v"(sum));
#endif
  return sum;
}

FORERUN_INLINE Words bit_field(Words words, int shift, uint32_t mask) { return words >> shift & mask; }

#ifdef FORERUN_AVX512

constexpr int kTileRows = 8;
constexpr int kAccumulators = 24;

FORERUN_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

#ifdef FORERUN_SIMDE  // which lacks these conversions
FORERUN_INLINE Floats load_half(const void* from) {
  const __m256 halves[] = {_mm256_cvtph_ps(load<__m128i>(from)),
                           _mm256_cvtph_ps(load<__m128i>(static_cast<const Half*>(from) + 8))};
  return load<Floats>(halves);
}
FORERUN_INLINE Floats load_bfloat(const void* from) { return Floats(widen(from) << 16); }
FORERUN_INLINE Shorts load_bytes(const void* from) { return widen_bytes(from); }
FORERUN_INLINE Ints load_signed(const void* from) { return widen_signed(from); }
template <int kBits>
using Indices = SingleIndices<kBits>;
FORERUN_INLINE void store_half(Half* to, Floats x) {
  for (int i = 0; i < kLanes; ++i) to[i] = _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT);
}
#else
FORERUN_INLINE Floats load_half(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
FORERUN_INLINE Floats load_bfloat(const void* from) {
  return Floats(Words(_mm512_cvtepu16_epi32(load<__m256i>(from))) << 16);
}
FORERUN_INLINE Shorts load_bytes(const void* from) {
  return Shorts(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}
FORERUN_INLINE Ints load_signed(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
FORERUN_INLINE void store_half(Half* to, Floats x) {
  store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// A permutation reads 64 entries from two registers, and each further bit chooses between two results. On
// Zen 5, a gather is as fast only at 2048 entries.
template <int kBits>
struct Indices {
  static constexpr bool kSetAhead = false;

  FORERUN_INLINE void set(Halves low, Halves high) {
    at = __m512i(low);
    FORERUN_UNROLL
    for (int bit = 6; bit < kBits; ++bit) {
      const __m512i own = _mm512_set1_epi16(int16_t(1 << (bit < 8 ? bit : bit + 16 - kBits)));
      further[bit - 6] = _mm512_test_epi16_mask(__m512i(bit < 8 ? low : high), own);
    }
  }

  template <int kUsed = kBits>
  FORERUN_INLINE Halves entries(const uint16_t* table) const {
    if constexpr (kUsed == 6) {
      return Halves(_mm512_permutex2var_epi16(load<__m512i>(table), at, load<__m512i>(table + 32)));
    } else {
      const Halves low = entries<kUsed - 1>(table), high = entries<kUsed - 1>(table + (1 << (kUsed - 1)));
      return Halves(_mm512_mask_blend_epi16(further[kUsed - 7], __m512i(low), __m512i(high)));
    }
  }

  __m512i at;
  __mmask32 further[kBits - 6];
};
#endif

FORERUN_INLINE Ints shuffle_bytes(Ints x, Ints at) {
  return Ints(_mm512_shuffle_epi8(__m512i(x), __m512i(at)));
}
FORERUN_INLINE Ints look_up(const uint8_t* table, Ints codes) {
  return shuffle_bytes(Ints(_mm512_broadcast_i32x4(load<__m128i>(table))), codes);
}
FORERUN_INLINE Shorts narrow(Ints a, Ints b) { return low_halves(a, b); }

#ifdef FORERUN_AVX512VNNI
FORERUN_INLINE Ints dot_unsigned(Ints sum, Ints w, Ints x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}
FORERUN_INLINE Ints dot_pairs(Ints sum, Shorts w, Ints x) {
  return pinned(Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(w), __m512i(x))));
}
#else
FORERUN_INLINE Shorts byte_pairs(Ints w, Ints x) {
  return Shorts(_mm512_maddubs_epi16(__m512i(w), __m512i(x)));
}
FORERUN_INLINE Ints short_pairs(Shorts w, Shorts x) {
  return Ints(_mm512_madd_epi16(__m512i(w), __m512i(x)));
}
#endif

#else

constexpr int kTileRows = 5;
constexpr int kAccumulators = 12;

FORERUN_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FORERUN_INLINE Floats load_half(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
FORERUN_INLINE Floats load_bfloat(const void* from) {
  return Floats(Words(_mm256_cvtepu16_epi32(load<__m128i>(from))) << 16);
}
FORERUN_INLINE Shorts load_bytes(const void* from) {
  return Shorts(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}
FORERUN_INLINE void store_half(Half* to, Floats x) {
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
FORERUN_INLINE Ints load_signed(const void* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i_u*>(from))));
}
FORERUN_INLINE Ints shuffle_bytes(Ints x, Ints at) {
  return Ints(_mm256_shuffle_epi8(__m256i(x), __m256i(at)));
}
FORERUN_INLINE Ints look_up(const uint8_t* table, Ints codes) {
  return shuffle_bytes(Ints(_mm256_broadcastsi128_si256(load<__m128i>(table))), codes);
}
FORERUN_INLINE Shorts narrow(Ints a, Ints b) {
  return Shorts(_mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(a), __m256i(b)), 0xd8));
}

// Even on Zen 5 a gather is slower, and on some CPUs it takes many times as long.
template <int kBits>
struct Indices : SingleIndices<kBits> {
  FORERUN_INLINE Halves entries(const uint16_t* table) const {
    using Eight = uint16_t __attribute__((vector_size(16)));
    Eight parts[2];
    FORERUN_UNROLL
    for (int i = 0; i < 16; ++i) {
      Eight& part = parts[i / 8];
      if (i % 8 == 0) part = Eight{};
      part[i % 8] = table[this->at[i]];
      asm("" : "+x"(part));  // so that each is inserted straight from memory
    }
    return Halves(_mm256_set_m128i(__m128i(parts[1]), __m128i(parts[0])));
  }
};

#ifdef FORERUN_AVXVNNI
FORERUN_INLINE Ints dot_unsigned(Ints sum, Ints w, Ints x) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(w), __m256i(x)));
}
FORERUN_INLINE Ints dot_pairs(Ints sum, Shorts w, Ints x) {
  return pinned(Ints(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(w), __m256i(x))));
}
#else
FORERUN_INLINE Shorts byte_pairs(Ints w, Ints x) {
  return Shorts(_mm256_maddubs_epi16(__m256i(w), __m256i(x)));
}
FORERUN_INLINE Ints short_pairs(Shorts w, Shorts x) {
  return Ints(_mm256_madd_epi16(__m256i(w), __m256i(x)));
}
#endif

#endif

#if defined(FORERUN_AVX2) || defined(FORERUN_AVX512BW)

FORERUN_INLINE Ints dot_pairs(Ints sum, Shorts w, Ints x) { return pinned(sum + short_pairs(w, Shorts(x))); }

// A whole group fits 16 bits: each half of a lane adds 16 products of at most 15 * 127, and the seed that
// removes the weights' offset leaves the low half within 32 * 8 * 127. Coded forms may wrap on the way to a
// sum that fits, so the halves are added unsigned.
struct NarrowDot : ByteDot {
  static int32_t seed(int32_t start) { return start & 0xffff; }
  static Ints add(Ints sum, Ints w, Ints x) { return pinned(Ints(Halves(sum) + Halves(byte_pairs(w, x)))); }
  static Ints finish(Ints sum) { return short_pairs(Shorts(sum), Shorts{} + 1); }

  static constexpr bool kShort = true;
  static int32_t seeds(int32_t low, int32_t high) { return (low & 0xffff) | high << 16; }
  static Ints factors(Ints scales) {  // each lane's low half, twice
    Ints twice;
    for (int lane = 0; lane < kLanes; ++lane) twice[lane] = 0x01000100 + lane % 4 * 0x04040404;
    return shuffle_bytes(scales, twice);
  }
  static Ints add_scaled(Ints total, Ints sum, Ints factors) {
    return dot_pairs(total, Shorts(sum), factors);
  }
};

// maddubs saturates on two full bytes. Widening both sides to 16 bits takes as many instructions as moving
// the weights' signs to the activations would, and spreads them better over the ports.
struct WideDot : ByteDot {
  using Input = int16_t;
  static constexpr int kStep = 2;
  static Ints weights(const uint8_t* from) { return Ints(load_bytes(from)); }
  static Ints add(Ints sum, Ints w, Ints x) { return dot_pairs(sum, Shorts(w), x); }
};

// The four activations that meet in half a lane over two steps add up to at most 128 in each direction, so
// their products with unsigned bytes fit 16 bits. That takes five instructions where WideDot takes eight.
struct HeadroomDot : ByteDot {
  static constexpr int kBias = 128;
  static Ints add(Ints sum, Ints w, Ints x) { return dot_pairs(sum, byte_pairs(w, x), splat(0x10001)); }
  static Ints add_two(Ints sum, Ints w0, Ints x0, Ints w1, Ints x1) {
    return dot_pairs(sum, Shorts(Halves(byte_pairs(w0, x0)) + Halves(byte_pairs(w1, x1))), splat(0x10001));
  }
};

#else

struct NarrowDot : ByteDot {
  static Ints add(Ints sum, Ints w, Ints x) { return pinned(dot_unsigned(sum, w, x)); }
};

struct WideDot : NarrowDot {
  static constexpr int kBias = 128;
};

using HeadroomDot = WideDot;

#endif

}  // namespace
}  // namespace forerun
