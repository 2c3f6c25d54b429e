#include "probe.h"

#include <chrono>
#include <cstring>

#include "require.h"

namespace forerun {
namespace {

constexpr size_t kPiece = 4 << 20;
constexpr int kRounds = 100'000;

template <class Task>
double seconds(Pool& pool, int count, const Task& task) {
  const auto claim = pool.claim();
  const auto start = std::chrono::steady_clock::now();
  pool.run(count, task);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// `loop` returns how much it did.
template <class Loop>
double rate(Pool& pool, const Loop& loop) {
  const int count = 64 * pool.threads();
  return count * loop() / seconds(pool, count, [&](int, int) { loop(); });
}

}  // namespace

Probe::Probe(const Kernels& kernels, std::shared_ptr<Pool> pool, size_t bytes)
    : kernels_(kernels), pool_(std::move(pool)) {
  require(pool_ && bytes >= kPiece && bytes <= size_t{1} << 40,
          "a probe has a pool, and 4 MiB or more to read");
  pieces_ = int(bytes / kPiece);
  data_ = arena_.take<uint8_t>(pieces_ * kPiece);
  seconds(*pool_, pieces_, [&](int piece, int) { std::memset(data_ + piece * kPiece, piece | 1, kPiece); });
}

double Probe::read(int streams, int ahead) {
  require(streams > 0 && streams <= 16 && ahead >= 0 && ahead <= 1 << 20, "streams or distance out of range");
  const auto task = [&](int piece, int) { kernels_.read(data_ + piece * kPiece, kPiece, streams, ahead); };
  return double(pieces_ * kPiece) / seconds(*pool_, pieces_, task);
}

double Probe::multiply(Form form) {
  return rate(*pool_, [&] { return kernels_.multiply(form, kRounds); });
}

double Probe::multiply_pairs() {
  return rate(*pool_, [&] { return kernels_.multiply_pairs(kRounds); });
}

}  // namespace forerun
