// Lets a slice of a step end in the middle of a long job, and the next slice go on from there.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "pool.h"

namespace forerun {

class Pacer {
 public:
  // Forgets an unfinished job. Without a deadline, every job runs to its end.
  void reset() { deadline.reset(), done_.clear(); }
  // Whether the last job has tasks left. Its instruction then runs again, and goes straight to that job.
  bool unfinished() const { return !done_.empty(); }

  // As Pool::run, but past the deadline it starts no task besides the first that is left.
  template <class Task>
  void run(Pool& pool, int count, const Task& task, JobHints hints) {
    if (!deadline) return pool.run(count, task, hints);
    done_.resize(count);
    const int first = int(std::ranges::find(done_, 0) - done_.begin());
    pool.run(count, [&](int index, int thread) {
      if (done_[index] || (index != first && steady_seconds() >= *deadline)) return;
      task(index, thread);
      done_[index] = 1;
    });
    if (std::ranges::find(done_, 0) == done_.end()) done_.clear();
  }

  std::optional<double> deadline;

 private:
  std::vector<uint8_t> done_;  // by task
};

}  // namespace forerun
