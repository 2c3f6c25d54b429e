// AVX-512 VNNI, AVX-VNNI and AVX2. With FORERUN_SIMDE the two VNNI sets are emulated on AVX2, for tests.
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

#ifdef FORERUN_AVX512VNNI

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
#endif

FORERUN_INLINE Ints look_up(const uint8_t* table, Ints codes) {
  return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(codes)));
}
FORERUN_INLINE Shorts narrow(Ints a, Ints b) { return low_halves(a, b); }
FORERUN_INLINE Ints dot_unsigned(Ints sum, Ints w, Ints x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}
FORERUN_INLINE Ints dot_pairs(Ints sum, Shorts w, Ints x) {
  return pinned(Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(w), __m512i(x))));
}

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
FORERUN_INLINE Ints look_up(const uint8_t* table, Ints codes) {
  return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(codes)));
}
FORERUN_INLINE Shorts narrow(Ints a, Ints b) {
  return Shorts(_mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(a), __m256i(b)), 0xd8));
}

#ifdef FORERUN_AVXVNNI
FORERUN_INLINE Ints dot_unsigned(Ints sum, Ints w, Ints x) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(w), __m256i(x)));
}
FORERUN_INLINE Ints dot_pairs(Ints sum, Shorts w, Ints x) {
  return pinned(Ints(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(w), __m256i(x))));
}
#else
FORERUN_INLINE Ints dot_pairs(Ints sum, Shorts w, Ints x) {
  return pinned(sum + Ints(_mm256_madd_epi16(__m256i(w), __m256i(x))));
}
#endif

#endif

#ifdef FORERUN_AVX2

// A whole group fits 16 bits: each half of a lane adds 16 products of at most 15 * 127, and the seed that
// removes the weights' offset leaves the low half within 32 * 8 * 127.
struct NarrowDot : ByteDot {
  static int32_t seed(int32_t start) { return start & 0xffff; }
  static Ints add(Ints sum, Ints w, Ints x) {
    return pinned(Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(w), __m256i(x)))));
  }
  static Ints finish(Ints sum) { return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }

  static constexpr bool kShort = true;
  static int32_t seeds(int32_t low, int32_t high) { return (low & 0xffff) | high << 16; }
  static Ints factors(Ints scales) {  // each lane's low half, twice
    const Ints twice = {0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c,
                        0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c};
    return Ints(_mm256_shuffle_epi8(__m256i(scales), __m256i(twice)));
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

#else

struct NarrowDot : ByteDot {
  static Ints add(Ints sum, Ints w, Ints x) { return pinned(dot_unsigned(sum, w, x)); }
};

struct WideDot : NarrowDot {
  static constexpr int kBias = 128;
};

#endif

}  // namespace
}  // namespace forerun
