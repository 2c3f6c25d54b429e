// Packed matrices, which several programs may read.
#pragma once

#include <algorithm>
#include <deque>
#include <span>
#include <vector>

#include "arena.h"
#include "kernels.h"
#include "pool.h"

namespace forerun {

inline constexpr int kMaxWidth = 1 << 24;

// The rows of a matrix that lie in one NUMA node's memory, packed as a matrix of their own. It may have none.
struct Shard : Matrix {
  int first_row;

  // From those of the whole matrix.
  Product product(Finish finish, Rows out, Rows other, const float* bias = nullptr) const {
    out.data += first_row, other.data += first_row;
    return {*this, finish, out, other, bias ? bias + first_row : nullptr};
  }
};

struct ShardedMatrix {
  Form form;
  int rows, columns;
  std::vector<Shard> shards;  // by node

  const Shard& shard_of(int row) const {
    return *std::ranges::find_if(shards, [&](const Shard& it) { return row < it.first_row + it.rows; });
  }
};

// Taking a task stalls the reads in flight, so panels of few products are taken several at a time.
inline int panels_at_once(int64_t products) { return int(std::max<int64_t>((1 << 18) / products, 1)); }

class Weights {
 public:
  // Each node holds a part of every matrix, in proportion to its threads.
  explicit Weights(const Kernels& kernels, std::vector<NodeThreads> nodes = {{-1, 0, 1}});
  Weights(const Weights&) = delete;

  // [entry][code]. It comes once, before any matrix is added in the form or packed from it.
  void set_codebook(Form form, std::span<const uint8_t> codes);
  int add(Form form, int rows, int columns);
  // Several threads may pack at once, if their rows differ and nothing else is called.
  void pack(int matrix, int first_row, Form stored, std::span<const uint8_t> source);
  const ShardedMatrix& matrix(int index) const;  // it stays where it is as more are added
  size_t size() const { return size_; }          // in bytes, of the matrices and codebooks

  const Kernels& kernels;

 private:
  const uint16_t* codebook(Form form) const;
  uint8_t* take(size_t node, size_t bytes);

  const std::vector<NodeThreads> nodes_;
  std::deque<Arena> arenas_;  // by node
  size_t size_ = 0;
  const uint16_t* codebooks_[std::size(kForms)] = {};
  std::deque<ShardedMatrix> matrices_;
};

}  // namespace forerun
