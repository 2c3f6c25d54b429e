#include "program.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "exact.h"
#include "require.h"

namespace forerun {
namespace {

constexpr int kMaxWidth = 1 << 24;
constexpr int64_t kTaskProducts = 1 << 18;

int divide_up(int count, int size) { return (count + size - 1) / size; }

void check_norm(const Program::Norm& norm, int width) {
  require(norm.gain.size() == size_t(width) && width % 16 == 0,
          "a norm's gain must match a width in sixteens");
}

std::shared_ptr<Pool> checked(std::shared_ptr<Pool> pool, int most_rows) {
  require(pool && most_rows > 0 && most_rows <= 8192, "a program has a pool, and 1 to 8192 rows");
  return pool;
}

}  // namespace

Program::Program(const Kernels& kernels, std::shared_ptr<Pool> pool, int most_rows, int layers, int kv_heads,
                 std::vector<double> frequencies, Form keys, Form values)
    : kernels_(kernels),
      pool_(checked(std::move(pool), most_rows)),
      most_rows_(most_rows),
      frequencies_(std::move(frequencies)),
      cache_(kernels, layers, kv_heads,
             {2 * int(std::min<size_t>(frequencies_.size(), kMaxHeadSize)), {keys, values}}),
      attention_(kernels, *pool_, cache_, step_) {
  for (const double frequency : frequencies_)
    require(std::abs(frequency) <= 1024, "a frequency is out of range");
  turns_ = activations_.take<float>(size_t(most_rows) * cache_.shape.size);
}

int Program::add_buffer(int width, bool selected) {
  require(width > 0 && width <= kMaxWidth, "a buffer's width is out of range");
  // The extra cache line keeps a column of a wide buffer out of a single cache set.
  const size_t stride = divide_up(width, kMaxPanel) * kMaxPanel + 16;
  buffers_.push_back({{activations_.take<float>(most_rows_ * stride), stride}, width, selected});
  return int(buffers_.size()) - 1;
}

int Program::add_matrix(Form form, int rows, int columns) {
  require(rows > 0 && rows <= kMaxWidth && columns > 0 && columns <= kMaxWidth && columns % kGroup == 0,
          "a matrix needs rows, and columns in whole groups");
  Matrix added = {form, rows, columns, nullptr};
  added.data = weights_.take<uint8_t>(kernels_.matrix_bytes(added));
  matrices_.push_back(added);
  return int(matrices_.size()) - 1;
}

Program::Buffer Program::buffer(int index) const {
  require(index >= 0 && size_t(index) < buffers_.size(), "no such buffer");
  return buffers_[index];
}

Matrix Program::matrix(int index) const {
  require(index >= 0 && size_t(index) < matrices_.size(), "no such matrix");
  return matrices_[index];
}

void Program::pack(int index, int first_row, Form stored, std::span<const uint8_t> source) {
  const Matrix target = matrix(index);
  const size_t row_bytes = size_t(target.columns / kGroup) * kStoredBytes[int(stored)];
  const size_t rows = source.size() / row_bytes;
  require(source.size() % row_bytes == 0, "weights must come in whole rows");
  require(first_row >= 0 && first_row + rows <= size_t(target.rows), "rows to pack are out of range");
  kernels_.pack(target, first_row, int(rows), stored, source.data());
}

void Program::embed(int out_index, int table_index) {
  const Buffer out = buffer(out_index);
  const Matrix table = matrix(table_index);
  require(out.width == table.columns && !out.selected, "an embedding must match its buffer");
  vocabulary_ = std::min(vocabulary_, table.rows);
  instructions_.push_back([this, out, table] {
    pool_->run(rows_of(out),
               [&](int row, int) { kernels_.unpack_row(table, step_.rows[row].token, out.row(row)); });
  });
}

void Program::norm(int out_index, int x_index, Norm norm) {
  const Buffer out = buffer(out_index), x = buffer(x_index);
  require(out.width == x.width && out.selected == x.selected, "a norm keeps its shape");
  check_norm(norm, x.width);
  instructions_.push_back([this, out, x, norm] {
    pool_->run(rows_of(x), [&](int row, int) {
      kernels_.norm(x.row(row), norm.gain.data(), norm.eps, x.width, out.row(row));
    });
  });
}

void Program::matmul(int x_index, std::optional<Norm> norm, const std::vector<Part>& parts) {
  struct Chain {
    std::vector<Product> products;
    int first_panel;  // counted over all chains
  };
  const Buffer x = buffer(x_index);
  require(!parts.empty(), "a matmul needs a matrix");
  if (norm) check_norm(*norm, x.width);
  const Form form = matrix(parts[0].matrix).form;
  std::vector<Chain> chains;
  int panels = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Part& part = parts[i];
    const Matrix weights = matrix(part.matrix);
    const Buffer out = buffer(part.out), other = part.finish == Finish::store ? out : buffer(part.other);
    require(weights.form == form && weights.columns == x.width, "a matmul's matrices must match its input");
    require(out.width == weights.rows && other.width == out.width && out.selected == x.selected &&
                other.selected == x.selected,
            "a matmul's output must match its matrix");
    if (i == 0 || part.finish == Finish::store || part.other != parts[i - 1].out) {
      chains.push_back({{}, panels});
      panels += panels_of(weights);
    }
    chains.back().products.push_back({weights, part.finish, out, other});
  }
  if (x.width > staged_width_) {
    staged_ = activations_.take<uint8_t>(size_t(most_rows_) * (x.width / kGroup) * kStagedBytes);
    normed_ = activations_.take<float>(size_t(pool_->threads()) * x.width);
    staged_width_ = x.width;
  }

