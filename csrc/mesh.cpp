#include "mesh.h"

#include <algorithm>
#include <cmath>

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

struct MeshOps::Device {
  using Buffer = Program::Buffer;

  const Program& program;
  std::shared_ptr<Link> link = nullptr;
  int rank = 0;
  bool sender = true, skipping = false;
  std::vector<int> resting = {};
  std::vector<float> message = {};

  Link& peer() const {
    require(link != nullptr, "this plan needs a link to another device");
    return *link;
  }

  // Hands `move` the buffers' rows end to end. On the receiver, what it leaves there replaces them.
  void transfer(const std::vector<Buffer>& buffers, const std::function<void(std::span<float>)>& move) {
    const auto for_each_row = [&](auto visit) {
      size_t at = 0;
      for (const Buffer& buffer : buffers) {
        for (int row = 0; row < program.rows_of(buffer); ++row, at += buffer.width)
          visit(buffer.row(row), buffer.width, at);
      }
      return at;
    };
    message.resize(for_each_row([](float*, int, size_t) {}));
    if (message.empty()) return;
    if (sender)
      for_each_row([&](float* row, int width, size_t at) { std::copy_n(row, width, &message[at]); });
    move(message);
    if (!sender)
      for_each_row([&](float* row, int width, size_t at) { std::copy_n(&message[at], width, row); });
  }
};

MeshOps::MeshOps(Program& program) : program_(program), device_(new Device{program}) {
  program.append([it = device_] { it->sender = it->rank == 0, it->skipping = false; });
}

void MeshOps::connect(std::shared_ptr<Link> link, int rank) {
  require(link && (rank == 0 || rank == 1), "a mesh has a link, and ranks 0 and 1");
  const auto claim = program_.pool().claim();
  device_->link = std::move(link), device_->rank = rank;
}

void MeshOps::rest_in(const std::vector<int>& layers) {
  const auto claim = program_.pool().claim();
  device_->resting = layers;
}

bool MeshOps::is_sender() const { return device_->sender; }

void MeshOps::guard(bool sender_only, bool unskipped_only) {
  program_.guard(
      [=, it = device_] { return (!sender_only || it->sender) && !(unskipped_only && it->skipping); });
}

void MeshOps::choose(int out_index, int guess_index, int exact_index, int hits_index, double tolerance,
                     int layer) {
  const Program::Buffer out = program_.buffer(out_index), guess = program_.buffer_like(guess_index, out),
                        exact = program_.buffer_like(exact_index, out), hits = program_.buffer(hits_index);
  require(!out.selected && !hits.selected && out.width % 16 == 0 && layer >= 0 && layer < hits.width,
          "a guess is of every row of a layer's attention");
  require(out.data != guess.data && out.data != exact.data, "a choice needs a buffer of its own");
  program_.append([=, it = device_] {
    const int rows = it->program.rows_of(out);
    it->program.pool().run(rows, [&](int row, int) {
      float& hit = hits.row(row)[layer];
      hit = it->sender && hit != 0 && is_close(guess.row(row), exact.row(row), out.width, tolerance);
      std::copy_n((hit != 0 || !it->sender ? guess : exact).row(row), out.width, out.row(row));
    });
    const bool rests = std::ranges::find(it->resting, layer) != it->resting.end();
    bool all_hit = true;
    for (int row = 0; row < rows; ++row) all_hit &= hits.row(row)[layer] != 0;
    it->skipping = it->link && (it->sender ? !rests && all_hit : rests);
  });
}

void MeshOps::handshake() {
  program_.append([it = device_] {
    it->skipping &= it->sender;  // a receiver that rested has nothing to hand over
    const bool peer_skipped = it->peer().exchange(it->skipping);
    if (peer_skipped && it->sender)
      throw LinkError(it->skipping ? "both devices skipped" : "the receiver skipped");
    if (peer_skipped || it->skipping) it->sender = peer_skipped;
    it->skipping = false;
  });
}

void MeshOps::share(const std::vector<int>& indices) {
  std::vector<Program::Buffer> buffers;
  for (const int index : indices) buffers.push_back(program_.buffer(index));
  program_.append([buffers, it = device_] {
    it->transfer(buffers, [&](std::span<float> data) { it->peer().share(data, it->sender); });
  });
}

void MeshOps::send(int x_index) {
  program_.append([buffers = std::vector{program_.buffer(x_index)}, it = device_] {
    it->transfer(buffers, [&](std::span<float> data) {
      it->sender ? it->peer().send(data) : it->peer().receive(data);
    });
  });
}

}  // namespace forerun
