// The memory of the paged cache. Python decides who uses which page.
#pragma once

#include <span>
#include <vector>

#include "arena.h"
#include "kernels.h"
#include "pool.h"

namespace forerun {

// A page is [layer][KV head] tiles; a tile is K as [dimension][position], then V as [position][dimension].
class Cache {
 public:
  Cache(int layers, int kv_heads, int head_size);

  void add_pages(int count);
  // Pair by pair, in order. A slot's address is page * kPage + offset.
  void copy_slots(std::span<const int64_t> sources, std::span<const int64_t> targets, Pool& pool);

  Half* page(int64_t index) const;
  size_t tile_offset(int layer, int head) const {
    return (size_t(layer) * kv_heads + head) * 2 * kPage * head_size;
  }

  const int layers, kv_heads, head_size;

 private:
  Arena arena_;
  std::vector<Half*> pages_;
};

}  // namespace forerun
