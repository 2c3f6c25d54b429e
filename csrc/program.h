// A compiled plan: instructions over numbered buffers and matrices, replayed in one call for each batch.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "attention.h"
#include "experts.h"
#include "matmuls.h"
#include "ranking.h"
#include "recurrence.h"
#include "share.h"
#include "states.h"
#include "weights.h"

namespace forerun {

class Program {
 public:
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

  struct Buffer : Rows {
    int width;
    bool selected;
    float* row(size_t index) const { return data + index * stride; }
  };

  // Some columns of a buffer.
  struct Columns {
    int buffer, first, count;
  };

  // Programs may share weights at any time, and cache groups and states (which may be null) if they take
  // turns.
  Program(std::shared_ptr<Pool> pool, int most_rows, std::shared_ptr<Weights> weights, Groups groups,
          std::shared_ptr<States> states);

  // A selected buffer holds only the rows that want logits.
  int add_buffer(int width, bool selected);
  // A buffer whose every row is these values.
  int add_constant(std::span<const float> values, bool selected);
  int add_rope(std::vector<double> frequencies, double scale, double growth = 0, int period = 1,
               std::vector<int> axes = {});
  // One more group of states, of another shape. The constructor's is the first.
  void add_state_group(std::shared_ptr<States> states);

  // Each of these checks its shapes and appends one instruction, which forerun.plan.ops describes.
  void embed(int out, int table, float scale, std::optional<int> stand_in_token = {});
  void stand_in(int out, int x, int part);
  void input(int out);
  void norm(int out, int x, Norm norm);
  void layer_norm(int out, int x, Norm norm, std::vector<float> bias);
  void elementwise(int out, int x, Finish how, float constant, std::optional<int> times,
                   std::optional<int> plus);
  // The pieces side by side, which serves both Concat and Slice.
  void concat(int out, const std::vector<Columns>& pieces);
  void hadamard(int out, int x, int block, std::vector<float> signs, bool inverse);
  // The parts read the same x, normed first if asked. A part that reads what the part
  // before it wrote follows it panel by panel, in the same task.
  void matmul(int x, std::optional<Norm> norm, const std::vector<Part>& parts, int heads = 1);
  // `written` is k and v, or only k in a latent group, or nothing. `norms` come first, for q and k.
  void rope_cache(int out, int q, const std::vector<int>& written, CacheLayer at, int rope,
                  HeadNorms norms = {});
  // `q` is what rope_cache wrote.
  void attention(int out, int q, CacheLayer at, float scale, Mask mask, std::vector<float> sinks = {});
  void indexer(int out, int q, CacheLayer at, int block);
  // `picks` is what an indexer wrote.
  void sparse_attention(int out, int q, int picks, CacheLayer at, float scale, int block);
  void route(int out, int scores, Router router);
  // The stacks are the matrices of the gates, if any, the ups and the downs. All or none have biases.
  void experts(int out, int x, int routes, const std::vector<std::vector<int>>& stacks,
               std::vector<std::vector<float>> biases, Finish function);
  // The inputs are `mixed`, and then as many of `a` and `b` as the layer's rule reads.
  void recurrent(int out, const std::vector<int>& inputs, Recurrence::Layer layer, int group = 0);
  void select(int out, int x);
  void softmax(int logits, int k);

  // For instructions that are defined elsewhere. Those appended after a guard run only while it holds.
  void append(std::function<void()> run) {
    next_.reset();  // an unfinished step was checked for the other instructions only
    instructions_.push_back({guard_, std::move(run)});
  }
  void guard(std::function<bool()> holds) { guard_ = std::move(holds); }

  void schedule(Schedule schedule);
  void add_pages(int group, int count, std::span<const int> order);
  void discard_pages(int group, std::span<const int> pages);
  void copy_slots(int group, const Cache& from, std::span<const int64_t> sources,
                  std::span<const int64_t> targets);
  void add_states(int count);
  void copy_state(int source, int target);
  void accept(int state, std::span<const int> nodes);
  void run(std::span<const Segment> batch);
  // The same in slices. `begin` copies the batch's arrays. `resume` runs one task, and more until so
  // many seconds have passed, and says whether the step is done.
  void begin(std::vector<Segment> batch);
  bool resume(double seconds);
  // Whether `run` notes when each instruction starts and ends.
  void trace(bool on);

  int most_rows() const { return limits_.rows; }
  int size() const { return int(instructions_.size()); }
  Pool& pool() const { return *pool_; }
  Buffer buffer(int index) const;
  // The buffer, which must have the shape of another.
  Buffer buffer_like(int index, const Buffer& other) const;
  int rows_of(const Buffer& buffer) const {
    return int(buffer.selected ? step_.selected.size() : step_.rows.size());
  }
  const AttentionCounts& counts() const { return attention_.counts; }
  const Results& results() const { return results_; }
  // Seconds on the steady clock; both are zero for an instruction that was skipped.
  const std::vector<std::pair<double, double>>& times() const { return times_; }

 private:
  struct Instruction {
    std::function<bool()> guard;
    std::function<void()> run;
  };

  struct Rope {
    std::vector<double> frequencies;
    double scale, growth;
    int period;
    std::vector<int> axes;  // by frequency
    Turns turns;
  };

  // Appends an instruction that calls `visit` with each of the buffer's rows.
  template <class Visitor>
  void for_rows(Buffer buffer, Visitor visit) {
    append([=, this] { pool_->run(rows_of(buffer), [&](int row, int) { visit(row); }); });
  }
  // The same with pieces of rows, as `share_rows` cuts them.
  template <class Visitor>
  void for_pieces(Buffer buffer, Visitor visit) {
    append([=, this] {
      share_rows(*pool_, rows_of(buffer), buffer.width, 1,
                 [&](int row, int first, int end, int) { visit(row, first, end); });
    });
  }
  // Checks a pair of buffers that hold query heads, and returns how many share a KV head.
  int group_of(const Buffer& out, const Buffer& q, CacheLayer at) const;
  Picks picks_in(int index, int block, CacheLayer at) const;
  const std::vector<std::shared_ptr<States>>& states() const;
  Cache& cache(int group) const;
  void prepare(std::span<const Segment> batch);
  void fill_turns(const Rope& rope, size_t row) const;
  void run_instruction(size_t i);

  const std::shared_ptr<Pool> pool_;
  const std::shared_ptr<Weights> weights_;
  const Groups groups_;
  std::vector<std::shared_ptr<States>> states_;
  const Kernels& kernels_;
  Step::Limits limits_;
  Arena activations_;
  std::vector<Buffer> buffers_;
  std::vector<Rope> ropes_;
  std::vector<Instruction> instructions_;
  std::function<bool()> guard_;

  Step step_;
  Pacer pacer_;
  std::optional<size_t> next_;            // the instruction that an unfinished step runs next
  std::vector<std::vector<float>> held_;  // its inputs and stand-ins
  AttentionOps attention_;
  Matmuls matmuls_;
  Experts experts_;
  std::deque<Recurrence> recurrences_;  // one for each group of states
  std::vector<Ranker> rankers_;         // [thread]
  Results results_;

  bool tracing_ = false;
  std::vector<std::pair<double, double>> times_;
};

}  // namespace forerun
