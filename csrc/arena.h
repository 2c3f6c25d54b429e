// Zeroed memory, taken from the system when first touched and freed all at once. Linux gives it huge pages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace forerun {

class Arena {
 public:
  Arena() = default;
  // Its pages come from this NUMA node if they can, or from any if that is negative.
  explicit Arena(int node) : node_(node) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Starts on a cache line. Neighbouring requests lie end to end, so a prefetch runs on into the next.
  template <class T>
  T* take(size_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

 private:
  struct Block {
    void* start;
    size_t bytes;
  };

  void* take_bytes(size_t bytes);

  int node_ = -1;
  std::vector<Block> blocks_;
  uint8_t* next_ = nullptr;
  size_t left_ = 0;
};

// Frees the system's pages that lie wholly in this part of an arena. They may still be read and written.
void discard(uint8_t* data, size_t bytes);

}  // namespace forerun
