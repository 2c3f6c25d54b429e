#include "weights.h"

#include "coded.h"
#include "require.h"

namespace forerun {

Weights::Weights(const Kernels& kernels, std::vector<NodeThreads> nodes)
    : kernels(kernels), nodes_(std::move(nodes)) {
  for (const NodeThreads& it : nodes_) arenas_.emplace_back(it.node);
}

void Weights::set_codebook(Form form, std::span<const uint8_t> codes) {
  const Coding& coding = kForms[int(form)].coding;
  require(has_codebook(coding) && !codebooks_[int(form)], "that form takes no codebook, or has it already");
  const size_t width = coding.codebook.width, count = size_t{1} << coding.codebook.index_bits;
  require(codes.size() == count * width, "a codebook has an entry for each index");
  uint16_t* const entries = reinterpret_cast<uint16_t*>(take(0, count * sizeof(uint16_t)));
  const EntryLayout layout(coding.codebook);
  for (size_t i = 0; i < codes.size(); ++i)
    entries[i / width] |= (codes[i] & layout.mask) << layout.shift(i % width);
  codebooks_[int(form)] = entries;
}

const uint16_t* Weights::codebook(Form form) const {
  require(codebooks_[int(form)] || !has_codebook(kForms[int(form)].coding), "that form needs its codebook");
  return codebooks_[int(form)];
}

uint8_t* Weights::take(size_t node, size_t bytes) {
  uint8_t* const taken = arenas_[node].take<uint8_t>(bytes);
  size_ += bytes;
  return taken;
}

int Weights::add(Form form, int rows, int columns) {
  require(rows > 0 && rows <= kMaxWidth && columns > 0 && columns <= kMaxWidth &&
              columns % kForms[int(form)].block == 0,
          "a matrix needs rows, and columns in whole groups");
  const auto cut = [&](int64_t thread) {
    const int64_t all = nodes_.back().end, panels = (divide_up(rows, kMaxPanel) * thread + all / 2) / all;
    return std::min(int(panels) * kMaxPanel, rows);
  };
  ShardedMatrix added = {form, rows, columns, {}};
  for (size_t node = 0; node < nodes_.size(); ++node) {
    const int first = cut(nodes_[node].first);
    Shard shard = {{form, cut(nodes_[node].end) - first, columns, nullptr, codebook(form)}, first};
    if (shard.rows) shard.data = take(node, kernels.matrix_bytes(shard));
    added.shards.push_back(shard);
  }
  matrices_.push_back(std::move(added));
  return int(matrices_.size()) - 1;
}

void Weights::pack(int index, int first_row, Form stored, std::span<const uint8_t> source) {
  const ShardedMatrix& target = matrix(index);
  const FormFacts& facts = kForms[int(stored)];
  require(can_pack(stored, target.form) && target.columns % facts.block == 0,
          "that form cannot be packed as this one");
  const size_t row_bytes = size_t(target.columns / facts.block) * facts.block_bytes;
  const size_t rows = source.size() / row_bytes;
  require(source.size() % row_bytes == 0, "weights must come in whole rows");
  require(first_row >= 0 && first_row + rows <= size_t(target.rows), "rows to pack are out of range");
  for (const Shard& shard : target.shards) {
    const int first = std::max(first_row, shard.first_row);
    const int count = std::min(first_row + int(rows), shard.first_row + shard.rows) - first;
    if (count < 1) continue;
    kernels.pack(shard, first - shard.first_row, count, as_stored(stored), codebook(stored),
                 &source[(first - first_row) * row_bytes]);
  }
}

const ShardedMatrix& Weights::matrix(int index) const {
  require(index >= 0 && size_t(index) < matrices_.size(), "no such matrix");
  return matrices_[index];
}

}  // namespace forerun
