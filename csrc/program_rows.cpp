// The instructions that work on each row by itself.
#include <algorithm>
#include <bit>

#include "program.h"
#include "require.h"

namespace forerun {

void Program::embed(int out_index, int table_index, float scale) {
  const Buffer out = buffer(out_index);
  const Matrix table = weights_->matrix(table_index);
  require(out.width == table.columns && !out.selected, "an embedding must match its buffer");
  limits_.vocabulary = std::min(limits_.vocabulary, table.rows);
  for_rows(out, [=, this](int row) {
    float* const to = out.row(row);
    kernels_.unpack_row(table, step_.rows[row].token, to);
    for (int i = 0; i < out.width; ++i) to[i] *= scale;
  });
}

void Program::hidden(int out_index) {
  const Buffer out = buffer(out_index);
  require(!out.selected && !limits_.hidden, "the hidden input comes once, for every row");
  limits_.hidden = out.width;
  for_rows(out, [=, this](int row) { std::copy_n(step_.rows[row].hidden, out.width, out.row(row)); });
}

void Program::check_norm(const Norm& norm, int width) {
  require(!norm.gain.empty() && norm.gain.size() % 16 == 0 && width % norm.gain.size() == 0,
          "a norm's gain must come in sixteens, and divide the width");
}

void Program::normalize(const Norm& norm, const float* x, int width, float* out) const {
  const int size = int(norm.gain.size());
  for (int at = 0; at < width; at += size) kernels_.norm(x + at, norm.gain.data(), norm.eps, size, out + at);
}

void Program::norm(int out_index, int x_index, Norm norm) {
  const Buffer x = buffer(x_index), out = buffer_like(out_index, x);
  check_norm(norm, x.width);
  for_rows(x, [=, this](int row) { normalize(norm, x.row(row), x.width, out.row(row)); });
}

void Program::combine(int out_index, Finish how, int other_index, int y_index) {
  const Buffer y = buffer(y_index), other = buffer_like(other_index, y), out = buffer_like(out_index, y);
  for_rows(y,
           [=, this](int row) { kernels_.combine(how, other.row(row), y.row(row), y.width, out.row(row)); });
}

void Program::join(int out_index, const std::vector<int>& indices) {
  const Buffer out = buffer(out_index);
  std::vector<Buffer> parts;
  int64_t width = 0;
  for (const int index : indices) {
    parts.push_back(buffer(index));
    width += parts.back().width;
    require(parts.back().selected == out.selected && parts.back().data != out.data,
            "a join's parts have its rows");
  }
  require(width == out.width, "a join is as wide as its parts");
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
  append([=, this] {
    for (int row = 0; row < rows_of(out); ++row)
      std::copy_n(x.row(step_.selected[row]), x.width, out.row(row));
  });
}

}  // namespace forerun
