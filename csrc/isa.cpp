#include "isa.h"

#include <stdexcept>

#if defined(FORERUN_HAS_AVX2)
#include <cpuid.h>
#elif defined(FORERUN_HAS_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace forerun {

// An instruction set's three tables, as one.
#define FORERUN_TABLES(isa)                                     \
  namespace tables::isa {                                       \
  extern const MatmulKernels matmul;                            \
  extern const CacheKernels cache;                              \
  extern const RowKernels rows;                                 \
  inline const Kernels* all() {                                 \
    static const Kernels kernels = {matmul, cache, rows, #isa}; \
    return &kernels;                                            \
  }                                                             \
  }
FORERUN_TABLES(avx512vnni)
FORERUN_TABLES(avxvnni)
FORERUN_TABLES(avx512bw)
FORERUN_TABLES(avx2)
FORERUN_TABLES(neon)
FORERUN_TABLES(portable)

namespace {

#ifdef FORERUN_SIMDE
[[maybe_unused]] constexpr bool kEmulated = true;
#else
[[maybe_unused]] constexpr bool kEmulated = false;
#endif

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> usable;
#ifdef FORERUN_HAS_AVX2
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    [[maybe_unused]] const bool avx512 = __builtin_cpu_supports("avx512bw") &&
                                         __builtin_cpu_supports("avx512vl") &&
                                         __builtin_cpu_supports("avx512dq");
#ifdef FORERUN_HAS_AVX512VNNI
    if (kEmulated || (avx512 && __builtin_cpu_supports("avx512vnni")))
      usable.push_back(tables::avx512vnni::all());
#endif
#ifdef FORERUN_HAS_AVXVNNI
    if (kEmulated || (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1)))
      usable.push_back(tables::avxvnni::all());
#endif
#ifdef FORERUN_HAS_AVX512BW
    if (avx512) usable.push_back(tables::avx512bw::all());
#endif
    usable.push_back(tables::avx2::all());
  }
#endif
#if defined(FORERUN_HAS_NEON) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(tables::neon::all());
#elif defined(FORERUN_HAS_NEON) && defined(__APPLE__)
  usable.push_back(tables::neon::all());  // every Arm Mac has the dot product
#endif
  usable.push_back(tables::portable::all());
  return usable;
}

}  // namespace

const std::vector<const Kernels*>& usable_kernels() {
  static const auto usable = detect();
  return usable;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : usable_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

}  // namespace forerun
