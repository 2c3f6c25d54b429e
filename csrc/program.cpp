#include "program.h"

#include <algorithm>
#include <cmath>

#include "exact.h"
#include "require.h"

namespace forerun {
namespace {

constexpr int kRankedAlone = 1 << 14;  // logits; a longer row repays the two barriers of sharing it out

template <class T>
std::shared_ptr<T> present(std::shared_ptr<T> part) {
  require(part != nullptr, "a program has a pool, weights and a cache");
  return part;
}

}  // namespace

Program::Program(std::shared_ptr<Pool> pool, int most_rows, std::shared_ptr<Weights> weights, Groups groups,
                 std::shared_ptr<States> states)
    : pool_(present(std::move(pool))),
      weights_(present(std::move(weights))),
      groups_(std::move(groups)),
      kernels_(weights_->kernels),
      limits_{most_rows},
      attention_(kernels_, *pool_, groups_, step_, pacer_),
      matmuls_(kernels_, *pool_, pacer_, most_rows),
      experts_(kernels_, *pool_, most_rows) {
  require(most_rows > 0 && most_rows <= 16384, "a program has 1 to 16384 rows");
  for (const auto& group : groups_)
    require(&present(group)->kernels == &kernels_, "weights and cache must be for one instruction set");
  if (states) add_state_group(std::move(states));
}

void Program::add_state_group(std::shared_ptr<States> states) {
  states_.push_back(present(std::move(states)));
  recurrences_.emplace_back(kernels_, *pool_, *states_.back(), most_rows());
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

int Program::add_rope(std::vector<double> frequencies, double scale, double growth, int period,
                      std::vector<int> axes) {
  const size_t size = 2 * frequencies.size();
  require(size <= kMaxHeadSize, "a rope is wider than a head");
  for (const double frequency : frequencies)
    require(std::abs(frequency) <= 1024, "a frequency is out of range");
  require(period > 0, "a rope's period is a position or more");
  if (axes.empty()) axes.resize(frequencies.size());
  require(axes.size() == frequencies.size() &&
              std::ranges::all_of(axes, [](int x) { return x >= 0 && x < kAxes; }),
          "a rope has an axis from 0 to 2 for each frequency, or none");
  const Turns turns = {activations_.take<float>(most_rows() * size + 1),
                       growth ? activations_.take<float>(most_rows()) : nullptr, size};
  ropes_.push_back({std::move(frequencies), scale, growth, period, std::move(axes), turns});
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

void Program::matmul(int x_index, std::optional<Norm> norm, const std::vector<Part>& parts, int heads) {
  const Buffer x = buffer(x_index);
  require(!parts.empty(), "a matmul needs a matrix");
  if (norm) norm->check(x.width);
  std::vector<Matmuls::Part> checked;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Part& part = parts[i];
    const ShardedMatrix& weights = weights_->matrix(part.matrix);
    const Buffer out = buffer(part.out), other = part.finish == Finish::store ? out : buffer(part.other);
    require(int64_t{weights.columns} * heads == x.width, "a matmul's matrices must match its input");
    require(heads == 1 || (parts.size() == 1 && weights.rows % (int64_t{heads} * kMaxPanel) == 0),
            "a matmul by heads has one matrix, and whole panels for each head");
    require(out.width == weights.rows && other.width == out.width && out.selected == x.selected &&
                other.selected == x.selected,
            "a matmul's output must match its matrix");
    const bool follows = i && part.finish != Finish::store && part.other == parts[i - 1].out;
    checked.push_back({weights, part.finish, out, other, follows});
  }
  const Matmuls::Job job = matmuls_.plan(x, x.width, std::move(norm), checked, heads);
  append([=, this] { matmuls_.run(job, rows_of(x)); });
}

Cache& Program::cache(int group) const {
  require(group >= 0 && size_t(group) < groups_.size(), "no such cache group");
  return *groups_[group];
}

int Program::group_of(const Buffer& out, const Buffer& q, CacheLayer at) const {
  const int kv_width = cache(at.group).kv_heads * cache(at.group).shape.size;
  require(at.layer >= 0 && at.layer < cache(at.group).layers, "no such layer");
  require(out.width == q.width && q.width % kv_width == 0, "query heads must divide among the KV heads");
  require(out.data != q.data && out.selected == q.selected,
          "attention needs an output of its own, with the rows of its queries");
  require(out.stride && q.stride, "queries cannot be constants");
  return q.width / kv_width;
}

void Program::rope_cache(int out_index, int q_index, const std::vector<int>& written, CacheLayer at, int rope,
                         HeadNorms norms) {
  const Buffer out = buffer(out_index), q = buffer(q_index);
  const int group = group_of(out, q, at), size = cache(at.group).shape.size;
  require(written.empty() || written.size() == size_t(2 - cache(at.group).shape.latent),
          "a cache takes keys and values, or latents");
  const Buffer k = written.empty() ? Buffer{} : buffer(written[0]),
               v = written.size() < 2 ? Buffer{} : buffer_like(written[1], k);
  require(!k.data || (k.width == cache(at.group).kv_heads * size && !k.selected && !q.selected),
          "keys and values must match the cache");
  require(out.data != k.data && out.data != v.data, "turned queries need a buffer of their own");
  require(rope >= 0 && size_t(rope) < ropes_.size(), "no such rope");
  require(ropes_[rope].turns.size <= size_t(size), "a rope is wider than a head");
  for (const auto& norm : norms) {
    if (norm) norm->check(size);
  }
  append(
      [=, this] { attention_.rope_cache(out, q, k, v, norms, ropes_[rope].turns, group, at, q.selected); });
}

void Program::attention(int out_index, int q_index, CacheLayer at, float scale, Mask mask,
                        std::vector<float> sinks) {
  const Buffer out = buffer(out_index), q = buffer(q_index);
  const int kept = cache(at.group).window;
  require(mask.window > 0 && mask.prefix >= 0, "a window holds a position or more");
  require(mask.window <= kept && (!mask.prefix || kept == INT32_MAX),
          "a mask sees more than its group keeps");
  Scan* const scan = &attention_.scan_for({at.group, group_of(out, q, at), mask, q.selected});
  require(sinks.empty() || sinks.size() == size_t(q.width / cache(at.group).shape.size),
          "there is a sink for each head, or none");
  append([=, this] {
    attention_.attend(out, q, *scan, at.layer, scale, sinks.empty() ? nullptr : sinks.data());
  });
}

Picks Program::picks_in(int index, int block, CacheLayer at) const {
  const Buffer picks = buffer(index);
  require(!picks.selected && picks.stride && cache(at.group).window == INT32_MAX,
          "blocks are picked for every row, from a group that keeps every position");
  require(block > 0 && (picks.width + int64_t{1}) * block <= 1 << 24, "the picked blocks are out of range");
  return {picks, picks.width, block};
}

void Program::indexer(int out_index, int q_index, CacheLayer at, int block) {
  const Buffer q = buffer(q_index);
  const Cache& keys = cache(at.group);
  const Picks out = picks_in(out_index, block, at);
  const int heads = q.width / keys.shape.size;
  require(keys.shape.latent && keys.kv_heads == 1 && at.layer >= 0 && at.layer < keys.layers,
          "an indexer reads a layer of a latent group with one head");
  require(
      q.width % keys.shape.size == 0 && heads <= kMaxQueries && !q.selected && q.stride && q.data != out.data,
      "an indexer has up to 48 heads of queries for every row");
  append([=, this] { attention_.pick(out, q, heads, at); });
}

void Program::sparse_attention(int out_index, int q_index, int picks_index, CacheLayer at, float scale,
                               int block) {
  const Buffer out = buffer(out_index), q = buffer(q_index);
  const Picks picks = picks_in(picks_index, block, at);
  const int group = group_of(out, q, at);
  require(group <= kMaxQueries && !q.selected && out.data != picks.data,
          "sparse attention has up to 48 queries for each KV head of every row");
  Scan* const scan = &attention_.scan_for({at.group, group, {}, false});
  append([=, this] { attention_.attend_picked(out, q, picks, *scan, at.layer, scale); });
}

void Program::route(int out_index, int scores_index, Router router) {
  const Buffer out = buffer(out_index), scores = buffer(scores_index);
  require(out.width % 2 == 0 && out.width / 2 <= scores.width && out.selected == scores.selected &&
              out.stride && out.data != scores.data,
          "routes are a number and a share for some of the experts, in a buffer of their own");
  for (const size_t size : {router.factors.size(), router.bias.size()})
    require(!size || size == size_t(scores.width), "a router's vectors have an entry for each expert");
  require(router.kept > 0 && router.kept <= router.groups && scores.width % router.groups == 0 &&
              (router.groups == 1 || router.groups < scores.width),
          "groups hold two or more experts each, and some are kept");
  for_rows(out, [=](int row) {
    router.route({scores.row(row), size_t(scores.width)}, out.width / 2, out.row(row));
  });
}

void Program::experts(int out_index, int x_index, int routes_index,
                      const std::vector<std::vector<int>>& stacks, std::vector<std::vector<float>> biases,
                      Finish function) {
  const Buffer x = buffer(x_index), routes = buffer(routes_index), out = buffer_like(out_index, x);
  require((stacks.size() == 2 || stacks.size() == 3) && routes.width % 2 == 0 &&
              size_t(routes.width / 2) <= stacks[0].size() && routes.selected == x.selected,
          "a mixture has experts, and routes to some of them");
  const int inner = weights_->matrix(stacks[0][0]).rows;
  biases.resize(stacks.size());
  std::vector<Stack> checked;
  for (size_t i = 0; i < stacks.size(); ++i) {
    const int rows = i + 1 < stacks.size() ? inner : x.width, columns = inner + x.width - rows;
    std::vector<const ShardedMatrix*> matrices;
    for (const int index : stacks[i]) matrices.push_back(&weights_->matrix(index));
    const auto fits = [=](const ShardedMatrix* it) { return it->rows == rows && it->columns == columns; };
    require(stacks[i].size() == stacks[0].size() && std::ranges::all_of(matrices, fits) &&
                (biases[i].empty() || biases[i].size() == stacks[0].size() * rows),
            "experts must match each other and their input");
    checked.emplace_back(matrices, std::move(biases[i]));
  }
  const Mixture mixture(std::move(checked), routes.width / 2, function);
  append([=, this] { experts_.run(mixture, rows_of(x), out, x, routes); });
}

void Program::recurrent(int out_index, const std::vector<int>& inputs, Recurrence::Layer layer, int group) {
  using enum Recurrence::Rule;
  require(size_t(group) < states().size(), "no such group of states");
  const StateShape shape = states_[group]->shape;
  require(inputs.size() == (layer.rule == delta_net ? 3
                            : layer.rule == mamba2  ? 2
                                                    : 1),
          "a recurrent layer's inputs must match its rule");
  const Buffer out = buffer(out_index), mixed = buffer(inputs[0]);
  const Buffer a = inputs.size() > 1 ? buffer(inputs[1]) : Buffer{},
               b = inputs.size() > 2 ? buffer_like(inputs[2], a) : Buffer{};
  require(size_t(mixed.width) == shape.channels() && (!a.data || a.width == shape.value_heads) &&
              out.width == shape.value_heads * shape.value_size && !out.selected && !mixed.selected &&
              !a.selected && out.data != mixed.data,
          "a recurrent layer needs every row, in the shape of its state");
  const int index = recurrences_[group].add_layer(std::move(layer));
  append([=, this] { recurrences_[group].run(index, out, mixed, a, b); });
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
    const int rows = rows_of(logits);
    // Picking the best is a quarter of the work, and one thread's, so more rows do better side by side.
    const bool shared = rows <= 2 && 2 * rows <= pool_->threads() && logits.width >= kRankedAlone;
    const auto rank = [&](size_t row, int thread) {
      Ranker& ranker = rankers_[thread];
      const std::span<const float> own(logits.row(row), logits.width);
      int32_t* const ids = results_.top_ids + row * k;
      float* const values = results_.top_values + row * k;
      if (shared) return ranker.rank(*pool_, own, k, ids, values);
      ranker.scan(own), ranker.top(k, ids, values);
      return ranker.log_sum_exp(1);
    };
    for (int row = 0; shared && row < rows; ++row) results_.log_sums[row] = rank(row, 0);
    pool_->run(shared ? 0 : rows, [&](int row, int thread) { results_.log_sums[row] = rank(row, thread); });
  });
}

