#include "experts.h"

#include <algorithm>
#include <cmath>

#include "exact.h"
#include "share.h"

namespace forerun {

namespace {

// Writes the places of the `count` largest, best first, ties going to the lower place.
template <class Merit>
void pick(std::span<const Merit> merits, int count, float* out) {
  for (int place = 0; place < int(merits.size()); ++place) {
    int at = std::min(place, count);
    for (; at > 0 && merits[place] > merits[int(out[at - 1])]; --at) {
      if (at < count) out[at] = out[at - 1];
    }
    if (at < count) out[at] = float(place);
  }
}

void keep_best_groups(std::span<double> merits, int groups, int kept) {
  const size_t size = merits.size() / groups;
  std::vector<double> sums(groups);
  for (int group = 0; group < groups; ++group) {
    const std::span<const double> own = merits.subspan(group * size, size);
    float best[2];
    pick(own, 2, best);
    sums[group] = own[int(best[0])] + own[int(best[1])];
  }
  std::vector<float> ranked(groups);
  pick<double>(sums, groups, ranked.data());
  for (int i = kept; i < groups; ++i)
    std::ranges::fill(merits.subspan(size_t(ranked[i]) * size, size), -HUGE_VAL);
}

}  // namespace

// A score that is NaN spoils the shares, chosen or not.
void Router::route(std::span<const float> scores, int active, float* out) const {
  const int count = int(scores.size());
  const auto odds = [&](int expert) {
    const double score = scores[expert];
    return sigmoid ? 1 / (1 + exact::exp(-score)) : exact::exp(score - scores[int(out[0])]);
  };
  if (sigmoid) {
    std::vector<double> merits(count);
    for (int i = 0; i < count; ++i) merits[i] = odds(i) + (bias.empty() ? 0 : bias[i]);
    if (kept < groups) keep_best_groups(merits, groups, kept);
    pick<double>(merits, active, out);
  } else {
    pick(scores, active, out);
  }
  double total = sigmoid && !renormalized;
  for (int i = 0; i < count; ++i) total += renormalized || sigmoid ? double(scores[i]) - scores[i] : odds(i);
  for (int i = 0; i < active && renormalized; ++i) total += odds(int(out[i]));
  for (int i = 0; i < active; ++i)
    out[active + i] = float(odds(int(out[i])) / total * (factors.empty() ? 1 : factors[int(out[i])]));
}

Stack::Stack(const std::vector<const ShardedMatrix*>& matrices, std::vector<float> given)
    : rows(matrices[0]->rows),
      columns(matrices[0]->columns),
      nodes(matrices[0]->shards.size()),
      biases(std::move(given)) {
  for (const ShardedMatrix* matrix : matrices) {
    forms.push_back(matrix->form);
    shards.insert(shards.end(), matrix->shards.begin(), matrix->shards.end());
  }
  if (!biases.empty()) biases.resize(biases.size() + kMaxPanel);
}

Mixture::Mixture(std::vector<Stack> given, int active, Finish function)
    : stacks(std::move(given)),
      active(active),
      function(function),
      paired(stacks.size() == 3 && stacks[0].forms == stacks[1].forms) {}

void Experts::lay_out(const Mixture& mixture) {
  const size_t inner = mixture.stacks[0].rows, outer = mixture.stacks[0].columns;
  const size_t places = size_t(most_rows_) * mixture.active, floats = places * (inner + outer + 32);
  uint8_t* const room =
      pool_.scratch(floats * sizeof(float) + places * (std::max(inner, outer) / kGroup) * kStagedBytes);
  inner_ = {reinterpret_cast<float*>(room), inner + 16};
  outer_ = {inner_.data + places * inner_.stride, outer + 16};
  staged_ = room + floats * sizeof(float);
}

void Experts::sort(const Mixture& mixture, int rows, Rows routes) {
  all_.assign(mixture.stacks[0].forms.size(), {});
  choices_.clear(), busy_.clear();
  for (int row = 0; row < rows; ++row) {
    for (const float number : std::span(routes.data + row * routes.stride, mixture.active)) {
      const int expert = number >= 0 && number < float(all_.size()) ? int(number) : 0;
      choices_.push_back({expert, all_[expert].rows++});
    }
  }
  for (int expert = 0, place = 0; expert < int(all_.size()); place += all_[expert++].rows) {
    all_[expert].expert = expert, all_[expert].first_place = place;
    if (all_[expert].rows) busy_.push_back(all_[expert]);
  }
  for (Choice& choice : choices_) choice.place += all_[choice.expert].first_place;
}

template <class Input>
void Experts::multiply(std::initializer_list<Stage> stages, Input input, bool one_input, Rows out) {
  const Stack& leading = stages.begin()->stack;
  const int columns = leading.columns, busy = int(busy_.size());
  const auto form_of = [&](const Busy& it) { return leading.forms[it.expert]; };
  const auto as_first = [&](const Busy& it) { return it.rows == 1 && form_of(it) == form_of(busy_[0]); };
  const bool staged_once = one_input && std::ranges::all_of(busy_, as_first);
  const auto staged = [&](const Busy& it) {
    return staged_ + size_t(staged_once ? 0 : it.first_place) * (columns / kGroup) * kStagedBytes;
  };
  share_rows(pool_, staged_once ? 1 : int(choices_.size()), columns, 1,
             [&](int choice, int first, int end, int) {
               const Busy& it = all_[choices_[choice].expert];
               kernels_.stage(form_of(it), input(choice), columns, first, end,
                              choices_[choice].place - it.first_place, it.rows, staged(it));
             });

  // A task is a panel. They go node by node, as the pool's threads do, and then expert by expert.
  const auto panels_on = [&](size_t node) { return divide_up(leading.shard(0, node).rows, kernels_.panel); };
  const auto visit = [&](int task, int) {
    size_t node = 0;
    for (; task >= busy * panels_on(node); ++node) task -= busy * panels_on(node);
    const Busy& it = busy_[task / panels_on(node)];
    const Rows own = {out.data + it.first_place * out.stride, out.stride};
    for (const auto& [stack, finish] : stages) {
      const float* const bias =
          stack.biases.empty() ? nullptr : &stack.biases[size_t(it.expert) * stack.rows];
      kernels_.matmul(stack.shard(it.expert, node).product(finish, own, own, bias), task % panels_on(node),
                      staged(it), it.rows);
    }
  };
  const FormFacts& facts = kForms[int(form_of(busy_[0]))];
  const double bytes =
      double(leading.rows) * columns / facts.block * facts.block_bytes * stages.size() * busy;
  const int at_once = panels_at_once(int64_t{columns} * kernels_.panel * choices_.size() / busy);
  pool_.run(busy * divide_up(leading.rows, kernels_.panel), visit, {at_once, bytes});
}

void Experts::run(const Mixture& mixture, int rows, Rows out, Rows x, Rows routes) {
  if (!rows) return;
  const size_t active = mixture.active;
  lay_out(mixture);
  sort(mixture, rows, routes);
  const auto own_row = [&](int choice) { return x.data + choice / active * x.stride; };
  const auto inner_row = [&](int choice) { return inner_.data + choices_[choice].place * inner_.stride; };
  const Stack& downs = mixture.stacks.back();
  const Stage gates = {mixture.stacks[0], Finish::store}, ups = {mixture.stacks[1], mixture.function};
  if (mixture.stacks.size() == 2) {
    multiply({gates}, own_row, rows == 1, inner_);
    pool_.run(int(choices_.size()), [&](int choice, int) {
      float* const y = inner_row(choice);
      kernels_.elementwise(mixture.function, 1, y, nullptr, nullptr, downs.columns, y);
    });
  } else if (mixture.paired) {
    multiply({gates, ups}, own_row, rows == 1, inner_);
  } else {
    multiply({gates}, own_row, rows == 1, inner_), multiply({ups}, own_row, rows == 1, inner_);
  }
  multiply({{downs, Finish::store}}, inner_row, false, outer_);

  share_rows(pool_, rows, downs.rows, mixture.active, [&](int row, int first, int end, int) {
    float* const sum = out.data + row * out.stride + first;
    for (size_t i = 0; i < active; ++i) {
      const float* const y = outer_.data + choices_[row * active + i].place * outer_.stride + first;
      const float share = routes.data[row * routes.stride + active + i];
      kernels_.elementwise(Finish::scale, share, y, nullptr, i ? sum : nullptr, end - first, sum);
    }
  });
}

}  // namespace forerun
