#include "recurrence.h"

#include <algorithm>
#include <cmath>

#include "exact.h"
#include "require.h"

namespace forerun {

namespace {

// A state that fades to less is gone; this keeps slow subnormals out of it.
constexpr double kLeastFade = -40;

double softplus(double x) { return x > 30 ? x : exact::log(1 + exact::exp(x)); }

}  // namespace

Recurrence::Recurrence(const Kernels& kernels, Pool& pool, States& states, int most_rows)
    : kernels_(kernels),
      pool_(pool),
      states_(states),
      shape_(states.shape),
      entry_size_(shape_.channels() + 2 * shape_.value_heads),
      zeros_(arena_.take<uint8_t>(shape_.block_bytes() + kMaxHeadSize * sizeof(float))),
      convolved_(arena_.take<float>(most_rows * shape_.channels())),
      inputs_(most_rows) {}

int Recurrence::add_layer(Layer layer) {
  const size_t channels = shape_.channels(), heads = shape_.value_heads;
  require(layer.number >= 0 && layer.number < shape_.layers, "no such recurrent layer");
  const bool recurs = layer.rule != Rule::short_convolution, mamba = layer.rule == Rule::mamba2;
  require(recurs == (shape_.key_size > 0) && layer.taps.size() == channels * shape_.taps &&
              layer.rates.size() == recurs * heads && layer.bias.size() == recurs * heads &&
              layer.shift.size() == mamba * channels && layer.skips.size() == mamba * heads,
          "a recurrent layer's weights must match its state");
  const std::vector<float> taps = layer.taps;
  for (size_t i = 0; i < taps.size(); ++i) layer.taps[i % shape_.taps * channels + i / shape_.taps] = taps[i];
  layers_.push_back(std::move(layer));
  runs_.clear();
  return int(layers_.size()) - 1;
}

void Recurrence::begin_step(std::span<const Segment> batch) {
  runs_.clear();
  std::vector<Run> runs;
  int row = 0;
  size_t entries = 0;
  for (const Segment& segment : batch) {
    const size_t nodes = segment.parents.size();
    states_.check(segment.state);
    require(nodes <= segment.tokens.size(), "a recurrent model's tree must be all new");
    require(nodes < segment.tokens.size() || segment.start > 0, "a recurrent model's tree needs a trunk");
    require(std::ranges::find(runs, segment.state, &Run::state) == runs.end(), "two segments share a state");
    runs.push_back({segment.state, segment.start == 0, row, int(segment.tokens.size() - nodes),
                    segment.parents, entries});
    row += runs.back().rows(), entries += nodes;
    if (nodes > most_nodes_) {
      scratch_ = arena_.take<uint8_t>(pool_.threads() * 2 * nodes * shape_.block_bytes());
      most_nodes_ = 2 * nodes;
    }
  }
  log_.resize(std::max(log_.size(), entries * layers_.size() * entry_size_));
  runs_ = std::move(runs);
}

void Recurrence::run(int layer, Rows out, Rows mixed, Rows a, Rows b) {
  for (const Run& run : runs_) {
    for (int i = 0; i < run.rows(); ++i) {
      const size_t row = run.first_row + i;
      const Input input =
          inputs_[row] = {mixed.data + row * mixed.stride, a.data + row * a.stride, b.data + row * b.stride};
      if (i < run.trunk) continue;
      float* const to =
          std::copy_n(input.mixed, shape_.channels(), entry(run.first_entry + i - run.trunk, layer));
      if (input.a) std::copy_n(input.a, shape_.value_heads, to);
      if (input.b) std::copy_n(input.b, shape_.value_heads, to + shape_.value_heads);
    }
  }
  advance(layers_[layer], runs_, out);
}

void Recurrence::accept(int state, std::span<const int> nodes) {
  if (nodes.empty()) return;
  const auto found = std::ranges::find(runs_, state, &Run::state);
  require(found != runs_.end(), "that state has no tree to accept from");
  int parent = -1;
  for (const int node : nodes) {
    require(node >= 0 && size_t(node) < found->parents.size() && found->parents[node] == parent,
            "accepted nodes must be a path from the trunk");
    parent = node;
  }
  const Run path = {state, false, 0, int(nodes.size()), {}, 0};
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    for (size_t i = 0; i < nodes.size(); ++i) {
      const float* const mixed = entry(found->first_entry + nodes[i], int(layer));
      inputs_[i] = {mixed, mixed + shape_.channels(), mixed + shape_.channels() + shape_.value_heads};
    }
    advance(layers_[layer], {&path, 1}, {});
  }
  runs_.erase(found);
}

