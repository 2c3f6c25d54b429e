// The instructions that work on each row by itself.
#include <algorithm>
#include <bit>

#include "program.h"
#include "require.h"

namespace forerun {

void Program::embed(int out_index, int table_index, float scale, std::optional<int> stand_in_token) {
  const Buffer out = buffer(out_index);
  const ShardedMatrix table = weights_->matrix(table_index);
  require(out.width == table.columns && !out.selected, "an embedding must match its buffer");
  require(!stand_in_token || (*stand_in_token >= 0 && *stand_in_token < table.rows),
          "a token id is out of range");
  limits_.vocabulary = std::min(limits_.vocabulary, table.rows);
  for_rows(out, [=, this](int row) {
    float* const to = out.row(row);
    const Step::Row& own = step_.rows[row];
    const int token = own.stand_in ? stand_in_token.value_or(own.token) : own.token;
    const Shard& shard = table.shard_of(token);
    kernels_.unpack_row(shard, token - shard.first_row, to);
    for (int i = 0; i < out.width; ++i) to[i] *= scale;
  });
}

void Program::stand_in(int out_index, int x_index, int part) {
  const Buffer x = buffer(x_index), out = buffer_like(out_index, x);
  require(part >= 0 && part < 64 && out.stride && out.data != x.data,
          "a stand-in has up to 64 parts, and each needs a buffer of its own");
  const size_t start = size_t(part) * x.width;
  limits_.stand_in = std::max(limits_.stand_in, start + x.width);
  for_rows(out, [=, this](int row) {
    const float *const own = x.row(row), *const given =
                                             step_.rows[x.selected ? step_.selected[row] : row].stand_in;
    float* const to = out.row(row);
    if (!given || !part) return void(std::copy_n(given ? given : own, x.width, to));
    for (int i = 0; i < x.width; ++i) to[i] = own[i] + given[start + i];
  });
}

void Program::input(int out_index) {
  const Buffer out = buffer(out_index);
  require(!out.selected, "an input comes for every row");
  const size_t number = limits_.inputs.size();
  limits_.inputs.push_back(out.width);
  for_rows(out, [=, this](int row) { std::copy_n(step_.inputs[number][row], out.width, out.row(row)); });
}

void Program::norm(int out_index, int x_index, Norm norm) {
  const Buffer x = buffer(x_index), out = buffer_like(out_index, x);
  norm.check(x.width);
  require(out.data != x.data, "a norm needs a buffer of its own");
  for_pieces(x, [=, this](int row, int first, int end) {
    norm.apply(kernels_, x.row(row), first, end, out.row(row));
  });
}

void Program::layer_norm(int out_index, int x_index, Norm norm, std::vector<float> bias) {
  const Buffer x = buffer(x_index), out = buffer_like(out_index, x);
  const int size = int(norm.gain.size());
  norm.check(x.width);
  require(bias.size() == norm.gain.size(), "a norm's bias is as long as its gain");
  for_rows(x, [=, this](int row) {
    for (int at = 0; at < x.width; at += size)
      kernels_.layer_norm(x.row(row) + at, norm.gain.data(), bias.data(), norm.eps, size, out.row(row) + at);
  });
}

void Program::elementwise(int out_index, int x_index, Finish how, float constant,
                          std::optional<int> times_index, std::optional<int> plus_index) {
  const Buffer x = buffer(x_index), out = buffer(out_index);
  const Buffer times = times_index ? buffer_like(*times_index, out) : Buffer{};
  const Buffer plus = plus_index ? buffer_like(*plus_index, out) : Buffer{};
  const bool spreads = x.width != out.width;
  const int run = out.width / x.width;
  require(x.selected == out.selected && (!spreads || (out.width % x.width == 0 && times.data &&
                                                      out.data != times.data && out.data != plus.data)),
          "this op keeps its input's shape, or spreads each number over a run of a buffer of its own");
  for_pieces(out, [=, this](int row, int first, int end) {
    const auto piece = [&](const Buffer& it) { return it.data ? it.row(row) + first : nullptr; };
    for (int i = first / run; spreads && i * run < end; ++i)
      std::fill(out.row(row) + std::max(i * run, first), out.row(row) + std::min((i + 1) * run, end),
                x.row(row)[i]);
    kernels_.elementwise(how, constant, piece(spreads ? out : x), piece(times), piece(plus), end - first,
                         piece(out));
  });
}

void Program::concat(int out_index, const std::vector<Columns>& pieces) {
  const Buffer out = buffer(out_index);
  std::vector<Buffer> parts;
  int64_t width = 0;
  for (const auto [index, first, count] : pieces) {
    const Buffer whole = buffer(index);
    require(whole.selected == out.selected && whole.data != out.data,
            "a concatenation's pieces have its rows");
    require(first >= 0 && count > 0 && count <= whole.width - first, "a piece lies within its buffer");
    parts.push_back({{whole.data + first, whole.stride}, count, whole.selected});
    width += count;
  }
  require(width == out.width, "a concatenation is as wide as its pieces");
  for_rows(out, [=](int row) {
    float* to = out.row(row);
    for (const Buffer& part : parts) to = std::copy_n(part.row(row), part.width, to);
  });
}

void Program::hadamard(int out_index, int x_index, int block, std::vector<float> signs, bool inverse) {
  const Buffer x = buffer(x_index), out = buffer_like(out_index, x);
  require(block >= 16 && std::has_single_bit(unsigned(block)) && x.width % block == 0,
          "a Hadamard block is a power of two from 16 that divides the width");
  if (signs.empty()) signs.assign(x.width, 1);
  require(signs.size() == size_t(x.width), "there is a sign for each input");
  for_rows(x, [=, this](int row) {
    const float* const from = x.row(row);
    float* const to = out.row(row);
    for (int i = 0; i < x.width; ++i) to[i] = inverse ? from[i] : from[i] * signs[i];
    for (int at = 0; at < x.width; at += block) kernels_.hadamard(to + at, block);
    for (int i = 0; inverse && i < x.width; ++i) to[i] *= signs[i];
  });
}

void Program::select(int out_index, int x_index) {
  const Buffer out = buffer(out_index), x = buffer(x_index);
  require(out.width == x.width && out.selected && !x.selected, "select goes from all rows to the selected");
  for_pieces(out, [=, this](int row, int first, int end) {
    std::copy_n(x.row(step_.selected[row]) + first, end - first, out.row(row) + first);
  });
}

}  // namespace forerun
