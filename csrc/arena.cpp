#include "arena.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <new>

#include "numa.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

namespace forerun {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kLargestBlock = 256 << 20;
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kGuard = 4096;  // poisoned, after each request
#else
constexpr size_t kGuard = 0;
#endif

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

#ifdef _WIN32

size_t page_bytes() { return 4096; }

// Committed pages take no memory until they are touched. Large ones would, and need a privilege.
void* map_pages(size_t bytes, int node) {
  constexpr DWORD kHow = MEM_RESERVE | MEM_COMMIT;
  void* const placed =
      node < 0 ? nullptr
               : VirtualAllocExNuma(GetCurrentProcess(), nullptr, bytes, kHow, PAGE_READWRITE, node);
  return placed ? placed : VirtualAlloc(nullptr, bytes, kHow, PAGE_READWRITE);
}

void unmap_pages(void* start, size_t) { VirtualFree(start, 0, MEM_RELEASE); }

void drop_pages(void* start, size_t bytes) {
  VirtualAlloc(start, bytes, MEM_RESET, PAGE_READWRITE);
  VirtualUnlock(start, bytes);  // on pages that are not locked, this takes them out of the working set
}

#else

size_t page_bytes() { return size_t(sysconf(_SC_PAGESIZE)); }

void* map_pages(size_t bytes, int node) {
  void* const start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  if (node >= 0) bind_to_node(start, bytes, node);
  return start;
}

void unmap_pages(void* start, size_t bytes) { munmap(start, bytes); }

void drop_pages(void* start, size_t bytes) { madvise(start, bytes, MADV_DONTNEED); }

#endif

}  // namespace

Arena::~Arena() {
  for (const Block& block : blocks_) {
    ASAN_UNPOISON_MEMORY_REGION(block.start, block.bytes);
    unmap_pages(block.start, block.bytes);
  }
}

void* Arena::take_bytes(size_t bytes) {
  const size_t padded = round_up(bytes, 64) + kGuard;
  if (padded > left_ || !next_) {
    const size_t usual = blocks_.empty() ? kHugePage : std::min(2 * blocks_.back().bytes, kLargestBlock);
    const size_t size = round_up(std::max(padded, usual), kHugePage), mapped = size + kHugePage;
    blocks_.reserve(blocks_.size() + 1);
    void* const start = map_pages(mapped, node_);
    if (!start) throw std::bad_alloc();
    blocks_.push_back({start, mapped});
    ASAN_POISON_MEMORY_REGION(start, mapped);
    next_ = reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<uintptr_t>(start), kHugePage));
    left_ = size;
#ifdef MADV_HUGEPAGE
    madvise(next_, size, MADV_HUGEPAGE);
#endif
  }
  void* const taken = next_;
  ASAN_UNPOISON_MEMORY_REGION(taken, bytes);
  next_ += padded;
  left_ -= padded;
  return taken;
}

void discard(uint8_t* data, size_t bytes) {
  const uintptr_t page = page_bytes();
  const uintptr_t first = (uintptr_t(data) + page - 1) / page * page,
                  end = (uintptr_t(data) + bytes) / page * page;
  if (first < end) drop_pages(reinterpret_cast<void*>(first), end - first);
}

}  // namespace forerun