void Recurrence::advance(const Layer& layer, std::span<const Run> runs, Rows out) {
  const int heads = shape_.value_heads, all = heads + 2 * shape_.key_heads;
  pool_.run(int(runs.size()) * all,
            [&](int task, int) { convolve(layer, runs[task / all], task % all, out); });
  if (layer.rule == Rule::short_convolution) return;
  pool_.run(int(runs.size()) * heads,
            [&](int task, int thread) { recur(layer, runs[task / heads], task % heads, out, thread); });
}

// Heads are numbered through q, k and v.
void Recurrence::convolve(const Layer& layer, const Run& run, int head, Rows out) {
  const int keyed = std::min(head, 2 * shape_.key_heads), kept = shape_.taps - 1;
  const size_t channels = shape_.channels(),
               at = keyed * shape_.key_size + (head - keyed) * shape_.value_size;
  const int width = head < 2 * shape_.key_heads ? shape_.key_size : shape_.value_size;
  const bool alone = layer.rule == Rule::short_convolution, normed = layer.rule == Rule::delta_net;
  const float unit = !normed                   ? 0
                     : head < shape_.key_heads ? 1 / std::sqrt(float(width))
                                               : head < 2 * shape_.key_heads;
  const float* const shift = layer.shift.empty() ? nullptr : &layer.shift[at];
  const Rows to = alone && out.data ? out : Rows{convolved_, channels};
  float* const past = states_.past(run.state, layer.number) + at;
  const auto input = [&](int row) -> const float* {
    if (row >= 0) return inputs_[run.first_row + row].mixed + at;
    return run.empty ? reinterpret_cast<const float*>(zeros_) : past + (kept + row) * channels;
  };
  for (int i = 0; i < run.rows(); ++i) {
    const float* recent[kMaxTaps];
    for (int tap = kept, row = i; tap >= 0; --tap, row = run.before(row)) recent[tap] = input(row);
    float* const sum = to.data + (run.first_row + i) * to.stride + at;
    kernels_.convolve(recent, &layer.taps[at], channels, shape_.taps, shift, width, sum);
    if (!alone) kernels_.activate(sum, width, unit);
  }
  for (int i = 0; i < kept && run.trunk; ++i)
    std::copy_n(input(run.trunk - kept + i), width, past + i * channels);
}

// A block passes through all the rows while it is in the nearest cache.
void Recurrence::recur(const Layer& layer, const Run& run, int head, Rows out, int thread) {
  constexpr int kAtOnce = kMaxTree + 64;
  const size_t bytes = shape_.block_bytes(), keys = shape_.key_heads * shape_.key_size;
  const int blocks = shape_.value_size / kStateColumns;
  const int owner = shape_.cyclic ? head % shape_.key_heads : head / (shape_.value_heads / shape_.key_heads);
  uint8_t* const scratch = scratch_ + thread * most_nodes_ * bytes;
  const float* const skip = layer.rule == Rule::mamba2 ? &layer.skips[head] : nullptr;
  // Counted from the end, so that the tree's rows go together.
  for (int first = 0, end = (run.rows() - 1) % kAtOnce + 1; first < run.rows(); first = end, end += kAtOnce) {
    float fades[kAtOnce], rates[kAtOnce], unread[kStateColumns];
    for (int i = first; i < end; ++i) {
      const Input& input = inputs_[run.first_row + i];
      const double step = softplus(double(input.a[head]) + layer.bias[head]), fade = layer.rates[head] * step;
      fades[i - first] = fade < kLeastFade ? 0 : float(exact::exp(fade));
      rates[i - first] = float(skip ? step : 1 / (1 + exact::exp(-double(input.b[head]))));
    }
    for (int block = 0; block < blocks; ++block) {
      uint8_t* const state = states_.blocks(run.state, layer.number) + (head * blocks + block) * bytes;
      const size_t column = head * shape_.value_size + block * kStateColumns;
      const auto after = [&](int row) {
        return row < run.trunk ? state : scratch + (row - run.trunk) * bytes;
      };
      for (int i = first; i < end; ++i) {
        const size_t row = run.first_row + i;
        const float* const x = convolved_ + row * shape_.channels();
        const float* const q = x + owner * shape_.key_size;
        const Delta token = {q,
                             q + keys,
                             x + 2 * keys + column,
                             fades[i - first],
                             rates[i - first],
                             skip,
                             out.data ? out.data + row * out.stride + column : unread};
        kernels_.delta(token, shape_.form, shape_.key_size, run.empty && !i ? zeros_ : after(run.before(i)),
                       after(i));
      }
    }
  }
}

}  // namespace forerun