void Program::schedule(Schedule schedule) {
  const auto claim = pool_->claim();
  next_.reset();  // an unfinished step's queries lie in the old order
  attention_.schedule = schedule;
}

void Program::add_pages(int group, int count, std::span<const int> order) {
  const auto claim = pool_->claim();
  cache(group).add_pages(count, order);
}

void Program::discard_pages(int group, std::span<const int> pages) {
  const auto claim = pool_->claim();
  for (const int page : pages) cache(group).discard_page(page);
}

void Program::copy_slots(int group, const Cache& from, std::span<const int64_t> sources,
                         std::span<const int64_t> targets) {
  const auto claim = pool_->claim();
  cache(group).copy_slots(from, sources, targets, *pool_);
}

const std::vector<std::shared_ptr<States>>& Program::states() const {
  require(!states_.empty(), "this model has no recurrent state");
  return states_;
}

void Program::add_states(int count) {
  const auto claim = pool_->claim();
  // Should memory run out halfway, a group that is left with spare states is none the worse.
  for (const auto& group : states()) group->add(count);
}

void Program::copy_state(int source, int target) {
  const auto claim = pool_->claim();
  for (const auto& group : states()) group->copy(source, target, *pool_);
}

void Program::accept(int state, std::span<const int> nodes) {
  const auto claim = pool_->claim();
  for (const auto& group : states()) group->check(state);
  for (Recurrence& recurrence : recurrences_) recurrence.accept(state, nodes);
}

