#include "experts.h"

#include <algorithm>

#include "exact.h"

namespace forerun {

constexpr int kTaskOutputs = 128;  // with more, a thread idles while the other ends its last task

// A score that is NaN spoils the shares, chosen or not.
void route(std::span<const float> scores, int active, bool renormalized, float* out) {
  const int count = int(scores.size());
  for (int expert = 0; expert < count; ++expert) {
    int at = std::min(expert, active);
    for (; at > 0 && scores[expert] > scores[int(out[at - 1])]; --at) {
      if (at < active) out[at] = out[at - 1];
    }
    if (at < active) out[at] = float(expert);
  }
  const auto odds = [&](int expert) { return exact::exp(double(scores[expert]) - scores[int(out[0])]); };
  double total = 0;
  for (int i = 0; i < count; ++i) total += renormalized ? double(scores[i]) - scores[i] : odds(i);
  for (int i = 0; i < active && renormalized; ++i) total += odds(int(out[i]));
  for (int i = 0; i < active; ++i) out[active + i] = float(odds(int(out[i])) / total);
}

void Experts::make_room(const Mixture& mixture) {
  const size_t width = std::max(mixture.gates[0].rows, mixture.gates[0].columns);
  if (size_t(mixture.active) <= most_active_ && width <= widest_) return;
  most_active_ = std::max<size_t>(most_active_, mixture.active), widest_ = std::max(widest_, width);
  const size_t places = most_rows_ * most_active_, stride = widest_ + 16;
  inner_ = {arena_.take<float>(places * stride), stride};
  outer_ = {arena_.take<float>(places * stride), stride};
  staged_ = arena_.take<uint8_t>(places * (widest_ / kGroup) * kStagedBytes);
}

void Experts::sort(const Mixture& mixture, int rows, Rows routes) {
  all_.assign(mixture.gates.size(), {});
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
  const std::vector<Matrix>& leading = stages.begin()->matrices;
  const Matrix shape = leading[0];
  const int panels = (shape.rows + kernels_.panel - 1) / kernels_.panel;
  const auto staged = [&](const Busy& it) {
    return staged_ + size_t(it.first_place) * (shape.columns / kGroup) * kStagedBytes;
  };
  pool_.run(int(choices_.size()), [&](int choice, int) {
    const Busy& it = all_[choices_[choice].expert];
    kernels_.stage(leading[it.expert].form, input(choice), shape.columns,
                   choices_[choice].place - it.first_place, it.rows, staged(it));
  });
  const int at_once = kTaskOutputs / kernels_.panel;
  const int runs = (panels + at_once - 1) / at_once;
  pool_.run(int(busy_.size()) * runs, [&](int task, int) {
    const Busy& it = busy_[task / runs];
    const Rows own = {out.data + it.first_place * out.stride, out.stride};
    const int first = task % runs * at_once;
    for (int panel = first; panel < std::min(first + at_once, panels); ++panel) {
      for (const Stage& stage : stages)
        kernels_.matmul({stage.matrices[it.expert], stage.finish, own, own}, panel, staged(it), it.rows);
    }
  });
}

void Experts::run(const Mixture& mixture, int rows, Rows out, Rows x, Rows routes) {
  const size_t active = mixture.active;
  sort(mixture, rows, routes);
  const auto own_row = [&](int choice) { return x.data + choice / active * x.stride; };
  const auto inner_row = [&](int choice) { return inner_.data + choices_[choice].place * inner_.stride; };
  const Stage gates = {mixture.gates, Finish::store}, ups = {mixture.ups, mixture.function};
  if (std::ranges::equal(mixture.gates, mixture.ups, {}, &Matrix::form, &Matrix::form)) {
    multiply({gates, ups}, own_row, inner_);
  } else {
    multiply({gates}, own_row, inner_), multiply({ups}, own_row, inner_);
  }
  multiply({{mixture.downs, Finish::store}}, inner_row, outer_);

  pool_.run(rows, [&](int row, int) {
    float* const sum = out.data + row * out.stride;
    for (size_t i = 0; i < active; ++i) {
      const float* const y = outer_.data + choices_[row * active + i].place * outer_.stride;
      const float share = routes.data[row * routes.stride + active + i];
      kernels_.elementwise(Finish::scale, share, y, nullptr, i ? sum : nullptr, mixture.downs[0].rows, sum);
    }
  });
}

}  // namespace forerun
