#include "cache.h"

#include <cstring>

#include "require.h"

namespace forerun {

Cache::Cache(int layers, int kv_heads, int head_size)
    : layers(layers), kv_heads(kv_heads), head_size(head_size) {
  require(layers > 0 && layers <= 4096 && kv_heads > 0 && kv_heads <= 4096,
          "layers and KV heads number 1 to 4096");
  require(head_size > 0 && head_size <= kMaxHeadSize && head_size % 16 == 0,
          "the head size must be a multiple of 16, up to 512");
}

void Cache::add_pages(int count) {
  require(count > 0 && count <= 65536, "a slab has 1 to 65536 pages");
  const size_t size = tile_offset(layers, 0);
  Half* const slab = arena_.take<Half>(count * size);
  for (int i = 0; i < count; ++i) pages_.push_back(slab + i * size);
}

Half* Cache::page(int64_t index) const {
  require(index >= 0 && index < int64_t(pages_.size()), "a page is out of range");
  return pages_[index];
}

void Cache::copy_slots(std::span<const int64_t> sources, std::span<const int64_t> targets, Pool& pool) {
  require(sources.size() == targets.size(), "sources and targets must pair up");
  for (const auto& slots : {sources, targets}) {
    for (const int64_t slot : slots) page(slot < 0 ? -1 : slot / kPage);
  }
  pool.run(layers * kv_heads, [&](int tile, int) {
    const size_t offset = tile_offset(0, tile);
    for (size_t i = 0; i < sources.size(); ++i) {
      const Half* const from = pages_[sources[i] / kPage] + offset;
      Half* const to = pages_[targets[i] / kPage] + offset;
      const int source = int(sources[i] % kPage), target = int(targets[i] % kPage);
      for (int d = 0; d < head_size; ++d) to[d * kPage + target] = from[d * kPage + source];
      std::memmove(to + (kPage + target) * head_size, from + (kPage + source) * head_size,
                   head_size * sizeof(Half));
    }
  });
}

}  // namespace forerun
