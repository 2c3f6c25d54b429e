#include "program.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "exact.h"
#include "require.h"

namespace forerun {
namespace {

constexpr int64_t kTaskProducts = 1 << 18;

int divide_up(int count, int size) { return (count + size - 1) / size; }

template <class T>
std::shared_ptr<T> present(std::shared_ptr<T> part) {
  require(part != nullptr, "a program has a pool, weights and a cache");
  return part;
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

Program::Program(std::shared_ptr<Pool> pool, int most_rows, std::shared_ptr<Weights> weights,
                 std::shared_ptr<Cache> cache)
    : pool_(present(std::move(pool))),
      weights_(present(std::move(weights))),
      cache_(present(std::move(cache))),
      kernels_(weights_->kernels),
      limits_{most_rows},
      attention_(kernels_, *pool_, *cache_, step_),
      experts_(kernels_, *pool_, most_rows) {
  require(most_rows > 0 && most_rows <= 8192, "a program has 1 to 8192 rows");
  require(&cache_->kernels == &kernels_, "weights and cache must be for one instruction set");
  hits_ = activations_.take<uint8_t>(size_t(cache_->layers) * most_rows);
  if (cache_->states) recurrence_.emplace(kernels_, *pool_, *cache_->states, most_rows);
}

int Program::add_buffer(int width, bool selected) {
  require(width > 0 && width <= kMaxWidth, "a buffer's width is out of range");
  // The extra cache line keeps a column of a wide buffer out of a single cache set.
  const size_t stride = divide_up(width, kMaxPanel) * kMaxPanel + 16;
  buffers_.push_back({{activations_.take<float>(most_rows() * stride), stride}, width, selected});
  return int(buffers_.size()) - 1;
}

int Program::add_constant(std::span<const float> values, bool selected) {
  require(!values.empty() && values.size() <= kMaxWidth, "a buffer's width is out of range");
  float* const row = activations_.take<float>(values.size() + kMaxPanel);
  std::ranges::copy(values, row);
  buffers_.push_back({{row, 0}, int(values.size()), selected});
  return int(buffers_.size()) - 1;
}

int Program::add_rope(std::vector<double> frequencies, double scale) {
  const size_t size = 2 * frequencies.size();
  require(size <= size_t(cache_->shape.size), "a rope is wider than a head");
  for (const double frequency : frequencies)
    require(std::abs(frequency) <= 1024, "a frequency is out of range");
  ropes_.push_back({std::move(frequencies), scale, {activations_.take<float>(most_rows() * size + 1), size}});
  return int(ropes_.size()) - 1;
}

Program::Buffer Program::buffer(int index) const {
  require(index >= 0 && size_t(index) < buffers_.size(), "no such buffer");
  return buffers_[index];
}

Program::Buffer Program::buffer_like(int index, const Buffer& other) const {
  const Buffer found = buffer(index);
  require(found.width == other.width && found.selected == other.selected, "this op keeps its input's shape");
  return found;
}

void Program::matmul(int x_index, std::optional<Norm> norm, const std::vector<Part>& parts) {
  struct Chain {
    std::vector<Product> products;
    int first_panel;  // counted over all chains
  };
  const Buffer x = buffer(x_index);
  require(!parts.empty(), "a matmul needs a matrix");
  if (norm) check_norm(*norm, x.width);
  const Form form = weights_->matrix(parts[0].matrix).form;
  std::vector<Chain> chains;
  int panels = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Part& part = parts[i];
    const Matrix weights = weights_->matrix(part.matrix);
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
    staged_ = activations_.take<uint8_t>(size_t(most_rows()) * (x.width / kGroup) * kStagedBytes);
    normed_ = activations_.take<float>(size_t(pool_->threads()) * x.width);
    staged_width_ = x.width;
  }

  append([this, x, norm, form, chains, panels] {
    const int rows = rows_of(x);
    if (!rows) return;
    pool_->run(rows, [&](int row, int thread) {
      float* const input = norm ? normed_ + size_t(thread) * staged_width_ : x.row(row);
      if (norm) normalize(*norm, x.row(row), x.width, input);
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
  const int kv_width = cache_->kv_heads * cache_->shape.size;
  require(layer >= 0 && layer < cache_->layers, "no such layer");
  require(out.width == q.width && q.width % kv_width == 0, "query heads must divide among the KV heads");
  require(out.data != q.data && !out.selected && !q.selected,
          "attention needs every row, and an output of its own");
  require(out.stride && q.stride, "queries cannot be constants");
  return q.width / kv_width;
}

void Program::rope_cache(int out_index, int q_index, int k_index, int v_index, int layer, int rope) {
  const Buffer out = buffer(out_index), q = buffer(q_index), k = buffer(k_index), v = buffer(v_index);
  const int group = group_of(out, q, layer), size = cache_->shape.size;
  require(k.width == cache_->kv_heads * size && v.width == k.width && !k.selected && !v.selected,
          "keys and values must match the cache");
  require(out.data != k.data && out.data != v.data, "turned queries need a buffer of their own");
  require(rope >= 0 && size_t(rope) < ropes_.size(), "no such rope");
  append([=, this] { attention_.rope_cache(out, q, k, v, ropes_[rope].turns, group, layer); });
}

void Program::attention(int out_index, int q_index, int layer, float scale, std::optional<int> window,
                        int sinks) {
  const Buffer out = buffer(out_index), q = buffer(q_index);
  require(window.value_or(1) > 0 && sinks >= 0, "a window holds a position or more");
  Scan* const scan = &attention_.scan_for({group_of(out, q, layer), window.value_or(INT32_MAX), sinks});
  append([=, this] { attention_.attend(out, q, *scan, layer, scale); });
}

void Program::experts(int out_index, int x_index, int scores_index, int residual_index,
                      const std::vector<std::array<int, 3>>& experts, int active, bool renormalized) {
  const Buffer x = buffer(x_index), scores = buffer(scores_index);
  const Buffer out = buffer_like(out_index, x), residual = buffer_like(residual_index, x);
  require(size_t(scores.width) == experts.size() && scores.selected == x.selected && active > 0 &&
              active <= scores.width,
          "a mixture has a score for each expert, and some are active");
  Mixture mixture = {{}, {}, {}, active, renormalized};
  const int inner = weights_->matrix(experts[0][0]).rows;
  for (const auto& indices : experts) {
    const Matrix gate = weights_->matrix(indices[0]), up = weights_->matrix(indices[1]),
                 down = weights_->matrix(indices[2]);
    require(gate.rows == inner && up.rows == inner && down.columns == inner && gate.columns == x.width &&
                up.columns == x.width && down.rows == x.width,
            "experts must match each other and their input");
    mixture.gates.push_back(gate), mixture.ups.push_back(up), mixture.downs.push_back(down);
  }
  experts_.make_room(mixture);
  append([=, this] { experts_.run(mixture, rows_of(x), out, x, scores, residual); });
}

void Program::delta_net(int out_index, int mixed_index, int a_index, int b_index, Recurrence::Layer layer) {
  const StateShape shape = states().shape;
  const Buffer out = buffer(out_index), mixed = buffer(mixed_index), a = buffer(a_index),
               b = buffer_like(b_index, a);
  require(size_t(mixed.width) == shape.channels() && a.width == shape.value_heads &&
              out.width == shape.value_heads * shape.value_size && !out.selected && !mixed.selected &&
              !a.selected,
          "a recurrent layer needs every row, in the shape of its state");
  const int index = recurrence_->add_layer(std::move(layer));
  append([=, this] { recurrence_->run(index, out, mixed, a, b); });
}

void Program::softmax(int logits_index, int k) {
  const Buffer logits = buffer(logits_index);
  require(logits.selected && logits.stride && k > 0 && k <= logits.width && !results_.k,
          "softmax comes once, on selected rows");
  const size_t entries = size_t(most_rows()) * k;
  for (int thread = 0; thread < pool_->threads(); ++thread) rankers_.emplace_back(kernels_, logits.width);
  results_ = {logits.width,
              k,
              logits,
              activations_.take<int32_t>(entries),
              activations_.take<float>(entries),
              activations_.take<double>(most_rows())};
  append([this, logits, k] {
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
  cache_->add_pages(count, order);
}

void Program::copy_slots(const Cache& from, std::span<const int64_t> sources,
                         std::span<const int64_t> targets) {
  const auto claim = pool_->claim();
  cache_->copy_slots(from, sources, targets, *pool_);
}

States& Program::states() const {
  require(cache_->states.has_value(), "this model has no recurrent state");
  return *cache_->states;
}

void Program::add_states(int count) {
  const auto claim = pool_->claim();
  states().add(count);
}

void Program::copy_state(int source, int target) {
  const auto claim = pool_->claim();
  states().copy(source, target, *pool_);
}

void Program::accept(int state, std::span<const int> nodes) {
  const auto claim = pool_->claim();
  states().check(state);
  recurrence_->accept(state, nodes);
}

void Program::trace(bool on) {
  const auto claim = pool_->claim();
  tracing_ = on;
}

void Program::run(std::span<const Segment> batch) {
  const auto claim = pool_->claim();
  step_.prepare(batch, *cache_, limits_);
  if (recurrence_) recurrence_->begin_step(batch);
  attention_.begin_step();
  for (const Rope& rope : ropes_) {
    const size_t half = rope.frequencies.size();
    for (size_t row = 0; row < step_.rows.size(); ++row) {
      for (size_t i = 0; i < half; ++i) {
        const exact::Turn turn = exact::turn(step_.rows[row].position * rope.frequencies[i]);
        rope.turns.data[2 * half * row + i] = float(turn.cos * rope.scale);
        rope.turns.data[2 * half * row + half + i] = float(turn.sin * rope.scale);
      }
    }
  }
  sender_ = rank_ == 0, skipping_ = false;
  times_.assign(tracing_ ? instructions_.size() : 0, {});
  for (size_t i = 0; i < instructions_.size(); ++i) {
    const When when = instructions_[i].when;
    if ((when == When::sender && !sender_) || (when == When::unskipped && skipping_)) continue;
    const double start = tracing_ ? now() : 0;
    instructions_[i].run();
    if (tracing_) times_[i] = {start, now()};
  }
}

}  // namespace forerun
