// The memory of one paged group of the cache. Python decides who uses which page, and in which layout.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "arena.h"
#include "kernels.h"
#include "pool.h"

namespace forerun {

// A tiled slab is [page][layer][KV head][K, V]. Any other is [layer][K, V][scales, numbers], and each of
// those is an array over page, position, KV head and dimension, in the slab's order.
class Cache {
 public:
  Cache(const Kernels& kernels, int layers, int kv_heads, HeadShape shape, int window = INT32_MAX);

  // One slab. Stored axis i is logical axis order[i]; with no order it is tiled.
  void add_pages(int count, std::span<const int> order);
  // Gives the system the memory that only this page has. Its contents are lost.
  void discard_page(int64_t index);
  // Pair by pair, in order. A slot's address is page * kPage + offset.
  void copy_slots(const Cache& from, std::span<const int64_t> sources, std::span<const int64_t> targets,
                  Pool& pool);
  // A page's first `count` positions, to or from `bytes`: one tiled page, whatever the slab's layout.
  // Reading zeroes the other positions, which may hold what is left of another text.
  void read_page(int64_t index, int count, std::span<uint8_t> bytes, Pool& pool) const;
  void write_page(int64_t index, int count, std::span<const uint8_t> bytes, Pool& pool);

  Page page(int64_t index) const;
  size_t slot_bytes() const;  // of one head in one layer
  // The fewest neighbouring KV heads that share no cache line with the next ones, in any slab.
  int heads_in_line() const { return heads_in_line_; }

  const Kernels& kernels;
  const int layers, kv_heads;
  const HeadShape shape;
  const int window;  // the most positions that a row sees; a page table may lack the pages behind them

 private:
  Geometry geometry_of(int count, std::span<const int> order, int& heads_in_line) const;
  Geometry loose_geometry(int count, size_t bytes) const;
  void copy_page(Page from, Page to, int count, Pool& pool) const;

  Arena arena_;
  std::deque<Geometry> slabs_;
  std::vector<Page> pages_;
  int heads_in_line_ = 1;
};

}  // namespace forerun
