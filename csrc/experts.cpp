#include "experts.h"

#include <algorithm>
#include <cmath>

#include "exact.h"

namespace forerun {

namespace {

constexpr int kTaskOutputs = 128;  // with more, a thread idles while the other ends its last task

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

void Experts::make_room(const Mixture& mixture) {
  const Matrix first = mixture.stacks[0].matrices[0];
  const size_t width = std::max(first.rows, first.columns);
  if (size_t(mixture.active) <= most_active_ && width <= widest_) return;
  most_active_ = std::max<size_t>(most_active_, mixture.active), widest_ = std::max(widest_, width);
  const size_t places = most_rows_ * most_active_, stride = widest_ + 16;
  inner_ = {arena_.take<float>(places * stride), stride};
  outer_ = {arena_.take<float>(places * stride), stride};
  staged_ = arena_.take<uint8_t>(places * (widest_ / kGroup) * kStagedBytes);
}

void Experts::sort(const Mixture& mixture, int rows, Rows routes) {
  all_.assign(mixture.stacks[0].matrices.size(), {});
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
void Experts::multiply(std::initializer_list<Stage> stages, Input input, Rows out) {
  const std::vector<Matrix>& leading = stages.begin()->stack.matrices;
  const Matrix shape = leading[0];
  const int panels = (shape.rows + kernels_.panel - 1) / kernels_.panel;
  const auto staged = [&](const Busy& it) {
    return staged_ + size_t(it.first_place) * (shape.columns / kGroup) * kStagedBytes;
  };
  pool_.run(int(choices_.size()), [&](int choice, int) {
    const Busy& it = all_[choices_[choice].expert];
    kernels_.stage(leading[it.expert].form, input(choice), shape.columns, 0, shape.columns,
                   choices_[choice].place - it.first_place, it.rows, staged(it));
  });
  const int at_once = kTaskOutputs / kernels_.panel;
  const int runs = (panels + at_once - 1) / at_once;
  pool_.run(int(busy_.size()) * runs, [&](int task, int) {
    const Busy& it = busy_[task / runs];
    const Rows own = {out.data + it.first_place * out.stride, out.stride};
    const int first = task % runs * at_once;
    for (int panel = first; panel < std::min(first + at_once, panels); ++panel) {
      for (const auto& [stack, finish] : stages) {
        const float* const bias =
            stack.biases.empty() ? nullptr : &stack.biases[size_t(it.expert) * shape.rows];
        kernels_.matmul({stack.matrices[it.expert], finish, own, own, bias}, panel, staged(it), it.rows);
      }
    }
  });
}

void Experts::run(const Mixture& mixture, int rows, Rows out, Rows x, Rows routes) {
  const size_t active = mixture.active;
  sort(mixture, rows, routes);
  const auto own_row = [&](int choice) { return x.data + choice / active * x.stride; };
  const auto inner_row = [&](int choice) { return inner_.data + choices_[choice].place * inner_.stride; };
  const Stack& downs = mixture.stacks.back();
  const Stage gates = {mixture.stacks[0], Finish::store}, ups = {mixture.stacks[1], mixture.function};
  if (mixture.stacks.size() == 2) {
    multiply({gates}, own_row, inner_);
    pool_.run(int(choices_.size()), [&](int choice, int) {
      float* const y = inner_row(choice);
      kernels_.elementwise(mixture.function, 1, y, nullptr, nullptr, downs.matrices[0].columns, y);
    });
  } else if (std::ranges::equal(gates.stack.matrices, ups.stack.matrices, {}, &Matrix::form, &Matrix::form)) {
    multiply({gates, ups}, own_row, inner_);
  } else {
    multiply({gates}, own_row, inner_), multiply({ups}, own_row, inner_);
  }
  multiply({{downs, Finish::store}}, inner_row, outer_);

  pool_.run(rows, [&](int row, int) {
    float* const sum = out.data + row * out.stride;
    for (size_t i = 0; i < active; ++i) {
      const float* const y = outer_.data + choices_[row * active + i].place * outer_.stride;
      const float share = routes.data[row * routes.stride + active + i];
      kernels_.elementwise(Finish::scale, share, y, nullptr, i ? sum : nullptr, downs.matrices[0].rows, sum);
    }
  });
}

}  // namespace forerun
