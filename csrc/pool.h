// Threads that share out numbered tasks.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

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

// Each thread starts on its own run of neighbouring tasks, which keeps its prefetching useful, and steals
// when that is done. A job waits for its tasks and never for a thread, so one that the system has set aside
// holds nobody up. Threads spin between the jobs of a step and for a moment after, then sleep.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }

  // Held across a series of jobs: the pool runs one at a time.
  std::unique_lock<std::mutex> claim();

  // Calls task(index, thread) for each index below `count`. The caller is thread 0. A task must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    if (count <= 1 || threads_ == 1) {
      for (int i = 0; i < count; ++i) task(i, 0);
      return;
    }
    dispatch(count, &task,
             [](const void* it, int index, int thread) { (*static_cast<const Task*>(it))(index, thread); });
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);

  struct alignas(128) Range {
    std::atomic<uint64_t> bounds{0};  // end << 32 | begin
  };

  void dispatch(int count, const void* task, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  const int threads_;
  const pid_t process_;
  std::mutex claimed_;
  std::vector<Range> ranges_;
  std::unique_ptr<std::vector<std::thread>> workers_;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<uint32_t> job_{0};
  const void* task_ = nullptr;  // read only by a thread that holds one of the job's tasks
  Call call_ = nullptr;
  std::atomic<int> core_{-1};  // that the job was posted from
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace forerun
