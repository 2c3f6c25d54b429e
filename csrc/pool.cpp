#include "pool.h"

#ifdef __linux__
#include <sched.h>
#endif
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <utility>

#include "numa.h"
#include "require.h"

namespace forerun {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kAwake = std::chrono::milliseconds(2);  // long enough for Python to prepare the next step

constexpr auto kBetweenMoves = std::chrono::milliseconds(20);

constexpr int kMostThreads = 1024;

constexpr uint32_t kTaper = 3;  // no thread takes more than this part of what a range has left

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
  require(threads >= 1 && threads <= kMostThreads, "a pool has 1 to 1024 threads");
  return threads;
}

std::vector<std::vector<int>> by_thread(std::vector<std::vector<int>> cpus, size_t threads) {
  require(cpus.empty() || cpus.size() == threads, "a pool has CPUs for each thread, or none");
  cpus.resize(threads);
  return cpus;
}

std::vector<NodeThreads> grouped(const std::vector<int>& nodes, int threads) {
  if (nodes.empty()) return {{-1, 0, threads}};
  require(nodes.size() == size_t(threads), "a pool has a node for each thread, or none");
  std::vector<NodeThreads> groups;
  for (int thread = 0; thread < threads; ++thread) {
    if (!thread || nodes[thread] != nodes[thread - 1]) groups.push_back({nodes[thread], thread, thread});
    ++groups.back().end;
  }
  return groups;
}

}  // namespace

Pool::Claim::Claim(Pool& pool) : lock_(pool.claimed_) {
  if (pool.cpus_[0].empty()) return;
  former_cpus_ = this_threads_cpus();
  pin_this_thread(pool.cpus_[0]);
}

Pool::Claim::~Claim() {
  if (!former_cpus_.empty()) pin_this_thread(former_cpus_);
}

Pool::Pool(int threads, std::vector<std::vector<int>> cpus, const std::vector<int>& nodes)
    : threads_(checked(threads)),
      cpus_(by_thread(std::move(cpus), threads)),
      nodes_(grouped(nodes, threads)),
      process_(getpid()),
      ranges_(threads),
      stocked_((threads + 63) / 64),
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

Pool::Claim Pool::claim() {
  if (getpid() != process_) throw std::runtime_error("the thread pool was made before this process forked");
  return Claim(*this);
}

uint8_t* Pool::scratch(size_t bytes) {
  if (bytes > scratch_.size()) {
    scratch_ = {};
    scratch_ = {scratch_arena_.emplace().take<uint8_t>(bytes), bytes};
  }
  return scratch_.data();
}

std::vector<TracedJob> Pool::trace(bool on) {
  const auto held = claim();
  std::vector<TracedJob> jobs;
  auto time = traced_times_.begin();
  for (const auto& [hints, count] : traced_jobs_) {
    jobs.push_back({hints, *time, {time + 1, time + 1 + count}});
    time += 1 + count;
  }
  traced_jobs_.clear(), traced_times_.clear(), tracing_ = on;
  return jobs;
}

void Pool::rehearse(int count, const void* task, Call call, JobHints hints) {
  traced_jobs_.emplace_back(hints, count);
  traced_times_.push_back(steady_seconds());
  for (int index = 0; index < count; ++index) call(task, index, 0), traced_times_.push_back(steady_seconds());
}

void Pool::dispatch(int count, const void* task, Call call, int at_once) {
  uint64_t cuts[kMostThreads + 1];  // found once, since all threads wait while this one divides
  for (int thread = 0; thread <= threads_; ++thread)
    cuts[thread] = (uint64_t(thread) * count + threads_ - 1) / threads_;
  at_once_.store(at_once, std::memory_order_relaxed);
  task_ = task;
  call_ = call;
  core_.store(current_core(), std::memory_order_relaxed);
  unfinished_.store(count, std::memory_order_relaxed);
  // The bits come before the ranges, since a thread that is still about may empty a range at once.
  for (int first = 0; first < threads_; first += 64) {
    uint64_t bits = 0;
    for (int thread = first; thread < std::min(first + 64, threads_); ++thread)
      bits |= uint64_t{cuts[thread] < cuts[thread + 1]} << thread % 64;
    stocked_[first / 64].bits.store(bits, std::memory_order_relaxed);
  }
  for (int thread = 0; thread < threads_; ++thread) {
    if (cuts[thread] < cuts[thread + 1])
      ranges_[thread].bits.store(cuts[thread + 1] << 32 | cuts[thread], std::memory_order_release);
  }
  ++job_;
  job_.notify_all();
  work(0);
  for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; spins += spins < kSpinsBeforeYield)
    relax(spins);
}

void Pool::work(int thread) {
  const NodeThreads own =
      *std::ranges::find_if(nodes_, [&](const NodeThreads& it) { return thread < it.end; });
  const std::pair<int, int> victims[] = {
      {thread + 1, own.end}, {own.first, thread}, {own.end, threads_}, {0, own.first}};
  int finished = drain(thread, thread);
  for (const auto& [first, end] : victims) {
    for (int owner = next_stocked(first, end); owner < end; owner = next_stocked(owner + 1, end))
      finished += drain(owner, thread);
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

// The first of these threads whose range has tasks left, or `end` or more.
int Pool::next_stocked(int first, int end) const {
  for (; first < end; first += 64 - first % 64) {
    if (const uint64_t bits = stocked_[first / 64].bits.load(std::memory_order_relaxed) >> first % 64)
      return first + std::countr_zero(bits);
  }
  return end;
}

// Runs what is left of a range, and returns how many tasks that was. Its owner takes from the front, and a
// thief from the back.
int Pool::drain(int owner, int thread) {
  std::atomic<uint64_t>& range = ranges_[owner].bits;
  int finished = 0;
  for (uint64_t bounds = range.load(std::memory_order_relaxed); uint32_t(bounds) < bounds >> 32;) {
    const uint32_t left = uint32_t(bounds >> 32) - uint32_t(bounds);
    const uint64_t taken = std::clamp(left / kTaper, 1u, at_once_.load(std::memory_order_relaxed));
    const uint64_t rest = owner == thread ? bounds + taken : bounds - (taken << 32);
    if (!range.compare_exchange_weak(bounds, rest, std::memory_order_acquire, std::memory_order_relaxed))
      continue;
    // The job cannot end before these tasks have, so the bit is not the next job's.
    if (uint32_t(rest) == rest >> 32)
      stocked_[owner / 64].bits.fetch_and(~(uint64_t{1} << owner % 64), std::memory_order_relaxed);
    const int first = int(owner == thread ? uint32_t(bounds) : rest >> 32);
    for (int index = first; index < first + int(taken); ++index) call_(task_, index, thread);
    finished += int(taken);
    bounds = rest;
  }
  return finished;
}

void Pool::serve(int thread) {
  prefer_fast_cores();
  if (!cpus_[thread].empty()) pin_this_thread(cpus_[thread]);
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
      leave_core(core, cpus_[thread].empty() ? threads_ : 2), moved = Clock::now();
    work(thread);
  }
}

}  // namespace forerun