  instructions_.push_back([this, x, norm, form, chains, panels] {
    const int rows = rows_of(x);
    if (!rows) return;
    pool_->run(rows, [&](int row, int thread) {
      float* const input = norm ? normed_ + size_t(thread) * staged_width_ : x.row(row);
      if (norm) kernels_.norm(x.row(row), norm->gain.data(), norm->eps, x.width, input);
      kernels_.stage(form, input, x.width, row, rows, staged_);
    });
    // Taking a task stalls the reads in flight, so small panels go several at a time.
    const int64_t wanted = kTaskProducts / (int64_t{rows} * x.width * kernels_.panel);
    const int size = std::max(int(std::min<int64_t>(wanted, panels / (4 * pool_->threads()))), 1);
    pool_->run(divide_up(panels, size), [&](int task, int) {
      for (int panel = task * size; panel < std::min((task + 1) * size, panels); ++panel) {
        const Chain* chain = &chains.back();
        while (chain->first_panel > panel) --chain;
        for (const Product& product : chain->products)
          kernels_.matmul(product, panel - chain->first_panel, staged_, rows);
      }
    });
  });
}

int Program::group_of(const Buffer& out, const Buffer& q, int layer) const {
  const int kv_width = cache_.kv_heads * cache_.shape.size;
  require(layer >= 0 && layer < cache_.layers, "no such layer");
  require(out.width == q.width && q.width % kv_width == 0, "query heads must divide among the KV heads");
  require(out.data != q.data && !out.selected && !q.selected,
          "attention needs every row, and an output of its own");
  return q.width / kv_width;
}

void Program::rope_cache(int out_index, int q_index, int k_index, int v_index, int layer) {
  const Buffer out = buffer(out_index), q = buffer(q_index), k = buffer(k_index), v = buffer(v_index);
  const int group = group_of(out, q, layer), size = cache_.shape.size;
  require(k.width == cache_.kv_heads * size && v.width == k.width && !k.selected && !v.selected,
          "keys and values must match the cache");
  require(out.data != k.data && out.data != v.data, "turned queries need a buffer of their own");
  instructions_.push_back([=, this] { attention_.rope_cache(out, q, k, v, turns_, group, layer); });
}

void Program::attention(int out_index, int q_index, int layer, float scale, std::optional<int> window) {
  const Buffer out = buffer(out_index), q = buffer(q_index);
  require(window.value_or(1) > 0, "a window holds a position or more");
  Scan* const scan = &attention_.scan_for({group_of(out, q, layer), window.value_or(INT32_MAX)});
  instructions_.push_back([=, this] { attention_.attend(out, q, *scan, layer, scale); });
}

void Program::select(int out_index, int x_index) {
  const Buffer out = buffer(out_index), x = buffer(x_index);
  require(out.width == x.width && out.selected && !x.selected, "select goes from all rows to the selected");
  instructions_.push_back([this, out, x] {
    for (int row = 0; row < rows_of(out); ++row)
      std::memcpy(out.row(row), x.row(step_.selected[row]), x.width * sizeof(float));
  });
}

void Program::softmax(int logits_index, int k) {
  const Buffer logits = buffer(logits_index);
  require(logits.selected && k > 0 && k <= logits.width && !results_.k,
          "softmax comes once, on selected rows");
  const size_t entries = size_t(most_rows_) * k;
  for (int thread = 0; thread < pool_->threads(); ++thread) rankers_.emplace_back(kernels_, logits.width);
  results_ = {logits.width,
              k,
              logits,
              activations_.take<int32_t>(entries),
              activations_.take<float>(entries),
              activations_.take<double>(most_rows_)};
  instructions_.push_back([this, logits, k] {
    pool_->run(rows_of(logits), [&](size_t row, int thread) {
      Ranker& ranker = rankers_[thread];
      ranker.scan({logits.row(row), size_t(logits.width)});
      ranker.top(k, results_.top_ids + row * k, results_.top_values + row * k);
      results_.log_sums[row] = ranker.log_sum_exp(1);
    });
  });
}

void Program::schedule(Schedule schedule) {
  const auto claim = pool_->claim();
  attention_.schedule = schedule;
}

void Program::add_pages(int count, std::span<const int> order) {
  const auto claim = pool_->claim();
  cache_.add_pages(count, order);
}

void Program::copy_slots(std::span<const int64_t> sources, std::span<const int64_t> targets) {
  const auto claim = pool_->claim();
  cache_.copy_slots(sources, targets, *pool_);
}

void Program::run(std::span<const Segment> batch) {
  const auto claim = pool_->claim();
  step_.prepare(batch, cache_, most_rows_, vocabulary_);
  attention_.begin_step();
  const size_t half = frequencies_.size();
  for (size_t row = 0; row < step_.rows.size(); ++row) {
    for (size_t i = 0; i < half; ++i) {
      const exact::Turn turn = exact::turn(step_.rows[row].position * frequencies_[i]);
      turns_[2 * half * row + i] = float(turn.cos);
      turns_[2 * half * row + half + i] = float(turn.sin);
    }
  }
  for (const auto& instruction : instructions_) instruction();
}

}  // namespace forerun
