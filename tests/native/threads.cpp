// Drives the thread pool and the in-process link, for ThreadSanitizer to judge. Tasks touch only plain
// memory, so whatever orders their reads and writes is the doing of the code under test.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "link.h"
#include "pool.h"

using namespace forerun;

namespace {

constexpr auto kUntilAsleep = std::chrono::milliseconds(5);

void expect(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", rule);
  std::_Exit(1);
}

// Orders nothing, so it hides no race.
void await(const std::atomic<int>& count, int wanted) {
  while (count.load(std::memory_order_relaxed) < wanted) std::this_thread::yield();
}

// Each job reads what other tasks of the one before wrote, as the ops of a step do. Its first task waits
// until another has begun, so that two threads take part even on one core.
void chain_jobs(Pool& pool, int jobs, int count) {
  const auto claim = pool.claim();
  std::vector<int> from(count), to(count), by_thread(pool.threads());
  for (int job = 0; job < jobs; ++job) {
    std::atomic<int> begun{0};
    pool.run(count,
             [&](int index, int thread) {
               begun.fetch_add(1, std::memory_order_relaxed);
               await(begun, std::min({2, count, pool.threads()}));
               to[index] = from[(index + job) % count] + 1;
               ++by_thread[thread];
             },
             {1 + job % 3});
    from.swap(to);
  }
  int tasks = 0;
  for (const int own : by_thread) tasks += own;
  expect(tasks == jobs * count && std::ranges::count(from, jobs) == count, "each task runs once, in its job");
}

// The first task outlasts all others, so its neighbours run only if they are stolen.
void steal(Pool& pool) {
  const auto claim = pool.claim();
  const int count = 4 * pool.threads();
  std::vector<int> runner(count, -1);
  std::atomic<int> done{0};
  pool.run(count, [&](int index, int thread) {
    if (index == 0) await(done, count - 1);
    runner[index] = thread;
    done.fetch_add(1, std::memory_order_relaxed);
  });
  expect(std::ranges::count(runner, -1) == 0, "a held thread's tasks are stolen");
}

// Jobs come so fast that a thread woken for one finds the tasks of a later one.
void rush(Pool& pool) {
  const auto claim = pool.claim();
  constexpr int kJobs = 4000;
  int sums[4] = {};
  for (int job = 0; job < kJobs; ++job) pool.run(4, [&](int index, int) { sums[index] += job % 2; });
  expect(std::ranges::count(sums, kJobs / 2) == 4, "a late thread runs the job that it finds");
}

void use_one_pool(int threads) {
  std::vector<int> nodes(threads);
  for (int i = 0; i < threads; ++i) nodes[i] = i / 3;
  Pool pool(threads, {}, nodes);
  rush(pool);
  for (const int count : {0, 1, 2, threads, threads + 1, 97}) chain_jobs(pool, 10, count);
  for (int naps = 0; naps < 3; ++naps) {
    std::this_thread::sleep_for(kUntilAsleep);
    chain_jobs(pool, 1, 2 * threads);
    if (threads > 1) steal(pool);
  }
}

// Unused, spinning and asleep.
void destroy_pools(int threads) {
  for (int stage = 0; stage < 3; ++stage) {
    Pool pool(threads);
    if (stage > 0) chain_jobs(pool, 1, threads);
    if (stage > 1) std::this_thread::sleep_for(kUntilAsleep);
  }
}

// A target and its draft share a pool, and two models in one process do not.
void use_two_pools() {
  Pool shared(3);
  const auto caller = [&] {
    Pool own(2);
    for (int turn = 0; turn < 10; ++turn) chain_jobs(shared, 2, 7), chain_jobs(own, 2, 5);
  };
  std::thread other(caller);
  caller();
  other.join();
}

// The ends take turns to send, until one closes the link under the other's wait.
void use_link() {
  const auto ends = LocalLink::pair(600);
  const auto talk = [](LocalLink& link, int rank) {
    for (int turn = 0; turn < 100; ++turn) {
      const bool sending = turn % 2 == rank;
      expect(link.exchange(sending) == !sending, "a flag reaches the other end");
      std::vector<float> data(1 + turn, sending ? turn : -1);
      link.share(data, sending);
      expect(data.front() == turn && data.back() == turn, "messages arrive whole and in order");
    }
  };
  bool refused = false;
  std::thread other([&] {
    talk(*ends.second, 1);
    try {
      ends.second->exchange(0);
    } catch (const LinkError&) {
      refused = true;
    }
  });
  talk(*ends.first, 0);
  ends.first->close();
  other.join();
  expect(refused, "closing ends the other's wait");
}

}  // namespace

int main() {
  for (int threads = 1; threads <= 8; ++threads) use_one_pool(threads), destroy_pools(threads);
  use_one_pool(66);  // more than one word of bits
  use_two_pools();
  use_link();
}
