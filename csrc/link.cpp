#include "link.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "pool.h"

namespace forerun {

namespace {

using Seconds = std::chrono::duration<double>;

constexpr Seconds kAwake{0.05}, kNap{1e-4};
constexpr Seconds kLongestTurn{0.1};  // a longer one means that the whole process was stopped

}  // namespace

struct LocalLink::Queue {
  std::mutex mutex;
  std::deque<std::vector<float>> messages;
  std::atomic<int> count{0};
  std::atomic<bool> closed{false};
};

std::pair<std::shared_ptr<LocalLink>, std::shared_ptr<LocalLink>> LocalLink::pair(double timeout) {
  const auto a = std::make_shared<LocalLink>(), b = std::make_shared<LocalLink>();
  a->in_ = b->out_ = std::make_shared<Queue>();
  b->in_ = a->out_ = std::make_shared<Queue>();
  a->timeout_ = b->timeout_ = timeout;
  return {a, b};
}

int LocalLink::exchange(int flag) {
  float value = float(flag);
  send({&value, 1});
  receive({&value, 1});
  return value != 0;
}

void LocalLink::send(std::span<float> data) {
  {
    const std::lock_guard lock(out_->mutex);
    out_->messages.emplace_back(data.begin(), data.end());
  }
  ++out_->count;
}

void LocalLink::receive(std::span<float> data) {
  auto last = std::chrono::steady_clock::now();
  Seconds waited{0};
  for (int spins = 0; !in_->count; spins += spins < kSpinsBeforeYield) {
    if (in_->closed) throw LinkError("the other device has stopped");
    relax(spins);
    if (spins < kSpinsBeforeYield) continue;
    const auto now = std::chrono::steady_clock::now();
    waited += std::min<Seconds>(now - std::exchange(last, now), kLongestTurn);
    if (waited.count() > timeout_) throw LinkError("the other device did not answer in time");
    if (waited > kAwake) std::this_thread::sleep_for(kNap);
  }
  const std::lock_guard lock(in_->mutex);
  if (in_->messages.empty() || in_->messages.front().size() != data.size())
    throw LinkError("the devices are out of step");
  std::ranges::copy(in_->messages.front(), data.begin());
  in_->messages.pop_front();
  --in_->count;
}

void LocalLink::close() { in_->closed = out_->closed = true; }

}  // namespace forerun
