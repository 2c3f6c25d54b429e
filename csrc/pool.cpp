#include "pool.h"

#include <sched.h>
#include <unistd.h>

#include <chrono>
#include <stdexcept>

namespace forerun {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kAwake = std::chrono::milliseconds(2);  // long enough for Python to prepare the next step

constexpr auto kBetweenMoves = std::chrono::milliseconds(20);

int current_core() {
#ifdef __linux__
  return sched_getcpu();
#else
  return -1;
#endif
}

// Linux may wake a thread on its waker's core, and leave the two taking turns there beside an idle one.
void leave_core([[maybe_unused]] int core, [[maybe_unused]] int threads) {
#ifdef __linux__
  cpu_set_t allowed;
  if (core >= CPU_SETSIZE || sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) < threads)
    return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

int checked(int threads) {
  if (threads < 1 || threads > 1024) throw std::invalid_argument("a pool has 1 to 1024 threads");
  return threads;
}

}  // namespace

Pool::Pool(int threads)
    : threads_(checked(threads)),
      process_(getpid()),
      ranges_(threads),
      workers_(new std::vector<std::thread>) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_->emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() {
  if (getpid() == process_) {
    stop();
  } else {
    static_cast<void>(workers_.release());  // a forked child has the handles, but not the threads
  }
}

void Pool::stop() {
  stopping_ = true;
  ++job_;
  job_.notify_all();
  for (std::thread& worker : *workers_) worker.join();
}

std::unique_lock<std::mutex> Pool::claim() {
  if (getpid() != process_) throw std::runtime_error("the thread pool was made before this process forked");
  return std::unique_lock(claimed_);
}

void Pool::dispatch(int count, const void* task, Call call) {
  task_ = task;
  call_ = call;
  core_.store(current_core(), std::memory_order_relaxed);
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < threads_; ++thread) {
    const auto cut = [&](uint64_t at) { return (at * count + threads_ - 1) / threads_; };
    ranges_[thread].bounds.store(cut(thread + 1) << 32 | cut(thread), std::memory_order_release);
  }
  ++job_;
  job_.notify_all();
  work(0);
  for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; spins += spins < kSpinsBeforeYield)
    relax(spins);
}

void Pool::work(int thread) {
  int finished = 0;
  for (int i = 0; i < threads_; ++i) {
    std::atomic<uint64_t>& range = ranges_[(thread + i) % threads_].bounds;
    uint64_t bounds = range.load(std::memory_order_relaxed);
    while (uint32_t(bounds) < bounds >> 32) {
      // The owner takes from the front and a thief from the back.
      const uint64_t rest = i == 0 ? bounds + 1 : bounds - (uint64_t{1} << 32);
      if (range.compare_exchange_weak(bounds, rest, std::memory_order_acquire, std::memory_order_relaxed)) {
        call_(task_, i == 0 ? uint32_t(bounds) : rest >> 32, thread);
        ++finished;
        bounds = rest;
      }
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int thread) {
  Clock::time_point moved;
  for (uint32_t seen = 0;;) {
    Clock::time_point since;
    for (int spins = 0; job_.load(std::memory_order_acquire) == seen; ++spins) {
      if (spins == kSpinsBeforeYield) since = Clock::now();
      if (spins > kSpinsBeforeYield && Clock::now() - since > kAwake) job_.wait(seen);
      relax(spins);
    }
    seen = job_.load(std::memory_order_acquire);
    if (stopping_) return;
    const int core = core_.load(std::memory_order_relaxed);
    if (core >= 0 && core == current_core() && Clock::now() - moved > kBetweenMoves)
      leave_core(core, threads_), moved = Clock::now();
    work(thread);
  }
}

}  // namespace forerun