void Program::trace(bool on) {
  const auto claim = pool_->claim();
  tracing_ = on;
}

void Program::fill_turns(const Rope& rope, size_t row) const {
  const size_t half = rope.frequencies.size();
  const auto& positions = step_.rows[row].axes;
  if (rope.turns.factors)
    rope.turns.factors[row] = float(1 + rope.growth * exact::log(1.0 + positions[0] / rope.period));
  for (size_t i = 0; i < half; ++i) {
    const exact::Turn turn = exact::turn(positions[rope.axes[i]] * rope.frequencies[i]);
    rope.turns.data[2 * half * row + i] = float(turn.cos * rope.scale);
    rope.turns.data[2 * half * row + half + i] = float(turn.sin * rope.scale);
  }
}

void Program::prepare(std::span<const Segment> batch) {
  next_.reset(), pacer_.reset();
  step_.prepare(batch, groups_, limits_);
  for (Recurrence& recurrence : recurrences_) recurrence.begin_step(batch);
  attention_.begin_step();
  pool_->run(int(step_.rows.size()), [&](int row, int) {
    for (const Rope& rope : ropes_) fill_turns(rope, row);
  });
  times_.assign(tracing_ ? instructions_.size() : 0, {});
}

void Program::run_instruction(size_t i) {
  if (instructions_[i].guard && !instructions_[i].guard()) return;
  const bool timed = i < times_.size();
  const double start = timed ? steady_seconds() : 0;
  instructions_[i].run();
  if (timed) times_[i] = {start, steady_seconds()};
}

void Program::run(std::span<const Segment> batch) {
  const auto claim = pool_->claim();
  prepare(batch);
  for (size_t i = 0; i < instructions_.size(); ++i) run_instruction(i);
}

void Program::begin(std::vector<Segment> batch) {
  const auto claim = pool_->claim();
  next_.reset(), held_.clear();
  const auto hold = [&](std::span<const float>& x) { x = held_.emplace_back(x.begin(), x.end()); };
  for (Segment& segment : batch) {
    for (auto& input : segment.inputs) hold(input);
    for (StandIns& run : segment.stand_ins) hold(run.values);
  }
  prepare(batch);
  next_ = 0;
}

bool Program::resume(double seconds) {
  const auto claim = pool_->claim();
  require(next_.has_value(), "no step has begun");
  pacer_.deadline = steady_seconds() + seconds;
  while (*next_ < instructions_.size()) {
    run_instruction(*next_);
    if (pacer_.unfinished()) return false;
    ++*next_;
    if (*next_ < instructions_.size() && steady_seconds() >= *pacer_.deadline) return false;
  }
  next_.reset(), held_.clear();
  return true;
}

}  // namespace forerun
