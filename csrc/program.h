// A compiled plan: instructions over numbered buffers and matrices, replayed in one call for each batch.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "attention.h"
#include "ranking.h"

namespace forerun {

class Program {
 public:
  struct Norm {
    std::vector<float> gain;
    float eps;
  };

  // One matrix of a matmul. `other` is the buffer that `finish` reads, if it reads one.
  struct Part {
    int out;
    int matrix;
    Finish finish;
    int other;
  };

  // Rows are those that wanted logits, in the batch's order.
  struct Results {
    int vocabulary = 0, k = 0;
    Rows whole = {};
    int32_t* top_ids = nullptr;
    float* top_values = nullptr;
    double* log_sums = nullptr;
  };

  Program(const Kernels& kernels, std::shared_ptr<Pool> pool, int most_rows, int layers, int kv_heads,
          std::vector<double> frequencies, Form keys, Form values);

  // A selected buffer holds only the rows that want logits.
  int add_buffer(int width, bool selected);
  int add_matrix(Form form, int rows, int columns);
  // Several threads may pack at once, if their rows differ and nothing else is called.
  void pack(int matrix, int first_row, Form stored, std::span<const uint8_t> source);

  // Each of these checks its shapes and appends an instruction.
  void embed(int out, int table);
  void norm(int out, int x, Norm norm);
  // The parts share one form and read the same x, normed first if asked. A part that reads what the part
  // before it wrote follows it panel by panel, in the same task.
  void matmul(int x, std::optional<Norm> norm, const std::vector<Part>& parts);
  void rope_cache(int out, int q, int k, int v, int layer);
  // `q` is what rope_cache wrote. A row sees the last `window` positions of its path, or all.
  void attention(int out, int q, int layer, float scale, std::optional<int> window);
  void select(int out, int x);
  void softmax(int logits, int k);

  void schedule(Schedule schedule);
  void add_pages(int count, std::span<const int> order);
  void copy_slots(std::span<const int64_t> sources, std::span<const int64_t> targets);
  void run(std::span<const Segment> batch);

  int most_rows() const { return most_rows_; }
  const AttentionCounts& counts() const { return attention_.counts; }
  const Results& results() const { return results_; }

 private:
  struct Buffer : Rows {
    int width;
    bool selected;
    float* row(size_t index) const { return data + index * stride; }
  };

  Buffer buffer(int index) const;
  Matrix matrix(int index) const;
  int rows_of(const Buffer& buffer) const {
    return int(buffer.selected ? step_.selected.size() : step_.rows.size());
  }
  int panels_of(const Matrix& matrix) const { return (matrix.rows + kernels_.panel - 1) / kernels_.panel; }
  // Checks a pair of buffers that hold query heads, and returns how many share a KV head.
  int group_of(const Buffer& out, const Buffer& q, int layer) const;

  const Kernels& kernels_;
  const std::shared_ptr<Pool> pool_;
  const int most_rows_;
  const std::vector<double> frequencies_;
  Cache cache_;
  Arena weights_, activations_;
  std::vector<Buffer> buffers_;
  std::vector<Matrix> matrices_;
  std::vector<std::function<void()>> instructions_;
  int vocabulary_ = INT32_MAX;  // of the shortest embedding

  Step step_;
  AttentionOps attention_;
  float* turns_;                 // [row][cosines, sines]
  int staged_width_ = 0;         // the widest input of any matmul
  uint8_t* staged_ = nullptr;    // a matmul's input, as its form reads it
  float* normed_ = nullptr;      // [thread][staged_width_]
  std::vector<Ranker> rankers_;  // [thread]
  Results results_;
};

}  // namespace forerun
