#include "isa.h"

#include <stdexcept>

#if defined(FORERUN_HAS_AVX2)
#include <cpuid.h>
#elif defined(FORERUN_HAS_NEON) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(FORERUN_HAS_NEON) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(FORERUN_HAS_NEON) && defined(_WIN32)
#include <windows.h>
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

namespace tables::i8mm {
void stage(Form form, const float* x, int columns, int first, int end, int row, int rows, void* staged);
void matmul(const Product& product, int panel, const void* staged, int rows);
double multiply(Form form, int rounds);

inline const Kernels* all() {
  static const Kernels kernels = [] {
    Kernels own = *neon::all();
    own.stage = stage, own.matmul = matmul, own.multiply = multiply, own.name = "i8mm";
    return own;
  }();
  return &kernels;
}
}  // namespace tables::i8mm

namespace {

#ifdef FORERUN_SIMDE
[[maybe_unused]] constexpr bool kEmulated = true;
#else
[[maybe_unused]] constexpr bool kEmulated = false;
#endif

#ifdef FORERUN_HAS_NEON
struct ArmFeatures {
  bool dot_product = false, i8mm = false;
  // Arm's own cores multiply matrices at twice the rate of dot products. Apple's and Qualcomm's do not.
  bool fast_i8mm = false;
};

// The systems' constants are spelled as numbers, since older headers lack them.
ArmFeatures arm_features() {
#if defined(__linux__)
  constexpr uint64_t kCpuId = 1 << 11, kDotProduct = 1 << 20, kI8mm = 1 << 13;
  constexpr uint8_t kApple = 0x61, kQualcomm = 0x51;
  uint64_t id = 0;
  if (getauxval(AT_HWCAP) & kCpuId) asm volatile("mrs %0, midr_el1" : "=r"(id));
  const uint8_t maker = uint8_t(id >> 24);
  return {(getauxval(AT_HWCAP) & kDotProduct) != 0, (getauxval(AT_HWCAP2) & kI8mm) != 0,
          maker != kApple && maker != kQualcomm};
#elif defined(__APPLE__)
  int i8mm = 0;
  size_t size = sizeof i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &size, nullptr, 0);
  return {true, i8mm != 0};  // every Arm Mac has the dot product
#elif defined(_WIN32)
  constexpr DWORD kDotProduct = 43, kI8mm = 66;
  // Nearly all of these machines are Qualcomm's.
  return {IsProcessorFeaturePresent(kDotProduct) != 0, IsProcessorFeaturePresent(kI8mm) != 0};
#else
  return {};
#endif
}
#endif

#ifdef FORERUN_HAS_AVX2
struct X86Features {
  bool avx2 = false, avxvnni = false, avx512 = false, avx512vnni = false;
};

// Not by __builtin_cpu_supports, to which Zig's runtime always answers no.
X86Features x86_features() {
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a = 0, b = 0, c = 0, d = 0, saved = 0;  // the last: which registers the system saves
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {};
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  constexpr unsigned kYmm = 0x06, kZmm = 0xe0, kAvxVnni = 1 << 4;
#ifdef __APPLE__
  saved |= kZmm;  // from a thread's first use of them
#endif
  if (!has(saved, kYmm) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2)) return {};
  const bool avx512 = has(saved, kZmm) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ);
  const bool avx512vnni = avx512 && has(c, bit_AVX512VNNI);
  return {true, __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, kAvxVnni), avx512, avx512vnni};
}
#endif

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> usable;
#ifdef FORERUN_HAS_AVX2
  if (const X86Features x86 = x86_features(); x86.avx2) {
#ifdef FORERUN_HAS_AVX512VNNI
    if (kEmulated || x86.avx512vnni) usable.push_back(tables::avx512vnni::all());
#endif
#ifdef FORERUN_HAS_AVXVNNI
    if (kEmulated || x86.avxvnni) usable.push_back(tables::avxvnni::all());
#endif
#ifdef FORERUN_HAS_AVX512BW
    if (x86.avx512) usable.push_back(tables::avx512bw::all());
#endif
    usable.push_back(tables::avx2::all());
  }
#endif
#ifdef FORERUN_HAS_NEON
  if (const ArmFeatures arm = arm_features(); arm.dot_product) {
    usable.push_back(tables::neon::all());
#ifdef FORERUN_HAS_I8MM
    if (arm.i8mm) usable.insert(arm.fast_i8mm ? usable.begin() : usable.end(), tables::i8mm::all());
#endif
  }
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
