// Threads that share out numbered tasks.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "arena.h"

namespace forerun {

inline constexpr int kSpinsBeforeYield = 512;

// One turn of a wait. Yielding after a short while lets more threads than cores make progress.
inline void relax(int spins) {
  if (spins >= kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Seconds on the steady clock.
inline double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline int divide_up(int count, int size) { return (count + size - 1) / size; }

// The neighbouring threads of a pool that run on one NUMA node.
struct NodeThreads {
  int node;  // as the system numbers it, or -1 if the pool knows of none
  int first, end;
  bool operator==(const NodeThreads&) const = default;
};

// What a pool may know of a job. Neither changes a result.
struct JobHints {
  int at_once = 1;   // the most tasks that a thread takes together; it takes fewer as a range runs out
  double bytes = 0;  // that the job reads from memory and not from a CPU's cache, for a trace
};

// A job whose tasks one thread ran in turn, on the steady clock.
struct TracedJob : JobHints {
  double start;
  std::vector<double> ends;  // by task
};

// Each thread starts on its own run of neighbouring tasks, which keeps its prefetching useful, and steals
// when that is done, on its own node first. A job waits for its tasks and never for a thread, so one that the
// system has set aside holds nobody up. Threads spin between the jobs of a step and for a moment after, then
// sleep.
class Pool {
 public:
  // The pool's use by one caller, which meanwhile runs where thread 0 should.
  class Claim {
   public:
    explicit Claim(Pool& pool);
    ~Claim();

   private:
    const std::lock_guard<std::mutex> lock_;
    std::vector<int> former_cpus_;
  };

  // For each thread, `cpus` has those that it may run on, and `nodes` their node. Any may be empty.
  explicit Pool(int threads, std::vector<std::vector<int>> cpus = {}, const std::vector<int>& nodes = {});
  ~Pool();

  int threads() const { return threads_; }
  const std::vector<NodeThreads>& nodes() const { return nodes_; }

  // Held across a series of jobs: the pool runs one at a time.
  Claim claim();

  // Calls task(index, thread) for each index below `count`. The caller is thread 0. A task must not throw.
  template <class Task>
  void run(int count, const Task& task, JobHints hints = {}) {
    if (count <= 1 || (threads_ == 1 && !tracing_)) {
      for (int i = 0; i < count; ++i) task(i, 0);
      return;
    }
    const Call call = [](const void* it, int index, int thread) {
      (*static_cast<const Task*>(it))(index, thread);
    };
    tracing_ ? rehearse(count, &task, call, hints) : dispatch(count, &task, call, hints.at_once);
  }

  // Working memory for whoever holds the claim, until the next call. So the pool's programs need only one.
  uint8_t* scratch(size_t bytes);

  // While it traces, the caller runs all tasks and times each. They are still cut for all the threads, so a
  // machine with few cores can show how a step would share out on many. Returns the jobs since the last call.
  std::vector<TracedJob> trace(bool on);

 private:
  using Call = void (*)(const void* task, int index, int thread);

  struct alignas(128) Word {
    std::atomic<uint64_t> bits{0};
  };

  void dispatch(int count, const void* task, Call call, int at_once);
  void rehearse(int count, const void* task, Call call, JobHints hints);
  void work(int thread);
  int next_stocked(int first, int end) const;
  int drain(int owner, int thread);
  void serve(int thread);
  void stop();

  const int threads_;
  const std::vector<std::vector<int>> cpus_;
  const std::vector<NodeThreads> nodes_;
  const int process_;
  std::vector<Word> ranges_;   // by thread: end << 32 | begin
  std::vector<Word> stocked_;  // a bit for each range that has tasks left, so that a thief looks at no other
  std::unique_ptr<std::vector<std::thread>> workers_;
  std::atomic<bool> stopping_{false};
  std::optional<Arena> scratch_arena_;
  std::span<uint8_t> scratch_;
  bool tracing_ = false;
  // Flat, and kept from one trace to the next, so that tracing a step allocates nothing.
  std::vector<std::pair<JobHints, int>> traced_jobs_;  // with their counts
  std::vector<double> traced_times_;                   // each job's start, and its tasks' ends
  alignas(128) std::mutex claimed_;
  alignas(128) std::atomic<uint32_t> job_{0};
  const void* task_ = nullptr;  // read only by a thread that holds one of the job's tasks
  Call call_ = nullptr;
  std::atomic<uint32_t> at_once_{1};
  std::atomic<int> core_{-1};  // that the job was posted from
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace forerun
