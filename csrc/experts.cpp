#include "experts.h"

#include <algorithm>

#include "exact.h"

namespace forerun {

void Experts::make_room(const Mixture& mixture) {
  const size_t width = std::max(mixture.gates[0].rows, mixture.gates[0].columns);
  if (size_t(mixture.active) <= most_active_ && width <= widest_) return;
  most_active_ = std::max<size_t>(most_active_, mixture.active), widest_ = std::max(widest_, width);
  const size_t places = most_rows_ * most_active_, stride = widest_ + 16;
  inner_ = {arena_.take<float>(places * stride), stride};
  outer_ = {arena_.take<float>(places * stride), stride};
  staged_ = arena_.take<uint8_t>(places * (widest_ / kGroup) * kStagedBytes);
}

// A score that is NaN spoils the shares, chosen or not.
void Experts::route(const Mixture& mixture, const float* scores, Choice* choices) const {
  const int count = int(mixture.gates.size());
  int held = 0;
  for (int expert = 0; expert < count; ++expert) {
    int at = held;
    for (; at > 0 && scores[expert] > scores[choices[at - 1].expert]; --at) {
      if (at < mixture.active) choices[at] = choices[at - 1];
    }
    if (at < mixture.active) choices[at].expert = expert;
    held = std::min(held + 1, mixture.active);
  }
  const auto odds = [&](int expert) {
    return exact::exp(double(scores[expert]) - scores[choices[0].expert]);
  };
  double total = 0;
  for (int i = 0; i < count; ++i) total += mixture.renormalized ? double(scores[i]) - scores[i] : odds(i);
  for (int i = 0; i < held && mixture.renormalized; ++i) total += odds(choices[i].expert);
  for (int i = 0; i < held; ++i) choices[i].share = float(odds(choices[i].expert) / total);
}

template <class Input>
void Experts::multiply(const std::vector<Matrix>& matrices, Input input, Finish finish, Rows out) {
  const int columns = matrices[0].columns, panels = (matrices[0].rows + kernels_.panel - 1) / kernels_.panel;
  const auto staged = [&](const Busy& it) {
    return staged_ + size_t(it.first_place) * (columns / kGroup) * kStagedBytes;
  };
  pool_.run(int(choices_.size()), [&](int choice, int) {
    const Busy& it = all_[choices_[choice].expert];
    kernels_.stage(matrices[it.expert].form, input(choice), columns, choices_[choice].place - it.first_place,
                   it.rows, staged(it));
  });
  constexpr int kPanelsAtOnce = 8;
  const int runs = (panels + kPanelsAtOnce - 1) / kPanelsAtOnce;
  pool_.run(int(busy_.size()) * runs, [&](int task, int) {
    const Busy& it = busy_[task / runs];
    const Rows own = {out.data + it.first_place * out.stride, out.stride};
    const int first = task % runs * kPanelsAtOnce;
    for (int panel = first; panel < std::min(first + kPanelsAtOnce, panels); ++panel)
      kernels_.matmul({matrices[it.expert], finish, own, own}, panel, staged(it), it.rows);
  });
}

void Experts::run(const Mixture& mixture, int rows, Rows out, Rows x, Rows scores, Rows residual) {
  const size_t active = mixture.active;
  choices_.resize(rows * active);
  pool_.run(rows, [&](int row, int) {
    route(mixture, scores.data + row * scores.stride, &choices_[row * active]);
  });
  all_.assign(mixture.gates.size(), {});
  busy_.clear();
  for (Choice& choice : choices_) choice.place = all_[choice.expert].rows++;
  for (int expert = 0, place = 0; expert < int(all_.size()); place += all_[expert++].rows) {
    all_[expert].expert = expert, all_[expert].first_place = place;
    if (all_[expert].rows) busy_.push_back(all_[expert]);
  }
  for (Choice& choice : choices_) choice.place += all_[choice.expert].first_place;

  const auto own_row = [&](int choice) { return x.data + choice / active * x.stride; };
  multiply(mixture.gates, own_row, Finish::store, inner_);
  multiply(mixture.ups, own_row, Finish::silu, inner_);
  multiply(
      mixture.downs, [&](int choice) { return inner_.data + choices_[choice].place * inner_.stride; },
      Finish::store, outer_);

  const int width = mixture.downs[0].rows;
  pool_.run(rows, [&](int row, int) {
    const Choice* const own = &choices_[row * active];
    float* const sum = outer_.data + own[0].place * outer_.stride;
    for (int d = 0; d < width; ++d) sum[d] *= own[0].share;
    for (size_t i = 1; i < active; ++i) {
      const float* const y = outer_.data + own[i].place * outer_.stride;
      for (int d = 0; d < width; ++d) sum[d] += own[i].share * y[d];
    }
    kernels_.combine(Finish::add, residual.data + row * residual.stride, sum, width,
                     out.data + row * out.stride);
  });
}

}  // namespace forerun
