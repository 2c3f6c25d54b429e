#include "numa.h"

#include <cstdint>

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(_WIN32)
#include <windows.h>
#elif defined(__APPLE__)
#include <pthread/qos.h>
#endif

namespace forerun {

#if defined(__linux__)
namespace {

// The kernel's set of CPUs or nodes, at the most that it can be built for. cpu_set_t ends at 1024.
struct KernelMask {
  static constexpr int kBits = 8192, kWord = 8 * sizeof(long);

  void add(int bit) {
    if (bit >= 0 && bit < kBits) words[bit / kWord] |= 1ul << bit % kWord;
  }

  unsigned long words[kBits / kWord] = {};
};

constexpr long kDefaultPolicy = 0, kPreferredNode = 1;  // MPOL_DEFAULT and MPOL_PREFERRED
constexpr int kMostNodes = 1024;

}  // namespace

bool pin_this_thread(std::span<const int> cpus) {
  KernelMask mask;
  for (const int cpu : cpus) mask.add(cpu);
  return syscall(SYS_sched_setaffinity, 0, sizeof mask, &mask) == 0;
}

std::vector<int> this_threads_cpus() {
  KernelMask mask;
  const long bytes = syscall(SYS_sched_getaffinity, 0, sizeof mask, &mask);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < 8 * bytes; ++cpu)
    if (mask.words[cpu / KernelMask::kWord] >> cpu % KernelMask::kWord & 1) cpus.push_back(cpu);
  return cpus;
}

void prefer_fast_cores() {}

void bind_to_node(void* data, size_t bytes, int node) {
  const uintptr_t page = uintptr_t(sysconf(_SC_PAGESIZE));
  const uintptr_t first = (uintptr_t(data) + page - 1) / page * page,
                  end = (uintptr_t(data) + bytes) / page * page;
  if (first >= end || node < 0 || node >= kMostNodes) return;
  int policy = kDefaultPolicy;
  syscall(SYS_get_mempolicy, &policy, nullptr, 0L, nullptr, 0L);
  if (policy != kDefaultPolicy) return;  // the user chose one, as with numactl
  KernelMask nodes;
  nodes.add(node);
  syscall(SYS_mbind, first, end - first, kPreferredNode, &nodes, kMostNodes + 1L, 0L);
}

#elif defined(_WIN32)
namespace {

constexpr int kGroup = 64;

}  // namespace

bool pin_this_thread(std::span<const int> cpus) {
  if (cpus.empty() || cpus[0] < 0) return false;
  GROUP_AFFINITY affinity = {};
  affinity.Group = WORD(cpus[0] / kGroup);
  for (const int cpu : cpus)
    if (cpu >= 0 && cpu / kGroup == affinity.Group) affinity.Mask |= KAFFINITY{1} << cpu % kGroup;
  return SetThreadGroupAffinity(GetCurrentThread(), &affinity, nullptr);
}

std::vector<int> this_threads_cpus() {
  GROUP_AFFINITY affinity = {};
  std::vector<int> cpus;
  if (!GetThreadGroupAffinity(GetCurrentThread(), &affinity)) return cpus;
  for (int index = 0; index < kGroup; ++index)
    if (affinity.Mask >> index & 1) cpus.push_back(affinity.Group * kGroup + index);
  return cpus;
}

// Windows throttles a program whose window is not in front, unless the thread opts out.
void prefer_fast_cores() {
  // THREAD_POWER_THROTTLING_STATE and ThreadPowerThrottling, which MinGW's headers may lack.
  struct {
    ULONG version = 1, controlled = 1, throttled = 0;
  } state;
  SetThreadInformation(GetCurrentThread(), THREAD_INFORMATION_CLASS(3), &state, sizeof state);
}

void bind_to_node(void*, size_t, int) {}

#else

bool pin_this_thread(std::span<const int>) { return false; }

std::vector<int> this_threads_cpus() { return {}; }

void prefer_fast_cores() {
#ifdef __APPLE__
  pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0);
#endif
}

void bind_to_node(void*, size_t, int) {}

#endif

}  // namespace forerun
