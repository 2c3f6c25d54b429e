// The instructions of attention speculation: the test of a guess, and what passes between two devices.
#include <algorithm>
#include <cmath>

#include "program.h"
#include "require.h"

namespace forerun {

namespace {

bool is_close(const float* guess, const float* exact, int width, double tolerance) {
  constexpr int kChains = 8;
  double errors[kChains] = {}, sizes[kChains] = {};
  for (int at = 0; at < width; at += kChains) {
    for (int i = 0; i < kChains; ++i) {
      const double x = exact[at + i], error = guess[at + i] - x;
      errors[i] += error * error, sizes[i] += x * x;
    }
  }
  for (int i = 1; i < kChains; ++i) errors[0] += errors[i], sizes[0] += sizes[i];
  return std::sqrt(errors[0]) <= tolerance * std::sqrt(sizes[0]);
}

}  // namespace

void Program::connect(std::shared_ptr<Link> link, int rank) {
  require(link && (rank == 0 || rank == 1), "a mesh has a link, and ranks 0 and 1");
  const auto claim = pool_->claim();
  link_ = std::move(link), rank_ = rank;
}

void Program::rest_in(const std::vector<int>& layers) {
  const auto claim = pool_->claim();
  resting_ = layers;
}

Link& Program::link() const {
  require(link_ != nullptr, "this plan needs a link to another device");
  return *link_;
}

void Program::choose(int out_index, int guess_index, int exact_index, double tolerance, int layer) {
  const Buffer out = buffer(out_index), guess = buffer_like(guess_index, out),
               exact = buffer_like(exact_index, out);
  require(!out.selected && out.width % 16 == 0 && layer >= 0 && layer < cache_->layers,
          "a guess is of every row of a layer's attention");
  require(out.data != guess.data && out.data != exact.data, "a choice needs a buffer of its own");
  append([=, this] {
    uint8_t* const hits = hits_ + size_t(layer) * most_rows();
    pool_->run(rows_of(out), [&](int row, int) {
      hits[row] = sender_ && step_.rows[row].speculative &&
                  is_close(guess.row(row), exact.row(row), out.width, tolerance);
      std::copy_n((hits[row] || !sender_ ? guess : exact).row(row), out.width, out.row(row));
    });
    const bool rests = std::ranges::find(resting_, layer) != resting_.end();
    skipping_ =
        link_ && (sender_ ? !rests && std::all_of(hits, hits + rows_of(out), std::identity()) : rests);
  });
}

void Program::handshake() {
  append([this] {
    skipping_ &= sender_;  // a receiver that rested has nothing to hand over
    const bool peer_skipped = link().exchange(skipping_);
    if (peer_skipped && sender_) throw LinkError(skipping_ ? "both devices skipped" : "the receiver skipped");
    if (peer_skipped || skipping_) sender_ = peer_skipped;
    skipping_ = false;
  });
}

void Program::transfer(const std::vector<Buffer>& buffers,
                       const std::function<void(std::span<float>)>& move) {
  const auto for_each_row = [&](auto visit) {
    size_t at = 0;
    for (const Buffer& buffer : buffers) {
      for (int row = 0; row < rows_of(buffer); ++row, at += buffer.width)
        visit(buffer.row(row), buffer.width, at);
    }
    return at;
  };
  message_.resize(for_each_row([](float*, int, size_t) {}));
  if (message_.empty()) return;
  if (sender_)
    for_each_row([&](float* row, int width, size_t at) { std::copy_n(row, width, &message_[at]); });
  move(message_);
  if (!sender_)
    for_each_row([&](float* row, int width, size_t at) { std::copy_n(&message_[at], width, row); });
}

void Program::share(const std::vector<int>& indices) {
  std::vector<Buffer> buffers;
  for (const int index : indices) buffers.push_back(buffer(index));
  append([=, this] { transfer(buffers, [&](std::span<float> data) { link().share(data, sender_); }); });
}

void Program::send(int x_index) {
  append([this, buffers = std::vector{buffer(x_index)}] {
    transfer(buffers, [&](std::span<float> data) { sender_ ? link().send(data) : link().receive(data); });
  });
}

}  // namespace forerun
