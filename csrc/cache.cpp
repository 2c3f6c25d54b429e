#include "cache.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "require.h"

namespace forerun {
namespace {

constexpr int kLogicalAxes[] = {0, 1, 2, 3};
constexpr size_t kLine = 64;

// What one position of one head has in an array.
struct Cell {
  size_t elements, element_bytes;
};

Cell scales_of(Form form, size_t size) { return {form == Form::f16 ? 0 : size / kGroup, sizeof(Half)}; }

Cell numbers_of(Form form, size_t size) {
  return {form == Form::q4 ? size / 2 : size, form == Form::f16 ? sizeof(Half) : 1};
}

}  // namespace

Cache::Cache(const Kernels& kernels, int layers, int kv_heads, HeadShape shape, int window)
    : kernels(kernels), layers(layers), kv_heads(kv_heads), shape(shape), window(window) {
  require(window > 0, "a window holds a position or more");
  require(layers > 0 && layers <= 4096 && kv_heads > 0 && kv_heads <= 4096,
          "layers and KV heads number 1 to 4096");
  require(shape.size > 0 && shape.size <= kMaxHeadSize && shape.size % 16 == 0,
          "the head size must be a multiple of 16, up to 576");
  for (const Form form : shape.forms) {
    require(form == Form::f16 || ((form == Form::q8 || form == Form::q4) && shape.size % kGroup == 0),
            "a cache is f16, or q8 or q4 with heads of whole groups");
    require(form == Form::f16 || !shape.latent, "a latent cache is f16");
  }
}

size_t Cache::slot_bytes() const {
  size_t bytes = 0;
  for (const Form form : std::span(shape.forms, shape.latent ? 1 : 2)) {
    for (const Cell cell : {scales_of(form, shape.size), numbers_of(form, shape.size)})
      bytes += cell.elements * cell.element_bytes;
  }
  return bytes;
}

Geometry Cache::geometry_of(int count, std::span<const int> order, int& heads_in_line) const {
  Geometry geometry = {};
  geometry.tiled = order.empty();
  size_t bytes = 0;  // of a head if tiled, and else of a layer
  const auto place = [&](Grid& grid, Cell cell) {
    grid.start = bytes;
    if (geometry.tiled) return void(bytes += kPage * cell.elements * cell.element_bytes);
    const size_t extents[] = {size_t(count), kPage, size_t(kv_heads), cell.elements};
    size_t* const strides[] = {&grid.page, &grid.position, &grid.head, &grid.element};
    size_t stride = cell.element_bytes;
    for (int i = 3; i >= 0; --i) *strides[order[i]] = stride, stride *= extents[order[i]];
    bytes += stride;
    if (stride) heads_in_line = std::max(heads_in_line, int(kLine / std::gcd(grid.head, kLine)));
  };
  for (const Side side : {kKeys, kValues}) {
    if (side == kValues && shape.latent) break;
    place(geometry.scales[side], scales_of(shape.forms[side], shape.size));
    place(geometry.numbers[side], numbers_of(shape.forms[side], shape.size));
  }
  geometry.layer = geometry.tiled ? bytes * kv_heads : bytes;
  for (Grid* grids : {geometry.scales, geometry.numbers}) {
    for (int side = 0; side < 2 && geometry.tiled; ++side)
      grids[side].head = bytes, grids[side].page = layers * geometry.layer;
  }
  return geometry;
}

void Cache::add_pages(int count, std::span<const int> order) {
  require(count > 0 && count <= 65536, "a slab has 1 to 65536 pages");
  require(order.empty() || std::ranges::is_permutation(order, kLogicalAxes),
          "a layout orders the axes 0 to 3");
  int heads_in_line = heads_in_line_;
  const Geometry geometry = geometry_of(count, order, heads_in_line);
  uint8_t* const slab = arena_.take<uint8_t>(layers * geometry.layer * (geometry.tiled ? count : 1));
  slabs_.push_back(geometry);
  for (int i = 0; i < count; ++i) pages_.push_back({slab, &slabs_.back(), i});
  heads_in_line_ = heads_in_line;
}

void Cache::discard_page(int64_t index) {
  const auto [slab, geometry, place] = page(index);
  if (geometry->tiled) return discard(slab + place * layers * geometry->layer, layers * geometry->layer);
  for (const Grid* grids : {geometry->scales, geometry->numbers}) {
    for (const Grid& grid : std::span(grids, 2)) {
      if (grid.page <= std::max({grid.position, grid.head, grid.element})) continue;  // pages are interleaved
      for (int layer = 0; layer < layers; ++layer)
        discard(slab + layer * geometry->layer + grid.start + place * grid.page, grid.page);
    }
  }
}

Page Cache::page(int64_t index) const {
  require(index >= 0 && index < int64_t(pages_.size()), "a page is out of range");
  return pages_[index];
}

void Cache::copy_slots(const Cache& from, std::span<const int64_t> sources, std::span<const int64_t> targets,
                       Pool& pool) {
  require(sources.size() == targets.size(), "sources and targets must pair up");
  require(&from.kernels == &kernels && from.layers == layers && from.kv_heads == kv_heads &&
              from.shape.size == shape.size && from.shape.latent == shape.latent &&
              std::ranges::equal(from.shape.forms, shape.forms),
          "slots move only between caches of one shape");
  for (const int64_t slot : sources) from.page(slot < 0 ? -1 : slot / kPage);
  for (const int64_t slot : targets) page(slot < 0 ? -1 : slot / kPage);
  pool.run(layers * kv_heads, [&](int tile, int) {
    const int layer = tile / kv_heads, head = tile % kv_heads;
    for (size_t i = 0; i < sources.size(); ++i) {
      kernels.copy_slot(shape, {from.pages_[sources[i] / kPage], layer, head}, int(sources[i] % kPage),
                        {pages_[targets[i] / kPage], layer, head}, int(targets[i] % kPage));
    }
  });
}

// Of a page outside the cache.
Geometry Cache::loose_geometry(int count, size_t bytes) const {
  int heads_in_line = 1;
  const Geometry geometry = geometry_of(1, {}, heads_in_line);
  require(count > 0 && count <= kPage, "a page has 1 to 64 positions");
  require(bytes == layers * geometry.layer, "the bytes must be those of one page");
  return geometry;
}

void Cache::copy_page(Page from, Page to, int count, Pool& pool) const {
  const bool whole = count == kPage && from.geometry->tiled && to.geometry->tiled;
  pool.run(layers, [&](int layer, int) {
    if (whole) {
      const size_t bytes = from.geometry->layer;
      const auto at = [&](Page page) { return page.slab + (size_t(page.index) * layers + layer) * bytes; };
      return void(std::memcpy(at(to), at(from), bytes));
    }
    for (int head = 0; head < kv_heads; ++head) {
      for (int i = 0; i < count; ++i) kernels.copy_slot(shape, {from, layer, head}, i, {to, layer, head}, i);
    }
  });
}

void Cache::read_page(int64_t index, int count, std::span<uint8_t> bytes, Pool& pool) const {
  const Geometry geometry = loose_geometry(count, bytes.size());
  if (count < kPage) std::ranges::fill(bytes, 0);
  copy_page(page(index), {bytes.data(), &geometry, 0}, count, pool);
}

void Cache::write_page(int64_t index, int count, std::span<const uint8_t> bytes, Pool& pool) {
  const Geometry geometry = loose_geometry(count, bytes.size());
  copy_page({const_cast<uint8_t*>(bytes.data()), &geometry, 0}, page(index), count, pool);
}

}  // namespace forerun
